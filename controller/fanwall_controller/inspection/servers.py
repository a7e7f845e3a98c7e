"""Follows the servers' heartbeats, and judges which are live and which may help."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fanwall.headers import HEADERS, Reason
from fanwall_controller.inspection.health import TERMS, Health
from fanwall_controller.inspection.homes_and_helpers import NOBODY, Dispatch
from fanwall_controller.inspection.liveness import ROUND_SECONDS
from fanwall_controller.inspection.placement import Placement
from fanwall_controller.inspection.rosters import Rosters
from fanwall_controller.inspection.server_reports import SessionReports, drop_causes
from fanwall_controller.inspection.site_sync import SiteSync
from fanwall_controller.p4runtime.barrier import Barrier
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.meters import clear_counter, outcome_index
from fanwall_controller.p4runtime.replication import write_groups
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.table import SessionTable

log = logging.getLogger(__name__)

_ROSTER_SECONDS = 1
_HEARTBEAT = HEADERS["heartbeat_h"]


class Servers:
    def __init__(
        self,
        context: Context,
        table: SessionTable,
        dispatch: Dispatch,
        barrier: Barrier,
        drained: Mapping[str, bool],
    ) -> None:
        """`drained` names the servers that get no new work; true if their sessions must move."""
        self._context = context
        self._table = table
        self._dispatch = dispatch
        self._barrier = barrier
        self._drained = drained
        self.health: dict[int, Health] = {}
        self.reports = SessionReports()
        self.reports.on_stay.append(self._note_block)
        self._changed = asyncio.Event()
        self.site_sync = SiteSync(context, table.capacity, self.health)
        self._rosters = rosters = Rosters(context, self.health, dispatch, self.site_sync)
        self.placement = Placement(context, self.health, table, dispatch, barrier, rosters, drained)

    async def follow_policy(self) -> None:
        servers = self._context.policy.servers
        await write_groups(self._context.switch, servers, self._context.options.cpu_port)
        self.site_sync.follow_policy(await self.placement.set_servers(servers))
        await self.placement.apply()

    async def forget_early_signals(self) -> None:
        """Clears `forged_shim`, where a switch without entries has counted servers' heartbeats."""
        await self._barrier.cross()
        await clear_counter(self._context.switch, "outcomes", outcome_index(Reason.FORGED_SHIM, 0))

    def on_heartbeat(self, server_id: int, body: bytes) -> None:
        health = self.health.get(server_id)
        if not self.health:  # heartbeats can arrive before Placement.adopt() has listed the servers
            return
        if health and self.reports.take(body, server_id):
            return
        if health is None or len(body) < _HEARTBEAT.size:
            self._context.events["bad_heartbeat"] += 1
            return
        before, health.heartbeat = health.heartbeat, _HEARTBEAT.unpack(body)
        health.drops = drop_causes(body)
        if health.term is None:
            health.term = (health.heartbeat["term"] + (not health.live)) % TERMS
            health.helper_term = (health.heartbeat["helper_term"] + (not health.trusted)) % TERMS
        if health.heartbeat["term"] != before.get("term"):
            self._changed.set()
        restarted = health.heartbeat["boot"] != before.get("boot")
        health.liveness.on_heartbeat(restarted=restarted)
        if restarted:
            self.site_sync.forget_report(server_id)
        elif health.heartbeat["digest"] != before.get("digest"):
            self.site_sync.review()
        self._judge(health)

    def _note_block(self, slot: int, epoch: int, stay: str) -> None:
        if session := self._table.at(slot, epoch):
            self._table.set_blocked(session, stay == "blocked")

    def announce_takeover(self) -> None:
        """Has the homes adopt each session afresh, since its packets may have gone another way."""
        self._rosters.announce_takeover()

    def on_report(self, server_id: int, report: dict[str, Any]) -> None:
        if server_id in self.health:
            self.site_sync.on_report(server_id, report)

    def _judge(self, health: Health) -> None:
        server_id = health.server.id
        if not health.heartbeat["ready"] or health.heartbeat["server"] != server_id:
            self._set_live(health, False, "is not ready")
        elif self.site_sync.is_in_force(server_id):
            self._set_live(health, True, "is live")
        if health.trusted != health.deserves_trust:
            self._changed.set()
        self._rosters.answer_heartbeat(server_id)

    def _set_live(self, health: Health, live: bool, news: str) -> None:
        if health.live != live:
            health.live = live
            log.log(logging.INFO if live else logging.WARNING, "%s %s", health.server.name, news)
            self._context.events["server_joined" if live else "server_lost"] += 1
            self.site_sync.review()
            self._changed.set()

    async def keep_watching(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.site_sync.keep_sending())
            while True:
                await asyncio.sleep(self._context.options.timing.heartbeat_seconds)
                await self._count_silence()

    async def _count_silence(self) -> None:
        if any((h.live or h.trusted) and h.liveness.is_late for h in self.health.values()):
            # Late heartbeats may merely be queued in the switch, so flush its punts first.
            await self._barrier.cross()
        for health in self.health.values():
            health.liveness.on_round()
            if health.trusted != health.deserves_trust:
                self._changed.set()
            if health.liveness.is_dead:
                self._set_live(health, False, "has fallen silent")

    async def keep_dispatching(self) -> None:
        announced = 0.0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(2 * ROUND_SECONDS):
                    await self._changed.wait()
            self._changed.clear()
            await self.placement.apply()
            if time.monotonic() - announced >= _ROSTER_SECONDS:
                announced = time.monotonic()
                self._rosters.send_all()

    def home_of(self, session: Session) -> str | None:
        home = NOBODY if session.home_bucket is None else self._dispatch.homes[session.home_bucket]
        return self.health[home].server.name if home in self.health else None

    def sessions_at(self, server_id: int) -> int:
        homes = self._dispatch.homes
        return sum(
            n for at, n in self._table.tally.by_home_bucket.items() if homes[at] == server_id
        )

    def status(self) -> dict[str, dict[str, Any]]:
        return {
            health.server.name: {
                **{each.name: 0 for each in _HEARTBEAT.fields},
                **health.heartbeat,
                "drops": health.drops,
                "id": server_id,
                "live": health.live and health.serving,
                "draining": health.server.name in self._drained,
                "fenced": not health.trusted,
                "fences": health.fences,
                "weight": self._dispatch.helpers.count(server_id),
                "sessions": self.sessions_at(server_id),
                "report": self.site_sync.status(server_id),
            }
            for server_id, health in self.health.items()
        }
