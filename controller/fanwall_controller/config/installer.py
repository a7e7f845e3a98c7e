"""Writes a policy as a second generation of entries, and then flips the interfaces over to it."""

import asyncio
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from fanwall.clock import steady
from fanwall.policy.live_classes import inside_range, zoned_forwards
from fanwall.policy.model import Policy
from fanwall.policy.plan import LINK_TABLES, RULE_TABLES, Plan, make_plan
from fanwall.policy.ranges import Ranges, merge, reaching
from fanwall.policy.routes import Answer, range_of
from fanwall.policy.routing_table import Change, RoutingTable
from fanwall.program.entries import Entry
from fanwall_controller.config.prefix_installer import Prefixes, PrefixInstaller, derive
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.p4runtime.meters import read_counter


@dataclass(frozen=True)
class Prepared:
    """A policy whose rules are in the switch, though perhaps not yet in use."""

    plan: Plan
    prefixes: Prefixes
    rule_entries: list[Entry]

    @cached_property
    def forwarded_to(self) -> Ranges:
        return merge(map(inside_range, self.plan.forwards))


def _is_fixed(entry: Entry) -> bool:
    """Whether it is an entry of the rule tables that no route changes."""
    if entry.table == "forwards":
        return ("local", 1) in entry.params
    return entry.table in RULE_TABLES


def _forward_entries(plan: Plan, table: RoutingTable) -> Iterator[Entry]:
    return zoned_forwards(plan.forwards, table, plan.zone_codes)


def _link_entries(plan: Plan) -> list[Entry]:
    return [entry for entry in plan.network_entries if entry.table in LINK_TABLES]


class Installer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._rules = Installed(context.switch, RULE_TABLES)
        self._links = Installed(context.switch, LINK_TABLES)
        self._interfaces = Installed(context.switch, ("interfaces",))
        self.prefixes = PrefixInstaller(context)
        self._in_use: Prepared | None = None
        self._hit_offsets: dict[str, int] = {}

    async def adopt(self) -> None:
        for installed in (self._rules, self._links, self._interfaces):
            await installed.load()
        await self.prefixes.adopt()

    @property
    def is_open(self) -> bool:
        """Whether the switch is forwarding, which it does only once it has interface entries."""
        return bool(self._generations())

    def _generations(self) -> set[int]:
        """The generations that interfaces use. There are two if a flip was interrupted."""
        entries = (entry for entry in self._interfaces.entries if entry.params)
        return {dict(entry.params)["generation"] for entry in entries}

    @property
    def spare(self) -> int:
        """The generation that the next policy gets."""
        return 1 - min(self._generations(), default=1)

    def _entries_of(self, generation: int) -> list[Entry]:
        return [entry for entry in self._rules.entries if ("generation", generation) in entry.match]

    async def _compile(self, policy: Policy, generation: int, drafted: Plan | None) -> Prepared:
        now, picks_up = time.time(), self._context.picks_up(policy, steady())
        configured, table = policy.configured, policy.routing_table
        plan = await asyncio.to_thread(
            make_plan, configured, generation, now, picks_up, drafted=drafted
        )
        entries = [entry for entry in plan.policy_entries if _is_fixed(entry)]
        entries += _forward_entries(plan, table)
        return Prepared(plan, await derive(plan, configured.routing_table, table), entries)

    async def prepare(self, policy: Policy, drafted: Plan | None = None) -> Prepared:
        """Writes the policy's rules into the spare generation, which no packet uses yet."""
        in_use = self._generations()
        if len(in_use) == 2:
            await self._finish_flip(policy)
            in_use = self._generations()
        if self._in_use is None or self._context.policy.configured is policy.configured:
            for generation in in_use:  # the switch may hold this very policy already
                if self._holds(prepared := await self._compile(policy, generation, drafted)):
                    return prepared
        prepared = await self._compile(policy, self.spare, drafted)
        await self._rules.remove(self._entries_of(self.spare))
        await self._rules.put(prepared.rule_entries)
        await self.prefixes.write_classes(prepared.prefixes, self.spare)
        return prepared

    def _holds(self, prepared: Prepared) -> bool:
        entries, generation = prepared.rule_entries, prepared.plan.generation
        return (
            len(entries) == len(self._entries_of(generation))
            and all(map(self._rules.holds, entries))
            and self.prefixes.holds_classes(prepared.prefixes, generation)
        )

    async def _finish_flip(self, policy: Policy) -> None:
        """Ends an interrupted flip, by pointing all interfaces at the generation with `policy`."""
        for generation in (0, 1):
            if self._holds(prepared := await self._compile(policy, generation, None)):
                await self._interfaces.become(prepared.plan.interface_entries)
                return
        await self._interfaces.become(())

    async def reroutes(self, prepared: Prepared) -> bool:
        return not self._links.equals(_link_entries(prepared.plan)) or bool(
            await self.prefixes.route_differences(prepared.prefixes.table)
        )

    async def flip(self, prepared: Prepared, *, reroutes: bool) -> None:
        plan = prepared.plan
        if self._in_use:
            hits, cells = await self.rule_hits(), await self._read_hits(plan)
            self._hit_offsets = {name: hits.get(name, 0) - cells[name] for name in cells}
        self._in_use = prepared
        if reroutes:
            differences = await self.prefixes.route_differences(prepared.prefixes.table)
            await self._links.put(_link_entries(plan))
            await self.prefixes.replace_routes(differences)
            await self._links.become(_link_entries(plan))
        await self._interfaces.become(plan.interface_entries)

    async def tidy(self) -> None:
        """Removes the generation that no interface uses."""
        for generation in {0, 1} - self._generations():
            await self._rules.remove(self._entries_of(generation))
            await self.prefixes.write_classes(None, generation)

    async def follow_zones(self, changes: Collection[Change]) -> None:
        """Has the policy in use judge these prefixes by the zones that they are now routed to."""
        assert self._in_use
        plan, prefixes = self._in_use.plan, self._in_use.prefixes
        await self.prefixes.follow_zones(prefixes, plan.generation, changes)
        moved = (key for key, old, new in changes if old != new and key[0] == 4)
        targets = self._in_use.forwarded_to
        if targets and any(reaching(targets, *range_of(key)) for key in moved):
            kept = (entry for entry in self._rules.entries if _is_fixed(entry))
            await self._rules.become([*kept, *_forward_entries(plan, prefixes.table)])

    async def probe_answers(self) -> dict[Answer, int]:
        """The answers that the switch has seen to each probe, since some time in the past."""
        places = self._in_use.plan.probe_counters if self._in_use else {}
        cells = await read_counter(self._context.switch, "rule_hits", places.values())
        return {answer: cells[index] for answer, index in places.items()}

    async def rule_hits(self) -> dict[str, int]:
        """First packets, by rule. A rule that keeps its name keeps its count."""
        offsets = self._hit_offsets
        cells = await self._read_hits(self._in_use.plan) if self._in_use else {}
        return {name: count + offsets.get(name, 0) for name, count in cells.items()}

    async def _read_hits(self, plan: Plan) -> dict[str, int]:
        cells = await read_counter(self._context.switch, "rule_hits", set(plan.counters.values()))
        return {name: cells[index] for name, index in plan.counters.items()}
