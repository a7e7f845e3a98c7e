"""Writes a policy as a second generation of entries, and then flips the interfaces over to it."""

import asyncio
import time

from fanwall.clock import steady
from fanwall.policy.model import Policy
from fanwall.policy.plan import NETWORK_TABLES, POLICY_TABLES, Plan, make_plan
from fanwall.program.entries import Entry
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.p4runtime.meters import read_counter
from fanwall_controller.slow_path.neighbours import Hop, Neighbours


class Installer:
    def __init__(self, context: Context, neighbours: Neighbours) -> None:
        self._context = context
        self._neighbours = neighbours
        self._rules = Installed(context.switch, POLICY_TABLES)
        self._network = Installed(context.switch, NETWORK_TABLES)
        self._interfaces = Installed(context.switch, ("interfaces",))
        self._plan: Plan | None = None
        self._hit_offsets: dict[str, int] = {}

    async def adopt(self) -> None:
        for installed in (self._rules, self._network, self._interfaces):
            await installed.load()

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

    def _gateways_found(self, policy: Policy) -> dict[Hop, int]:
        """The gateway ids in the switch's routes, reused so that a restart rewrites no route."""
        wanted: dict[object, Hop] = {
            (f"routes{r.version}", (r.network, r.length)): (r.interface.id, r.version, r.gateway)
            for r in policy.routes
            if r.gateway
        }
        hops: dict[int, Hop] = {}
        for entry in self._network.entries:
            hop = wanted.get((entry.table, dict(entry.match).get("address", (0, 0))))
            if hop and (gateway := dict(entry.params).get("gateway")):
                hops[gateway] = hop
        return {hop: gateway for gateway, hop in hops.items()}

    async def _make_plan(self, policy: Policy, generation: int, drafted: Plan | None) -> Plan:
        now = time.time()
        picks_up = self._context.picks_up(policy, steady())
        gateways = self._plan.gateways if self._plan else self._gateways_found(policy)
        return await asyncio.to_thread(
            make_plan, policy, generation, now, picks_up, gateways=gateways, drafted=drafted
        )

    async def prepare(self, policy: Policy, drafted: Plan | None = None) -> Plan:
        """Writes the policy's rules into the spare generation, which no packet uses yet."""
        in_use = self._generations()
        if len(in_use) == 2:
            await self._finish_flip(policy)
            in_use = self._generations()
        if self._plan is None or self._context.policy is policy:
            for generation in in_use:  # the switch may hold this very policy already
                plan = await self._make_plan(policy, generation, drafted)
                if self._holds(plan, generation):
                    return plan
        plan = await self._make_plan(policy, self.spare, drafted)
        await self._rules.remove(self._entries_of(plan.generation))
        await self._rules.put(plan.policy_entries)
        return plan

    def _holds(self, plan: Plan, generation: int) -> bool:
        same_count = len(plan.policy_entries) == len(self._entries_of(generation))
        return same_count and all(map(self._rules.holds, plan.policy_entries))

    async def _finish_flip(self, policy: Policy) -> None:
        """Ends an interrupted flip, by pointing all interfaces at the generation with `policy`."""
        for generation in (0, 1):
            plan = await self._make_plan(policy, generation, None)
            if self._holds(plan, generation):
                await self._interfaces.become(plan.interface_entries)
                return
        await self._interfaces.become(())

    def reroutes(self, plan: Plan) -> bool:
        return not self._network.equals(plan.network_entries)

    async def flip(self, plan: Plan) -> None:
        if self._plan:
            hits, cells = await self.rule_hits(), await self._read_hits(plan)
            self._hit_offsets = {name: hits.get(name, 0) - cells[name] for name in cells}
        else:  # the routes that we found may have had other gateways under these ids
            await self._neighbours.use_gateways(plan.gateways)
        self._plan = plan
        await self._network.become(plan.network_entries)
        await self._neighbours.use_gateways(plan.gateways)
        await self._interfaces.become(plan.interface_entries)

    async def tidy(self) -> None:
        """Removes the generation that no interface uses."""
        for generation in {0, 1} - self._generations():
            await self._rules.remove(self._entries_of(generation))

    async def rule_hits(self) -> dict[str, int]:
        """First packets, by rule. A rule that keeps its name keeps its count."""
        offsets = self._hit_offsets
        cells = await self._read_hits(self._plan) if self._plan else {}
        return {name: count + offsets.get(name, 0) for name, count in cells.items()}

    async def _read_hits(self, plan: Plan) -> dict[str, int]:
        cells = await read_counter(self._context.switch, "rule_hits", set(plan.counters.values()))
        return {name: cells[index] for name, index in plan.counters.items()}
