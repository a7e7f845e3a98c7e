"""A block list as the networks, and the table entries, that the switch holds."""

from collections.abc import Collection, Iterator

from fanwall.flows import ADDRESS_BITS
from fanwall.policy.bogons import LINK_DESTINATIONS, LINK_SOURCES
from fanwall.policy.model import AddressSet
from fanwall.policy.ranges import Ranges, merge, prefixes

Network = tuple[int, int, int]  # IP version, first address, prefix length

SIDES = {"blocked_sources": "block_source", "blocked_destinations": "block_destination"}
# The action for one of these depends on the rest of the list, so link_actions() chooses it.
LINK_SCOPES: frozenset[Network] = frozenset((*LINK_SOURCES, *LINK_DESTINATIONS))

LinkActions = dict[tuple[str, Network], str]  # the action, by table and network


def networks_of(addresses: AddressSet) -> Iterator[Network]:
    for version, bits in ADDRESS_BITS.items():
        for first, last in addresses.of(version):
            if first == last:
                yield version, first, bits
                continue
            for address, length in prefixes(first, last, bits):
                yield version, address, length


def addresses_of(networks: Collection[Network]) -> AddressSet:
    def ranges(version: int) -> Ranges:
        return merge(
            (address, address | (1 << ADDRESS_BITS[version] - length) - 1)
            for each_version, address, length in networks
            if each_version == version
        )

    return AddressSet(ranges(4), ranges(6))


def _is_listed(scope: Network, networks: Collection[Network]) -> bool:
    """Whether the list has this network, or a wider one that contains it."""
    version, first, length = scope
    shifts = ((n, ADDRESS_BITS[version] - n) for n in range(length + 1))
    return any((version, first >> shift << shift, n) in networks for n, shift in shifts)


def link_actions(networks: Collection[Network]) -> LinkActions:
    """The entries that keep link-local traffic, such as DHCP, working under a bogon list."""
    actions = {
        (side, scope): action
        for side, action in SIDES.items()
        for scope in LINK_SCOPES
        if scope in networks
    }
    confined = [scope for scope in LINK_SOURCES if _is_listed(scope, networks)]
    actions |= {("blocked_sources", scope): "link_source" for scope in confined}
    for scope in LINK_DESTINATIONS:
        if _is_listed(scope, networks) or any(each.version == scope.version for each in confined):
            actions["blocked_destinations", scope] = "link_destination"
    return actions


def link_entries(networks: Collection[Network], version: int) -> int:
    """The entries that link_actions() adds beyond the list's own, in the fuller of two tables."""
    added = [side for side, n in link_actions(networks) if n[0] == version and n not in networks]
    return max(map(added.count, SIDES))
