"""Limits on sessions, so that no zone, source or rule can take what the others need."""

import asyncio
import time
from collections import Counter
from operator import sub

from fanwall.flows import Flow
from fanwall.headers import Reason
from fanwall.packets.parsing import Drop
from fanwall.policy.model import Policy, Quota, Rule, Zone
from fanwall.program.entries import Entry, entry
from fanwall_controller.counting import TokenBucket
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.p4runtime.mark import mark_entry
from fanwall_controller.p4runtime.meters import outcome_index, set_meter
from fanwall_controller.sessions.table import SessionTable, source_key
from fanwall_controller.slow_path.fair_queue import FairQueue
from fanwall_controller.slow_path.session_rate import SessionRate

# Packets a second that each zone may send the controller, other than to open sessions.
PUNT_RATES = {
    Reason.REPORT: 500,
    Reason.NEIGHBOUR: 500,
    Reason.SLOW: 2000,
    Reason.UNRESOLVED: 1000,
    Reason.TTL_EXPIRED: 200,
    Reason.TOO_BIG: 500,
    Reason.HELD: 20_000,
    Reason.NEW_LOCAL: 2000,
    Reason.LOCAL: 5000,
}
_OPENING = (Reason.NEW_SESSION, Reason.REOPEN)
_BURST_SECONDS = 0.25
_LEAST_BURST = 64
_REVIEW_SECONDS = 2
_MOST_SOURCES = 65536
_PACING_SECONDS = 1
_FOLLOWING_SECONDS = 0.5
_HEADROOM = 1.25  # a flooded zone's meter passes this much more than the controller served
_LEAST_PACE = 32

_Source = tuple[int, int]


def burst_for(rate: int) -> int:
    """A quarter of a second's packets, or for a low rate up to a whole second's."""
    return max(int(rate * _BURST_SECONDS), min(rate, _LEAST_BURST))


