"""Ends idle and closed sessions, by polling counters: not every switch can age an entry out."""

import asyncio
import time
from array import array
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from fanwall.clock import steady
from fanwall.flows import TCP
from fanwall.headers import CONSTANTS
from fanwall_controller.p4runtime.barrier import Barrier
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.sessions.counters import KEYED_BATCH
from fanwall_controller.sessions.keys import flow_in, service_in
from fanwall_controller.sessions.session import CLOSING, ESTABLISHED, OPENING, Session
from fanwall_controller.sessions.table import SessionTable, in_quanta

ANSWERED, _ACKNOWLEDGED = CONSTANTS["TCP_ANSWERED"], CONSTANTS["TCP_ESTABLISHED"]
HANDSHAKE_DONE = ANSWERED | _ACKNOWLEDGED
_RESET = CONSTANTS["TCP_RESET"]
_BOTH_FINS = CONSTANTS["TCP_CLIENT_FIN"] | CONSTANTS["TCP_SERVER_FIN"]
_LONGEST_EMPTY_SEGMENT = 160  # bytes in a frame with a VLAN tag, a shim and all TCP options
_TICK = 0.125  # seconds; checks are scheduled to this precision
_CHECKS_IN_A_TIMEOUT = 4  # so a session outlives its timeout by at most a quarter
_LONGEST_BYTE_CHECK = 8  # seconds between checks of a session whose rule has express_after
_FIRST_QUERY_CHECK = 1  # seconds until a DNS or NTP query is first checked for its answer
_SHORTEST_COPY_CHECK = 4  # seconds
_MOST_ANSWERS = 4
_LARGEST_BATCH = 4096
_MOST_SERVICES = 4096


def _server_has_sent_data(session: Session) -> bool:
    traffic = session.traffic
    return traffic.reply_bytes > traffic.reply_packets * _LONGEST_EMPTY_SEGMENT


def _is_query(session: Session) -> bool:
    """Whether it is a one-off query, and not a tunnel on that port or NTP between two peers."""
    arrives = flow_in(session.client_key)
    is_symmetric = arrives.source_port == arrives.destination_port
    return not is_symmetric and session.traffic.reply_packets <= _MOST_ANSWERS


