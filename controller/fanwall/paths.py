"""Where a running firewall keeps its files."""

import os
from pathlib import Path


def run_dir() -> Path:
    """Sockets, logs and a lab's state. Firewalls with different directories can share a machine."""
    return Path(os.environ.get("FANWALL_RUN_DIR", "/run/fanwall"))


def control_socket() -> Path:
    return run_dir() / "control.sock"
