"""Follows the servers' heartbeats, and keeps the switch sending only to those that live."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fanwall.headers import HEADERS, Kind, Reason
from fanwall.policy.model import Server
from fanwall.program.entries import Entry
from fanwall_controller.inspection.ejection import OutlierEjection
from fanwall_controller.inspection.homes_and_helpers import NOBODY, Dispatch
from fanwall_controller.inspection.liveness import ROUND_SECONDS, Liveness
from fanwall_controller.inspection.server_reports import SessionReports, drop_causes
from fanwall_controller.inspection.signals import controller_signals, helper_signals, home_signals
from fanwall_controller.inspection.site_sync import SiteSync
from fanwall_controller.p4runtime.barrier import Barrier
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.p4runtime.meters import clear_counter, outcome_index
from fanwall_controller.p4runtime.replication import write_groups
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.table import SessionTable

log = logging.getLogger(__name__)

_ROSTER_SECONDS = 1
_TERMS = 256
_HEARTBEAT, _ROSTER = HEADERS["heartbeat_h"], HEADERS["roster_h"]


@dataclass
class Health:
    server: Server
    liveness: Liveness = field(default_factory=Liveness)
    live: bool = False
    serving: bool = False  # live, and the switch's tables say so
    heartbeat: dict[str, int] = field(default_factory=dict)
    drops: dict[str, int] = field(default_factory=lambda: drop_causes(b""))
    term: int | None = None  # goes up each time that its sessions are moved; None until first heard
    trusted: bool = False  # the switch accepts what it sends as a helper
    helper_term: int = 0  # goes up each time that it is fenced, and so loses that trust

    @property
    def is_current(self) -> bool:
        """Whether the server has discarded the packets that it held when its sessions moved."""
        return self.heartbeat.get("term") == self.term

    @property
    def deserves_trust(self) -> bool:
        """Whether its agent runs, and has discarded the packets that it held when fenced."""
        beat = self.heartbeat
        if not beat or self.liveness.is_stalled:
            return self.trusted and not self.liveness.is_stalled
        return (beat["server"], beat["helper_term"]) == (self.server.id, self.helper_term)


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
        self._signals = Installed(context.switch, ("signals",))
        self._home_buckets = Installed(context.switch, ("home_buckets",))
        self._buckets = Installed(context.switch, ("helper_buckets",))
        self._changed = asyncio.Event()
        self._writing = asyncio.Lock()
        self._placed: object = None
        self._keeping: list[Health] = []
        self._site_sync = SiteSync(context, table.capacity)
        self._ejection = OutlierEjection()
        self._carried = 0  # packets that helpers had received, at the last placement

    @property
    def entries(self) -> list[Entry]:
        """The switch's entries that say which servers are live, and which is each bucket's home."""
        return [*self._signals.entries, *self._home_buckets.entries]

    async def adopt(self, grace: float = 0) -> None:
        """Keeps the switch's live servers. Their first heartbeat gets `grace` extra seconds."""
        for installed in (self._signals, self._home_buckets, self._buckets):
            await installed.load()
        self._dispatch.adopt([*self._home_buckets.entries, *self._buckets.entries])
        for server in self._context.policy.servers:
            live, trusted = (
                all(map(self._signals.holds, signals(server.port, server.id, accepted=True)))
                for signals in (home_signals, helper_signals)
            )
            self.health[server.id] = Health(server, Liveness(grace), live, trusted=trusted)

    async def follow_policy(self) -> None:
        known = {health.server: health for health in self.health.values()}
        servers = self._context.policy.servers
        await write_groups(self._context.switch, servers, self._context.options.cpu_port)
        self.health = {server.id: known.get(server) or Health(server) for server in servers}
        self._site_sync.follow_policy([server.id for server in servers if server in known])
        await self.apply()

    async def forget_early_signals(self) -> None:
        """Clears `forged_shim`, where a switch without entries has counted servers' heartbeats."""
        await self._barrier.cross()
        await clear_counter(self._context.switch, "outcomes", outcome_index(Reason.FORGED_SHIM, 0))

    def on_heartbeat(self, server_id: int, body: bytes) -> None:
        health = self.health.get(server_id)
        if not self.health:  # heartbeats can arrive before adopt() has listed the servers
            return
        if health and self.reports.take(body):
            return
        if health is None or len(body) < _HEARTBEAT.size:
            self._context.events["bad_heartbeat"] += 1
            return
        before, health.heartbeat = health.heartbeat, _HEARTBEAT.unpack(body)
        health.drops = drop_causes(body)
        if health.term is None:
            health.term = (health.heartbeat["term"] + (not health.live)) % _TERMS
            health.helper_term = (health.heartbeat["helper_term"] + (not health.trusted)) % _TERMS
        if health.heartbeat["term"] != before.get("term"):
            self._changed.set()
        restarted = health.heartbeat["boot"] != before.get("boot")
        health.liveness.on_heartbeat(restarted=restarted)
        if restarted:
            self._site_sync.forget_report(server_id)
        self._judge(health)

    def on_report(self, server_id: int, report: dict[str, Any]) -> None:
        if server_id in self.health:
            self._site_sync.on_report(server_id, report)

    def _judge(self, health: Health) -> None:
        server_id = health.server.id
        if not health.heartbeat["ready"] or health.heartbeat["server"] != server_id:
            self._set_live(health, False, "is not ready")
        elif self._site_sync.is_in_force(server_id):
            self._set_live(health, True, "is live")
        if health.trusted != health.deserves_trust:
            self._changed.set()
        if not (health.deserves_trust and health.is_current):
            self._send_roster(server_id)

    def _set_live(self, health: Health, live: bool, news: str) -> None:
        if health.live != live:
            health.live = live
            log.log(logging.INFO if live else logging.WARNING, "%s %s", health.server.name, news)
            self._context.events["server_joined" if live else "server_lost"] += 1
            self._changed.set()

    def _send_roster(self, server_id: int) -> None:
        """An agent starts work at its first roster, so that waits until it has the site's data."""
        health = self.health[server_id]
        if health.term is None or not (health.live or self._site_sync.is_in_force(server_id)):
            return
        helpers = len({*self._dispatch.helpers, server_id} - {NOBODY})
        body = _ROSTER.pack(
            helpers=helpers,
            spread=self._context.options.spread,
            term=health.term,
            helper_term=health.helper_term,
            trusted=sum(1 << each - 1 for each, other in self.health.items() if other.trusted),
        )
        self._context.signal(Kind.ROSTER, body, home=server_id)

    def _send_rosters(self) -> None:
        for server_id in self.health:
            self._send_roster(server_id)

    async def keep_watching(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._site_sync.keep_sending())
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
            await self.apply()
            if time.monotonic() - announced >= _ROSTER_SECONDS:
                announced = time.monotonic()
                self._send_rosters()

    async def apply(self) -> None:
        """Writes homes and helpers to the switch, by which servers are live or drained now."""
        async with self._writing:
            live = [
                health
                for health in self.health.values()
                if health.live and (health.is_current or self._drained.get(health.server.name))
            ]
            # Draining the last servers must not stop inspection.
            working = [h for h in live if h.server.name not in self._drained] or live
            keeping = [h for h in live if h in working or not self._drained[h.server.name]]
            trusted = [health for health in self.health.values() if health.deserves_trust]
            fenced = [h for h in self.health.values() if h.trusted and h not in trusted]
            await self._place_homes(live, working, keeping, _ids(trusted))
            await self._announce(_ids(trusted))
            helpers = [health for health in working if health.trusted]
            if all(health.heartbeat for health in helpers):
                await self._place_helpers(helpers)
            # As with a home's term, the new one must reach a helper after every packet sent to it.
            for health in fenced:
                health.helper_term = (health.helper_term + 1) % _TERMS
            for health in self.health.values():
                health.serving = health in live

    async def _place_homes(
        self,
        live: list[Health],
        working: list[Health],
        keeping: list[Health],
        trusted: frozenset[int],
    ) -> None:
        affinities = [health.heartbeat["affinity"] for health in live if health.heartbeat]
        self._dispatch.affinity = max(affinities, default=self._dispatch.affinity)
        policy = self._context.policy
        # Place again every five seconds in any case, to rebalance home buckets that have emptied.
        tick = int(time.monotonic() / 5)
        state = (_ids(live), _ids(working), _ids(keeping), policy.servers, policy.on_failure, tick)
        if (state, trusted) == self._placed:
            return
        self._placed = state, trusted
        # First refuse the old home's releases, which would leave out of order with the new home's.
        await self._signals.become(self._signal_entries(_ids(keeping), trusted))
        async with self._table.writing:  # no session may start on a home bucket while it moves
            self._dispatch.place_homes(_ids(working), _ids(keeping), self._table.by_home_bucket)
            await self._home_buckets.become(self._dispatch.home_bucket_entries(policy.on_failure))
        # Advance terms last, so that a server learns its new term after every packet sent to it.
        for health in self._keeping:
            if health.server.id not in _ids(keeping) and health.term is not None:
                health.term = (health.term + 1) % _TERMS
        self._keeping = keeping

    async def _announce(self, trusted: frozenset[int]) -> None:
        """Tells the homes which helpers the switch now accepts. They wait for no other."""
        before = _ids(health for health in self.health.values() if health.trusted)
        for server_id, health in self.health.items():
            health.trusted = server_id in trusted
        for server_id in before - trusted:
            log.warning("%s is fenced as a helper", self.health[server_id].server.name)
            self._context.events["helper_fenced"] += 1
        if trusted != before:
            self._send_rosters()
        if trusted - before:  # the homes must know of a helper before it gets a stripe
            await self._barrier.cross()

    async def _place_helpers(self, working: list[Health]) -> None:
        # Only servers with the commonest ruleset may help, so that their verdicts agree.
        digests = Counter(health.heartbeat["digest"] for health in working)
        del digests[0]  # a server reports 0 while it reloads its rules
        usual = max(digests, key=lambda digest: (digests[digest], digest), default=None)
        helpers = [health for health in working if health.heartbeat["digest"] == usual]
        measured = [h.heartbeat["capacity"] for h in helpers if h.heartbeat["capacity"]] or [1]
        mean = sum(measured) / len(measured)
        before = self._dispatch.helpers
        capacities = {h.server.id: h.heartbeat["capacity"] or mean for h in helpers}
        carried = sum(health.heartbeat["carried"] for health in working)
        spreading, self._carried = carried != self._carried, carried
        self._dispatch.place_helpers(
            self._ejection.weights(capacities, time.monotonic(), spreading=spreading)
        )
        if self._dispatch.helpers != before:
            await self._buckets.become(self._dispatch.bucket_entries())
            if set(self._dispatch.helpers) != set(before):
                self._send_rosters()

    def _signal_entries(self, homes: frozenset[int], helpers: frozenset[int]) -> Iterable[Entry]:
        yield from controller_signals(self._context.options.cpu_port)
        for server_id, health in self.health.items():
            yield from home_signals(health.server.port, server_id, accepted=server_id in homes)
            yield from helper_signals(health.server.port, server_id, accepted=server_id in helpers)

    def home_of(self, session: Session) -> str | None:
        home = NOBODY if session.home_bucket is None else self._dispatch.homes[session.home_bucket]
        return self.health[home].server.name if home in self.health else None

    def sessions_at(self, server_id: int) -> int:
        homes = self._dispatch.homes
        return sum(n for at, n in self._table.by_home_bucket.items() if homes[at] == server_id)

    def status(self) -> dict[str, dict[str, Any]]:
        return {
            health.server.name: {
                **{each.name: 0 for each in _HEARTBEAT.fields},
                **health.heartbeat,
                "drops": health.drops,
                "id": server_id,
                "live": health.live and health.serving,
                "draining": health.server.name in self._drained,
                "weight": self._dispatch.helpers.count(server_id),
                "sessions": self.sessions_at(server_id),
                "report": self._site_sync.status(server_id),
            }
            for server_id, health in self.health.items()
        }


def _ids(servers: Iterable[Health]) -> frozenset[int]:
    return frozenset(health.server.id for health in servers)
