"""A cable that delays frames, loses some, or splits a VLAN trunk among hosts.

It runs in user space, so a lab needs neither netem nor 802.1Q in the kernel.
"""

from collections.abc import Mapping
from pathlib import Path

from fanwall import native
from fanwall_lab.processes import Command

READY = "ready"  # what the program prints once it forwards frames


def command(trunk: str, ends: Mapping[str, int | None], delay: float, loss: float) -> Command:
    """The command that joins `trunk` to each interface in `ends`, which gives its VLAN id."""
    program = native.build("cable", [*native.RING, Path(__file__).with_name("cable.c")])
    places = [word for end, vlan in ends.items() for word in (end, vlan or 0)]
    return [program, round(delay * 1e9), loss, trunk, *places]
