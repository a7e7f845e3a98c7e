"""Recording an interface with tcpdump."""

from pathlib import Path

from fanwall_lab.processes import Command, require

LISTENING = "listening on"  # what tcpdump prints once it records

_BUFFER_KIB = 64 * 1024


def tcpdump(interface: str, file: Path, *options: str | int) -> Command:
    require("tcpdump")
    return [
        *("tcpdump", "-i", interface, "-w", file.absolute(), "-B", _BUFFER_KIB),
        *("-Z", "root", "-n", *options),
    ]
