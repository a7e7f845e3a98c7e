"""Finds floods of first packets, and keeps each on a meter of its own; see p4src/floods.p4.

A zone's first packets share one meter until that starts to drop them. The packets that still get
through then show what the excess is aimed at.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, product
from math import inf
from typing import Any

from fanwall.flows import TCP, Flow
from fanwall.headers import Reason
from fanwall.packets.parsing import Drop
from fanwall.policy import Decision
from fanwall.policy.model import Interface, Policy, Zone
from fanwall_controller.inspection.placement import Placement
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.p4runtime.meters import ZONE_IDS, outcome_index, read_counter, set_meter
from fanwall_controller.p4runtime.port_states import PortStates
from fanwall_controller.sessions.expiry import Expiry
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.table import SessionTable, source_key
from fanwall_controller.slow_path.challengers import Challengers
from fanwall_controller.slow_path.fair_queue import FairQueue
from fanwall_controller.slow_path.flood import CALM_SECONDS, SAMPLE, Flood, share_out
from fanwall_controller.slow_path.flood_reports import describe
from fanwall_controller.slow_path.flood_targets import LEAST_SAMPLE, Target, heaviest
from fanwall_controller.slow_path.limits import Limits, burst_for
from fanwall_controller.slow_path.reclaiming import CAP, Reclaimer

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.04
_ONSET_LOOK_SECONDS, _ONSET_SECONDS = 0.005, 0.1  # when a meter has just become busy
_SLOW_LOOK_SECONDS = 0.25  # where reading one cell of a counter copies them all
_WATCH_SECONDS = 1
_REVIEW_SECONDS = 1
_THROTTLING_SECONDS = 1  # for its throttle to end an overflow that one source has caused
_BUSY = 0.25  # of a meter's rate
_LEAST_CHANGE = 0.1  # setting a meter also refills it
_MOST_IN_A_ZONE = 48  # and then TCP's as a whole, for which there must always be room
_MOST_ADDRESSES_IN_A_ZONE = 32
_FEWEST_SUSPECTS, _MOST_SUSPECTS = 8, 32

_Meter = tuple[int, Reason]  # a zone's id, and NEW_SESSION or NEW_LOCAL


@dataclass(slots=True)
class _Intake:
    """The first packets that come by one of a zone's own meters."""

    sample: deque[Flow] = field(default_factory=partial(deque, maxlen=SAMPLE))
    arrivals: int = 0  # since the last look
    alarm: int = 32  # so many bring the next look forward
    demand: float = 0  # packets a second, at the last review
    reviewed: int = 0  # arrivals since then
    watched_since: float = -inf
    watched_until: float = 0
    overflow_began: float = -inf
    overflow_seen: float = -inf

    def look(self, rate: int, seconds: float, now: float) -> None:
        """The switch's counters are watched, with no alarm, only while the meter is busy."""
        if self.arrivals > _BUSY * rate * seconds:
            if self.alarm:
                self.watched_since = now
            self.watched_until, self.alarm = now + _WATCH_SECONDS, 0
        elif now > self.watched_until:
            self.alarm = max(int(rate * _LOOK_SECONDS), LEAST_SAMPLE)
            self.sample.clear()
        self.reviewed += self.arrivals
        self.arrivals = 0

    def on_reading(self, now: float, *, has_overflowed: bool) -> None:
        was_calm = now > self.overflow_seen + _WATCH_SECONDS
        if has_overflowed:
            self.overflow_seen = now
            if was_calm:
                self.overflow_began = now
        elif was_calm:  # what came before the reading is no part of a flood
            for _ in range(len(self.sample) - self.arrivals):
                self.sample.popleft()


