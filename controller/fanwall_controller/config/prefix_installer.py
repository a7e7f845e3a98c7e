"""Writes the tables that follow the routes: the routes themselves, and the address classes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from fanwall.flows import ADDRESS_BITS
from fanwall.policy.live_classes import CLASS_TABLES, LiveClasses, Stage
from fanwall.policy.plan import Plan
from fanwall.policy.plan_network import NO_ROUTE, route_call
from fanwall.policy.ranges import Prefix
from fanwall.policy.routes import Key
from fanwall.policy.routing_table import Change, RoutingTable
from fanwall.program.entries import Call
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.installed_prefixes import InstalledPrefixes, load_prefixes
from fanwall_controller.quantum import EqualShare

_QUANTUM = 256
_Writes = dict[Prefix, Call | None]


class Prefixes(NamedTuple):
    """What a policy and its live routes want in the switch."""

    table: RoutingTable
    classes: Mapping[str, LiveClasses]


async def _follow(
    classes: LiveClasses, moved: Iterable[Prefix], table: RoutingTable
) -> list[_Writes]:
    stages: list[_Writes] = [{} for _ in Stage]
    share = EqualShare()
    for number, write in enumerate(classes.follow(moved, table), 1):
        if write:
            stages[write[0]][write[1]] = write[2]
        if number % _QUANTUM == 0:
            await share.yield_if_due()
    return stages


async def derive(plan: Plan, planned: RoutingTable, table: RoutingTable) -> Prefixes:
    """`planned` is the table that the plan was made from."""
    moved: dict[int, list[Prefix]] = {version: [] for version in ADDRESS_BITS}
    share = EqualShare()
    for number, key in enumerate([*table.learned, *(table.configured if table.faults else ())], 1):
        if table.zone_of(key) != planned.zone_of(key):
            moved[key[0]].append(key[1:])
        if number % _QUANTUM == 0:
            await share.yield_if_due()
    classes = {}
    for name in CLASS_TABLES:
        each = classes[name] = LiveClasses(name, plan.policy_entries, plan.zone_codes)
        await _follow(each, moved[each.version], table)
    return Prefixes(table, classes)


class PrefixInstaller:
    def __init__(self, context: Context) -> None:
        self._context = context
        switch = context.switch
        self._routes = {v: InstalledPrefixes(switch, f"routes{v}") for v in ADDRESS_BITS}
        self._classes = {
            name: [InstalledPrefixes(switch, name, generation) for generation in (0, 1)]
            for name in CLASS_TABLES
        }

    async def adopt(self) -> None:
        for version, routes in self._routes.items():
            await load_prefixes(self._context.switch, f"routes{version}", routes)
        for name, generations in self._classes.items():
            await load_prefixes(self._context.switch, name, *generations)

    def gateway_versions(self) -> dict[int, int]:
        """The IP version of each gateway id that a route entry has."""
        return {
            dict(params).get("gateway", 0): version
            for version, routes in self._routes.items()
            for _, params in set(routes.entries.values())
        }

    def has_route(self, key: Key) -> bool:
        return key[1:] in self._routes[key[0]].entries

    def holds_classes(self, wanted: Prefixes, generation: int) -> bool:
        return all(
            self._classes[name][generation].entries == dict(classes.entries.items())
            for name, classes in wanted.classes.items()
        )

    async def write_classes(self, wanted: Prefixes | None, generation: int) -> None:
        """Fills or empties a generation that no packet uses."""
        for name, generations in self._classes.items():
            installed = generations[generation]
            await installed.put((prefix, None) for prefix in list(installed.entries))
            if wanted:
                await installed.put(wanted.classes[name].entries.items())

    async def follow_zones(
        self, live: Prefixes, generation: int, changes: Collection[Change]
    ) -> None:
        for name, classes in live.classes.items():
            moved = classes.moved(changes, live.table)
            for writes in await _follow(classes, moved, live.table) if moved else ():
                await self._classes[name][generation].put(writes.items())

    async def route_differences(self, table: RoutingTable) -> dict[int, _Writes]:
        differences, share, gateways = {}, EqualShare(), self._context.gateways
        for version, choices in table.choices.items():
            wanted = {}
            for number, (prefix, choice) in enumerate(choices.items(), 1):
                if call := route_call(choice, gateways):
                    wanted[prefix] = call
                if number % _QUANTUM == 0:
                    await share.yield_if_due()
            if writes := self._routes[version].differences(wanted):
                differences[version] = writes
        return differences

    async def replace_routes(self, differences: Mapping[int, _Writes]) -> None:
        """Adds before it removes, if the table has room for both."""
        for version, writes in differences.items():
            routes = self._routes[version]
            new = sum(prefix not in routes.entries for prefix in writes)
            size = self._context.switch.pipeline.size(f"routes{version}")
            for adds in (True, False) if len(routes.entries) + new <= size else (False, True):
                await routes.put(each for each in writes.items() if bool(each[1]) == adds)

    def _wanted(self, keys: Iterable[Key]) -> list[tuple[Key, Call | None]]:
        choices, gateways = self._context.policy.routing_table.choices, self._context.gateways
        return [(key, route_call(choices[key[0]].get(key[1:]), gateways)) for key in keys]

    async def _put(self, writes: Collection[tuple[Key, Call | None]]) -> None:
        for version, routes in self._routes.items():
            await routes.put((key[1:], call) for key, call in writes if key[0] == version)

    async def write_routes(self, keys: Iterable[Key], closed: Iterable[Key]) -> None:
        """Writes the routes of prefixes that stay in their zone, and leaves others with none."""
        wanted = self._wanted(keys)
        await self._put([each for each in wanted if each[1]])
        await self._put([(key, NO_ROUTE) for key in closed])
        await self._put([each for each in wanted if not each[1]])

    async def open_routes(self, keys: Iterable[Key]) -> None:
        """Writes routes into new zones, the longest first, so none takes another's packets."""
        by_length, gone = defaultdict(list), []
        for key in keys:
            by_length[key[2]].append(key)
        for _, equals in sorted(by_length.items(), reverse=True):
            for start in range(0, len(equals), 8 * _QUANTUM):
                wanted = self._wanted(equals[start : start + 8 * _QUANTUM])
                gone += [each for each in wanted if not each[1]]
                await self._put([each for each in wanted if each[1]])
        await self._put(gone)
