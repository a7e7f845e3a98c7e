"""Holds a session's packets until the switch can carry them, and keeps them in order.

A TCP client waits for an answer, so its packets need only wait for the session's entries. Any other
sender may carry on, and the switch would pass its later packets ahead of those that are here. So
such a session starts in a hold (see hold.p4), which ends when all of these have gone back:

- the packets that came before its entries. All are here once a barrier has followed the write
- the packets that the hold has punted since
"""

import asyncio
from collections.abc import Callable
from functools import partial

from fanwall.flows import Flow
from fanwall.packets.parsing import Drop
from fanwall_controller.p4runtime.barrier import Barrier
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.table import EPOCH_HELD, MAX_HELD, SessionTable
from fanwall_controller.sessions.uplinks import pinned_hop
from fanwall_controller.slow_path.neighbours import Neighbours

MAX_HELD_BY_ONE = 256  # packets of one session, until its entries are written
# Wait only briefly for ARP or ND: packets to a silent host must still be inspected, and leave room.
_NEIGHBOUR_SECONDS = 0.5
_CROWDED = MAX_HELD // 4

Send = Callable[[], None]


class _Hold:
    __slots__ = ("credit", "is_complete", "later", "missed", "neighbour_timer")

    def __init__(self, neighbour_timer: asyncio.TimerHandle | None = None) -> None:
        self.missed: list[Send] = []  # punted before its entries were installed
        self.later: list[Send] = []  # punted since, by the switch's hold
        self.credit = 0  # from the shim of the last packet in `later`
        self.is_complete = False  # its entries are in, and every packet punted earlier has arrived
        self.neighbour_timer = neighbour_timer  # while its next hop is unknown


class Holds:
    def __init__(self, context: Context, table: SessionTable, neighbours: Neighbours) -> None:
        self._context = context
        self._neighbours = neighbours
        self._holds: dict[Session, _Hold] = {}
        self._packets = 0
        self._written: list[Session] = []  # since the last barrier
        self._has_work = asyncio.Event()
        table.on_installed.append(self._on_installed)
        table.on_end.append(self._on_end)

    def send(self, session: Session, send: Send) -> None:
        """Sends a packet that the switch did not match to its session, when its turn comes."""
        hold = self._holds.get(session)
        if hold is None:
            if session.installed:
                send()
                return
            hold = self._holds[session] = _Hold()
        if len(hold.missed) >= MAX_HELD_BY_ONE:
            raise Drop("shed_held")
        self._keep(session, hold, hold.missed, send)

    def send_later(self, session: Session, send: Send, credit: int) -> None:
        """Sends a packet that the switch's hold has punted, after the session's earlier ones."""
        if hold := self._holds.get(session):
            hold.credit = credit
            self._keep(session, hold, hold.later, send)
        else:
            send()
            self._context.end_hold(session.slot, session.epoch, credit)

    def _keep(self, session: Session, hold: _Hold, packets: list[Send], send: Send) -> None:
        if self._packets >= MAX_HELD:
            raise Drop("shed_held")
        packets.append(send)
        self._packets += 1
        if hold.neighbour_timer and self._packets >= _CROWDED:
            self._stop_waiting(session)

    def wait_for_next_hop(self, session: Session, inside: Flow) -> None:
        """Extends the hold until ARP or ND is answered, since packets can reorder in that wait."""
        if session.ingress.wire_to:
            return
        hop = pinned_hop(self._context, session, reply=False)
        stop = partial(self._stop_waiting, session)
        if self._neighbours.notify_if_unresolved(inside, stop, hop):
            timer = asyncio.get_running_loop().call_later(_NEIGHBOUR_SECONDS, stop)
            self._holds[session] = _Hold(neighbour_timer=timer)

    def _stop_waiting(self, session: Session) -> None:
        if (hold := self._holds.get(session)) and hold.neighbour_timer:
            hold.neighbour_timer.cancel()
            hold.neighbour_timer = None
            if hold.is_complete:
                self._release(session)

    def _on_installed(self, sessions: list[Session]) -> None:
        for session in sessions:
            if session.epoch & EPOCH_HELD:
                self._written.append(session)
            else:
                self._complete(session)
        if self._written:
            self._has_work.set()

    async def keep_releasing(
        self, barrier: Barrier, after_queued: Callable[[Session, Callable[[], None]], None]
    ) -> None:
        """`after_queued` calls back once the punts that the session has queued are handled."""
        while await self._has_work.wait():
            self._has_work.clear()
            written, self._written = self._written, []
            await barrier.cross()
            for session in written:
                after_queued(session, partial(self._complete, session))

    def _complete(self, session: Session) -> None:
        if hold := self._holds.get(session):
            hold.is_complete = True
            if not hold.neighbour_timer:
                self._release(session)

    def _release(self, session: Session) -> None:
        hold = self._holds.pop(session)
        packets = hold.missed + hold.later
        self._packets -= len(packets)
        for send in packets:
            send()
        if session.epoch & EPOCH_HELD:
            self._context.end_hold(session.slot, session.epoch, hold.credit)

    def _on_end(self, session: Session, _: str) -> None:
        if hold := self._holds.pop(session, None):
            for _packet in hold.missed + hold.later:
                self._packets -= 1
                self._context.events["ended_while_held"] += 1

    async def catch_up(self) -> None:
        """Returns once the packets that are held now, for installed sessions, have gone."""
        for session in [session for session in self._holds if session.installed]:
            while session in self._holds:
                await asyncio.sleep(0.002)
