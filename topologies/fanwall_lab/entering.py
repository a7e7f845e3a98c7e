"""Running a command in a node of a lab."""

import os
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall_lab.processes import Command


def require_root() -> None:
    if os.geteuid() != 0:
        raise FanwallError("a lab is made of network namespaces, which need root; use sudo")


def inside(pid: int, command: Command) -> list[str]:
    """Wraps a command to run in the node whose shell is `pid`, with proxy variables unset."""
    proxies = [f"--unset={name}" for name in os.environ if name.lower().endswith("_proxy")]
    # Unlike `mnexec -a`, nsenter with --root stays within a chroot.
    enter = ["nsenter", f"--target={pid}", "--net", "--mount", "--root"]
    return [*enter, "env", f"--chdir={Path.cwd()}", *proxies, "--", *map(str, command)]