class Limits:
    def __init__(self, context: Context, table: SessionTable) -> None:
        self._context = context
        self._table = table
        self._policy = context.policy  # the one last configured
        self.session_rate = SessionRate(context.options.session_rate, context.options.session_rate)
        self._quotas: dict[tuple[int, int], Quota] = {}  # by zone and IP version
        self._slow_buckets: dict[int, TokenBucket] = {}
        self._paces: dict[tuple[int, Reason], int] = {}  # lowered punt rates, by zone and reason
        self._left: dict[tuple[int, Reason], int] = {}  # what floods leave of those rates
        self._bandwidth_cells: dict[str, int] = {}
        self._source_buckets: dict[_Source, TokenBucket] = {}
        self._throttles = Installed(context.switch, ("throttled4", "throttled6"))
        self._throttled: dict[_Source, int] = {}  # the sources to meter, and their rates
        self._metered: dict[_Source, int] = {}  # the same, as the switch has them
        self._most_throttled = context.switch.pipeline.size("throttled6") - 1  # one is the mark
        self._throttled_arrivals: Counter[_Source] = Counter()
        self._has_new_throttles = asyncio.Event()

    async def configure(self, policy: Policy) -> None:
        """Sets the switch's meters."""
        pipeline, updates = self._context.switch.pipeline, self._share_out(policy)
        limited = [rule for rule in policy.rules if rule.rate_limit]
        self._bandwidth_cells = {rule.name: cell for cell, rule in enumerate(limited, 1)}
        for cell, rule in enumerate(limited, 1):
            assert rule.rate_limit
            burst = max(int(rule.rate_limit * _BURST_SECONDS), 4 * policy.mtu)
            updates.append(set_meter(pipeline, "rate_limits", cell, rule.rate_limit, burst))
        await self._context.switch.write(updates)

    def _share_out(self, policy: Policy) -> list[bytes]:
        """Sets each zone's quotas, and returns the updates for its meters."""
        self._policy, rate = policy, self.session_rate.rate
        self._quotas |= {
            (zone.id, version): zone.limits.within(rate, room, len(policy.zones))
            for zone in policy.zones.values()
            for version, room in self._table.capacities.items()
        }
        self._source_buckets.clear()  # the buckets have the old rates
        updates = []
        for zone in policy.zones.values():
            opening = self._quotas[zone.id, 4].new_sessions
            self._slow_buckets[zone.id] = TokenBucket(opening, burst_for(opening), time.monotonic())
            updates += [self._set_meter(zone.id, each) for each in (*PUNT_RATES, *_OPENING)]
        return updates

    def _ceiling(self, zone_id: int, reason: Reason) -> int:
        return PUNT_RATES.get(reason) or self._quotas[zone_id, 4].new_sessions

    def punt_rate(self, zone_id: int, reason: Reason) -> int:
        """What a zone may now send the controller for that reason, its floods included."""
        ceiling = self._ceiling(zone_id, reason)
        return min(self._paces.get((zone_id, reason), ceiling), ceiling)

    def metered_rate(self, zone_id: int, reason: Reason) -> int:
        """The same without its floods, which is the rate of the zone's meter."""
        rate = self.punt_rate(zone_id, reason)
        return min(self._left.get((zone_id, reason), rate), rate)

    def _set_meter(self, zone_id: int, reason: Reason) -> bytes:
        rate, index = self.metered_rate(zone_id, reason), outcome_index(reason, zone_id)
        return set_meter(self._context.switch.pipeline, "punts", index, rate, burst_for(rate))

    async def leave(self, left: dict[tuple[int, Reason], int]) -> None:
        """Lowers these meters to what floods leave them, and restores the others."""
        before, self._left = self._left, left
        changed = {meter for meter, _ in before.items() ^ left.items()}
        await self._context.switch.write(self._set_meter(*meter) for meter in changed)

    async def keep_following_machine(self) -> None:
        """Moves the default rates with what sessions cost."""
        events = self._context.events

        def readings() -> tuple[int, int, float, float]:
            return events["opened"], events["overload"], time.process_time(), time.monotonic()

        while self._context.options.follows_machine:
            before = readings()
            await asyncio.sleep(_FOLLOWING_SECONDS)
            opened, shed, cpu, seconds = map(sub, readings(), before)
            if self.session_rate.observe(opened, cpu, seconds, overloaded=shed > 0):
                await self._context.switch.write(self._share_out(self._policy))

    async def keep_pacing(self, queue: FairQueue) -> None:
        """Lowers a flooded zone's punt meters, since even shedding a punt costs the controller."""
        switch, collected = self._context.switch, time.monotonic()
        while True:
            await asyncio.sleep(_PACING_SECONDS)
            floods, seconds = queue.collect_floods(), time.monotonic() - collected
            collected += seconds
            updates = []
            for meter in floods.keys() | self._paces.keys():
                ceiling = self._ceiling(*meter)
                before = self._paces.pop(meter, ceiling)
                rate = 2 * before
                if meter in floods:  # lower by half at most, as one long pause looks like a flood
                    rate = max(int(floods[meter] / seconds * _HEADROOM), before // 2, _LEAST_PACE)
                if rate < ceiling:
                    self._paces[meter] = rate
                updates.append(self._set_meter(*meter))
            await switch.write(updates)

    def bandwidth_cell(self, rule: Rule) -> int:
        return self._bandwidth_cells.get(rule.name, 0)

    def admit(self, zone: Zone, flow: Flow, now: float, *, metered: bool) -> None:
        """Raises Drop if one more session would break a limit.

        `metered` is whether the packet has passed its zone's meter of new sessions in the switch.
        """
        quota, source = self._quotas[zone.id, flow.version], source_key(flow)
        self.charge(zone, source, now)
        if not metered and not self._slow_buckets[zone.id].take(now):
            raise Drop("zone_rate")
        of_source = self._table.tally.by_source.get(source, 0)
        if of_source >= quota.sessions_per_source:
            raise Drop("source_sessions")
        held, share = self.room(zone, flow.version)
        if held >= share:
            raise Drop("zone_sessions")
        if of_source >= share - held and not zone.limits.sessions_per_source:
            raise Drop("source_sessions")

    def room(self, zone: Zone, version: int) -> tuple[int, int]:
        """The sessions that a zone has, and the most that it may have now."""
        table, share = self._table, self._quotas[zone.id, version].sessions
        # The default is a share of each IP version's table. A stated limit is for both together.
        if zone.limits.sessions:
            return table.tally.in_zone(zone.id), share
        held = table.tally.by_zone.get((zone.id, version), 0)
        # Default shares shrink as others fill the table, so that no two can take it all.
        if len(table) >= share and (free := self._free(version)):
            share = share * (held + free) // table.capacities[version] or 1
        return held, share

    def _free(self, version: int) -> int:
        table = self._table
        return min(table.tally.room[version], table.capacity - len(table))

    def charge(self, zone: Zone, source: _Source, now: float) -> None:
        """Counts a first packet against its source's rate, whether or not it opens a session."""
        rate = self._quotas[zone.id, source[0]].new_sessions_per_source
        bucket = self._source_buckets.get(source)
        if bucket is None:
            if len(self._source_buckets) >= _MOST_SOURCES:
                self._source_buckets.clear()
            bucket = self._source_buckets[source] = TokenBucket(rate, burst_for(rate), now)
        within = bucket.take(now)
        if source in self._throttled:
            self._throttled_arrivals[source] += 1
            if self._throttled[source] != rate:
                self._throttled[source] = rate
                self._has_new_throttles.set()
        elif not within and len(self._throttled) < self._most_throttled:
            self._throttled[source] = rate
            self._has_new_throttles.set()
        if not within:
            raise Drop("source_rate")

    async def keep_throttling(self) -> None:
        """Meters flooding sources in the switch, so they cannot use up their zone's punt rate."""
        await self._throttles.load()
        cells: dict[_Source, int] = {}
        reviewed = time.monotonic()
        while True:
            if time.monotonic() - reviewed >= _REVIEW_SECONDS:
                reviewed = time.monotonic()
                self._unthrottle(set(cells))
            cells = await self._write_throttles(cells)
            try:
                async with asyncio.timeout(_REVIEW_SECONDS):
                    await self._has_new_throttles.wait()
            except TimeoutError:
                self._source_buckets.clear()
            self._has_new_throttles.clear()

    def _unthrottle(self, sources: set[_Source]) -> None:
        for source in sources:
            if self._throttled_arrivals.pop(source, 0) < self._throttled[source] / 2:
                del self._throttled[source]

    async def _write_throttles(self, before: dict[_Source, int]) -> dict[_Source, int]:
        switch = self._context.switch
        cells = {source: cell for source, cell in before.items() if source in self._throttled}
        kept = map(_throttle_entry, cells, cells.values())
        await self._throttles.become([*kept, mark_entry(self._context.mark)])
        added = [source for source in self._throttled if source not in cells]
        taken = set(cells.values())
        free = (cell for cell in range(switch.pipeline.size("throttled4")) if cell not in taken)
        cells |= zip(added, free, strict=False)
        metered, self._metered = self._metered, {each: self._throttled[each] for each in cells}
        await switch.write(
            set_meter(switch.pipeline, "source_limits", cells[source], rate, burst_for(rate))
            for source, rate in self._metered.items()
            if rate != metered.get(source)
        )
        await self._throttles.put(_throttle_entry(source, cells[source]) for source in added)
        return cells


class NoLimits(Limits):
    """Admits every session and sets no meter, for replaying a capture."""

    async def configure(self, policy: Policy) -> None:
        pass

    def admit(self, zone: Zone, flow: Flow, now: float, *, metered: bool) -> None:
        pass

    def charge(self, zone: Zone, source: _Source, now: float) -> None:
        pass


def _throttle_entry(source: _Source, cell: int) -> Entry:
    return entry(f"throttled{source[0]}", {"address": source[1]}, "throttle", index=cell)
