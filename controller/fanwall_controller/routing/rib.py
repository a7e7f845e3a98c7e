"""A policy's routing table with the learned routes that fit it, and why it refuses the rest."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import islice

from fanwall.errors import FanwallError
from fanwall.policy.model import Interface, Policy
from fanwall.policy.plan_network import MAX_GATEWAYS
from fanwall.policy.problems import quote
from fanwall.policy.routes import Blackhole, Hop, Key, Origin, Route
from fanwall.policy.routing_table import HOLE, Candidates, Fault
from fanwall_controller.routing.gateways import Gateways
from fanwall_controller.routing.kernel_routes import Ways
from fanwall_controller.routing.netlink import Way

_TOO_MANY_ROUTERS = f"the switch has room for {MAX_GATEWAYS} routers; learn routes by fewer"


class _Unfit(Exception):
    """Its text is the cause and the fix."""


class Rib:
    def __init__(
        self,
        policy: Policy,
        room: Mapping[int, int],
        gateways: Gateways,
        twin_at: Callable[[int], Interface | None],
    ) -> None:
        """`room` is the number of prefixes that fit the switch, by IP version."""
        self.policy = policy.with_own_table()
        self.table = self.policy.routing_table
        self.refused: dict[Key, str] = {}
        self.causes: defaultdict[str, dict[Key, None]] = defaultdict(dict)  # what each has refused
        self.hops: Counter[Hop] = Counter(route.hop for route in policy.routes if route.gateway)
        self.withheld: dict[Key, list[Route]] = {}  # learned routes by a router in `_shunned`
        self._shunned: set[Hop] = set()
        self._gateways, self._twin_at = gateways, twin_at
        self._own = policy.routing_table.choices
        self._room = {version: room[version] - len(self._own[version]) for version in room}
        self._vacated: Counter[int] = Counter()  # prefixes that are gone, but still in the switch
        self._is_full = {
            version: f"table routes{version} has room for {max(left, 0):,} learned routes;"
            " filter what the daemon installs, or use a larger switch"
            for version, left in self._room.items()
        }
        self._paths = lru_cache(maxsize=4096)(self._find_paths)
        if not all(map(gateways.take, self.hops)):
            raise FanwallError(
                f"more than {MAX_GATEWAYS} next routers, with those that are in use now;"
                " remove the old ones in one commit and add the new in the next"
            )

    def admit(self, changed: Mapping[Key, Ways]) -> dict[Key, Candidates]:
        """The routes to give the table. A prefix gets all of its routes, or none."""
        admitted = {}
        for key, ways in changed.items():
            if self.refused and (cause := self.refused.pop(key, None)):
                del self.causes[cause][key]
                if not self.causes[cause]:
                    del self.causes[cause]
            self.withheld.pop(key, None)
            before = self.table.learned.get(key, ())
            takes_room = key not in self.table.configured
            try:
                routes = self._routes(key, ways, needs_room=takes_room and not before)
            except _Unfit as unfit:
                routes = ()
                self.refused[key] = str(unfit)
                self.causes[str(unfit)][key] = None
            if takes_room and routes and not before:
                self._room[key[0]] -= 1
            elif takes_room and before and not routes:
                self._vacated[key[0]] += 1
            self._count(routes, 1)
            self._count(before, -1)
            admitted[key] = routes
        return admitted

    def _count(self, routes: Candidates, step: int) -> None:
        for route in routes:
            if isinstance(route, Route) and route.gateway:
                hop = route.hop
                self.hops[hop] += step
                if not self.hops[hop]:
                    del self.hops[hop]

    def _routes(self, key: Key, ways: Ways, *, needs_room: bool) -> Candidates:
        if not ways:
            return ()
        version, network, length = key
        own = self._own[version].around(network, length)
        if own is HOLE:
            raise _Unfit("it is the firewall's own address, or one that is never routed")
        link = own.best[0] if own and own.best and own.best[0].origin is Origin.CONNECTED else None
        found: list[Route | Blackhole] = []
        for way in ways:
            if way.discards:
                found.append(Blackhole(*key, way.metric, way.protocol))
            for interface, gateway in self._paths(version, way):
                if link and link.interface.zone.id != interface.zone.id:
                    name = quote(link.interface.name)
                    raise _Unfit(f"it would lead part of the network of {name} to another zone")
                route = Route(*key, interface, gateway, way.metric, None, way.protocol)
                if self._shunned and route.hop in self._shunned:
                    self.withheld.setdefault(key, []).append(route)
                else:
                    found.append(route)
        if found and needs_room and self._room[version] <= 0:
            raise _Unfit(self._is_full[version])
        for each in found:
            if isinstance(each, Route) and each.gateway and not self._gateways.take(each.hop):
                raise _Unfit(_TOO_MANY_ROUTERS)
        return tuple(found)

    def _find_paths(self, version: int, way: Way) -> list[tuple[Interface, int | None]]:
        if way.obstacle:
            raise _Unfit(way.obstacle)
        paths = []
        for index, gateway in way.hops:
            twin = self._twin_at(index)
            interface = self.policy.interfaces.get(twin.name) if twin else None
            if interface is None or interface.wire_to:
                raise _Unfit("it leaves by a link that is no interface of the policy")
            if version == 4 and interface.address_for(4, gateway) is None:
                raise _Unfit(f"{quote(interface.name)} has no IPv4 address; give it one")
            paths.append((interface, gateway or None))
        return paths

    def shun_failed_uplinks(self) -> set[int]:
        """Returns the addresses of the routers whose learned routes must be admitted again.

        While another router has the default route of one whose probe has failed, that one's
        learned routes are withdrawn too. BGP would take minutes to notice that it is silent.
        """
        before, self._shunned = self._shunned, set()
        for version in self._room if self.table.faults else ():
            ways = [r for r in self.table.candidates((version, 0, 0)) if isinstance(r, Route)]
            failed = {route.hop for route in ways if self.table.fault(route) is Fault.PROBE}
            if any(route.hop not in failed and not self.table.fault(route) for route in ways):
                self._shunned |= failed
        return {gateway for _, _, gateway in before ^ self._shunned}

    def worth_retrying(self) -> list[Key]:
        """Call this once the switch has caught up. Returns refused prefixes that may fit now."""
        keys: list[Key] = []
        for version, cause in self._is_full.items():
            self._room[version] += self._vacated.pop(version, 0)
            keys += islice(self.causes.get(cause, ()), max(self._room[version], 0))
        if self._gateways.has_room:
            keys += self.causes.get(_TOO_MANY_ROUTERS, ())
        return keys
