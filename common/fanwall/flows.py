"""A flow's addresses, protocol and ports, as every part of fanwall holds them."""

from collections.abc import Callable
from functools import partial
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple, TypeVar

from fanwall.headers import CONSTANTS

ADDRESS_BITS = {4: 32, 6: 128}  # by IP version
ICMP, TCP, UDP, ICMP6 = (CONSTANTS[f"PROTOCOL_{name}"] for name in ("ICMP", "TCP", "UDP", "ICMP6"))
DCCP, SCTP, UDP_LITE = (CONSTANTS[f"PROTOCOL_{name}"] for name in ("DCCP", "SCTP", "UDP_LITE"))
WITH_PORTS = frozenset({TCP, UDP, DCCP, SCTP, UDP_LITE})  # protocols that have port numbers

Fields = tuple[int, int, int, int, int, int]  # a Flow, or a plain tuple, which unpacks faster
_Named = TypeVar("_Named", bound=tuple[object, ...])


def ip(version: int, address: int) -> IPv4Address | IPv6Address:
    return IPv4Address(address) if version == 4 else IPv6Address(address)


class Flow(NamedTuple):
    """The five-tuple of a packet, with its IP version.

    For ICMP the source port is the echo id and the destination port is type << 8 | code.
    Other protocols that are not among WITH_PORTS have ports 0.
    """

    version: int
    protocol: int
    source: int
    destination: int
    source_port: int = 0
    destination_port: int = 0

    def to(self, destination: int, port: int) -> "Flow":
        return Flow(self.version, self.protocol, self.source, destination, self.source_port, port)


def maker(kind: type[_Named]) -> Callable[[tuple[object, ...]], _Named]:
    """A constructor for a named tuple that takes a tuple of all fields, and is 3x as fast."""
    return partial(tuple.__new__, kind)


make_flow = maker(Flow)
