"""Zones and interfaces, as frozen values."""

from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import IPv4Interface, IPv6Interface
from typing import NamedTuple

from fanwall.flows import ADDRESS_BITS
from fanwall.packets.discovery import link_local
from fanwall.policy.ranges import Ranges


@dataclass(frozen=True)
class Limits:
    """A zone's session limits. None means a default share of the firewall's capacity."""

    new_sessions: int | None = None  # per second
    sessions: int | None = None
    new_sessions_per_source: int | None = None
    sessions_per_source: int | None = None

    def within(self, rate: int, capacity: int, zones: int) -> "Quota":
        """Fill in the defaults, for a controller that opens `rate` sessions a second.

        By default a zone may take three quarters of the total, and a source half of its zone's.
        """
        quarters = 3 if zones > 1 else 4
        new_sessions = self.new_sessions or max(rate * quarters // 4, 1)
        sessions = self.sessions or max(capacity * quarters // 4, 1)
        return Quota(
            new_sessions,
            sessions,
            self.new_sessions_per_source or max(new_sessions // 2, 1),
            self.sessions_per_source or max(sessions // 2, 1),
        )


class Quota(NamedTuple):
    new_sessions: int
    sessions: int
    new_sessions_per_source: int
    sessions_per_source: int


@dataclass(frozen=True)
class Zone:
    name: str
    id: int  # 1..63
    limits: Limits = Limits()
    check_source: bool = True  # drop sources that don't route back by this zone; never on a wire


SELF = Zone("self", 0)  # the firewall's own stack. A policy may have a zone of that name too


@dataclass(frozen=True)
class DhcpServer:
    ranges: Ranges  # IPv4
    dns: tuple[int, ...] = ()
    lease: float = 43_200  # seconds
    domain: str | None = None
    ntp: tuple[int, ...] = ()
    fixed: tuple[tuple[int, int], ...] = ()  # each MAC address that always gets one IPv4 address


@dataclass(frozen=True)
class DhcpRelay:
    servers: tuple[int, ...]  # IPv4


@dataclass(frozen=True)
class Interface:
    name: str
    id: int  # 1..255
    port: int
    zone: Zone
    addresses: tuple[IPv4Interface | IPv6Interface, ...]
    mac: int
    vlan: int | None  # None: untagged, or on a wire any tag
    mtu: int
    wire_to: str | None  # the interface at the wire's other end; set on both
    line: int = field(default=0, compare=False)
    dhcp: DhcpServer | DhcpRelay | None = None
    router_advertisements: bool = False
    advertised_dns: tuple[int, ...] = ()  # IPv6 resolvers, for router advertisements
    is_dhcp_client: bool = False  # `addresses` then has its IPv4 address only during a lease
    shared_link_local: int | None = None  # in a pair, where hosts must see one IPv6 router
    peer_mac: int | None = None  # the other member's; unknown on a DHCP uplink

    @property
    def link_local(self) -> int:
        return self.shared_link_local or link_local(self.mac)

    def address_for(self, version: int, peer: int) -> int | None:
        """Our address on the peer's network, or else our first of that IP version."""
        candidates = self._networks[version]
        for address, mask in candidates:
            if (address ^ peer) & mask == 0:
                return address
        return candidates[0][0] if candidates else None

    @cached_property
    def _networks(self) -> dict[int, list[tuple[int, int]]]:
        return {
            version: [
                (int(own), int(own.netmask)) for own in self.addresses if own.version == version
            ]
            for version in ADDRESS_BITS
        }
