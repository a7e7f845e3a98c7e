"""Keeps the switch's tables in step with the servers' health.

The order of the steps is what keeps packets in order. A server that loses a role is first refused
by the switch. Only then do others take over its work, and last it is told to discard what it holds.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from fanwall.headers import Spread
from fanwall.policy.model import Server
from fanwall.program.entries import Entry
from fanwall_controller.inspection.ejection import OutlierEjection
from fanwall_controller.inspection.health import TERMS, Health, ids
from fanwall_controller.inspection.homes_and_helpers import Dispatch, stripes_a_turn
from fanwall_controller.inspection.liveness import Liveness
from fanwall_controller.inspection.rosters import Rosters
from fanwall_controller.inspection.signals import controller_signals, helper_signals, home_signals
from fanwall_controller.p4runtime.barrier import Barrier
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.sessions.table import SessionTable

log = logging.getLogger(__name__)


class Placement:
    def __init__(
        self,
        context: Context,
        health: dict[int, Health],
        table: SessionTable,
        dispatch: Dispatch,
        barrier: Barrier,
        rosters: Rosters,
        drained: Mapping[str, bool],
    ) -> None:
        """`drained` names the servers that get no new work; true if their sessions must move."""
        self._context = context
        self._health = health
        self._table = table
        self._dispatch = dispatch
        self._barrier = barrier
        self._rosters = rosters
        self._drained = drained
        self._signals = Installed(context.switch, ("signals",))
        self._home_buckets = Installed(context.switch, ("home_buckets",))
        self._buckets = Installed(context.switch, ("helper_buckets",))
        self._writing = asyncio.Lock()
        self._placed: object = None
        self._keeping: list[Health] = []
        self.working: frozenset[int] = frozenset()  # the servers that get new work
        self._ejection = OutlierEjection()
        self._carried = 0  # packets that helpers had received, at the last placement

    @property
    def entries(self) -> list[Entry]:
        """The entries that give a restarted switch its homes back.

        Every helper is fenced, and so must discard its stripes, because the tags start again.
        """
        homes = ids(
            health for health in self._health.values() if self._accepts(home_signals, health.server)
        )
        return [*self._signal_entries(homes, frozenset()), *self._home_buckets.entries]

    def _accepts(self, role: Callable[..., Iterable[Entry]], server: Server) -> bool:
        return all(map(self._signals.holds, role(server.port, server.id, accepted=True)))

    async def adopt(self, grace: float) -> None:
        """Keeps the switch's live servers. Their first heartbeat gets `grace` extra seconds."""
        for installed in (self._signals, self._home_buckets, self._buckets):
            await installed.load()
        self._dispatch.adopt([*self._home_buckets.entries, *self._buckets.entries])
        for server in self._context.policy.servers:
            live, trusted = (self._accepts(role, server) for role in (home_signals, helper_signals))
            self._health[server.id] = Health(server, Liveness(grace), live, trusted=trusted)
        self._rosters.trusted = ids(health for health in self._health.values() if health.trusted)

    async def set_servers(self, servers: Iterable[Server]) -> list[int]:
        """Returns the ids that still stand for the same servers."""
        async with self._writing:  # a placement that is under way must finish with its own servers
            known = {health.server: health for health in self._health.values()}
            self._health.clear()
            self._health.update({each.id: known.get(each) or Health(each) for each in servers})
            self._placed = None
        return [server_id for server_id, health in self._health.items() if health.server in known]

    async def apply(self) -> None:
        """Writes homes and helpers to the switch, by which servers are live or drained now."""
        async with self._writing:
            live = [
                health
                for health in self._health.values()
                if health.live and (health.is_current or self._drained.get(health.server.name))
            ]
            # Draining the last servers must not stop inspection.
            # One that is not current may still release packets of sessions that have moved.
            current = [health for health in live if health.is_current]
            working = [h for h in current if h.server.name not in self._drained] or current
            keeping = [h for h in live if h in working or not self._drained[h.server.name]]
            trusted = [health for health in self._health.values() if health.deserves_trust]
            fenced = [h for h in self._health.values() if h.trusted and h not in trusted]
            await self._place_homes(live, working, keeping, ids(trusted))
            self.working = ids(working)
            await self._announce(ids(trusted))
            helpers = [health for health in working if health.trusted]
            if all(health.heartbeat for health in helpers):
                await self._place_helpers(helpers)
            # As with a home's term, the new one must reach a helper after every packet sent to it.
            for health in fenced:
                health.helper_term = (health.helper_term + 1) % TERMS
            for health in self._health.values():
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
        state = (ids(live), ids(working), ids(keeping), trusted, policy.on_failure, tick)
        if state == self._placed:
            return
        self._placed = state
        # First refuse the old home's releases, which would leave out of order with the new home's.
        await self._signals.become(self._signal_entries(ids(keeping), trusted))
        async with self._table.writing:  # no session may start on a home bucket while it moves
            self._dispatch.place_homes(ids(working), ids(keeping), self._table.tally.by_home_bucket)
            await self._home_buckets.become(self._dispatch.home_bucket_entries(policy.on_failure))
        # Advance terms last, so that a server learns its new term after every packet sent to it.
        for health in self._keeping:
            if health.server.id not in ids(keeping) and health.term is not None:
                health.term = (health.term + 1) % TERMS
        self._keeping = keeping

    async def _announce(self, trusted: frozenset[int]) -> None:
        """Tells the homes which helpers the switch now accepts. They wait for no other."""
        admitted = trusted - self._rosters.trusted
        for server_id, health in self._health.items():
            if health.trusted and server_id not in trusted:
                log.warning("%s is fenced as a helper", health.server.name)
                self._context.events["helper_fenced"] += 1
                health.fences += 1
            health.trusted = server_id in trusted
        self._rosters.announce(trusted)
        if admitted:  # the homes must know of a helper before it gets a stripe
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
        # `--spread always` is for trying stripes out, often on sessions shorter than two.
        is_auto = self._context.options.spread == Spread.AUTO
        self._dispatch.place_helpers(
            self._ejection.weights(capacities, time.monotonic(), spreading=spreading),
            stripes_a_turn(self._context.policy.mtu) if is_auto else 1,
        )
        if self._dispatch.helpers != before:
            await self._buckets.become(self._dispatch.bucket_entries())
            if set(self._dispatch.helpers) != set(before):
                self._rosters.send_all()

    def _signal_entries(self, homes: frozenset[int], helpers: frozenset[int]) -> Iterable[Entry]:
        yield from controller_signals(self._context.options.cpu_port)
        for server_id, health in self._health.items():
            yield from home_signals(health.server.port, server_id, accepted=server_id in homes)
            yield from helper_signals(health.server.port, server_id, accepted=server_id in helpers)
