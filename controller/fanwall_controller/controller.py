"""Joins the controller's parts. A new Controller is made for each connection to the switch."""

import asyncio
import gc
import logging
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from fanwall.errors import FanwallError
from fanwall.headers import ENUMS, Reason
from fanwall.policy.model import Policy
from fanwall.policy.networks import Network
from fanwall.policy.plan import Plan
from fanwall_controller.adopting import Adoption
from fanwall_controller.config.installer import Installer, Prepared
from fanwall_controller.inspection.homes_and_helpers import Dispatch
from fanwall_controller.inspection.servers import Servers
from fanwall_controller.p4runtime.barrier import Barrier
from fanwall_controller.p4runtime.blocks import Blocks
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.meters import outcome_index, read_counter
from fanwall_controller.p4runtime.port_states import PortStates
from fanwall_controller.p4runtime.switch import Refused, SwitchLost
from fanwall_controller.restoring import LINK_SECONDS, Restorer, SavedSessions
from fanwall_controller.routing.rib import Rib
from fanwall_controller.routing.router import Router
from fanwall_controller.sessions import review
from fanwall_controller.sessions.expiry import Expiry
from fanwall_controller.sessions.registers import Registers
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.table import SessionTable, in_quanta
from fanwall_controller.sessions.uplinks import Uplinks
from fanwall_controller.slow_path.algs import Algs
from fanwall_controller.slow_path.first_packets import FirstPackets
from fanwall_controller.slow_path.flood_guard import FloodGuard
from fanwall_controller.slow_path.forwarding import Forwarder
from fanwall_controller.slow_path.from_stack import FromStack
from fanwall_controller.slow_path.holds import Holds
from fanwall_controller.slow_path.limits import Limits, NoLimits
from fanwall_controller.slow_path.neighbours import Neighbours
from fanwall_controller.slow_path.opening import Opener
from fanwall_controller.slow_path.punts import Punts
from fanwall_controller.slow_path.tcp_state import SlowTcp
from fanwall_controller.stack.stack import Stack

log = logging.getLogger(__name__)

_REASONS = {name.lower(): value for name, value in ENUMS["reason_t"].items() if value}
_DROPPED_IN_EGRESS = (Reason.NO_EXIT, Reason.RULE_RATE)


