"""The addresses that a bogon list includes, but that must not be blocked.

A bogon list names the addresses that have no place on the Internet. They include the site's own,
and those that a link needs for DHCP, VRRP, routing protocols and multicast membership.
"""

from collections.abc import Callable, Iterator
from ipaddress import ip_network
from typing import NamedTuple

from fanwall.flows import ADDRESS_BITS, Flow, ip
from fanwall.policy.model import AddressSet, Policy
from fanwall.policy.ranges import Range, Ranges, intersect, merge, subtract


class Scope(NamedTuple):
    version: int
    first: int
    length: int

    def __str__(self) -> str:
        return f"{ip(self.version, self.first)}/{self.length}"

    @property
    def range(self) -> Range:
        return self.first, self.first | (1 << ADDRESS_BITS[self.version] - self.length) - 1

    def holds(self, version: int, address: int) -> bool:
        return version == self.version and self.first <= address <= self.range[1]

    def lies_in(self, run: Range) -> bool:
        return run[0] <= self.first and self.range[1] <= run[1]


def _scopes(*texts: str) -> tuple[Scope, ...]:
    networks = map(ip_network, texts)
    return tuple(Scope(n.version, int(n.network_address), n.prefixlen) for n in networks)


# No router forwards a packet to a link-scope destination, so such a packet is from a neighbour.
LINK_SOURCES = _scopes("0.0.0.0/32", "::/128", "fe80::/10")
LINK_DESTINATIONS = _scopes("224.0.0.0/24", "255.255.255.255/32", "ff02::/16", "fe80::/10")
MULTICAST = _scopes("224.0.0.0/4", "ff00::/8")
PRIVATE = _scopes(
    *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"),
    *("169.254.0.0/16", "198.18.0.0/15", "fc00::/7"),
)


def blocked_address(flow: Flow, listing: Callable[[int, int], Range | None]) -> int | None:
    """The address for which a block list drops the flow, or None. This mirrors the switch's tables.

    `listing(version, address)` gives the narrowest listed range that contains an address.
    """
    version, _, source, destination, _, _ = flow
    for address, scopes in ((source, LINK_SOURCES), (destination, LINK_DESTINATIONS)):
        run = listing(version, address)
        if run and not (
            any(scope.holds(version, address) and scope.lies_in(run) for scope in scopes)
            and any(scope.holds(version, destination) for scope in LINK_DESTINATIONS)
        ):
            return address
    return None


def listed_whole(listed: AddressSet, scopes: tuple[Scope, ...]) -> Iterator[Scope]:
    for scope in scopes:
        if intersect((scope.range,), listed.of(scope.version)) == (scope.range,):
            yield scope


def exemptions(policy: Policy, listed: AddressSet) -> AddressSet:
    """The part of a list file that is not blocked, because that would cut off the site itself.

    It has the site's networks inside any private block that is listed whole, and the site's outside
    addresses, which a feed may list because of one infected host. Narrower private entries apply.
    """
    runs: dict[int, list[Range]] = {4: list(intersect(_outside(policy), listed.v4)), 6: []}
    home = policy.home_networks or AddressSet()
    for block in listed_whole(listed, PRIVATE):
        routed = (route.range for route in policy.routes if route.version == block.version)
        first, last = block.range
        runs[block.version] += (
            run for run in (*routed, *home.of(block.version)) if first <= run[0] and run[1] <= last
        )
    return AddressSet(merge(runs[4]), merge(runs[6]))


def _outside(policy: Policy) -> Ranges:
    uplinks = {route.interface.name for route in policy.routes if route.gateway}
    own = (own for name in uplinks for own in policy.interfaces[name].addresses)
    return merge([*policy.nat_addresses.v4, *((int(a), int(a)) for a in own if a.version == 4)])


def in_force(policy: Policy, listed: AddressSet) -> AddressSet:
    """What a list file blocks under this policy."""
    pairs = zip(listed, exemptions(policy, listed), strict=True)
    return AddressSet(*(subtract(runs, cut) if cut else runs for runs, cut in pairs))
