"""Routes, as frozen values."""

from dataclasses import dataclass, field
from enum import StrEnum

from fanwall.flows import ADDRESS_BITS, ip
from fanwall.policy.interfaces import Interface
from fanwall.policy.ranges import Range

Key = tuple[int, int, int]  # a prefix: IP version, network and length
Hop = tuple[int, int, int]  # interface id, IP version, and the gateway or 0
Watched = tuple[Hop, int | None]  # with a probe's target. Routes that share it fail together
Answer = tuple[int, int, int]  # to a probe: its IP version, source and destination


def prefix_text(key: Key) -> str:
    return f"{ip(key[0], key[1])}/{key[2]}"


def range_of(key: Key) -> Range:
    version, network, length = key
    return network, network | (1 << ADDRESS_BITS[version] - length) - 1


class Origin(StrEnum):
    """Where a policy's route comes from. A learned route has its protocol's name instead."""

    CONNECTED = "connected"
    STATIC = "static"
    DHCP = "dhcp"


@dataclass(frozen=True, slots=True)
class _Target:
    version: int
    network: int
    length: int

    @property
    def key(self) -> Key:
        return self.version, self.network, self.length

    @property
    def range(self) -> Range:
        return range_of(self.key)


@dataclass(frozen=True, slots=True)
class Route(_Target):
    interface: Interface
    gateway: int | None  # None: the destination is on the link
    metric: int = 0
    probe: int | None = None  # an address that must answer pings sent by this route's next hop
    origin: str = Origin.STATIC
    line: int = field(default=0, compare=False)

    @property
    def hop(self) -> Hop:
        return self.interface.id, self.version, self.gateway or 0

    @property
    def watched(self) -> Watched:
        return self.hop, self.probe

    @property
    def probe_source(self) -> int:
        """Our address that the probe is sent from."""
        assert self.gateway and self.probe
        is_link_local = self.version == 6 and ip(6, self.gateway).is_link_local
        peer = self.probe if is_link_local else self.gateway
        return self.interface.address_for(self.version, peer) or 0

    @property
    def probe_answer(self) -> Answer:
        assert self.probe
        return self.version, self.probe, self.probe_source

    @property
    def is_learned(self) -> bool:
        return not isinstance(self.origin, Origin)


@dataclass(frozen=True, slots=True)
class Blackhole(_Target):
    metric: int = 0
    origin: str = Origin.STATIC
    line: int = field(default=0, compare=False)
