"""Finds floods of first packets, and keeps each on a meter of its own; see p4src/floods.p4.

A zone's first packets share one meter until that starts to drop them. The packets that still get
through then show what the excess is aimed at.
"""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from fanwall.flows import ICMP, ICMP6, TCP, UDP, Flow, ip
from fanwall.headers import Reason
from fanwall.packets.parsing import Drop
from fanwall.policy import Decision
from fanwall.policy.model import Interface, Policy, Zone
from fanwall.text import endpoint
from fanwall_controller.inspection.placement import Placement
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.p4runtime.meters import outcome_index, read_counter, set_meter
from fanwall_controller.sessions.expiry import Expiry
from fanwall_controller.sessions.table import SessionTable
from fanwall_controller.slow_path.challengers import Challengers
from fanwall_controller.slow_path.flood import CALM_SECONDS, SAMPLE, Flood, share_out
from fanwall_controller.slow_path.flood_targets import LEAST_SAMPLE, Target, heaviest
from fanwall_controller.slow_path.limits import Limits, burst_for
from fanwall_controller.slow_path.reclaiming import CAP, Reclaimer

log = logging.getLogger(__name__)

_LOOK_SECONDS, _GLANCE_SECONDS = 0.04, 0.005
_SLOW_LOOK_SECONDS = 0.25  # where reading one cell of a counter copies them all
_WATCH_SECONDS = 1
_REVIEW_SECONDS = 1
_BUSY, _SATURATED = 0.25, 0.8  # parts of a meter's rate
_LEAST_CHANGE = 0.1  # setting a meter also refills it
_MOST_IN_A_ZONE = 48
_MOST_ADDRESSES_IN_A_ZONE = 32
_FEWEST_SUSPECTS, _MOST_SUSPECTS = 8, 32
_PROTOCOLS = {TCP: "tcp", UDP: "udp", ICMP: "icmp", ICMP6: "icmp6"}

_Meter = tuple[int, Reason]  # a zone's id, and NEW_SESSION or NEW_LOCAL


@dataclass(slots=True)
class _Intake:
    """The first packets that come by one of a zone's own meters."""

    sample: deque[Flow] = field(default_factory=partial(deque, maxlen=SAMPLE))
    arrivals: int = 0  # since the last look
    alarm: int = 32  # so many bring the next look forward
    demand: float = 0  # packets a second, at the last review
    reviewed: int = 0  # arrivals since then
    watched_until: float = 0
    counts: tuple[float, int, int] | None = None  # the last reading: time, passed, dropped

    def look(self, rate: int, seconds: float, now: float) -> None:
        """The switch's counters are watched, with no alarm, only while the meter is busy."""
        if self.arrivals > _BUSY * rate * seconds:
            self.watched_until, self.alarm = now + _WATCH_SECONDS, 0
        elif now > self.watched_until:
            self.counts, self.alarm = None, max(int(rate * _LOOK_SECONDS), LEAST_SAMPLE)
            self.sample.clear()
        self.reviewed += self.arrivals
        self.arrivals = 0


