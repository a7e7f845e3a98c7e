"""One client's business with one server, and the record of how all of them went."""

import random
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from io import BufferedIOBase
from itertools import count
from typing import TextIO

from fanwall_bench.soak.ways import Way

HUNG_SECONDS = 60  # without a byte. TCP's backoff alone can be twice as long as an outage
DROP_MARK, WATCH_MARK = "FANWALL-DROP-ME", "FANWALL-WATCH-ME"  # the lab's rules look for these
REFUSED_MARK = "must-not-arrive"  # no rule looks for it; it labels what is refused otherwise
MARKS = re.compile(f"({DROP_MARK}|{WATCH_MARK}|{REFUSED_MARK})-?([0-9]*)".encode())

# The kinds of failure.
DAMAGED, LEAKED, HUNG, PART_FAILED = "damaged", "leaked", "hung", "part failed"

_DYING_SECONDS = 0.2  # for the signals to be sent
_CHUNK = 1 << 16
_NOISE = random.Random(0).randbytes(1 << 20)


class Damaged(Exception):
    """Other bytes arrived than were sent, or fewer."""


@dataclass(eq=False)
class Exchange:
    number: int
    kind: str
    way: Way
    size: int = 0  # of each body
    rate: float = 0  # bytes a second at which a body is sent; 0 for no limit
    mark: str = ""
    marked_at: int | None = None  # the mark's offset in the body, if it is there
    is_all_marked: bool = False  # whether every segment has the mark instead
    is_forbidden: bool = False
    patience: float = HUNG_SECONDS  # for one that is forbidden, how long its client keeps trying
    idle: float = 0  # seconds between its requests
    port: int = 0  # the client's
    opened: float = 0  # when its latest connection did
    waiting_since: float | None = None
    carried: int = 0  # bytes of bodies that have arrived intact

    def __str__(self) -> str:
        return f"{self.kind} {self.number} ({self.way}, port {self.port}, {self.carried:,} bytes)"

    @property
    def label(self) -> str:
        return f"{self.mark}-{self.number}"

    def chunks(self) -> Iterator[bytes]:
        """The body, which differs from exchange to exchange and from chunk to chunk."""
        places = random.Random(self.number)
        # Twice over, so that one copy lies within a segment wherever TCP cuts.
        plant = f"{self.label} ".encode() * 2
        for start in range(0, self.size, _CHUNK):
            place = places.randrange(len(_NOISE) - _CHUNK)
            chunk = _NOISE[place : place + min(_CHUNK, self.size - start)]
            if self.marked_at is not None and start <= self.marked_at < start + _CHUNK:
                at = max(0, min(self.marked_at - start, len(chunk) - len(plant)))
                chunk = chunk[:at] + plant + chunk[at + len(plant) :]
            yield (
                (plant.ljust(1 << 10) * (_CHUNK >> 10))[: len(chunk)]
                if self.is_all_marked
                else chunk
            )

    def send(self, write: Callable[[bytes], object]) -> None:
        for chunk in self.chunks():
            write(chunk)
            if self.rate:
                time.sleep(len(chunk) / self.rate)

    def receive(self, stream: BufferedIOBase) -> None:
        for chunk in self.chunks():
            got = stream.read(len(chunk))
            if got != chunk:
                raise Damaged("it was cut short" if chunk.startswith(got) else "its bytes differ")
            self.carried += len(chunk)
            self.note_progress()

    def note_progress(self) -> None:
        self.waiting_since = time.monotonic()


@dataclass(frozen=True)
class Failure:
    kind: str
    text: str


@dataclass
class Results:
    """Shared by all threads. `timeline` gets a line for each fault and each failure."""

    timeline: TextIO
    why: Callable[[Exchange], str] = lambda exchange: ""  # the firewall's account of one
    failures: list[Failure] = field(default_factory=list)
    _under_way: dict[int, Exchange] = field(default_factory=dict)
    _deaths: list[float] = field(default_factory=list)
    _counts: Counter[str] = field(default_factory=Counter)
    _numbers: Iterator[int] = field(default_factory=lambda: count(1))
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def begin(self, kind: str, way: Way) -> Exchange:
        with self._lock:
            exchange = Exchange(next(self._numbers), kind, way)
            self._under_way[exchange.number] = exchange
        return exchange

    def end(self, exchange: Exchange) -> None:
        with self._lock:
            del self._under_way[exchange.number]

    def find(self, number: int) -> Exchange | None:
        return self._under_way.get(number)

    def under_way(self) -> list[Exchange]:
        with self._lock:
            return list(self._under_way.values())

    def note_death(self) -> None:
        """Call it just before a pair's active member dies or freezes."""
        self._deaths.append(time.monotonic())

    def may_be_lost(self, exchange: Exchange) -> bool:
        """A pair promises nothing for a session that is under a second old at such a death."""
        return any(-_DYING_SECONDS < death - exchange.opened < 1 for death in self._deaths)

    def stalled(self, seconds: float) -> set[Exchange]:
        """Those that have been due a byte for so long."""
        before = time.monotonic() - seconds
        return {
            each
            for each in self.under_way()
            if (each.waiting_since or before) < before
            and not (each.is_forbidden or self.may_be_lost(each))
        }

    def count(self, what: str, times: int = 1) -> None:
        with self._lock:
            self._counts[what] += times

    def counts(self) -> Counter[str]:
        with self._lock:
            return self._counts.copy()

    def note(self, text: str) -> None:
        now = time.time()
        clock = f"{time.strftime('%H:%M:%S', time.localtime(now))}.{int(now % 1 * 1000):03}"
        with self._lock:
            print(clock, text, file=self.timeline, flush=True)

    def fail(self, kind: str, text: str, exchange: Exchange | None = None) -> None:
        self.failures.append(Failure(kind, text))
        self.note(f"FAILED, {kind}: {text}")
        if exchange:
            self.note(f"  why {exchange.number}: {self.why(exchange)}")
