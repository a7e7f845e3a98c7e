"""The choice among routes: the longest prefix, and then the lowest metric that is not withdrawn."""

from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from functools import cached_property
from ipaddress import ip_network
from itertools import pairwise, takewhile
from operator import attrgetter, itemgetter
from typing import NamedTuple

from fanwall.flows import ADDRESS_BITS, maker
from fanwall.policy.address_sets import UNROUTABLE, AddressSet
from fanwall.policy.interfaces import Interface
from fanwall.policy.prefix_map import PrefixMap
from fanwall.policy.ranges import Prefix, Range, Ranges, merge, prefixes
from fanwall.policy.routes import Blackhole, Key, Origin, Route, Watched

Candidates = tuple[Route | Blackhole, ...]

_WATCHED = (Origin.STATIC, Origin.DHCP)


class Fault(IntEnum):
    """Why a route is withdrawn. The lower leaves more hope that it works after all."""

    PROBE = 1
    LINK = 2


class Choice(NamedTuple):
    """What the routes to one prefix come to."""

    best: tuple[Route, ...]  # they share the sessions
    live: tuple[Route, ...] = ()  # the best, and then those that stand by
    withdrawn: tuple[Route, ...] = ()
    is_final: bool = False  # no shorter prefix applies, whatever becomes of these routes

    @property
    def decides(self) -> bool:
        """False if all its routes are withdrawn, so that a shorter prefix applies."""
        return bool(self.best) or self.is_final


HOLE = Choice((), is_final=True)  # for our own addresses, multicast and the like


class Change(NamedTuple):
    key: Key
    old_zone: int  # its id, or 0 for none
    new_zone: int


_make_choice, _make_change = maker(Choice), maker(Change)


