"""The controller, for as long as it is primary on one connection to the switch."""

import asyncio
import gc
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from itertools import chain
from typing import Any

from fanwall.garbage import collector_paused
from fanwall.headers import ENUMS, MACS, SHIM, Reason, message_body, split_shim, without_shim
from fanwall.packets.parsing import Drop
from fanwall.policy.model import Interface, Policy
from fanwall.policy.networks import Network
from fanwall.policy.plan import Plan
from fanwall.program.pipeline import DELETE
from fanwall_controller.config.installer import Installer
from fanwall_controller.inspection.dispatch import Dispatch
from fanwall_controller.inspection.servers import Servers
from fanwall_controller.p4runtime.barrier import Barrier
from fanwall_controller.p4runtime.blocks import Blocks
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.meters import outcome_index, read_counter
from fanwall_controller.p4runtime.port_states import PortStates
from fanwall_controller.p4runtime.switch import Refused
from fanwall_controller.restoring import LINK_SECONDS, Memory, Restorer
from fanwall_controller.sessions import review
from fanwall_controller.sessions.expiry import Expiry
from fanwall_controller.sessions.recovery import recover
from fanwall_controller.sessions.rows import rows_of
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.table import MAX_HELD, SessionTable, in_turns
from fanwall_controller.slow_path.fair_queue import FairQueue
from fanwall_controller.slow_path.limits import Limits
from fanwall_controller.slow_path.neighbours import Neighbours
from fanwall_controller.slow_path.opening import Opener
from fanwall_controller.slow_path.punts import Punts

log = logging.getLogger(__name__)

_REASONS = {name.lower(): value for name, value in ENUMS["reason_t"].items() if value}
_NEW_SESSION, _CLOSED, _HEARTBEAT, _ALERTS = (
    Reason.NEW_SESSION,
    Reason.CLOSED,
    Reason.HEARTBEAT,
    Reason.ALERTS,
)
_USUAL_FIELDS = SHIM.layout(
    "reason", "slot", "epoch", "session_flags", "home", "helper", "interface"
)
_DROPPED_IN_EGRESS = (Reason.NO_EXIT, Reason.RULE_RATE)


