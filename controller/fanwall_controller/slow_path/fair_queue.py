"""Shares the controller's time among zones, and a zone's time among its sources.

The switch's meters only set a ceiling: what the controller can do depends on its machine, and on
what else runs there. While it keeps up, a punt is handled as it comes. When it does not, punts
wait here, so that a flood delays and loses only its own kind from its own zone.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from fanwall.headers import Reason, without_shim
from fanwall.packets.parsing import claimed_source
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.sessions.session import Session

_OPENING = (Reason.NEW_SESSION, Reason.REOPEN, Reason.HELD)
_OTHER_WORK = (
    *(Reason.REPORT, Reason.NEIGHBOUR, Reason.SLOW),
    *(Reason.UNRESOLVED, Reason.TTL_EXPIRED, Reason.TOO_BIG),
)
# A zone's first packets queue apart, so that a flood of them holds up none of its ARP or errors.
_OPENS: dict[int, bool] = dict.fromkeys(_OPENING, True) | dict.fromkeys(_OTHER_WORK, False)

_TURN_SECONDS = 0.005  # then the controller's other tasks run, and it reads the switch again
_QUANTUM_SECONDS = 0.001  # of each queue in a round
_LONGEST_WAIT = 2.0  # seconds; by then the sender has tried again
_SHORT_QUEUE = 256  # loses nothing, however long it waits
_LONGEST_QUEUE = 16384
_POLL_SECONDS = 0.002

_WRITE_SECONDS = 0.1  # how long a new session should wait for its entries
_LEAST_WINDOW, _FIRST_WINDOW, _LARGEST_WINDOW = 32, 256, 2048

_Source = tuple[int, int]  # IP version and address
_Waiting = tuple[float | None, Callable[[], None]]  # since when; None is never dropped


class _Window:
    """Bounds a zone's sessions that wait to be written, since all zones' go out in one line.

    Its size follows the time that the switch is seen to take.
    """

    def __init__(self) -> None:
        self._unwritten: deque[Session] = deque()
        self._size = _FIRST_WINDOW
        self._full_since: float | None = None  # when the session that it waits for was opened

    def add(self, session: Session) -> None:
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
            self._size = min(max(int(self._size * growth), _LEAST_WINDOW), _LARGEST_WINDOW)
            self._full_since = None
        return True


class _Queue:
    """Its sources take turns, and each one's packets keep their order."""

    def __init__(self, zone_id: int) -> None:
        self.zone_id = zone_id
        self.window = _Window()  # only that of a zone's first packets ever fills
        self.length = 0
        self.served = self.shed = 0  # since they were last collected
        self.by_source: dict[_Source, deque[_Waiting]] = {}
        self._turns: deque[_Source] = deque()

    def put(self, source: _Source, waiting: _Waiting) -> None:
        if source not in self.by_source:
            self.by_source[source] = deque()
            self._turns.append(source)
        self.by_source[source].append(waiting)
        self.length += 1

    def take(self) -> _Waiting:
        source = self._turns.popleft()
        line = self.by_source[source]
        waiting = line.popleft()
        if line:
            self._turns.append(source)
        else:
            del self.by_source[source]
        self.length -= 1
        return waiting


class FairQueue:
    def __init__(self, context: Context, handle: Callable[[bytes], None]) -> None:
        """`handle` is given each punt that has waited."""
        self._context = context
        self._handle = handle
        self._opens = (
            _OPENS if context.options.timing.limits_load else {}
        )  # the reasons that may wait
        self.shed: Counter[int] = Counter()  # by zone
        self._queues: dict[tuple[int, bool], _Queue] = {}  # by zone, and whether they open
        self._waiting: deque[_Queue] = deque()  # those that are not empty, in their turns
        self._turn_ends = 0.0
        self._has_work = asyncio.Event()

    def _queue(self, zone_id: int, opens: bool) -> _Queue:
        queue = self._queues.get((zone_id, opens))
        if queue is None:
            queue = self._queues[zone_id, opens] = _Queue(zone_id)
        return queue

    def defers(self, reason: int, interface_id: int, punted: bytes) -> bool:
        """False if the caller is to handle the punt now."""
        opens = self._opens.get(reason)
        interface = self._context.policy.interfaces_by_id.get(interface_id)
        if opens is None or interface is None:
            return False
        queue, now = self._queue(interface.zone.id, opens), monotonic()
        if not self._turn_ends:
            self._turn_ends = now + _TURN_SECONDS
            asyncio.get_running_loop().call_soon(self._end_turn)
        if not queue.length and now < self._turn_ends and queue.window.has_room(now):
            return False
        if queue.length >= _LONGEST_QUEUE:
            self._shed(queue)
            return True
        if not queue.length:
            self._waiting.append(queue)
            self._has_work.set()
        queue.put(claimed_source(without_shim(punted)), (now, partial(self._handle, punted)))
        return True

    def _end_turn(self) -> None:
        self._turn_ends = 0.0

    def _shed(self, queue: _Queue) -> None:
        self._context.events["overload"] += 1
        self.shed[queue.zone_id] += 1
        queue.shed += 1

    def collect_floods(self) -> dict[tuple[int, Reason], int]:
        """By zone and reason: how many were served, of each queue that has shed since last time."""
        floods: dict[tuple[int, Reason], int] = {}
        for (zone_id, opens), queue in self._queues.items():
            if queue.shed:
                reasons: Sequence[Reason] = _OPENING if opens else _OTHER_WORK
                if opens and len(queue.by_source) <= queue.length // 2:
                    # A meter would drop the others' first packets with those of these few sources.
                    reasons = (Reason.HELD,)
                floods |= {(zone_id, reason): queue.served for reason in reasons}
            queue.served = queue.shed = 0
        return floods

    def on_open(self, session: Session) -> None:
        self._queue(session.ingress.zone.id, True).window.add(session)

    def after(self, session: Session, then: Callable[[], None]) -> None:
        """Calls `then` once none of the session's first packets, of those here now, is waiting."""
        if not self._waiting:
            then()
            return
        arrives, _, leaves = session.client
        server = session.egress.zone.id, (leaves.version, leaves.destination)
        client = session.ingress.zone.id, (arrives.version, arrives.source)
        self._after_source(*client, partial(self._after_source, *server, then))

    def _after_source(self, zone_id: int, source: _Source, then: Callable[[], None]) -> None:
        queue = self._queue(zone_id, True)
        if source in queue.by_source:
            queue.put(source, (None, then))
        else:
            then()

    async def catch_up(self) -> None:
        """Returns once all that waits now has been handled or shed."""
        last = [(queue, source) for queue in self._waiting for source in queue.by_source]
        done = asyncio.Semaphore(0)
        for queue, source in last:
            queue.put(source, (None, done.release))
        for _ in last:
            await done.acquire()

    async def keep_serving(self) -> None:
        while await self._has_work.wait():
            await asyncio.sleep(0 if self._serve_turn() else _POLL_SECONDS)
            if not self._waiting:
                self._has_work.clear()

    def _serve_turn(self) -> bool:
        """Returns False if all that is left waits for the switch."""
        waiting, turn_ends, stalled = self._waiting, monotonic() + _TURN_SECONDS, 0
        while stalled < len(waiting):
            stalled = 0 if self._serve(waiting[0]) else stalled + 1
            if (queue := waiting.popleft()).length:
                waiting.append(queue)
            if monotonic() >= turn_ends:
                return True
        return not waiting

    def _serve(self, queue: _Queue) -> bool:
        """One quantum. Returns whether it got anywhere."""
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