class Controller:
    def __init__(
        self,
        context: Context,
        drained: Mapping[str, bool],
        saved: SavedSessions,
        stack: Stack | None,
    ) -> None:
        self.context = context
        self.stack = stack
        self._saved = saved
        # Further tasks, which run from when the switch is taken over until it is lost.
        self.jobs: list[Callable[[], Coroutine[None, None, None]]] = []
        self.table = table = SessionTable(context)
        self.barrier = barrier = Barrier(context)
        self.expiry = expiry = Expiry(context, table, barrier)
        self.blocks = Blocks(context.switch)
        self.ports = PortStates(context)
        self._dispatch = Dispatch()
        self._limits = (Limits if context.options.timing.limits_load else NoLimits)(context, table)
        self.neighbours = Neighbours(context, stack)
        self.installer = Installer(context)
        self.router = Router(
            context, stack, self.installer, self.neighbours, table, self._review_rerouted
        )
        self._given: tuple[Policy, Plan]  # the last policy to be applied, and its draft
        self.servers = Servers(context, table, self._dispatch, barrier, drained)
        self.servers.reports.on_reset.append(expiry.close_in_switch)
        self.registers = registers = Registers(context, table, barrier)
        self._restorer = Restorer(context, table, registers, saved)
        self.adoption = Adoption(context, table, self._follow_adopted)
        self.uplinks = Uplinks(context, table, expiry)
        opener = Opener(context, table, self._limits, expiry, self._dispatch, self.uplinks)
        self._holds = Holds(context, table, self.neighbours)
        self._algs = Algs(context, table)
        expiry.never_idle = self._algs.expectations.transferring
        forwarder = Forwarder(context, SlowTcp(table, expiry), self._algs, stack)
        self.first_packets = first = FirstPackets(
            context, table, self.blocks, self._limits, opener, self._holds, forwarder
        )
        self.guard = guard = FloodGuard(
            context, table, self._limits, expiry, self.servers.placement, self.ports
        )
        first.on_denied.append(guard.on_denied)
        self.punts = Punts(
            context, table, barrier, self.servers, expiry, self.neighbours, first, registers, guard
        )
        self.punts.on_alerts.append(self.servers.site_sync.on_request)
        opener.on_open.append(self.punts.queue.on_open)
        self.punts.takes_local = self.router.health.takes
        self.ports.on_links.append(self.router.health.follow_links)
        if stack:
            self.ports.on_links.append(stack.follow_links)

    async def run(self, drafted: Plan, blocked: set[Network], on_ready: Callable[[], None]) -> None:
        """Takes over the switch, and runs until the connection fails."""
        switch = self.context.switch
        async with AsyncExitStack() as leaving, asyncio.TaskGroup() as tasks:
            leaving.callback(self.table.ledger.close)
            leaving.callback(self.adoption.abandon)
            leaving.callback(self.router.close)
            # Receive punts from the start, because BMv2 stalls if they back up.
            tasks.create_task(switch.keep_receiving(self.punts.on_punt))
            is_open = await self._take_over(drafted, blocked)
            self._saved.release()
            leaving.callback(self._saved.keep, self.table, self.servers)
            for job in (
                self.adoption.finish,
                self._saved.free_old_table,
                self.table.keep_writing,
                self.punts.queue.keep_serving,
                partial(self._holds.keep_releasing, self.barrier, self.punts.queue.after),
                self.expiry.keep_expiring,
                self._algs.expectations.keep_writing,
                self._limits.keep_throttling,
                self._limits.keep_following_machine,
                partial(self._limits.keep_pacing, self.punts.queue),
                partial(self.guard.keep_guarding, self.punts.queue, self._drain),
                self.neighbours.keep_writing,
                self.neighbours.keep_fresh,
                self.servers.keep_watching,
                self.servers.keep_dispatching,
                self.ports.keep_watching,
            ):
                tasks.create_task(job())
            for other in self.jobs:
                tasks.create_task(other())
            for routing in self.router.jobs(self.barrier, self.adoption.wait):
                tasks.create_task(routing)
            if is_open:  # the switch has block lists; check them without delaying new sessions
                tasks.create_task(self.block(blocked))
            if self.stack:
                tasks.create_task(self._keep_owning_addresses(self.stack))
                self.stack.on_frame = FromStack(self.first_packets).on_frame
            self.punts.start()
            on_ready()

    async def _take_over(self, drafted: Plan, blocked: set[Network]) -> bool:
        """Returns whether the switch was already forwarding, in which case its sessions go on."""
        switch, policy = self.context.switch, self.context.policy
        if not await switch.runs_our_program():
            log.info("loading the P4 program")
            await switch.load_program()
        await self.installer.adopt()
        is_open = self.installer.is_open
        restores = not is_open and bool(self._saved.dispatch)
        if not restores:
            self._saved.forget_sessions()
        if self._saved.lost_at:
            gc.collect()  # free an earlier connection's sessions; full collections are days apart
        await self.neighbours.adopt()
        await self.guard.adopt()
        await self.ports.read()
        # Sessions are judged by the routes as they are adopted, so the learned ones come first.
        await self.router.adopt()
        rib, plan = await self._build(policy, drafted)
        self.router.use(rib)
        await self.adoption.start(is_open=is_open, keep=not restores)
        if restores:
            await self._restorer.restore()
        else:
            self._saved.block_again(self.table)
        await self.servers.placement.adopt(grace=LINK_SECONDS if restores else 0)
        self.blocks.check_room(blocked)
        if not is_open:
            await self.blocks.become(blocked)
        await self._switch_to(
            rib, await self.installer.prepare(rib.policy, plan), judged=not restores
        )
        self._given = policy, drafted
        if not is_open:
            await self.servers.forget_early_signals()
        now = time.monotonic()
        for session in self.table:
            self.expiry.watch(session, now)
        return is_open

    def _follow_adopted(self, session: Session) -> None:
        self.follow_rule(session)
        self.expiry.watch(session, session.last_active)

    async def apply(self, policy: Policy, drafted: Plan) -> list[Session]:
        """Puts a policy in force and returns the sessions ended. On Refused the old one stays."""
        await self.adoption.wait()
        async with self.router.changing:
            return await self._apply(policy, drafted)

    async def _apply(self, policy: Policy, drafted: Plan) -> list[Session]:
        before = self.router.rib
        rib, plan = await self._build(policy, drafted)
        try:
            ended = await self._switch_to(rib, await self.installer.prepare(rib.policy, plan))
        except Refused:
            self.router.use(before)
            await self.installer.adopt()
            await self._switch_to(before, await self.installer.prepare(before.policy))
            raise
        finally:
            self.table.resume()
        self._given = policy, drafted
        await self.router.finish_commit()
        return ended

    async def _build(self, policy: Policy, drafted: Plan) -> tuple[Rib, Plan | None]:
        """The policy's live routes, and its draft if that still applies."""
        if self.stack and (added := self.stack.added_addresses):
            return await self.router.build(replace(policy, added_addresses=added), drafted), None
        return await self.router.build(policy, drafted), drafted

    async def _keep_owning_addresses(self, stack: Stack) -> None:
        """Makes the addresses that daemons add, as for VRRP, the firewall's own in the switch."""
        has_changed = asyncio.Event()
        stack.on_addresses.append(listener := has_changed.set)
        try:
            await self.adoption.wait()
            while True:
                has_changed.clear()
                async with self.router.changing:
                    try:
                        if stack.added_addresses != self.context.policy.added_addresses:
                            await self._apply(*self._given)
                    except SwitchLost:
                        raise
                    except FanwallError as error:
                        log.error("cannot take on the addresses added in the stack: %s", error)
                await has_changed.wait()
        finally:
            stack.on_addresses.remove(listener)

    async def _switch_to(
        self, rib: Rib, prepared: Prepared, *, judged: bool = False
    ) -> list[Session]:
        """`judged` means that every session has already been checked against this policy."""
        policy = rib.policy
        await self._limits.configure(policy)
        timeouts_changed = policy.timeouts != self.context.policy.timeouts
        # Routes change in place, so first end the sessions that they would misroute, and open none.
        reroutes = await self.installer.reroutes(prepared)
        self.table.paused |= reroutes
        await self.router.write_gateways(rib)
        self.router.use(rib)
        await self.guard.follow(policy)
        await self.ports.follow_policy()
        await self.servers.follow_policy()
        if reroutes:
            if self.table.backlog:
                await self.adoption.finish()
            ended = await self._review_sessions(timeouts_changed, judged)
            await self.installer.flip(prepared, reroutes=True)
        else:
            await self.installer.flip(prepared, reroutes=False)
            ended = await self._review_sessions(timeouts_changed, judged)
        self.table.resume()
        if self.stack:  # only now can the twins announce their addresses
            await self.stack.follow(policy)
            self.neighbours.answerer.announce_nat_addresses()
        await self.installer.tidy()
        return ended

    async def _review_sessions(self, timeouts_changed: bool, judged: bool) -> list[Session]:
        now, ended = time.time(), []
        async for session in in_quanta(self.table):
            if not judged and not self._judge_again(session, now, "policy"):
                ended.append(session)
                continue
            self.follow_rule(session)
            if timeouts_changed or session.rule.express_after:
                self.expiry.watch(session, time.monotonic())
        await self.uplinks.end_stranded()
        await self.table.flush()
        return ended

    async def _review_rerouted(self, is_concerned: Callable[[Session], bool]) -> None:
        await self.adoption.wait()
        async for session in in_quanta(self.table):
            if is_concerned(session) and self._judge_again(session, time.time(), "no_route"):
                self.follow_rule(session)
                if session.rule.express_after:
                    self.expiry.watch(session, time.monotonic())
        await self.uplinks.end_stranded()
        await self.table.flush()

    def _judge_again(self, session: Session, now: float, cause: str) -> bool:
        """Ends the session for that cause, unless the policy and the routes still permit it."""
        found = review.judge_again(self.context.policy, session, now)
        if found is None:
            self.table.end(session, cause)
        else:
            session.rule, session.ingress, session.egress = found
        return found is not None

    def follow_rule(self, session: Session) -> None:
        rule, home_bucket = session.rule, session.home_bucket
        session.handed_over = session.handed_over and session.has_earned_express()
        if not rule.action.inspects or session.handed_over:
            home_bucket = None
        elif home_bucket is None:
            home_bucket = self._dispatch.home_bucket(session.client.inside)
        self.table.change(session, home_bucket, self._limits.bandwidth_cell(rule))
        self.uplinks.follow(session)

    async def block(self, networks: set[Network]) -> int:
        """Blocks exactly these networks, and returns the number of sessions that this ended."""
        grew = not networks <= self.blocks.networks
        await self.blocks.become(networks)
        ended = 0
        if grew:
            await self.adoption.wait()
        async for session in in_quanta(self.table if grew else ()):
            if self.blocks.stops(session.client.inside) is not None:
                self.table.end(session, "blocked")
                ended += 1
        await self.table.flush()
        return ended

    async def settle(self) -> None:
        """Returns once every packet punted so far has been dealt with."""
        while True:
            await self._drain()
            if self.neighbours.settled:
                return
            await asyncio.sleep(0.002)

    async def _drain(self) -> None:
        """The same, but for the packets that wait for a neighbour's answer."""
        await self.barrier.cross()
        await self.punts.queue.catch_up()
        await self.table.flush()
        await self._holds.catch_up()
        await self.barrier.cross()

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
            "unadopted": self.table.backlog.count if self.table.backlog else 0,
            "capacity": self.table.capacity,
            "session_rate": self._limits.session_rate.rate,
            "blocked": len(self.blocks.networks),
            "servers": self.servers.status(),
            "ports": ports,
            "routes": self.router.status(),
            "floods": self.guard.status(),
            "packets": packets,
            "zones": {
                zone: {
                    "sessions": self.table.tally.in_zone(zones[zone]),
                    "overload": self.punts.queue.shed[zones[zone]],
                    "packets": {name: count for name, count in counts.items() if count},
                }
                for zone, counts in by_zone.items()
                if zone
            },
            "rules": self.first_packets.with_own_hits(rules),
        }
