"""Shares the controller's time among zones, and a zone's time among its sources.

The switch's meters only set a ceiling: what the controller can do depends on its machine, and on
what else runs there. While it keeps up, a punt is handled as it comes. When it does not, punts
wait here, so that a flood delays and loses only its own kind from its own zone.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from time import monotonic

from fanwall.headers import Reason, without_shim
from fanwall.packets.parsing import claimed_source
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.sessions.keys import ends_in
from fanwall_controller.sessions.session import Session

_OPENING = (Reason.NEW_SESSION, Reason.REOPEN, Reason.HELD)
_OTHER_WORK = (
    *(Reason.REPORT, Reason.NEIGHBOUR, Reason.SLOW),
    *(Reason.UNRESOLVED, Reason.TTL_EXPIRED, Reason.TOO_BIG),
)
# A zone has a queue for each class of work, so that a flood of one holds up none of the others.
_CLASSES: tuple[Sequence[Reason], ...] = (_OPENING, _OTHER_WORK, [Reason.NEW_LOCAL], [Reason.LOCAL])
_CLASS_OF: dict[int, int] = {each: n for n, reasons in enumerate(_CLASSES) for each in reasons}
_OPENS = _CLASSES.index(_OPENING)

_SLICE_SECONDS = 0.005  # time spent on punts before the controller's other tasks run
_SHORT_SLICE_SECONDS = 0.001
_QUANTUM_SECONDS = 0.001  # each queue's time in one round robin
_LONGEST_WAIT = 2.0  # seconds; an older punt is dropped, since its sender has tried again
_SHORT_QUEUE = 256  # a shorter queue drops no punt, however old
_LONGEST_QUEUE = 16384
_POLL_SECONDS = 0.002

_WRITE_SECONDS = 0.1  # how long a new session should wait for its entries
_FIRST_WINDOW, _LARGEST_WINDOW = 256, 2048
_COUNTED_EVERY = 32

_Source = tuple[int, int]  # IP version and address, or _FLOOD and a flood's number
_FLOOD = -1
_Waiting = tuple[float | None, Callable[[], None]]  # arrival time (None: never drop), and work


class _Window:
    """Limits how many of a zone's sessions await their entries, since all zones share one writer.

    The limit adapts so that a session waits about _WRITE_SECONDS.
    """

    def __init__(self, least: int) -> None:
        self._least = least
        self._unwritten: deque[Session] = deque()
        self._size = _FIRST_WINDOW
        self._full_since: float | None = None  # when its oldest unwritten session was opened

    def add(self, session: Session) -> None:
        if len(self._unwritten) % _COUNTED_EVERY == 0:
            self._count()
        self._unwritten.append(session)

    def _count(self) -> int:
        unwritten = self._unwritten
        while unwritten and (unwritten[0].installed or unwritten[0].ended):
            unwritten.popleft()
        return len(unwritten)

    def has_room(self, now: float) -> bool:
        if len(self._unwritten) >= self._size and self._count() >= self._size:
            self._full_since = self._full_since or self._unwritten[0].last_active
            return False
        if self._full_since:
            growth = _WRITE_SECONDS / max(now - self._full_since, _WRITE_SECONDS / 2)
            self._size = min(max(int(self._size * growth), self._least), _LARGEST_WINDOW)
            self._full_since = None
        return True


class _Queue:
    """Serves its source addresses round robin. Each source's packets keep their order."""

    def __init__(self, zone_id: int, window: _Window) -> None:
        self.zone_id = zone_id
        self.window = window  # stays empty unless this is a queue of first packets
        self.length = 0
        self.served = self.shed = 0  # punts since the last collect_floods()
        self.by_source: dict[_Source, deque[_Waiting]] = {}
        self._round_robin: deque[_Source] = deque()

    @property
    def sources(self) -> int:
        """Each packet of a flood is taken to have a source of its own."""
        return sum(len(line) if kind == _FLOOD else 1 for (kind, _), line in self.by_source.items())

    def put(self, source: _Source, waiting: _Waiting) -> None:
        if line := self.by_source.get(source):
            line.append(waiting)
        else:
            self.by_source[source] = deque((waiting,))
            self._round_robin.append(source)
        self.length += 1

    def take(self) -> _Waiting:
        source = self._round_robin.popleft()
        line = self.by_source[source]
        waiting = line.popleft()
        if line:
            self._round_robin.append(source)
        else:
            del self.by_source[source]
        self.length -= 1
        return waiting