class RoutingTable:
    """A policy's routes, at first all live. A controller changes it with `update`."""

    def __init__(
        self,
        routes: Iterable[Route],
        interfaces: Iterable[Interface],
        blackholes: Iterable[Blackhole] = (),
        added_addresses: Iterable[tuple[int, int]] = (),
    ) -> None:
        self.configured: dict[Key, Candidates] = {}
        self.learned: dict[Key, Candidates] = {}
        self.faults: Mapping[Watched, Fault] = {}
        self.choices = {version: PrefixMap[Choice](bits) for version, bits in ADDRESS_BITS.items()}
        self._dead: set[Key] = set()  # the prefixes whose routes are all withdrawn
        given: Candidates = (*routes, *blackholes)
        for each in given:
            self.configured[each.key] = (*self.configured.get(each.key, ()), each)
        self.holes = set(_holes(interfaces))
        self.holes |= {(version, own, ADDRESS_BITS[version]) for version, own in added_addresses}
        for key in (*self.configured, *self.holes):
            self.choices[key[0]].put(key[1:], self._choose(key))

    def find(self, version: int, address: int) -> Route | None:
        """The route that the switch's own table has for the address."""
        for host_bits, networks in self.choices[version].search:
            if choice := networks.get(address >> host_bits):
                if best := choice[0]:
                    return best[0]
                if choice.is_final:
                    break
        return None

    def best(self, version: int, address: int) -> tuple[Route, ...]:
        """The equal routes that share the sessions to the address. `find` gives the first."""
        for host_bits, networks in self.choices[version].search:
            if (choice := networks.get(address >> host_bits)) and (choice[0] or choice.is_final):
                return choice[0]
        return ()

    def live(self, version: int, address: int) -> list[Route]:
        """Every route that could carry a packet to the address now, from the best to the worst."""
        return [route for choice in self._covering(version, address) for route in choice.live]

    def standing(self, version: int, address: int) -> list[Route]:
        """As `live`, followed by the routes that are withdrawn."""
        choices = list(self._covering(version, address))
        routes = [route for choice in choices for route in choice.live]
        return routes + [route for choice in choices for route in choice.withdrawn]

    def ranked(self, version: int, address: int) -> list[Route]:
        """As `standing`, but in the order that they would have if none were withdrawn."""
        return sorted(self.standing(version, address), key=lambda r: (-r.length, r.metric))

    def is_blackholed(self, version: int, address: int) -> bool:
        deciding = next((each for each in self._covering(version, address) if each.decides), HOLE)
        return deciding is not HOLE and not deciding.best

    def zone_of(self, key: Key) -> int:
        """The id of the zone that a prefix is routed to, longer prefixes apart; 0 if none."""
        version, network, length = key
        least = ADDRESS_BITS[version] - length
        for host_bits, networks in self.choices[version].search:
            if host_bits >= least and (choice := networks.get(network >> host_bits)):
                if best := choice[0]:
                    return best[0].interface.zone.id
                if choice.is_final:
                    break
        return 0

    def edges(self, version: int, first: int, last: int) -> list[int]:
        """In order, the addresses of a range at which another prefix may start to apply."""
        bits, found = ADDRESS_BITS[version], {first}
        for block in prefixes(first, last, bits):
            for network, length in (block, *self.choices[version].inside(block)):
                found |= {network, network + (1 << bits - length)}
        return sorted(found - {last + 1})

    def _covering(self, version: int, address: int) -> Iterator[Choice]:
        for host_bits, networks in self.choices[version].search:
            if choice := networks.get(address >> host_bits):
                yield choice
                if choice.is_final:
                    return

    def update(
        self, learned: Mapping[Key, Candidates], faults: Mapping[Watched, Fault] | None = None
    ) -> list[Change]:
        """Replaces the learned routes to some prefixes, and the faults if they are given."""
        for key, candidates in learned.items():
            if candidates:
                self.learned[key] = candidates
            else:
                self.learned.pop(key, None)
        keys = [*learned, *self._dead]
        if faults is not None and faults != self.faults:
            changed = {watched for watched, _ in faults.items() ^ self.faults.items()}
            self.faults = dict(faults)
            keys += (
                key
                for key, candidates in self.configured.items()
                if any(isinstance(each, Route) and each.watched in changed for each in candidates)
            )
        chosen = {
            key: (choice, self.zone_of(key))
            for key in keys
            if (choice := self._choose(key)) != self.choices[key[0]].get(key[1:])
        }
        for key, (choice, _) in chosen.items():
            self.choices[key[0]].put(key[1:], choice)
        for cached in ("entries", "by_zone"):
            vars(self).pop(cached, None)
        return [_make_change((key, zone, self.zone_of(key))) for key, (_, zone) in chosen.items()]

    def candidates(self, key: Key) -> Candidates:
        """The routes to a prefix, by metric. Among equals, the policy's come first."""
        found = self.configured.get(key, ()) + self.learned.get(key, ())
        return found if len(found) < 2 else tuple(sorted(found, key=attrgetter("metric")))

    def fault(self, route: Route | Blackhole) -> Fault | None:
        # An interface's own network must never fall to a default route, and a learned route is
        # for its daemon to withdraw.
        if not self.faults or isinstance(route, Blackhole) or route.origin not in _WATCHED:
            return None
        return self.faults.get(route.watched)

    def _choose(self, key: Key) -> Choice | None:
        self._dead.discard(key)
        if key in self.holes:
            return HOLE
        candidates = self.candidates(key)
        if not candidates:
            return None
        only = candidates[0]
        if len(candidates) == 1 and isinstance(only, Route) and not self.fault(only):
            alone = (only,)
            return _make_choice((alone, alone, (), False))
        reachable = takewhile(lambda each: isinstance(each, Route), candidates)
        routes = [each for each in reachable if isinstance(each, Route)]
        is_final = len(routes) < len(candidates)
        live = tuple(route for route in routes if not self.fault(route))
        withdrawn = tuple(route for route in routes if self.fault(route))
        if live or is_final:
            return Choice(_equals_of_first(live), live, withdrawn, is_final)
        self._dead.add(key)
        hopeful = min(withdrawn, key=lambda route: self.fault(route) or 0)
        if self._gives_way(hopeful):
            return Choice((), (), withdrawn)
        # Nothing else would carry the traffic, and it may be only the probe's target that died.
        return Choice((hopeful,), (hopeful,), tuple(r for r in withdrawn if r is not hopeful))

    def _gives_way(self, route: Route) -> bool:
        """Whether a shorter prefix takes over from a prefix's last route, which is withdrawn.

        One in another zone does so only from a route with a probe. Otherwise a link's flap would
        end the route's sessions, and send traffic for the inside to the default route.
        """
        bits = ADDRESS_BITS[route.version]
        for length in reversed(range(route.length)):
            key = route.version, route.network >> bits - length << bits - length, length
            for other in self.candidates(key):
                if isinstance(other, Blackhole):
                    return False
                if not self.fault(other):
                    return bool(route.probe) or other.interface.zone == route.interface.zone
        return False

    @cached_property
    def entries(self) -> Mapping[int, Mapping[Prefix, Route | None]]:
        """By IP version, the route of each prefix. Holes and blackholes have None."""
        return {
            version: {
                prefix: choice.best[0] if choice.best else None
                for prefix, choice in choices.items()
                if choice.decides
            }
            for version, choices in self.choices.items()
        }

    def reached(self, zone: str | None, version: int) -> Ranges:
        return self.by_zone[zone].of(version) if zone in self.by_zone else ()

    @cached_property
    def by_zone(self) -> Mapping[str | None, AddressSet]:
        """The addresses that are routed to each zone. Under None are those routed nowhere."""
        runs: dict[str | None, dict[int, list[Range]]] = {}
        for version, bits in ADDRESS_BITS.items():
            pieces = _flatten(self.entries[version], bits)
            edges = pairwise([*pieces, 1 << bits])
            for (first, end), route in zip(edges, pieces.values(), strict=True):
                zone = route.interface.zone.name if route else None
                runs.setdefault(zone, {4: [], 6: []})[version].append((first, end - 1))
        return {zone: AddressSet(merge(by[4]), merge(by[6])) for zone, by in runs.items()}


def _equals_of_first(routes: tuple[Route, ...]) -> tuple[Route, ...]:
    """The routes that share sessions with the first. A prefix is in one zone at a time."""

    def rank(route: Route) -> object:
        return route.metric, route.is_learned, route.interface.zone.id

    return tuple(route for route in routes if rank(route) == rank(routes[0]))


def _holes(interfaces: Iterable[Interface]) -> Iterator[Key]:
    holes = list(UNROUTABLE)
    for own in (own for interface in interfaces for own in interface.addresses):
        holes.append(ip_network(own.ip))
        if own.version == 4 and own.network.prefixlen < 31:
            holes.append(ip_network(own.network.broadcast_address))
    return ((hole.version, int(hole.network_address), hole.prefixlen) for hole in holes)


def _flatten(entries: Mapping[Prefix, Route | None], bits: int) -> dict[int, Route | None]:
    """Flattens prefixes into ranges. Returns where each range starts, and its route."""
    changes: dict[int, Route | None] = {0: None}
    around: list[tuple[int, Route | None]] = [(1 << bits, None)]  # the enclosing prefixes' ends

    def leave_before(address: int) -> None:
        while len(around) > 1 and around[-1][0] <= address:
            end, _ = around.pop()
            changes[end] = around[-1][1]

    for (network, length), route in sorted(entries.items(), key=itemgetter(0)):
        leave_before(network)
        around.append((network + (1 << bits - length), route))
        changes[network] = route
    leave_before((1 << bits) - 1)
    return changes
