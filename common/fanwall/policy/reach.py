"""Which addresses a policy's routes could ever send to each zone, or to the firewall itself.

A check of a file must hold whatever happens later: a standby route takes over, DHCP grants a lease,
or a routing daemon learns a route.
"""

from collections.abc import Iterator

from fanwall.flows import ADDRESS_BITS, TCP
from fanwall.policy.address_sets import UNROUTABLE, AddressSet
from fanwall.policy.leases import awaits_lease, with_example_leases
from fanwall.policy.model import ANY_ADDRESS, Policy, Selector, service_key
from fanwall.policy.own_stack import LINK_LOCAL, stack_addresses
from fanwall.policy.ranges import Range, Ranges, contains, intersect, merge, size, subtract
from fanwall.policy.routes import Origin, Route
from fanwall.policy.routing_table import RoutingTable
from fanwall.policy.values import PROTOCOLS

_PEERING = service_key(TCP, 179), service_key(PROTOCOLS["ospf"], 0)
_VRRP = (service_key(PROTOCOLS["vrrp"], 0),)
_LINK_SOURCES = AddressSet(((0, 0),), ((0, 0), LINK_LOCAL))


class Reach:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.routes = (*policy.routes, *_leased_routes(policy))
        # As it is with every route live. The policy's own table may be a running controller's.
        self.table = RoutingTable(self.routes, policy.interfaces.values(), policy.blackholes)
        self.stack = stack_addresses(policy)
        self.peering_zones = frozenset(_zones_that_speak(policy, _PEERING))
        self._has_vrrp = any(_zones_that_speak(policy, _VRRP))
        self._leased_zones = {
            each.zone.name for each in policy.interfaces.values() if each.is_dhcp_client
        }
        self.remote = {version: self._beyond_our_networks(version) for version in ADDRESS_BITS}
        runs = {
            (zone, version): list(self.table.reached(zone, version))
            for zone in policy.zones
            for version in ADDRESS_BITS
        }
        for zone, version, addresses in self._later():
            runs[zone, version] += addresses
        self._reached = {key: merge(found) for key, found in runs.items()}

    def zone(self, name: str, version: int) -> Ranges:
        return self._reached[name, version]

    def own(self, selector: Selector, version: int) -> Ranges:
        """The stack's addresses. A rule that names it may name one that DHCP or VRRP brings."""
        if selector.to_self and self._has_vrrp:
            return ANY_ADDRESS.of(version)
        if selector.to_self and version == 4 and self._leased_zones:
            return merge(self.stack.v4 + self.remote[4])
        return self.stack.of(version)

    def link_sources(self, selector: Selector, version: int) -> Ranges:
        """The sources that the stack hears although no route leads back to them."""
        return _LINK_SOURCES.of(version) if selector.to_self else ()

    def _beyond_our_networks(self, version: int) -> Ranges:
        taken: list[Range] = [
            route.range
            for route in self.routes
            if route.version == version and route.origin == Origin.CONNECTED
        ]
        taken += (
            (int(hole.network_address), int(hole.broadcast_address))
            for hole in UNROUTABLE
            if hole.version == version
        )
        return subtract(ANY_ADDRESS.of(version), merge(taken))

    def _later(self) -> Iterator[tuple[str, int, Ranges]]:
        """What each zone may get besides what it has with every route live."""
        for zone in self.peering_zones:
            yield from ((zone, version, remote) for version, remote in self.remote.items())
        for zone in self._leased_zones:  # the lease's network, which no other route names
            yield zone, 4, intersect(self.remote[4], self.table.reached(None, 4))
        for choice in (each for by in self.table.choices.values() for _, each in by.items()):
            if not choice.best or choice.best[0].origin == Origin.CONNECTED:
                continue
            best, key = choice.best[0], choice.best[0].key
            heirs = {route.interface.zone.name for route in self._heirs(choice.live)}
            for zone in heirs - {best.interface.zone.name}:
                held = self.table.reached(best.interface.zone.name, key[0])
                yield zone, key[0], intersect((best.range,), intersect(held, self.remote[key[0]]))

    def _heirs(self, routes: tuple[Route, ...]) -> Iterator[Route]:
        """The routes that may take over a prefix. Shorter ones do if a probe or a lease fails."""
        yield from routes
        if any(route.probe or route.interface.is_dhcp_client for route in routes):
            version, network, length = routes[0].key
            for shorter in range(length):
                spare = ADDRESS_BITS[version] - shorter
                if choice := self.table.choices[version].get((network >> spare << spare, shorter)):
                    yield from choice.live


def _leased_routes(policy: Policy) -> Iterator[Route]:
    """The routes that leases will bring, but for those to their own, still unknown, networks."""
    waiting = {each.id for each in policy.interfaces.values() if awaits_lease(each)}
    for route in with_example_leases(policy).routes if waiting else ():
        if (
            route.interface.id in waiting
            and route.version == 4
            and route.origin != Origin.CONNECTED
        ):
            yield route


def _zones_that_speak(policy: Policy, keys: tuple[int, ...]) -> Iterator[str]:
    """The zones from which a rule lets one of these services, by name, in to the stack."""
    for rule in policy.rules:
        selector = rule.selector
        if selector.to_self and rule.action.permits and names_one_of(selector.services, keys):
            for each in policy.interfaces.values():
                zone = each.zone.name
                if not each.wire_to and zone in (selector.from_zones or (zone,)):
                    yield zone


def names_one_of(services: Ranges, keys: tuple[int, ...]) -> bool:
    """Whether a list names such a service, and does not just include it in `any` or all of TCP."""
    protocols = size(services) >> 16
    return protocols < 16 and any(
        contains(services, key) and not (key & 0xFFFF and contains(services, key | 0xFFFF))
        for key in keys
    )
