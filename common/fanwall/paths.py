"""Where a running firewall keeps its files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def run_dir() -> Path:
    """Sockets, logs and a lab's state. Firewalls with different directories can share a machine."""
    return Path(os.environ.get("FANWALL_RUN_DIR", "/run/fanwall"))


def control_socket() -> Path:
    return run_dir() / "control.sock"


def stack_socket() -> Path:
    return run_dir() / "stack.sock"


def session_ledger() -> Path:
    return run_dir() / "sessions.ledger"


def state_dir() -> Path:
    """Files that outlast a restart. If FANWALL_RUN_DIR is set, they default to inside it."""
    default = run_dir() / "state" if "FANWALL_RUN_DIR" in os.environ else "/var/lib/fanwall"
    return Path(os.environ.get("FANWALL_STATE_DIR", default))


@contextmanager
def short_address(socket: Path) -> Iterator[str]:
    """A short alias for a Unix socket's path, since a socket address holds only 107 bytes."""
    directory = os.open(socket.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{socket.name}"
    finally:
        os.close(directory)
