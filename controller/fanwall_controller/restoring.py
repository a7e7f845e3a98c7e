"""Puts the open sessions back into a switch that has restarted, or that another client wiped."""

import asyncio
import gc
import logging
import time
import weakref
from collections.abc import Callable, Iterable

from fanwall.clock import steady
from fanwall.flows import TCP
from fanwall.program.entries import Entry
from fanwall_controller.inspection.servers import Servers
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.p4runtime.replication import write_groups
from fanwall_controller.sessions.expiry import ANSWERED, HANDSHAKE_DONE
from fanwall_controller.sessions.recovery import permitted
from fanwall_controller.sessions.registers import BLOCKED, CLOSED, JUDGED, Registers
from fanwall_controller.sessions.session import CLOSING, ESTABLISHED, Record, Session
from fanwall_controller.sessions.table import EPOCH_HELD, SessionTable

LINK_SECONDS = 10  # how long a server's link may take to come up after the switch's restart

_WRITTEN_AT_ONCE = 256
_COLLECTION_PAUSES = 2, 10, 100  # seconds

log = logging.getLogger(__name__)


class SavedSessions:
    """The sessions and their homes, kept from a lost connection in case the switch restarted."""

    def __init__(self) -> None:
        self.sessions: list[Session] = []
        self.unadopted: Iterable[Record] = ()  # if it was lost soon after a restart
        self.dispatch: list[Entry] = []  # the entries that give sessions their homes
        self.blocked: dict[int, int] = {}  # as in SessionTable
        self.lost_at = 0.0  # monotonic
        self._table: Callable[[], SessionTable | None] = lambda: None  # until it is freed

    def release(self) -> None:
        """Frees the saved copy, once a new connection's session table has replaced it."""
        self.forget_sessions()
        self.dispatch, self.blocked = [], {}

    def forget_sessions(self) -> None:
        self.sessions, self.unadopted = [], ()

    def keep(self, table: SessionTable, servers: Servers) -> None:
        self.blocked, self._table = dict(table.blocked), weakref.ref(table)
        self.sessions = [session for session in table if session.installed]
        self.unadopted = iter(table.backlog.take_next, None) if table.backlog else ()
        self.dispatch, self.lost_at = servers.placement.entries, time.monotonic()

    async def free_old_table(self) -> None:
        """Full collections are days apart, and a task may use the lost table for a while yet."""
        for pause in _COLLECTION_PAUSES:
            await asyncio.sleep(pause)
            if self._table() is None:
                return
            gc.collect()

    def block_again(self, table: SessionTable) -> None:
        """The switch's entries do not say which sessions are blocked."""
        for slot, epoch in self.blocked.items():
            if session := table.in_slot(slot):
                table.set_blocked(session, session.epoch == epoch)


def _state_bits(session: Session) -> int:
    """The value that the session's TCP state register should have."""
    if session.service[0] != TCP:
        return 0
    if session.state is CLOSING:
        return CLOSED
    # A session whose counters were never read is young, and has most likely connected since.
    if session.state is ESTABLISHED or not session.traffic.packets:
        return HANDSHAKE_DONE
    return ANSWERED if session.is_answered else 0


class Restorer:
    """Runs before the interfaces are written, so that no packet meets a half-restored session."""

    def __init__(
        self, context: Context, table: SessionTable, registers: Registers, saved: SavedSessions
    ) -> None:
        self._context = context
        self._table = table
        self._registers = registers
        self._saved = saved

    async def restore(self) -> None:
        """The caller must then check the sessions against the policy, which may have changed."""
        context, saved, now = self._context, self._saved, time.monotonic()
        began = steady()
        found = (permitted(context.policy, record, began, now) for record in saved.unadopted)
        saved.sessions += filter(None, found)
        sessions = [session for session in saved.sessions if not session.ended]
        self._table.adopt(sessions)
        saved.block_again(self._table)
        outage, timeouts = now - saved.lost_at, context.policy.timeouts
        for session in sessions:
            if outage >= timeouts.idle(*session.service):
                self._table.end(session, "idle")
            else:
                session.rebase()
                session.last_active = now  # its hosts may have been sending during the outage
        await write_groups(context.switch, context.policy.servers, context.options.cpu_port)
        dispatch = Installed(context.switch, {entry.table for entry in saved.dispatch})
        await dispatch.load()
        await dispatch.become(saved.dispatch)
        sessions = list(self._table)
        for start in range(0, len(sessions), _WRITTEN_AT_ONCE):
            await self._table.reinstall(sessions[start : start + _WRITTEN_AT_ONCE])
        await self._write_registers()
        restored = len(self._table)
        context.events["restored"] += restored
        log.info("put back %d sessions, %.1f s after the switch lost them", restored, outage)

    async def _write_registers(self) -> None:
        wanted = {}
        for session in self._table:
            milestones, flags = _state_bits(session), 0
            is_under_way = session.client_key[1] != TCP or milestones >= HANDSHAKE_DONE
            if session.home_bucket is not None and is_under_way:
                flags = JUDGED  # or a new home would take its next packet for its first
            if session.slot in self._table.blocked:
                flags |= BLOCKED
            if milestones or flags or session.epoch & EPOCH_HELD:
                wanted[session] = milestones, flags
        await self._registers.write(wanted)