class FloodGuard:
    def __init__(
        self,
        context: Context,
        table: SessionTable,
        limits: Limits,
        expiry: Expiry,
        placement: Placement,
        ports: PortStates,
    ) -> None:
        self._context, self._table, self._limits, self._ports = context, table, limits, ports
        self._reclaimer, self._placement = Reclaimer(context, table, expiry, limits), placement
        self.floods: dict[int, Flood] = {}  # by number
        self.on_change: list[Callable[[dict[str, Any]], None]] = []  # given what describe() says
        self._announced: dict[Flood, str] = {}  # each flood's state, once it has taken effect
        self._intakes: defaultdict[_Meter, _Intake] = defaultdict(_Intake)
        self._overflows: dict[int, int] = {}  # the last reading of that counter, by cell
        self._numbers = deque(range(1, context.switch.pipeline.size("floods4")))
        self._installed = Installed(context.switch, ("floods4", "floods6"))
        self._challengers = Challengers(context.switch)
        self._writing = asyncio.Lock()
        self._has_news, self._alarm = asyncio.Event(), asyncio.Event()

    async def adopt(self) -> None:
        """Goes on holding off an earlier controller's floods."""
        await self._installed.load()
        await self._overflowed(list(product(ZONE_IDS, (Reason.NEW_SESSION, Reason.NEW_LOCAL))))
        now, policy = time.monotonic(), self._context.policy
        for entry in self._installed.entries:
            if flood := Flood.from_entry(entry, policy, now):
                self.floods[flood.number] = flood
                self._numbers.remove(flood.number)
        await self._installed.become([flood.entry for flood in self.floods.values()])

    def reason_of(self, number: int) -> Reason:
        """What a flood's packet would have been punted for. The flood may be over by now."""
        return self.floods[number].reason if number in self.floods else Reason.NEW_SESSION

    def on_first_packet(self, zone: Zone, reason: Reason, number: int, flow: Flow) -> None:
        """`number` is that of its flood, or 0. Raises Drop if that has all the sessions it may."""
        if number:
            if flood := self.floods.get(number):
                self._on_rationed(flood, flow)
            return
        intake = self._intakes[zone.id, reason]
        intake.arrivals += 1
        intake.sample.append(flow)
        if intake.arrivals == intake.alarm:
            self._alarm.set()

    def _on_rationed(self, flood: Flood, flow: Flow) -> None:
        flood.sample.append(flow)
        if flood.is_capped:
            held, share = self._limits.room(flood.zone, flow.version)
            if held >= CAP * share:
                self._reclaimer.on_full(flood.zone, flow.version)
                if flood.is_hog:
                    flood.loud_until = time.monotonic() + CALM_SECONDS
                raise Drop("flood_sessions")

    def on_slow_syn(self, zone: Zone, flow: Flow) -> None:
        """A SYN in fragments or with IP options misses the servers, so it can prove nothing."""
        for flood in self.floods.values():
            if flood.challenges and flood.covers(zone, flow):
                flood.unproven += 1
                raise Drop("unproven")

    def floods_of(self, session: Session) -> list[tuple[int, int]]:
        """The zone and number of each flood that may have early packets of the session."""
        return [
            (zone.id, flood.number)
            for flood in self.floods.values()
            for zone, reply in ((session.ingress.zone, False), (session.egress.zone, True))
            if flood.covers(zone, session.views(reply).arrives)
        ]

    def on_denied(self, interface: Interface, flow: Flow, _: Decision, cause: str) -> None:
        if cause == "zone_sessions":
            self._reclaimer.on_full(interface.zone, flow.version, flow)

    async def follow(self, policy: Policy) -> None:
        """Starts afresh in each zone whose limits have changed."""
        if gone := [f for f in self.floods.values() if policy.zones.get(f.zone.name) != f.zone]:
            self._end(gone)
            await self._write()

    async def keep_guarding(self, queue: FairQueue, drain: Callable[[], Awaitable[None]]) -> None:
        """`drain` returns once the first packets that the switch has let by have left."""
        if self._context.options.timing.limits_load:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_looking(queue))
                tasks.create_task(self._keep_reviewing())
                tasks.create_task(self._keep_announcing(drain, tasks))
                tasks.create_task(self._reclaimer.keep_making_room(self._on_hog))
                tasks.create_task(self._challengers.keep_pacing(self._ports, self._asked))

    def _asked(self) -> float:
        return sum(flood.rate for flood in self.floods.values() if flood.challenges)

    async def _keep_looking(self, queue: FairQueue) -> None:
        now = time.monotonic()
        while True:
            await self._follow_servers()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._period(now)):
                    await self._alarm.wait()
            self._alarm.clear()
            before, now = now, time.monotonic()
            for meter, intake in self._intakes.items():
                intake.look(self._limits.metered_rate(*meter), now - before, now)
            with queue.in_short_slices():  # real clients lose their SYNs until a flood is found
                await self._look(now)

    def _period(self, now: float) -> float:
        if not self._context.switch.traits.reads_counter_cells:
            return _SLOW_LOOK_SECONDS
        is_onset = any(now < each.watched_since + _ONSET_SECONDS for each in self._intakes.values())
        return _ONSET_LOOK_SECONDS if is_onset else _LOOK_SECONDS

    async def _look(self, now: float) -> None:
        watched = [meter for meter, intake in self._intakes.items() if not intake.alarm]
        overflowed = await self._overflowed(watched)
        for meter in watched:
            self._intakes[meter].on_reading(now, has_overflowed=meter in overflowed)
        for meter in overflowed:
            self._find(meter)
        if any(not flood.ration for flood in self.floods.values()):
            await self._write()
            await self._overflowed(overflowed)  # the new floods account for these drops

    async def _follow_servers(self) -> None:
        """A pair's standby must be silent, so it has no challengers."""
        had_any = bool(self._challengers)
        await self._challengers.follow(
            frozenset() if self._context.stands_by else self._placement.working
        )
        if self.floods and had_any != bool(self._challengers):
            for flood in self.floods.values():
                if had_any:
                    flood.challenges = False
                else:
                    flood.try_challenging(time.monotonic())
            await self._write()

    async def _overflowed(self, meters: list[_Meter]) -> list[_Meter]:
        """Those that have dropped a packet since they were last asked about."""
        if not meters:
            return []
        cells = {outcome_index(reason, zone): (zone, reason) for zone, reason in meters}
        counts = await read_counter(self._context.switch, "overflows", cells)
        grown = [cells[cell] for cell, n in counts.items() if n > self._overflows.get(cell, 0)]
        self._overflows |= counts
        return grown

    def _find(self, meter: _Meter) -> None:
        zone_id, reason = meter
        intake = self._intakes[meter]
        flows = self._unexplained(meter, intake.sample)
        if intake.overflow_seen < intake.overflow_began + _THROTTLING_SECONDS:
            sources = Counter(map(source_key, flows))
            flows = [flow for flow in flows if 2 * sources[source_key(flow)] <= len(flows)]
        zone = next((z for z in self._context.policy.zones.values() if z.id == zone_id), None)
        if zone and 2 * len(flows) > len(intake.sample) and (targets := heaviest(flows)):
            intake.sample.clear()
            for target in targets:
                self._begin(zone, reason, target, may_be_forged=True)

    def _unexplained(self, meter: _Meter, sample: Iterable[Flow], above: int = -1) -> list[Flow]:
        """The flows that no flood accounts for whose precision is `above` that."""
        known = [f.target for f in self._of(meter) if f.target.precision > above]
        return [flow for flow in sample if not any(each.covers(flow) for each in known)]

    def _of(self, meter: _Meter) -> list[Flood]:
        return [flood for flood in self.floods.values() if (flood.zone.id, flood.reason) == meter]

    def _begin(
        self, zone: Zone, reason: Reason, target: Target, *, may_be_forged: bool
    ) -> Flood | None:
        """Returns the target's flood, unless there is no room for one. _write() must follow."""
        others = self._of((zone.id, reason))
        if len(others) >= _MOST_ADDRESSES_IN_A_ZONE:
            target = Target(target.version, target.protocol)
        if same := next((flood for flood in others if flood.target == target), None):
            return same
        if (len(others) >= _MOST_IN_A_ZONE and target.protocol != TCP) or not self._numbers:
            return None
        now = time.monotonic()
        flood = Flood.beginning(
            self._numbers.popleft(), zone, reason, target, self._context.policy, now
        )
        if may_be_forged and self._challengers:
            flood.try_challenging(now)
        self.floods[flood.number] = flood
        return flood

    def _on_hog(self, zone: Zone, target: Target, is_forged: bool) -> None:
        if flood := self._begin(zone, Reason.NEW_SESSION, target, may_be_forged=is_forged):
            if is_forged:
                flood.suspect(time.monotonic())
            else:
                flood.is_hog = True

    def _end(self, floods: Iterable[Flood]) -> None:
        for flood in floods:
            del self.floods[flood.number]
            self._numbers.append(flood.number)
            if self._announced.pop(flood, None):
                self._tell(flood, "over")

    async def _keep_reviewing(self) -> None:
        now = time.monotonic()
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            before, now = now, time.monotonic()
            for intake in self._intakes.values():
                intake.demand, intake.reviewed = intake.reviewed / (now - before), 0
            if ripe := [flood for flood in self.floods.values() if flood.is_ripe(now)]:
                await self._read(ripe)
                for flood in ripe:
                    await self._review(flood)
                self._end([f for f in ripe if f.is_over(now) and self.floods.get(f.number) is f])
                await self._write()

    async def _read(self, floods: list[Flood]) -> None:
        switch, numbers = self._context.switch, [flood.number for flood in floods]
        challenged, rationed = await asyncio.gather(
            read_counter(switch, "challenged_syns", numbers),
            read_counter(switch, "rationed", numbers),
        )
        now = time.monotonic()
        for flood in floods:
            rate = self._limits.punt_rate(flood.zone.id, flood.reason)
            flood.observe(now, challenged[flood.number], rationed[flood.number], rate)

    async def _review(self, flood: Flood) -> None:
        if flood.target.protocol == TCP:
            suspects, flood.suspects = flood.suspects, ()
            if not flood.challenges:
                recent = filter(flood.holds, islice(self._table.newest_first(), 4 * SAMPLE))
                flood.suspects = list(islice(recent, _MOST_SUSPECTS))
            is_telling = len(suspects) >= _FEWEST_SUSPECTS
            if is_telling and 2 * len(await self._reclaimer.unconfirmed(suspects)) > len(suspects):
                flood.suspect(time.monotonic())
            flood.challenges = bool(self._challengers) and time.monotonic() < flood.forged_until
        if flood.demand > flood.ration and flood.number in self.floods:
            precision = flood.target.precision
            sample = self._unexplained((flood.zone.id, flood.reason), flood.sample, precision)
            for target in heaviest(sample):
                if target.precision > precision:
                    self._begin(flood.zone, flood.reason, target, may_be_forged=flood.challenges)
        flood.sample.clear()

    async def _write(self) -> None:
        async with self._writing:
            switch, floods, updates = self._context.switch, list(self.floods.values()), []
            left: dict[_Meter, int] = {}
            for meter in {(flood.zone.id, flood.reason) for flood in floods}:
                rate, rest = self._limits.punt_rate(*meter), self._intakes[meter]
                sharing = self._of(meter)
                if not all(flood.ration for flood in sharing):
                    rest.demand = rest.reviewed = 0  # most of that was the new flood's
                limit, rations = share_out(rate, rest.demand, sharing)
                before = self._limits.metered_rate(*meter)
                left[meter] = limit if _differ(limit, before) else before
                for flood, ration in rations.items():
                    if _differ(ration, flood.ration):
                        flood.ration, burst = ration, burst_for(ration)
                        updates.append(
                            set_meter(switch.pipeline, "rations", flood.number, ration, burst)
                        )
            entries = [flood.entry for flood in floods]
            await asyncio.gather(switch.write(updates), self._installed.become(entries))
            await self._limits.leave(left)
            if unread := [flood for flood in floods if flood.counts is None]:
                await self._read(unread)
        self._has_news.set()

    async def _keep_announcing(
        self, drain: Callable[[], Awaitable[None]], tasks: asyncio.TaskGroup
    ) -> None:
        while await self._has_news.wait():
            self._has_news.clear()
            states = {flood: self._state(flood) for flood in self.floods.values() if flood.counts}
            news = [(f, state) for f, state in states.items() if state != self._announced.get(f)]
            if news:
                await drain()
            for flood, state in news:
                if self.floods.get(flood.number) is flood:
                    self._context.events["floods"] += flood not in self._announced
                    self._announced[flood] = state
                    self._tell(flood, state)
                    if flood.challenges:
                        tasks.create_task(self._reclaimer.clear_up_after(flood))

    def _state(self, flood: Flood) -> str:
        if flood.challenges:
            return "challenging"
        lacks_server = not (self._challengers or self._context.stands_by)
        return "no_server" if flood.target.protocol == TCP and lacks_server else "rationed"

    def _describe(self, flood: Flood, state: str) -> dict[str, Any]:
        return describe(flood, state, self._challengers.limit if state == "challenging" else None)

    def _tell(self, flood: Flood, state: str) -> None:
        described = self._describe(flood, state)
        log.log(logging.INFO if state == "over" else logging.WARNING, "%s", described["message"])
        for listener in self.on_change:
            listener(described)

    def status(self) -> list[dict[str, Any]]:
        return [self._describe(flood, state) for flood, state in self._announced.items()]

    def covering(self, zone: Zone, flow: Flow, *, is_local: bool) -> dict[str, Any] | None:
        """Describes the flood that the switch takes this flow to be a part of."""
        floods = self._of((zone.id, Reason.NEW_LOCAL if is_local else Reason.NEW_SESSION))
        found = [
            flood for flood in floods if flood in self._announced and flood.target.covers(flow)
        ]
        flood = max(found, key=lambda each: each.target.precision, default=None)
        return self._describe(flood, self._announced[flood]) if flood else None


def _differ(wanted: int, present: int) -> bool:
    return abs(wanted - present) > _LEAST_CHANGE * present
