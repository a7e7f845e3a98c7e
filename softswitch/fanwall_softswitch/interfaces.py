"""The kernel's settings of an interface that the switch uses."""

import fcntl
import logging
import os
import socket
import struct
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.system import find_program, run

_GET_FLAGS, _SET_FLAGS, _GET_MTU, _SET_MTU = 0x8913, 0x8914, 0x8921, 0x8922
_UP, _RUNNING = 0x1, 0x40
_REQUEST = struct.Struct("16si20x")  # struct ifreq, with an int
_FLAGS_REQUEST = struct.Struct("16sH22x")
# Offloads that merge received frames beyond the MTU: their names in `ethtool -k` and for `-K`.
_MERGING = {
    "generic-receive-offload": "gro",
    "large-receive-offload": "lro",
    "rx-gro-hw": "rx-gro-hw",
}

log = logging.getLogger(__name__)


def receive_errors() -> dict[str, int]:
    """For each interface, the frames that its driver dropped: damaged, too long, or no room."""
    rows = (line.rpartition(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return {name.strip(): sum(map(int, counts.split()[2:4])) for name, _, counts in rows}


class Interface:
    """An interface, and the settings to restore. Methods raise OSError once it is deleted."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.index = socket.if_nametoindex(name)
        self.errors_before = 0
        self._was_up = bool(self._flags & _UP)
        self._mtu_before: int | None = None
        self._turned_off: list[str] = []

    def _control(self, request: int, value: int = 0, layout: struct.Struct = _REQUEST) -> int:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
            answer = fcntl.ioctl(handle, request, layout.pack(os.fsencode(self.name), value))
        return int(layout.unpack(answer)[1])

    @property
    def _flags(self) -> int:
        return self._control(_GET_FLAGS, layout=_FLAGS_REQUEST)

    @property
    def has_link(self) -> bool:
        return bool(self._flags & _RUNNING)

    @property
    def mtu(self) -> int:
        return self._control(_GET_MTU)

    def set_mtu(self, mtu: int) -> None:
        before = self.mtu
        self._control(_SET_MTU, mtu)
        self._mtu_before = self._mtu_before or before

    def prepare(self) -> None:
        """Call it after `isolate`: until then, the kernel counts frames that it has no use for."""
        self.errors_before = receive_errors().get(self.name, 0)
        ethtool = find_program("ethtool", "ethtool")
        features = run(ethtool, "-k", self.name).splitlines()
        self._turned_off = [short for name, short in _MERGING.items() if f"{name}: on" in features]
        self._set_offloads("off")
        if not self._was_up:
            self._control(_SET_FLAGS, self._flags | _UP, _FLAGS_REQUEST)

    def restore(self) -> None:
        try:
            if not self._was_up:
                self._control(_SET_FLAGS, self._flags & ~_UP, _FLAGS_REQUEST)
            if self._mtu_before:
                self._control(_SET_MTU, self._mtu_before)
            self._set_offloads("on")
        except (OSError, FanwallError) as error:
            log.warning("cannot put %s back as it was: %s", self.name, error)

    def _set_offloads(self, state: str) -> None:
        if words := [word for offload in self._turned_off for word in (offload, state)]:
            run(find_program("ethtool", "ethtool"), "-K", self.name, *words)
