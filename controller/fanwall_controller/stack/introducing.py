"""Tells Linux a sender's MAC address before it gets a packet that it may answer.

An answer to a forged address would otherwise wait 3 s for ARP or ND. It is charged meanwhile to an
ICMP socket that all namespaces share, so 200 of them can stop the whole machine's ICMP.
"""

import socket
import struct
import time

from fanwall.flows import ADDRESS_BITS

# Packed by hand, as this runs for a packet and must not wait for the event loop.
_HEADER = struct.Struct("IHH8x")  # length, type, flags
_NEIGHBOUR = struct.Struct("B3xiH2x")  # family, link, state
_RTM_NEWNEIGH, _RTM_GETNEIGH = 28, 30
_REQUEST, _CREATE_OR_REPLACE = 0x1, 0x500
_NDA_DST, _NDA_LLADDR = 1, 2
_STALE = 0x04
_LASTING = 0x02 | _STALE | 0x08 | 0x40 | 0x80  # with REACHABLE, DELAY, NOARP and PERMANENT
_TRUSTED_SECONDS = 2  # an entry in a lasting state is usable for at least 3 s more


class Introducer:
    def __init__(self, netlink: socket.socket) -> None:
        self._netlink = netlink
        netlink.setblocking(False)
        self._introduced: set[tuple[int, int]] = set()
        self._until = 0.0

    def introduce(self, link: int, version: int, address: int, mac: bytes) -> None:
        """Leaves an entry alone if Linux has a good one."""
        if (now := time.monotonic()) > self._until:
            self._introduced.clear()
            self._until = now + _TRUSTED_SECONDS
        if (link, address) in self._introduced:
            return
        self._introduced.add((link, address))
        family = socket.AF_INET if version == 4 else socket.AF_INET6
        key = _attribute(_NDA_DST, address.to_bytes(ADDRESS_BITS[version] // 8))
        found = self._ask(_RTM_GETNEIGH, 0, _NEIGHBOUR.pack(family, link, 0) + key)
        is_known = found and _HEADER.unpack_from(found)[1] == _RTM_NEWNEIGH
        if not (is_known and _NEIGHBOUR.unpack_from(found, _HEADER.size)[2] & _LASTING):
            entry = _NEIGHBOUR.pack(family, link, _STALE) + key + _attribute(_NDA_LLADDR, mac)
            self._ask(_RTM_NEWNEIGH, _CREATE_OR_REPLACE, entry)

    def _ask(self, kind: int, flags: int, body: bytes) -> bytes:
        """Linux has queued its answer, if it has one, by the time that `send` returns."""
        try:
            self._netlink.send(
                _HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags) + body
            )
            return self._netlink.recv(4096)
        except OSError:
            return b""


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)
