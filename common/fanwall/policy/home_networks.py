"""The site's own networks, which signatures call $HOME_NET."""

from ipaddress import IPv4Network, IPv6Network

from fanwall.flows import ADDRESS_BITS
from fanwall.policy.model import AddressSet, Policy
from fanwall.policy.ranges import Ranges, merge, prefixes
from fanwall.policy.routing_table import RoutingTable

# Suricata copies the list into every rule that names it, and searches it linearly.
MOST_NETWORKS = 256  # of each IP version
_WIDEST_OWN = {4: 8, 6: 7}  # the prefixes of 10.0.0.0/8 and fc00::/7
_NETWORK: dict[int, type[IPv4Network | IPv6Network]] = {4: IPv4Network, 6: IPv6Network}


def home_networks(policy: Policy) -> list[IPv4Network | IPv6Network]:
    """The networks for $HOME_NET. Empty if the policy neither names nor routes any."""
    own = policy.home_networks or _routed_inside(policy)
    return [
        _NETWORK[version](prefix)
        for version, bits in ADDRESS_BITS.items()
        for prefix in _few_prefixes(own.of(version), bits)
    ]


def _routed_inside(policy: Policy) -> AddressSet:
    outside = {
        route.interface.zone.name
        for route in (*policy.routes, *policy.dhcp_routes)
        if route.length < _WIDEST_OWN[route.version]
    } or {zone for nat in policy.source_nats for zone in nat.selector.to_zones or ()}
    # Pass no interfaces, so that the firewall's own addresses count as part of their networks.
    by_zone = RoutingTable(policy.routes, ()).by_zone
    inside = [reached for zone, reached in by_zone.items() if zone and zone not in outside]
    return AddressSet.from_line(merge(run for reached in inside for run in reached.line()))


def _few_prefixes(ranges: Ranges, bits: int) -> list[tuple[int, int]]:
    """The ranges as prefixes. While there are too many, the longest are widened and merged."""
    while True:
        found = [prefix for first, last in ranges for prefix in prefixes(first, last, bits)]
        if len(found) <= MOST_NETWORKS:
            return found
        mask = (2 << bits - max(length for _, length in found)) - 1
        ranges = merge((first & ~mask, last | mask) for first, last in ranges)
