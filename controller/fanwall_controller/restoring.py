"""Puts the open sessions back into a switch that has restarted, or that another client wiped."""

import logging
import time
from collections.abc import Callable, Sequence
from itertools import chain

from fanwall.flows import TCP
from fanwall.headers import CONSTANTS, Kind
from fanwall.program.entries import Entry
from fanwall.program.pipeline import INSERT
from fanwall_controller.inspection.servers import Servers
from fanwall_controller.p4runtime.barrier import Barrier
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.p4runtime.replication import write_groups
from fanwall_controller.p4runtime.switch import Refused, Switch
from fanwall_controller.sessions.expiry import ANSWERED, HANDSHAKE_DONE
from fanwall_controller.sessions.rows import rows_of
from fanwall_controller.sessions.session import CLOSING, ESTABLISHED, Session
from fanwall_controller.sessions.table import EPOCH_HELD, SessionTable

LINK_SECONDS = 10  # how long a server's link may take to come up after the switch's restart

_CLOSED = HANDSHAKE_DONE | CONSTANTS["TCP_CLIENT_FIN"] | CONSTANTS["TCP_SERVER_FIN"]
_STANDBY_SECONDS = 2
_WRITTEN_AT_ONCE = 256
_TRIES = 5

log = logging.getLogger(__name__)


class Memory:
    """What outlasts a connection to the switch."""

    def __init__(self) -> None:
        self.sessions: list[Session] = []
        self.dispatch: list[Entry] = []  # the entries that give sessions their homes
        self.blocked: set[tuple[int, int]] = set()  # by Suricata; slots and epochs
        self.lost_at = 0.0  # monotonic
        self._stood_by = False

    async def become_primary(self, switch: Switch, on_standby: Callable[[], None]) -> None:
        """A standby lets the old primary reach a restarted switch first: it has the sessions."""

        def stand_by() -> None:
            self._stood_by = True
            on_standby()

        await switch.become_primary(stand_by, _STANDBY_SECONDS if self._stood_by else 0)
        self._stood_by = False

    def release(self) -> None:
        """Once a controller is in charge, its table is the record."""
        self.sessions, self.dispatch = [], []

    def keep(self, table: SessionTable, servers: Servers) -> None:
        self.blocked = {at for at in (*self.blocked, *servers.reports.blocked()) if table.at(*at)}
        self.sessions = [session for session in table if session.installed]
        self.dispatch, self.lost_at = servers.entries, time.monotonic()


def _milestones(session: Session) -> int:
    if session.service[0] != TCP:
        return 0
    if session.state is CLOSING:
        return _CLOSED
    # One whose counters were never read is too young for us to know, and has likely connected.
    if session.state is ESTABLISHED or not session.traffic.packets:
        return HANDSHAKE_DONE
    return ANSWERED if session.is_answered else 0


class Restorer:
    """Works while the switch has no interfaces, so no packet can meet half a session."""

    def __init__(
        self, context: Context, table: SessionTable, barrier: Barrier, memory: Memory
    ) -> None:
        self._context = context
        self._table = table
        self._barrier = barrier
        self._memory = memory
        self._untold: dict[int, Session] = {}  # by slot

    async def restore(self) -> None:
        """The caller has yet to judge them by the policy, which may have changed."""
        context, memory, now = self._context, self._memory, time.monotonic()
        sessions = [session for session in memory.sessions if not session.ended]
        self._table.adopt(sessions)
        outage, timeouts = now - memory.lost_at, context.policy.timeouts
        for session in sessions:
            if outage >= timeouts.idle(*session.service):
                self._table.end(session, "idle")
            else:
                session.rebase()
                session.last_active = now  # its ends may have been trying all along
        await write_groups(context.switch, context.policy.servers, context.options.cpu_port)
        dispatch = Installed(context.switch, {entry.table for entry in memory.dispatch})
        await dispatch.load()
        await dispatch.become(memory.dispatch)
        sessions = list(self._table)
        for start in range(0, len(sessions), _WRITTEN_AT_ONCE):
            await self._write(sessions[start : start + _WRITTEN_AT_ONCE])
        await self._write_registers()
        context.events["restored"] += len(self._table)
        log.info(
            "put back %d sessions, %.1f s after the switch lost them", len(self._table), outage
        )

    async def _write(self, sessions: Sequence[Session]) -> None:
        switch = self._context.switch
        owned = [(s, row) for s in sessions for row in chain.from_iterable(rows_of(s))]
        try:
            await switch.write(switch.pipeline.row_updates(INSERT, (row for _, row in owned)))
        except Refused as refusal:
            if not refusal.updates:
                raise
            for index in refusal.updates:
                self._table.end(owned[index][0], "refused_by_switch")

    def _is_blocked(self, session: Session) -> bool:
        return (session.slot, session.epoch) in self._memory.blocked

    async def _write_registers(self) -> None:
        """Only packets can write them, and a packet can be lost."""
        self._untold = {
            session.slot: session
            for session in self._table
            if _milestones(session) or session.epoch & EPOCH_HELD or self._is_blocked(session)
        }
        at_once = self._context.switch.traits.restored_at_once
        for _ in range(_TRIES):
            sessions = list(self._untold.values())
            for start in range(0, len(sessions), at_once):
                for session in sessions[start : start + at_once]:
                    self._tell(session)
                await self._barrier.cross()
        for session in self._untold.values():
            self._table.end(session, "refused_by_switch")

    def _tell(self, session: Session) -> None:
        slot, epoch = session.slot, session.epoch
        if self._is_blocked(session):
            self._context.signal(
                Kind.SET_FLAGS, slot=slot, epoch=epoch, session_flags=CONSTANTS["SESSION_BLOCKED"]
            )
        if epoch & EPOCH_HELD:
            self._context.end_hold(slot, epoch)
        self._context.query(slot, epoch, _milestones(session))

    def on_answer(self, slot: int) -> None:
        self._untold.pop(slot, None)