class Controller:
    def __init__(
        self, context: Context, drained: Mapping[str, bool], memory: Memory | None = None
    ) -> None:
        self.context = context
        self._memory = memory or Memory()
        self.table = SessionTable(context)
        self.barrier = Barrier(context)
        self.expiry = Expiry(context, self.table, self.barrier)
        self.blocks = Blocks(context.switch)
        self.ports = PortStates(context)
        self._dispatch = Dispatch()
        self._limits = Limits(context, self.table)
        self.neighbours = Neighbours(context)
        self.installer = Installer(context, self.neighbours)
        self.servers = Servers(context, self.table, self._dispatch, self.barrier, drained)
        opener = Opener(context, self.table, self._limits, self.expiry, self._dispatch)
        self.fair_queue = FairQueue(context, partial(self._on_punt, has_waited=True))
        opener.on_open.append(self.fair_queue.on_open)
        self.punts = Punts(
            context, self.table, opener, self._limits, self.expiry, self.neighbours, self.blocks
        )
        self._restorer = Restorer(context, self.table, self.barrier, self._memory)
        self.on_alerts: list[Callable[[int, bytes], None]] = []  # a server's id and a body
        self._early: list[bytes] | None = []  # punts that come before we can handle them

    async def run(self, drafted: Plan, blocked: set[Network], on_ready: Callable[[], None]) -> None:
        """Until the connection fails."""
        switch = self.context.switch
        async with AsyncExitStack() as leaving, asyncio.TaskGroup() as tasks:
            # Read from the start: BMv2 stalls if its packets to us back up.
            tasks.create_task(switch.keep_receiving(self._on_punt))
            is_open = await self._take_over(drafted, blocked)
            self._memory.release()
            leaving.callback(self._memory.keep, self.table, self.servers)
            for job in (
                self.table.keep_writing,
                self.fair_queue.keep_serving,
                partial(self.punts.holds.keep_releasing, self.barrier, self.fair_queue.after),
                self.expiry.keep_expiring,
                self._limits.keep_throttling,
                partial(self._limits.keep_pacing, self.fair_queue),
                self.neighbours.keep_writing,
                self.neighbours.keep_fresh,
                self.servers.keep_watching,
                self.servers.keep_dispatching,
                self.ports.keep_watching,
            ):
                tasks.create_task(job())
            if is_open:  # it has its lists, and checking a million entries must not delay sessions
                tasks.create_task(self.block(blocked))
            early, self._early = self._early, None
            for frame in early or ():
                self._on_punt(frame)
            on_ready()

    async def _take_over(self, drafted: Plan, blocked: set[Network]) -> bool:
        """Returns whether the switch was forwarding already. If so, it keeps its sessions."""
        switch, policy = self.context.switch, self.context.policy
        if not await switch.runs_our_program():
            log.info("loading the P4 program")
            await switch.load_program()
        await self.installer.adopt()
        is_open = self.installer.is_open
        restores = not is_open and bool(self._memory.dispatch)
        await self._adopt_sessions(keep=not restores)
        if restores:
            await self._restorer.restore()
        await self.neighbours.adopt()
        await self.servers.adopt(grace=LINK_SECONDS if restores else 0)
        self.blocks.check_room(blocked)
        if not is_open:
            await self.blocks.become(blocked)
        await self._switch_to(
            policy, await self.installer.prepare(policy, drafted), judged=not restores
        )
        if not is_open:
            await self.servers.forget_early_signals()
        now = time.monotonic()
        for session in self.table:
            self.expiry.watch(session, now)
        return is_open

    async def _adopt_sessions(self, *, keep: bool) -> None:
        """Those in the switch. It removes the entries of any that it does not keep."""
        switch = self.context.switch
        if keep:
            self._memory.sessions = []
        gc.collect()  # an earlier connection's sessions, which nothing else would free for days
        with collector_paused():
            sessions, strays = await recover(switch, self.context.policy)
            if keep:
                self.table.adopt(sessions)
            else:
                strays += [row for s in sessions for row in chain.from_iterable(rows_of(s))]
                sessions = []
        if sessions:
            gc.collect()  # makes them old, so that no later collection stops to scan them
        for last in (False, True):
            rows = (row for row in strays if (row[0].table == "destination_nat") == last)
            await switch.write(switch.pipeline.row_updates(DELETE, rows))
        if sessions or strays:
            log.info("adopted %d sessions; removed %d other entries", len(sessions), len(strays))
        handed_over = [s for s in sessions if s.home_bucket is None and s.rule.express_after]
        await self.table.counters.read(handed_over)
        for session in handed_over:
            session.handed_over = True

    async def apply(self, policy: Policy, drafted: Plan) -> list[Session]:
        """Returns the sessions that it ended. If the switch refuses, the old policy stays."""
        before = self.context.policy
        try:
            return await self._switch_to(policy, await self.installer.prepare(policy, drafted))
        except Refused:
            self.context.policy = before
            await self.installer.adopt()
            await self._switch_to(before, await self.installer.prepare(before))
            raise
        finally:
            self.table.resume()

    async def _switch_to(
        self, policy: Policy, plan: Plan, *, judged: bool = False
    ) -> list[Session]:
        """`judged` is whether every session has its rule from this policy already."""
        await self._limits.configure(policy)
        timeouts_changed = policy.timeouts != self.context.policy.timeouts
        # Routes have no generations, so no session may exist under one policy and the other's.
        reroutes = self.installer.reroutes(plan)
        self.table.paused |= reroutes
        self.context.policy = policy
        await self.ports.follow_policy()
        await self.servers.follow_policy()
        if reroutes:
            ended = await self._review_sessions(timeouts_changed, judged)
            await self.installer.flip(plan)
        else:
            await self.installer.flip(plan)
            ended = await self._review_sessions(timeouts_changed, judged)
        self.table.resume()
        await self.installer.tidy()
        return ended

    async def _review_sessions(self, timeouts_changed: bool, judged: bool) -> list[Session]:
        policy, now, ended = self.context.policy, time.time(), []
        async for session in in_turns(self.table):
            if not judged:
                found = review.judge_again(policy, session, now)
                if found is None:
                    self.table.end(session, "policy")
                    ended.append(session)
                    continue
                session.rule, session.ingress, session.egress = found
            self._follow_rule(session)
            if timeouts_changed or session.rule.express_after:
                self.expiry.watch(session, time.monotonic())
        await self.table.flush()
        return ended

    def _follow_rule(self, session: Session) -> None:
        rule, home_bucket = session.rule, session.home_bucket
        session.handed_over = session.handed_over and session.has_earned_express()
        if not rule.action.inspects or session.handed_over:
            home_bucket = None
        elif home_bucket is None:
            home_bucket = self._dispatch.home_bucket(session.client.inside)
        monitored = home_bucket is not None and rule.action.monitors
        self.table.change(session, home_bucket, monitored, self._limits.bandwidth_cell(rule))

    async def block(self, networks: set[Network]) -> int:
        """Returns how many sessions that ended."""
        grew = not networks <= self.blocks.networks
        await self.blocks.become(networks)
        ended = 0
        async for session in in_turns(self.table if grew else ()):
            if self.blocks.stops(session.client.inside) is not None:
                self.table.end(session, "blocked")
                ended += 1
        await self.table.flush()
        return ended

    def _on_punt(self, punted: bytes, has_waited: bool = False) -> None:
        try:
            reason, slot, epoch, session_flags, home, helper, interface = _USUAL_FIELDS.unpack_from(
                punted, MACS
            )
            if reason == _HEARTBEAT:
                self._on_heartbeat(home, epoch, message_body(without_shim(punted)))
            elif reason == _ALERTS:
                for listener in self.on_alerts:
                    listener(home, message_body(without_shim(punted)))
            elif self._early is not None and reason == Reason.STATE:
                self._restorer.on_answer(slot)
            elif self._early is not None:
                if len(self._early) >= MAX_HELD:
                    raise Drop("shed_held")
                self._early.append(punted)
            elif not has_waited and self.fair_queue.defers(reason, interface, punted):
                return
            elif reason == _NEW_SESSION:
                self.punts.on_first_packet(self._interface(interface), without_shim(punted))
            elif handle := self.punts.handlers.get(reason):
                handle(self._interface(interface), *split_shim(punted))
            elif session := self.table.at(slot, epoch):
                if reason == _CLOSED:
                    self.expiry.on_closed(session)
                else:
                    session.spread = session.home_bucket is not None and helper != 0
                    self.expiry.on_state(session, session_flags)
        except Drop as drop:
            self.context.events[str(drop)] += 1
        except Exception:  # one packet must never stop the firewall
            self.context.events["fault"] += 1
            if self.context.events["fault"] <= 10:
                log.exception("a fault in fanwall dropped this packet: %s", punted[:200].hex())

    def _on_heartbeat(self, server_id: int, epoch: int, body: bytes) -> None:
        if server_id:
            self.servers.on_heartbeat(server_id, body)
        else:
            self.barrier.on_return(epoch)

    def _interface(self, interface_id: int) -> Interface:
        try:
            return self.context.policy.interfaces_by_id[interface_id]
        except KeyError:
            raise Drop("no_interface") from None

    async def settle(self) -> None:
        """Returns once every packet punted so far has been dealt with."""
        while True:
            await self.barrier.cross()
            await self.fair_queue.catch_up()
            await self.table.flush()
            await self.punts.holds.catch_up()
            await self.barrier.cross()
            if self.neighbours.settled:
                return
            await asyncio.sleep(0.002)

    async def status(self) -> dict[str, Any]:
        switch = self.context.switch
        zones = {zone.name: zone.id for zone in self.context.policy.zones.values()} | {"": 0}
        cells = [
            outcome_index(reason, zone) for reason in _REASONS.values() for zone in zones.values()
        ]
        outcomes, egress_drops, rules, ports = await asyncio.gather(
            read_counter(switch, "outcomes", cells),
            read_counter(switch, "egress_drops", _DROPPED_IN_EGRESS),
            self.installer.rule_hits(),
            self.ports.status(),
        )
        by_zone = {
            zone: {
                name: outcomes[outcome_index(value, zone_id)] for name, value in _REASONS.items()
            }
            for zone, zone_id in zones.items()
        }
        packets = {
            name: sum(counts[name] for counts in by_zone.values()) + egress_drops.get(value, 0)
            for name, value in _REASONS.items()
        }
        return {
            "sessions": len(self.table),
            "capacity": self.table.capacity,
            "blocked": len(self.blocks.networks),
            "servers": self.servers.status(),
            "ports": ports,
            "packets": packets,
            "zones": {
                zone: {
                    "sessions": self.table.in_zone(zones[zone]),
                    "overload": self.fair_queue.shed[zones[zone]],
                    "packets": {name: count for name, count in counts.items() if count},
                }
                for zone, counts in by_zone.items()
                if zone
            },
            "rules": rules,
        }
