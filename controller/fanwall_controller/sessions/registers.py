"""Sets the registers of sessions that did not open in this switch: TCP state, flags and holds."""

from collections.abc import Mapping

from fanwall.headers import CONSTANTS, Kind
from fanwall_controller.p4runtime.barrier import Barrier
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.sessions.expiry import HANDSHAKE_DONE
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.table import EPOCH_HELD, SessionTable

CLOSED = HANDSHAKE_DONE | CONSTANTS["TCP_CLIENT_FIN"] | CONSTANTS["TCP_SERVER_FIN"]
BLOCKED = CONSTANTS["SESSION_BLOCKED"]
# Session flags by which a home knows that another has judged the session's start, and assumes the
# largest window scales. The agent's session_flags.c has the layout.
JUDGED = 1 << 13 | 15 << 6 | 15 << 2

_TRIES = 5


class Registers:
    """Registers are set by sending packets, so a write repeats until the switch has answered."""

    def __init__(self, context: Context, table: SessionTable, barrier: Barrier) -> None:
        self._context, self._table, self._barrier = context, table, barrier
        self._unconfirmed: dict[int, Session] = {}  # by slot

    async def write(self, wanted: Mapping[Session, tuple[int, int]]) -> None:
        """Takes each session's TCP milestones, and its session flags or 0 to leave those alone.

        Ends a session whose registers cannot be set. Only one write may run at a time.
        """
        self._unconfirmed = {session.slot: session for session in wanted}
        at_once = self._context.switch.traits.restored_at_once
        for _ in range(_TRIES):
            sessions = list(self._unconfirmed.values())
            for start in range(0, len(sessions), at_once):
                for session in sessions[start : start + at_once]:
                    self._set(session, *wanted[session])
                await self._barrier.cross()
        unconfirmed, self._unconfirmed = self._unconfirmed, {}
        for session in unconfirmed.values():
            self._table.end(session, "refused_by_switch")

    def _set(self, session: Session, milestones: int, flags: int) -> None:
        if session.ended:  # its slot may be another's by now
            return
        slot, epoch = session.slot, session.epoch
        if flags:
            self._context.signal(Kind.SET_FLAGS, slot=slot, epoch=epoch, session_flags=flags)
        if epoch & EPOCH_HELD:
            self._context.end_hold(slot, epoch)
        self._context.query(slot, epoch, milestones)

    def take_answer(self, slot: int) -> bool:
        """Returns whether an answer to a state query was the one that a write awaits."""
        return self._unconfirmed.pop(slot, None) is not None
