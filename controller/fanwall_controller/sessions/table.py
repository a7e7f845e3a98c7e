"""The table of open sessions, and the order in which their entries are written to the switch."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from itertools import chain, compress, islice
from operator import not_
from typing import TYPE_CHECKING, TypeVar

from fanwall.clock import steady
from fanwall.flows import TCP, Flow
from fanwall.headers import CONSTANTS, EPOCH_EXPECTED
from fanwall.packets.parsing import Drop
from fanwall.program.entries import Row
from fanwall.program.pipeline import DELETE, INSERT, MODIFY, UpdateType
from fanwall_controller.counting import count_down
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.switch import Refused
from fanwall_controller.sessions.counters import Counters
from fanwall_controller.sessions.keys import Key
from fanwall_controller.sessions.ledger import FREE, REMOVING, WHOLE, WRITING, Ledger
from fanwall_controller.sessions.recovery import permitted
from fanwall_controller.sessions.rows import (
    SESSION_TABLES,
    egress_with_counts,
    route_rows,
    rows_of,
)
from fanwall_controller.sessions.session import (
    EPOCH_PROXIED,
    Record,
    Session,
    State,
    mode_of,
)
from fanwall_controller.sessions.tally import Tally

if TYPE_CHECKING:
    from fanwall_controller.sessions.backlog import Backlog

ON_PEER = "on_peer"  # the cause for a copy, whose session the active member ends and logs
MAX_HELD = 16384  # packets that may wait in the controller for their sessions
EPOCH_HELD = CONSTANTS["EPOCH_HELD"]
_QUANTUM = 500  # sessions to visit before other tasks run
_ROUND = 256  # sessions written together; the next round's packets come in meanwhile
_WORTH_A_ROUND = 64
_LONGEST_GATHERING = 0.004  # seconds
_SLOTS_HELD_DOWN = 4096  # a freed slot is reused once this many are waiting, or no other is left
_EPOCHS = EPOCH_EXPECTED - 1  # epochs number a slot's uses from 1; a shim with 0 has no session

_Changes = tuple[UpdateType, Sequence[Record], list[list[Row]]]  # with the rows of each session
_R = TypeVar("_R", bound=Record)


class SessionTable:
    """Changes take effect here at once, and reach the switch in rounds of writes.

    After a restart, sessions wait in a backlog. They count from the start, and find() and at()
    adopt the one that they are asked for. Iteration and in_slot() see only the adopted ones.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        pipeline = context.switch.pipeline
        self.capacity = pipeline.size("egress_sessions") // 2
        self.capacities = {v: pipeline.size(name) // 2 for v, name in SESSION_TABLES.items()}
        self.tally = Tally(self.capacities)
        self.ledger = Ledger(context.options.ledger, self.capacity)
        # The epochs, by slot, of the sessions that their homes have blocked.
        self.blocked = self.ledger.blocked
        # On a pair's standby, a byte for each slot: not 0 if its session is a copy of the peer's.
        self.copies: bytearray | None = None
        self.backlog: Backlog | None = None
        self._adopted: list[Session] = []  # from the backlog, since the last adopt_more()
        self._adopted_at = 0.0, 0.0  # Unix and monotonic time
        self.on_installed: list[Callable[[list[Session]], None]] = []
        self.on_end: list[Callable[[Session, str], None]] = []
        # Called when a session gets a home bucket, or changes between inspection and monitoring.
        self.on_inspected: list[Callable[[Session], None]] = []
        # Called when a session's TCP state or pins have changed, and when its block has.
        self.on_changed: list[Callable[[Session], None]] = []
        self.on_blocked: list[Callable[[Session], None]] = []
        # Awaited while the ended sessions' entries are still in the switch.
        self.before_removal: list[Callable[[list[Record]], Awaitable[None]]] = []
        self.writing = asyncio.Lock()  # held while sessions' entries are being written
        self.counters = Counters(context.switch, self.__len__, self.in_slot, self.writing)
        self.paused = False  # while true, ended sessions are removed but new ones not written

        self._by_key: dict[Key, Session] = {}  # __iter__ needs a session's two keys adjacent
        self._by_slot: list[Session | None] = [None] * self.capacity
        self._fresh_slots: Iterator[int] = iter(range(self.capacity))
        # Freed slots and epochs. The oldest is reused first, when its late packets are long gone.
        self._freed: deque[tuple[int, int]] = deque()
        # Start at random, since registers and servers may hold an earlier controller's epochs.
        self._first_epoch = secrets.randbelow(_EPOCHS) + 1

        self._opening: list[Session] = []
        self._changing: list[Session] = []
        self._new_limits: set[Session] = set()
        self._new_gateways: dict[Session, int] = {}
        self._unsettled: list[Session] = []  # changed, and not yet WHOLE again in the ledger
        self._ending: list[Record] = []
        self._lately_ended: deque[Session] = deque(maxlen=1024)
        self._has_work = asyncio.Event()

    def __len__(self) -> int:
        return len(self._by_key) // 2 + (self.backlog.count if self.backlog else 0)

    def __iter__(self) -> Iterator[Session]:
        """Iterates over a snapshot, oldest session first."""
        return iter(list(islice(self._by_key.values(), 0, None, 2)))

    def newest_first(self) -> Iterator[Session]:
        """No snapshot, so the table must not change meanwhile."""
        return islice(reversed(self._by_key.values()), 0, None, 2)

    def find(self, key: Key) -> Session | None:
        session = self._by_key.get(key)
        if session is None and self.backlog:
            return self._adopt(self.backlog.take_by_key(key))
        return session

    def in_slot(self, slot: int) -> Session | None:
        return self._by_slot[slot] if slot < self.capacity else None

    def at(self, slot: int, epoch: int) -> Session | None:
        session = self.in_slot(slot)
        if session is None and self.backlog:
            session = self._adopt(self.backlog.take(slot))
        return session if session and session.epoch == epoch else None

    def lately_ended(self, slot: int, epoch: int) -> Session | None:
        """Finds a session that has just ended, for a punt that was already on its way."""
        ended = reversed(self._lately_ended)
        return next((old for old in ended if old.slot == slot and old.epoch == epoch), None)

    def add(self, session: Session, version: int, *, is_copy: bool = False) -> None:
        if session.server_key == session.client_key or self.find(session.server_key):
            raise Drop("session_clash")
        if not self.tally.room[version]:
            raise Drop("table_full")
        session.slot, epoch = self._take_slot()
        session.epoch |= epoch
        if session.client_key[1] != TCP and not (
            is_copy or session.epoch & EPOCH_PROXIED or session.is_own
        ):
            session.epoch |= self._context.options.timing.hold_flag
        self._index(session)
        self.tally.add(session)
        if not self._opening:
            self._has_work.set()
        self._opening.append(session)

    def adopt(self, sessions: Sequence[Session]) -> None:
        """Takes over sessions that the switch already carries, before any other is added."""
        for session in sessions:
            self._index(session)
            self.tally.add(session)
            session.installed = True
        self.ledger.write(sessions, WHOLE)
        self._use_slots_but(bytes(map(bool, self._by_slot if sessions else ())))

    def adopt_later(self, backlog: "Backlog") -> None:
        """Like adopt(), for the sessions of this table's ledger."""
        self.backlog = backlog
        backlog.count_into(self.tally)
        self.blocked.update(backlog.blocked())
        self._use_slots_but(bytes(backlog.waiting))

    def _use_slots_but(self, taken: bytes) -> None:
        gaps = compress(range(len(taken)), map(not_, taken))
        self._fresh_slots = chain(gaps, range(len(taken), self.capacity))

    def adopt_more(self, most: int) -> list[Session] | None:
        """Returns the open sessions adopted since the last call, or None if no more will come."""
        if not (backlog := self.backlog):
            return None
        self._adopted_at = steady(), time.monotonic()
        for _ in range(min(most, backlog.count)):
            self._adopt(backlog.take_next(), is_timed=True)
        if not backlog.count:
            self.backlog = None
        adopted, self._adopted = self._adopted, []
        return [session for session in adopted if not session.ended]

    def _adopt(self, record: Record | None, *, is_timed: bool = False) -> Session | None:
        if record is None:
            return None
        times = self._adopted_at if is_timed else (steady(), time.monotonic())
        if session := permitted(self._context.policy, record, *times):
            self._index(session)
            self._adopted.append(session)
        else:
            self._remove(record, "policy")
        return session

    async def reinstall(self, sessions: list[Session]) -> None:
        """Writes all entries of adopted sessions, for a switch that has lost them."""
        await self._write((INSERT, sessions, [list(chain(*rows_of(s))) for s in sessions]))

    def _take_slot(self) -> tuple[int, int]:
        # Servers keep a record for every slot that they have seen, so use no more than needed.
        slot = next(self._fresh_slots, None) if len(self._freed) < _SLOTS_HELD_DOWN else None
        if slot is not None:
            return slot, self._first_epoch
        if not self._freed:
            raise Drop("table_full")
        slot, epoch = self._freed.popleft()
        return slot, (epoch & _EPOCHS) % _EPOCHS + 1

    def _index(self, session: Session) -> None:
        self._by_key[session.client_key] = self._by_key[session.server_key] = session
        self._by_slot[session.slot] = session
        if session.home_bucket is not None:
            for listener in self.on_inspected:
                listener(session)

    def change(self, session: Session, home_bucket: int | None, limit: int) -> None:
        """Also makes an inspected session follow its rule's action and profile."""
        mode = 0 if home_bucket is None else mode_of(session.rule)
        if (home_bucket, mode, limit) == (session.home_bucket, session.mode, session.limit):
            return
        if session.home_bucket is not None:
            count_down(self.tally.by_home_bucket, session.home_bucket)
        if home_bucket is not None:
            self.tally.by_home_bucket[home_bucket] += 1
        if limit != session.limit:
            self._new_limits.add(session)
        session.home_bucket, session.mode, session.limit = home_bucket, mode, limit
        self._changing.append(session)
        self._has_work.set()
        for listener in self.on_inspected if home_bucket is not None else ():
            listener(session)

    def set_state(self, session: Session, state: State) -> None:
        session.state = state
        for listener in self.on_changed:
            listener(session)

    def set_blocked(self, session: Session, is_blocked: bool) -> None:
        """Notes what the session's flags say in the switch, which cannot be read from there."""
        if is_blocked != (session.slot in self.blocked):
            self.ledger.set_blocked(session, is_blocked)
            for listener in self.on_blocked:
                listener(session)

    def pin(self, session: Session, gateways: int) -> None:
        """Changes the session's `gateways`, with the next round of writes."""
        self._new_gateways.pop(session, None)
        if gateways != session.gateways:
            self._new_gateways[session] = gateways
            self._has_work.set()

    @asynccontextmanager
    async def replies_stopped(self, sessions: Sequence[Session]) -> AsyncIterator[None]:
        """The switch drops these sessions' replies meanwhile, and for good if they end."""

        async def write_reply_matches(kind: UpdateType) -> None:
            live = [session for session in sessions if session.installed and not session.ended]
            self._unsettle(live)
            await self._write((kind, live, [rows_of(session).matches[:1] for session in live]))

        async with self.writing:
            await write_reply_matches(DELETE)
            yield
            await write_reply_matches(INSERT)
            self._has_work.set()

    def end(self, session: Session, cause: str) -> None:
        if session.ended:
            return
        session.ended = True
        if self.copies and self.copies[session.slot]:
            cause = ON_PEER
        del self._by_key[session.client_key], self._by_key[session.server_key]
        self._by_slot[session.slot] = None
        self._lately_ended.append(session)
        for listener in self.on_end:
            listener(session, cause)
        self._remove(session, cause)

    def _remove(self, record: Record, cause: str) -> None:
        self.tally.remove(record)
        if self.blocked:
            self.blocked.pop(record.slot, None)
        if not self._ending:
            self._has_work.set()
        self._ending.append(record)
        self._context.events[f"ended_{cause}"] += 1

    def resume(self) -> None:
        self.paused = False
        self._has_work.set()

    async def keep_writing(self) -> None:
        while await self._has_work.wait():
            began = time.monotonic()
            await self.flush()
            # A round costs as much as a dozen sessions. If more came during this one, others are
            # likely to follow, so let them gather. A lone session never waits.
            if 0 < len(self._opening) < _WORTH_A_ROUND:
                await asyncio.sleep(min(2 * (time.monotonic() - began), _LONGEST_GATHERING))

    async def flush(self) -> None:
        """Returns once the switch has every change made so far."""
        async with self.writing:
            self._has_work.clear()
            ending, self._ending = self._ending, []
            changing, self._changing = self._changing, []
            opening: list[Session] = []
            if not self.paused:
                opening, self._opening = self._opening, []
            # Delete ended sessions first, because a new session may reuse one's key.
            while len(ending) > _ROUND:
                await self._round([], [], _take(ending))
            while True:
                await self._round(_take(opening), _take(changing), _take(ending))
                if not opening and not changing:
                    break
            await self._write_limits()
            while self._new_gateways and await self._write_gateways():
                pass
            if self._unsettled and not self._changing and not self._new_limits:
                self.ledger.set_state([s for s in self._unsettled if not s.ended], WHOLE)
                self._unsettled = []

    async def _round(
        self, opening: list[Session], changing: list[Session], ending: list[Record]
    ) -> None:
        for read in self.before_removal if ending else ():
            await read(ending)
        opening = [session for session in opening if not session.ended]
        changing = [session for session in changing if session.installed and not session.ended]
        self.ledger.set_state([record for record in ending if record.installed], REMOVING)
        self.ledger.write(opening, WRITING)
        self._unsettle(changing)
        await self._write_round(opening, changing, ending)
        self.ledger.set_state(ending, FREE)
        self.ledger.set_state([session for session in opening if not session.ended], WHOLE)
        self._freed.extend([(record.slot, record.epoch) for record in ending])
        for session in opening:
            session.installed = True
        for listener in self.on_installed:
            listener(opening)

    def _unsettle(self, changed: list[Session]) -> None:
        self.ledger.set_state(changed, WRITING)
        self.ledger.write(changed, WRITING)
        self._unsettled += changed

    async def _write_round(
        self, opening: list[Session], changed: list[Session], ending: list[Record]
    ) -> None:
        # Translations go in before matches, and out after. Most switches need two writes for that.
        old = [s for s in ending if s.installed]
        old_rows, new_rows = list(map(rows_of, old)), list(map(rows_of, opening))
        changes: list[_Changes] = [
            (DELETE, old, [rows.egress + rows.matches for rows in old_rows]),
            (INSERT, opening, [rows.egress + rows.destinations for rows in new_rows]),
            (MODIFY, changed, [rows.matches for rows in map(rows_of, changed)]),
        ]
        if not self._context.switch.traits.writes_in_order:
            await self._write(*changes)
            changes = []
        matches = [[] if s.ended else r.matches for s, r in zip(opening, new_rows, strict=True)]
        await self._write(
            *changes,
            (DELETE, old, [rows.destinations for rows in old_rows]),
            (INSERT, opening, matches),
        )

    async def _write_limits(self) -> None:
        """Points egress entries at new bandwidth meters, without losing their counters."""
        sessions = [s for s in self._new_limits if s.installed and not s.ended]
        self._new_limits.clear()
        if not sessions:
            return
        self._unsettle(sessions)
        switch = self._context.switch
        change = MODIFY, sessions, [rows_of(session).egress for session in sessions]
        if not switch.traits.modify_clears_counters:
            await self._write(change)
            return
        await self.counters.read_locked(sessions)
        updates = [update for s in sessions for update in egress_with_counts(switch.pipeline, s)]
        await self._send(updates, [change])

    async def _write_gateways(self) -> bool:
        """Writes a round of new pins, and returns whether any was ready."""
        waiting = self._new_gateways
        ready = list(islice((s for s in waiting if s.installed or s.ended), _ROUND))
        wanted = {s: waiting.pop(s) for s in ready}
        sessions = [session for session in ready if not session.ended]
        old = [route_rows(session, session.gateways) for session in sessions]
        new = [route_rows(session, wanted[session]) for session in sessions]
        # Delete while the ledger still names the old pins, so that a restart leaves none behind.
        self._unsettle(sessions)
        await self._write((DELETE, sessions, list(map(_only_in, old, new))))
        for session, rows in zip(sessions, new, strict=True):
            session.gateways = wanted[session]
            if session.ended:
                rows.clear()
            else:
                for listener in self.on_changed:
                    listener(session)
        self.ledger.write([session for session in sessions if not session.ended], WRITING)
        changed = [[n[way] for way in n if way in o] for n, o in zip(new, old, strict=True)]
        await self._write(
            (INSERT, sessions, list(map(_only_in, new, old))), (MODIFY, sessions, changed)
        )
        return bool(ready)

    async def _write(self, *changes: _Changes) -> None:
        pipeline, updates = self._context.switch.pipeline, []
        for kind, _, rows in changes:
            updates += pipeline.row_updates(kind, chain.from_iterable(rows))
        await self._send(updates, changes)

    async def _send(self, updates: list[bytes], changes: Iterable[_Changes]) -> None:
        """Ends each session that has a row among the updates that the switch refuses."""
        try:
            await self._context.switch.write(updates)
        except Refused as refusal:
            if not refusal.updates:
                raise
            # A hash table in the switch can refuse an entry before it has reached its size.
            owners = [
                session
                for _, sessions, rows in changes
                for session, its_rows in zip(sessions, rows, strict=True)
                for _ in its_rows
            ]
            for index in refusal.updates:
                if isinstance(owner := owners[index], Session):
                    self.end(owner, "refused_by_switch")


def _only_in(these: dict[int, Row], others: dict[int, Row]) -> list[Row]:
    return [row for reply, row in these.items() if reply not in others]


def _take(sessions: list[_R]) -> list[_R]:
    first = sessions[:_ROUND]
    del sessions[:_ROUND]
    return first


def source_key(flow: Flow) -> tuple[int, int]:
    return flow.version, flow.source


async def in_quanta(sessions: Iterable[Session]) -> AsyncIterator[Session]:
    """Yields the sessions that are still open, pausing now and then so that other tasks run."""
    for number, session in enumerate(sessions, 1):
        if number % _QUANTUM == 0:
            await asyncio.sleep(0.001)
        if not session.ended:
            yield session
