"""Ends idle sessions. It reads their counters, since not every switch can time an entry out."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Sequence

from fanwall.context import Context
from fanwall.policy.model import TCP
from fanwall.sessions.counters import read_all_traffic, read_traffic
from fanwall.sessions.session import Session, State
from fanwall.sessions.table import SessionTable
from fanwall.wire import CONSTANTS, Kind

ANSWERED, ESTABLISHED = CONSTANTS["TCP_ANSWERED"], CONSTANTS["TCP_ESTABLISHED"]
_RESET = CONSTANTS["TCP_RESET"]
_BOTH_FINS = CONSTANTS["TCP_CLIENT_FIN"] | CONSTANTS["TCP_SERVER_FIN"]
_LONGEST_EMPTY_SEGMENT = 160  # as a frame, with a tag, a shim and every option
_TICK = 0.125
_CHECKS_IN_A_TIMEOUT = 4  # so a session ends at most a quarter late
_LONGEST_BYTE_CHECK = 8  # seconds, for an idle session that may earn the express path
_TOFINO_PASS = 5  # seconds
_MANY = 256
_BATCH = 32  # new sessions wait for a read, and BMv2 queues only 64 answers


def _server_has_sent_data(session: Session) -> bool:
    traffic = session.traffic
    return traffic.reply_bytes > traffic.reply_packets * _LONGEST_EMPTY_SEGMENT


class Expiry:
    def __init__(self, context: Context, table: SessionTable) -> None:
        self._context = context
        self._table = table
        self._due: defaultdict[int, set[Session]] = defaultdict(set)
        self._tick = int(time.monotonic() / _TICK)
        table.on_end.append(lambda session, _: self._unschedule(session))

    def timeout(self, session: Session) -> float:
        if session.state is State.ESTABLISHED:
            return self._established_timeout(session)
        timeouts = self._context.policy.timeouts
        return timeouts.tcp_opening if session.state is State.OPENING else timeouts.tcp_closing

    def _established_timeout(self, session: Session) -> float:
        flow = session.client.inside
        return self._context.policy.timeouts.idle(flow.protocol, flow.destination_port)

    def watch(self, session: Session, now: float) -> None:
        """Also after its state or its timeout has changed."""
        self._check_at(session, now + self._interval(session))

    def _interval(self, session: Session) -> float:
        timeout = self.timeout(session)
        if session.state is State.OPENING:  # the switch may have moved on, to a shorter timeout
            timeout = min(timeout, self._established_timeout(session))
        interval = timeout / _CHECKS_IN_A_TIMEOUT
        if session.rule.express_after and session.lane is not None:
            idle = time.monotonic() - session.last_active
            return min(interval, max(idle / 2, 2 * _TICK), _LONGEST_BYTE_CHECK)
        return interval

    def _check_at(self, session: Session, when: float) -> None:
        if not self._context.options.replay:
            self._unschedule(session)
            session.due = max(math.ceil(when / _TICK), self._tick + 1)
            self._due[session.due].add(session)

    def _unschedule(self, session: Session) -> None:
        if session.due in self._due:
            self._due[session.due].discard(session)

    def ask_state(self, session: Session, adding: int = 0) -> None:
        """The answer comes to on_state(). `adding` are milestones that the switch missed."""
        self._context.signal(Kind.QUERY, slot=session.slot, epoch=session.epoch, note=adding)

    def on_state(self, session: Session, milestones: int) -> None:
        if milestones & _RESET or milestones & _BOTH_FINS == _BOTH_FINS:
            self.on_closed(session)
        elif session.state is State.OPENING:
            now = time.monotonic()
            if not milestones & ESTABLISHED and _server_has_sent_data(session):
                # The switch missed the handshake, of which a part took the slow path.
                milestones = ANSWERED | ESTABLISHED
                self.ask_state(session, adding=milestones)
            if milestones & ESTABLISHED:
                session.state = State.ESTABLISHED
                self.watch(session, now)
            elif now - session.last_active >= self.timeout(session):
                self._table.end(session, "half_open")

    def on_closed(self, session: Session) -> None:
        if session.state is not State.CLOSING:
            session.state = State.CLOSING
            session.last_active = time.monotonic()
            self.watch(session, session.last_active)

    async def keep_expiring(self) -> None:
        on_tofino = self._context.switch.pipeline.on_tofino
        while True:
            await asyncio.sleep(_TOFINO_PASS if on_tofino else _TICK)
            due: list[Session] = []
            while self._tick < int(time.monotonic() / _TICK):
                self._tick += 1
                due += self._due.pop(self._tick, ())
            # A Tofino copies the whole table from the chip for each counter that it is asked for.
            many = len(due) > (1 if on_tofino else max(len(self._table) // 4, _MANY))
            read_at = time.monotonic()
            if many:
                await read_all_traffic(self._context.switch, due)
            for start in range(0, len(due), _BATCH):
                batch = due[start : start + _BATCH]
                await (asyncio.sleep(0.002) if many else self.read_traffic(batch))
                self._check(batch, read_at)

    def _check(self, sessions: Sequence[Session], read_at: float) -> None:
        """Only until `read_at` are their counters known to have stood still."""
        now = time.monotonic()
        for session in sessions:
            if session.ended:
                continue
            timeout, idle = self.timeout(session), read_at - session.last_active
            if idle >= timeout and session.state is not State.OPENING:
                self._table.end(session, "closed" if session.state is State.CLOSING else "idle")
                continue
            if session.lane is not None and session.has_earned_express():
                session.handed_over = True
                self._table.change(session, None, False, session.limit)
                self._context.events["handed_over"] += 1
            wait = self._interval(session)
            if session.state is State.CLOSING:
                wait = timeout - idle  # its last packets are gone, so spare the reads
            elif idle < timeout:
                wait = min(wait, timeout - idle)
            self._check_at(session, now + wait)
            # Only the switch knows whether a handshake ended, and a notice of closing can be lost.
            if session.client.inside.protocol == TCP and session.state is not State.CLOSING:
                self.ask_state(session)

    async def read_traffic(self, sessions: Sequence[Session]) -> None:
        """Brings the sessions' counters, and their time of last activity, up to date."""
        async with self._table.writing:
            present = [session for session in sessions if session.installed and not session.ended]
            await read_traffic(self._context.switch, present)