class FairQueue:
    def __init__(
        self,
        context: Context,
        handle: Callable[[bytes, bool], None],
        floods_of: Callable[[Session], list[tuple[int, int]]],
    ) -> None:
        """`handle` is given each punt that has waited, and True to say so."""
        self._context = context
        self._floods_of = floods_of
        self._handle = handle
        self._classes = _CLASS_OF if context.options.timing.limits_load else {}  # these may wait
        self.shed: Counter[int] = Counter()  # punts dropped, by zone
        self._queues: dict[tuple[int, int], _Queue] = {}  # by zone and class
        self._waiting: deque[_Queue] = deque()  # the non-empty queues, in round-robin order
        self._slice_seconds, self._slice_ends = _SLICE_SECONDS, 0.0
        self._has_work = asyncio.Event()

    @contextmanager
    def in_short_slices(self) -> Iterator[None]:
        """For an urgent call to the switch, each step of which waits for a slice to end."""
        self._slice_seconds = _SHORT_SLICE_SECONDS
        try:
            yield
        finally:
            self._slice_seconds = _SLICE_SECONDS

    def _queue(self, zone_id: int, work: int) -> _Queue:
        queue = self._queues.get((zone_id, work))
        if queue is None:
            window = _Window(self._context.switch.traits.least_window)
            queue = self._queues[zone_id, work] = _Queue(zone_id, window)
        return queue

    def defers(self, reason: int, interface_id: int, punted: bytes, flood: int = 0) -> bool:
        """Queues or sheds the punt if the controller is behind. False means: handle it now.

        All the packets of a `flood` count as from one source, whatever addresses they claim.
        """
        work = self._classes.get(reason)
        interface = self._context.policy.interfaces_by_id.get(interface_id)
        if work is None or interface is None:
            return False
        queue, now = self._queue(interface.zone.id, work), monotonic()
        if not self._slice_ends:
            self._slice_ends = now + self._slice_seconds
            asyncio.get_running_loop().call_soon(self._end_slice)
        if not queue.length and now < self._slice_ends and queue.window.has_room(now):
            return False
        if queue.length >= _LONGEST_QUEUE:
            self._shed(queue)
            return True
        if not queue.length:
            self._waiting.append(queue)
            self._has_work.set()
        source = (_FLOOD, flood) if flood else claimed_source(without_shim(punted))
        queue.put(source, (now, partial(self._handle, punted, True)))
        return True

    def _end_slice(self) -> None:
        self._slice_ends = 0.0

    def _shed(self, queue: _Queue) -> None:
        self._context.events["overload"] += 1
        self.shed[queue.zone_id] += 1
        queue.shed += 1

    def collect_floods(self) -> dict[tuple[int, Reason], int]:
        """Punts served since the last call, by zone and reason, for queues that had to shed."""
        floods: dict[tuple[int, Reason], int] = {}
        for (zone_id, work), queue in self._queues.items():
            if queue.shed:
                reasons = _CLASSES[work]
                if work == _OPENS and queue.sources <= queue.length // 2:
                    # A few sources cause the flood, and the zone's meter would hit the others too.
                    reasons = (Reason.HELD,)
                floods |= {(zone_id, reason): queue.served for reason in reasons}
            queue.served = queue.shed = 0
        return floods

    def on_open(self, session: Session) -> None:
        if not session.is_own:
            self._queue(session.ingress.zone.id, _OPENS).window.add(session)

    def after(self, session: Session, then: Callable[[], None]) -> None:
        """Calls `then` after the first packets now queued from the session's two hosts."""
        if not self._waiting:
            then()
            return
        arrives, leaves = ends_in(session.client_key, session.server_key)
        lines = [
            (session.ingress.zone.id, (arrives[0], arrives[2])),
            (session.egress.zone.id, (leaves[0], leaves[3])),
            *[(zone_id, (_FLOOD, number)) for zone_id, number in self._floods_of(session)],
        ]
        self._after_lines(lines, then)

    def _after_lines(self, lines: list[tuple[int, _Source]], then: Callable[[], None]) -> None:
        while lines:
            zone_id, source = lines.pop(0)
            if source in (queue := self._queue(zone_id, _OPENS)).by_source:
                queue.put(source, (None, partial(self._after_lines, lines, then)))
                return
        then()

    async def catch_up(self) -> None:
        """Returns once every punt that is now queued has been handled or shed."""
        last = [(queue, source) for queue in self._waiting for source in queue.by_source]
        done = asyncio.Semaphore(0)
        for queue, source in last:
            queue.put(source, (None, done.release))
        for _ in last:
            await done.acquire()

    async def keep_serving(self) -> None:
        while await self._has_work.wait():
            await asyncio.sleep(0 if self._serve_slice() else _POLL_SECONDS)
            if not self._waiting:
                self._has_work.clear()

    def _serve_slice(self) -> bool:
        """Serves for one time slice. Returns False if every queue left has a full window."""
        waiting, slice_ends, stalled = self._waiting, monotonic() + self._slice_seconds, 0
        while stalled < len(waiting):
            stalled = 0 if self._serve(waiting[0]) else stalled + 1
            if (queue := waiting.popleft()).length:
                waiting.append(queue)
            if monotonic() >= slice_ends:
                return True
        return not waiting

    def _serve(self, queue: _Queue) -> bool:
        """Serves a queue for one quantum. Returns whether it took any punt."""
        now, served = monotonic(), False
        ends = now + _QUANTUM_SECONDS
        while queue.length and now < ends and queue.window.has_room(now):
            since, work = queue.take()
            if since and now - since > _LONGEST_WAIT and queue.length >= _SHORT_QUEUE:
                self._shed(queue)
            else:
                queue.served += 1
                work()
            now, served = monotonic(), True
        return served