class Expiry:
    def __init__(self, context: Context, table: SessionTable, barrier: Barrier) -> None:
        self._context = context
        self._table = table
        self._barrier = barrier
        # The slots to check at each tick. A rescheduled slot stays listed, and is skipped.
        self._due: defaultdict[int, array[int]] = defaultdict(lambda: array("I"))
        self._next_checks = array("Q", [0]) * table.capacity  # ticks, by slot
        self._tick = int(time.monotonic() / _TICK)
        self._timeouts = context.policy.timeouts
        self._by_service: dict[tuple[int, int], tuple[float, bool]] = {}  # a cache of those
        self._unanswered: dict[int, set[Session]] = {}  # a set for each running ask_states()
        self._lacking: dict[int, set[Session]] = {}  # and for each lacking_syn_ack()
        self.never_idle: Container[Session] = ()  # FTP's control connections, during a transfer

    def _timing(self, session: Session) -> tuple[float, float]:
        """The session's idle timeout, and the seconds between checks of its counters."""
        timeouts = self._context.policy.timeouts
        if session.state is CLOSING:
            timeout, is_query = timeouts.tcp_closing, False
        else:
            if timeouts is not self._timeouts or len(self._by_service) > _MOST_SERVICES:
                self._timeouts, self._by_service = timeouts, {}
            service = service_in(session.client_key, session.server_key)
            timeout, is_query = self._by_service.get(service) or self._look_up(service)
        shortest = timeout
        if session.state is OPENING:  # it may be established by now, with a shorter timeout
            timeout = timeouts.tcp_opening
            shortest = min(shortest, timeout)
        interval = shortest / _CHECKS_IN_A_TIMEOUT
        if is_query and _is_query(session):
            packets, _, answers, _ = session.traffic
            if answers and answers >= packets:
                timeout = interval = min(timeout, timeouts.udp_answered)
            else:  # check early at first, since most queries are answered at once
                interval = min(interval, max(2 * (steady() - session.began), _FIRST_QUERY_CHECK))
        if session.rule.express_after and session.home_bucket is not None:
            idle = time.monotonic() - session.last_active
            interval = min(interval, max(idle / 2, 2 * _TICK), _LONGEST_BYTE_CHECK)
        return timeout, interval

    def _look_up(self, service: tuple[int, int]) -> tuple[float, bool]:
        """Its idle timeout, and whether `udp_answered` may apply to it."""
        timeouts = self._timeouts
        found = self._by_service[service] = timeouts.idle(*service), service in timeouts.queries
        return found

    def watch(self, session: Session, now: float) -> None:
        """Schedules a session's next check. Call it again when its state or timeout changes."""
        self._check_at(session, now + self._timing(session)[1])

    def watch_copy(self, session: Session, now: float) -> None:
        """Only the peer sees a copy's packets, so it counts as active until its next check."""
        session.last_active = now + max(self._timing(session)[1], _SHORTEST_COPY_CHECK)
        self._check_at(session, session.last_active)

    def _check_at(self, session: Session, when: float) -> None:
        tick = int(when / _TICK) + 1
        if tick <= self._tick:
            tick = self._tick + 1
        self._next_checks[session.slot] = tick
        self._due[tick].append(session.slot)

    def ask_state(self, session: Session, adding: int = 0) -> None:
        """Queries the TCP state, for on_state(). `adding` are state bits for the switch to set."""
        self._context.query(session.slot, session.epoch, adding)

    def close_in_switch(self, slot: int, epoch: int) -> None:
        """For a session that its home has reset: the switch does not follow a server's packets."""
        if (session := self._table.at(slot, epoch)) and session.state is not CLOSING:
            self.ask_state(session, adding=HANDSHAKE_DONE | _BOTH_FINS)

    async def ask_states(self, sessions: Sequence[Session]) -> list[Session]:
        """Queries the sessions' TCP states, waits, and returns those whose answer was lost."""
        lost = []
        traits = self._context.switch.traits
        for batch in self._batches(sessions, traits.asked_at_once, traits.query_growth):
            # A query about an ended session would reset the state of the next one in its slot.
            asked = [session for session in batch if not session.ended]
            unanswered = set(asked)
            self._unanswered[id(unanswered)] = unanswered
            try:
                for session in asked:
                    self.ask_state(session)
                await self._barrier.cross()
            finally:
                del self._unanswered[id(unanswered)]
            lost += [session for session in unanswered if not session.ended]
        return lost

    async def lacking_syn_ack(self, sessions: Sequence[Session]) -> list[Session]:
        """The open sessions in which the switch says that it has seen no SYN from the server."""
        lacking = self._lacking[id(sessions)] = set(sessions)
        try:
            lacking.difference_update(await self.ask_states(sessions))
        finally:
            del self._lacking[id(sessions)]
        return [session for session in sessions if session in lacking and not session.ended]

    def on_state(self, session: Session, state_bits: int) -> None:
        for lacking in self._lacking.values() if state_bits & ANSWERED else ():
            lacking.discard(session)
        for unanswered in self._unanswered.values():
            unanswered.discard(session)
        if state_bits & _RESET or state_bits & _BOTH_FINS == _BOTH_FINS:
            self.on_closed(session)
        elif session.state is OPENING:
            now = time.monotonic()
            if not state_bits & _ACKNOWLEDGED and _server_has_sent_data(session):
                # Data flows, so the switch missed the handshake: part of it took the slow path.
                state_bits = HANDSHAKE_DONE
                self.ask_state(session, adding=state_bits)
            if state_bits & _ACKNOWLEDGED:
                self._table.set_state(session, ESTABLISHED)
                self.watch(session, now)
            elif now - session.last_active >= self._context.policy.timeouts.tcp_opening:
                self._table.end(session, "half_open")

    def on_closed(self, session: Session) -> None:
        if session.state is not CLOSING:
            self._table.set_state(session, CLOSING)
            session.last_active = time.monotonic()
            self.watch(session, session.last_active)

    async def keep_expiring(self) -> None:
        traits, counters = self._context.switch.traits, self._table.counters
        pause = max(traits.seconds_between_reads, self._context.options.timing.expiry_seconds)
        while True:
            await asyncio.sleep(pause)
            due = await self._without_copies(self._take_due())
            many = counters.reads_whole_table(len(due))
            read_at = time.monotonic()
            if many:
                await counters.read(due)
            for batch in self._batches(due, KEYED_BATCH, 2 * _CHECKS_IN_A_TIMEOUT):
                if many:
                    await asyncio.sleep(0.001)
                else:
                    read_at = time.monotonic()
                    await counters.read(batch, at_once=len(batch))
                await self.ask_states(self._check(batch, read_at))

    def _take_due(self) -> list[Session]:
        due = []
        while self._tick < int(time.monotonic() / _TICK):
            self._tick += 1
            for slot in self._due.pop(self._tick, ()):
                if self._next_checks[slot] == self._tick and (session := self._table.in_slot(slot)):
                    self._next_checks[slot] = 0
                    due.append(session)
        return due

    async def _without_copies(self, due: list[Session]) -> list[Session]:
        if not (copies := self._table.copies):
            return due
        own = []
        async for session in in_quanta(due):
            if copies[session.slot]:
                self.watch_copy(session, time.monotonic())
            else:
                own.append(session)
        return own

    def _batches(
        self, sessions: Sequence[Session], least: int, growth: int
    ) -> Iterator[Sequence[Session]]:
        """Batches grow with the rate of new sessions, so that expiry keeps up under load."""
        events, start, size = self._context.events, 0, least
        while start < len(sessions):
            opened = events["opened"]
            yield sessions[start : start + size]
            start += size
            size = min(least + growth * (events["opened"] - opened), _LARGEST_BATCH)

    def _check(self, sessions: Sequence[Session], read_at: float) -> list[Session]:
        """Ends or reschedules sessions whose counters were read at `read_at`.

        Returns those whose TCP state to query: only the switch sees a handshake finish, and its
        notice of a close can be lost.
        """
        now, unsure = time.monotonic(), []
        for session in sessions:
            if session.ended:
                continue
            state, idle = session.state, read_at - session.last_active
            timeout, wait = self._timing(session)
            if idle >= timeout and state is ESTABLISHED and session in self.never_idle:
                session.last_active, idle = read_at, 0
            if idle >= timeout and state is not OPENING:
                self._table.end(session, "closed" if state is CLOSING else "idle")
                continue
            if session.home_bucket is not None and session.has_earned_express():
                session.handed_over = True
                self._table.change(session, None, session.limit)
                self._context.events["handed_over"] += 1
            # A closing session expects no more packets, so check it only at its timeout.
            if state is CLOSING or 0 < timeout - idle < wait:
                wait = timeout - idle
            self._check_at(session, now + wait)
            if state is OPENING:
                if session.is_answered or idle >= timeout:
                    unsure.append(session)
            elif state is ESTABLISHED and session.client_key[1] == TCP:
                unsure.append(session)
        return unsure