class FloodGuard:
    def __init__(
        self,
        context: Context,
        table: SessionTable,
        limits: Limits,
        expiry: Expiry,
        placement: Placement,
    ) -> None:
        self._context, self._table, self._limits = context, table, limits
        self._reclaimer, self._placement = Reclaimer(context, table, expiry, limits), placement
        self.floods: dict[int, Flood] = {}  # by number
        self.on_change: list[Callable[[dict[str, Any]], None]] = []  # given what describe() says
        self._announced: dict[Flood, str] = {}  # each flood's state, once it has taken effect
        self._intakes: defaultdict[_Meter, _Intake] = defaultdict(_Intake)
        self._numbers = deque(range(1, context.switch.pipeline.size("floods4")))
        self._installed = Installed(context.switch, ("floods4", "floods6"))
        self._challengers = Challengers(context.switch)
        self._writing = asyncio.Lock()
        self._has_news, self._alarm = asyncio.Event(), asyncio.Event()

    async def adopt(self) -> None:
        """Forgets an earlier controller's floods. One that goes on is soon found again."""
        await self._installed.load()
        await self._installed.become(())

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
                flood.loud_until = time.monotonic() + CALM_SECONDS
                raise Drop("flood_sessions")

    def on_denied(self, interface: Interface, flow: Flow, _: Decision, cause: str) -> None:
        if cause == "zone_sessions":
            self._reclaimer.on_full(interface.zone, flow.version, flow)

    async def follow(self, policy: Policy) -> None:
        """Starts afresh in each zone whose limits have changed."""
        if gone := [f for f in self.floods.values() if policy.zones.get(f.zone.name) != f.zone]:
            self._end(gone)
            await self._write()

    async def keep_guarding(self, drain: Callable[[], Awaitable[None]]) -> None:
        """`drain` returns once the first packets that the switch has let by have left."""
        if self._context.options.timing.limits_load:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_looking())
                tasks.create_task(self._keep_reviewing())
                tasks.create_task(self._keep_announcing(drain, tasks))
                tasks.create_task(self._reclaimer.keep_making_room(self._on_hog))

    async def _keep_looking(self) -> None:
        is_quick = self._context.switch.traits.reads_counter_cells
        period, now = _LOOK_SECONDS if is_quick else _SLOW_LOOK_SECONDS, time.monotonic()
        while True:
            await self._challengers.follow(self._placement.working)
            with suppress(TimeoutError):
                async with asyncio.timeout(period):
                    await self._alarm.wait()
            self._alarm.clear()
            before, now = now, time.monotonic()
            for meter, intake in self._intakes.items():
                intake.look(self._limits.metered_rate(*meter), now - before, now)
            watched = [meter for meter, each in self._intakes.items() if not each.alarm]
            # Real clients lose their SYNs until a flood is found, so compare two readings at once.
            if not all(self._intakes[meter].counts for meter in watched):
                await self._overflowing(watched)
                await asyncio.sleep(_GLANCE_SECONDS)
            for meter in await self._overflowing(watched) if watched else ():
                self._find(meter)
            if any(not flood.ration for flood in self.floods.values()):
                await self._write()

    async def _overflowing(self, meters: list[_Meter]) -> list[_Meter]:
        """All of a zone's meters count their drops together, so this also asks which is full."""
        cells = {
            (zone, reason): (outcome_index(reason, zone), outcome_index(Reason.PUNT_RATE, zone))
            for zone, reason in meters
        }
        wanted = [cell for pair in cells.values() for cell in pair]
        asked = time.monotonic()
        counts = await read_counter(self._context.switch, "outcomes", wanted)
        found = []
        for meter, (passed, dropped) in cells.items():
            intake = self._intakes[meter]
            before, intake.counts = (
                intake.counts,
                (time.monotonic(), counts[passed], counts[dropped]),
            )
            if before and counts[dropped] > before[2]:
                full = _SATURATED * self._limits.metered_rate(*meter) * (asked - before[0])
                if counts[passed] - before[1] > full:
                    found.append(meter)
        return found

    def _find(self, meter: _Meter) -> None:
        zone_id, reason = meter
        sample = self._intakes[meter].sample
        zones = {zone.id: zone for zone in self._context.policy.zones.values()}
        if zone_id in zones and (targets := heaviest(self._unexplained(meter, sample))):
            sample.clear()
            for target in targets:
                self._begin(zones[zone_id], reason, target, may_be_forged=True)

    def _unexplained(self, meter: _Meter, sample: Iterable[Flow], above: int = -1) -> list[Flow]:
        """The flows that no throttle accounts for, nor a flood whose precision is `above` that."""
        known = [f.target for f in self._of(meter) if f.target.precision > above]
        return [
            flow
            for flow in sample
            if not self._limits.throttles(flow) and not any(each.covers(flow) for each in known)
        ]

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
        if len(others) >= _MOST_IN_A_ZONE or not self._numbers:
            return None
        now = time.monotonic()
        flood = Flood(self._numbers.popleft(), zone, reason, target, now)
        flood.loud_until = now + CALM_SECONDS
        flood.is_capped = target.protocol != TCP and reason == Reason.NEW_SESSION
        if may_be_forged and target.protocol == TCP:
            # Challenge at once. The answers then show whether it is only a crowd of real clients.
            flood.forged_until = now + _REVIEW_SECONDS / 2
            flood.challenges = bool(self._challengers)
        if flood.challenges:
            flood.demand = 0
        self.floods[flood.number] = flood
        return flood

    def _on_hog(self, zone: Zone, target: Target, is_forged: bool) -> None:
        if flood := self._begin(zone, Reason.NEW_SESSION, target, may_be_forged=is_forged):
            if is_forged:
                flood.suspect(time.monotonic())
            else:
                flood.is_capped = True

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
            ripe = [f for f in self.floods.values() if now - f.began >= _REVIEW_SECONDS / 2]
            if ripe:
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
        return "no_server" if flood.target.protocol == TCP and not self._challengers else "rationed"

    def _tell(self, flood: Flood, state: str) -> None:
        described = _describe(flood, state)
        log.log(logging.INFO if state == "over" else logging.WARNING, "%s", described["message"])
        for listener in self.on_change:
            listener(described)

    def status(self) -> list[dict[str, Any]]:
        return [_describe(flood, state) for flood, state in self._announced.items()]

    def covering(self, zone: Zone, flow: Flow, *, is_local: bool) -> dict[str, Any] | None:
        """Describes the flood that the switch takes this flow to be a part of."""
        floods = self._of((zone.id, Reason.NEW_LOCAL if is_local else Reason.NEW_SESSION))
        found = [
            flood for flood in floods if flood in self._announced and flood.target.covers(flow)
        ]
        flood = max(found, key=lambda each: each.target.precision, default=None)
        return _describe(flood, self._announced[flood]) if flood else None


def _differ(wanted: int, present: int) -> bool:
    return abs(wanted - present) > _LEAST_CHANGE * present


_MEASURES = {
    "challenging": "each source must prove its address",
    "rationed": "it has a limit of its own",
    "no_server": "it has a limit of its own, but no server is live to challenge its sources",
    "over": "it is over",
}


def _describe(flood: Flood, state: str) -> dict[str, Any]:
    version, number, address, port = flood.target
    protocol = _PROTOCOLS.get(number, f"protocol {number}")
    destination = None if address is None else str(ip(version, address))
    anywhere = "the firewall" if flood.reason == Reason.NEW_LOCAL else "many addresses"
    aim = endpoint(destination, port) if destination else f"{anywhere} by IPv{version}"
    return {
        "zone": flood.zone.name,
        "protocol": protocol,
        "destination": destination,
        "port": port,
        "target": aim,
        "state": state,
        "seconds": round(time.monotonic() - flood.began, 1),
        "rate": round(flood.rate),
        "limit": flood.ration,
        "message": f"a flood of {protocol} from {flood.zone.name} at {aim}: {_MEASURES[state]}",
    }
