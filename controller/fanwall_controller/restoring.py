"""Puts the open sessions back into a switch that has restarted, or that another client wiped."""

import logging
import time
from collections.abc import Iterable

from fanwall.clock import steady
from fanwall.flows import TCP
from fanwall.headers import CONSTANTS, Kind
from fanwall.program.entries import Entry
from fanwall_controller.inspection.servers import Servers
from fanwall_controller.p4runtime.barrier import Barrier
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.p4runtime.replication import write_groups
from fanwall_controller.sessions.expiry import ANSWERED, HANDSHAKE_DONE
from fanwall_controller.sessions.recovery import permitted
from fanwall_controller.sessions.session import CLOSING, ESTABLISHED, Record, Session
from fanwall_controller.sessions.table import EPOCH_HELD, SessionTable

LINK_SECONDS = 10  # how long a server's link may take to come up after the switch's restart

_CLOSED = HANDSHAKE_DONE | CONSTANTS["TCP_CLIENT_FIN"] | CONSTANTS["TCP_SERVER_FIN"]
_WRITTEN_AT_ONCE = 256
_TRIES = 5

log = logging.getLogger(__name__)


class SavedSessions:
    """The sessions and their homes, kept from a lost connection in case the switch restarted."""

    def __init__(self) -> None:
        self.sessions: list[Session] = []
        self.unadopted: Iterable[Record] = ()  # if it was lost soon after a restart
        self.dispatch: list[Entry] = []  # the entries that give sessions their homes
        self.blocked: set[tuple[int, int]] = set()  # slots and epochs that Suricata has blocked
        self.lost_at = 0.0  # monotonic

    def release(self) -> None:
        """Frees the saved copy, once a new connection's session table has replaced it."""
        self.forget_sessions()
        self.dispatch = []

    def forget_sessions(self) -> None:
        self.sessions, self.unadopted = [], ()

    def keep(self, table: SessionTable, servers: Servers) -> None:
        self.blocked = {at for at in (*self.blocked, *servers.reports.blocked()) if table.at(*at)}
        self.sessions = [session for session in table if session.installed]
        self.unadopted = iter(table.backlog.take_next, None) if table.backlog else ()
        self.dispatch, self.lost_at = servers.placement.entries, time.monotonic()


def _state_bits(session: Session) -> int:
    """The value that the session's TCP state register should have."""
    if session.service[0] != TCP:
        return 0
    if session.state is CLOSING:
        return _CLOSED
    # A session whose counters were never read is young, and has most likely connected since.
    if session.state is ESTABLISHED or not session.traffic.packets:
        return HANDSHAKE_DONE
    return ANSWERED if session.is_answered else 0


class Restorer:
    """Runs before the interfaces are written, so that no packet meets a half-restored session."""

    def __init__(
        self, context: Context, table: SessionTable, barrier: Barrier, saved: SavedSessions
    ) -> None:
        self._context = context
        self._table = table
        self._barrier = barrier
        self._saved = saved
        self._unconfirmed: dict[int, Session] = {}  # by slot: registers not yet confirmed

    async def restore(self) -> None:
        """The caller must then check the sessions against the policy, which may have changed."""
        context, saved, now = self._context, self._saved, time.monotonic()
        began = steady()
        found = (permitted(context.policy, record, began, now) for record in saved.unadopted)
        saved.sessions += filter(None, found)
        sessions = [session for session in saved.sessions if not session.ended]
        self._table.adopt(sessions)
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

    def _is_blocked(self, session: Session) -> bool:
        return (session.slot, session.epoch) in self._saved.blocked

    async def _write_registers(self) -> None:
        """Registers are set by sending packets, so this repeats until the switch has answered."""
        self._unconfirmed = {
            session.slot: session
            for session in self._table
            if _state_bits(session) or session.epoch & EPOCH_HELD or self._is_blocked(session)
        }
        at_once = self._context.switch.traits.restored_at_once
        for _ in range(_TRIES):
            sessions = list(self._unconfirmed.values())
            for start in range(0, len(sessions), at_once):
                for session in sessions[start : start + at_once]:
                    self._set_registers(session)
                await self._barrier.cross()
        for session in self._unconfirmed.values():
            self._table.end(session, "refused_by_switch")

    def _set_registers(self, session: Session) -> None:
        slot, epoch = session.slot, session.epoch
        if self._is_blocked(session):
            self._context.signal(
                Kind.SET_FLAGS, slot=slot, epoch=epoch, session_flags=CONSTANTS["SESSION_BLOCKED"]
            )
        if epoch & EPOCH_HELD:
            self._context.end_hold(slot, epoch)
        self._context.query(slot, epoch, _state_bits(session))

    def on_answer(self, slot: int) -> None:
        self._unconfirmed.pop(slot, None)
