"""Tells the peer of the sessions that open here, and of what becomes of them."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice, repeat

from fanwall.clock import steady
from fanwall.errors import FanwallError
from fanwall_controller.controller import Controller
from fanwall_controller.pair import session_copies as packing
from fanwall_controller.pair.session_copies import (
    EPOCH_FLAGS,
    HAS_EDITS,
    HAS_NAME,
    HAS_TRAFFIC,
    IS_BLOCKED,
    IS_CLOSING,
    IS_JUDGED,
    IS_NEW,
    IS_OPENING,
    pack_copy,
)
from fanwall_controller.sessions.keys import Key
from fanwall_controller.sessions.session import (
    CLOSING,
    EPOCH_PROXIED,
    ESTABLISHED,
    OPENING,
    Session,
    Traffic,
)
from fanwall_controller.sessions.table import ON_PEER

# A session is copied at the first of these ages, in seconds, at which its handshake is over. So
# short sessions and forged SYNs cost the peer nothing. After the last, `Expiry` takes over asking.
_AGES = (0.3, 0.7, 1.7, 3.7)
_PRESUMED_SECONDS = 1  # at a handover, a younger session has most likely connected, or soon will
_TICK = 0.2
_BATCH = 1024  # sessions or ends; a batch costs as much as a hundred sessions in it
_WINDOW = 4  # batches that the peer may have yet to apply; an urgent one waits behind these
_FINAL = ("closed", "killed", "reopened")


class Unheard(FanwallError):
    """The peer did not take a batch, and will have to catch up."""


class Sender:
    """Both members run one. Batches are made just as they are sent, so none is out of date."""

    def __init__(self, controller: Controller, call: Callable[[bytes], Awaitable[object]]) -> None:
        """`call` returns once the peer has applied the batch, or raises Unheard."""
        self._controller, self._call = controller, call
        self._table, self._names = controller.table, controller.servers.reports.names
        # By slot: 0 if the peer has not had the session, or else the `generation` in which either
        # member last told the other of it. Those from before this controller count as known.
        self.shared = bytearray([1]) * controller.table.capacity
        # By slot: whether the peer has sent the session, and so its name if it has shown one.
        self.was_received = bytearray(controller.table.capacity)
        self.generation = 1  # renewed for each catch-up
        self.is_heard = False  # whether the peer takes batches
        self.is_applying = False
        self._waiting_since: float | None = None  # of the oldest change that is being sent
        self._opened: list[Session] = []  # in this tick
        self._young: list[deque[tuple[float, list[Session]]]] = [deque() for _ in _AGES]
        self._changed: dict[Session, None] = {}
        self._ended: dict[Key, bool] = {}  # whether each end is final
        # These two wait for as long as the link is down, since no catch-up could make them good.
        self._urgent: dict[Session, None] = {}
        self._killed: dict[Key, None] = {}
        self._has_urgent, self._has_ripened = asyncio.Event(), asyncio.Event()
        self._window = asyncio.Semaphore(_WINDOW)
        table = self._table
        for session in table:  # a commit has just added the pair
            self.shared[session.slot] = 0
        controller.first_packets.opener.on_open.append(self._on_open)
        controller.first_packets.forwarder.algs.on_edit.append(self.hurry)
        controller.servers.reports.on_stay.append(self._on_stay)
        self._names.on_name.append(self._on_name)
        table.on_changed.append(self._on_changed)
        table.on_blocked.append(self._on_blocked)
        table.on_end.append(self._on_end)

    @contextmanager
    def applying(self) -> Iterator[None]:
        """The peer's own changes are not sent back to it. The block must not await."""
        self.is_applying = True
        try:
            yield
        finally:
            self.is_applying = False

    def _on_open(self, session: Session) -> None:
        self.shared[session.slot] = 0
        self._opened.append(session)

    def _on_changed(self, session: Session) -> None:
        if self.is_heard and not self.is_applying:
            if self.shared[session.slot]:
                if not self._table.copies:
                    self._changed[session] = None
            elif _is_ripe(session):
                self._changed[session] = None

    def _on_name(self, slot: int, epoch: int) -> None:
        if (session := self._table.in_slot(slot)) and self.shared[slot] and session.epoch == epoch:
            self._on_changed(session)

    def _on_stay(self, slot: int, epoch: int, stay: str) -> None:
        """A session that has run long has been judged, even if the report of its name was lost."""
        is_unnamed = self._table.at(slot, epoch) and not self._names.undecoded(slot, epoch)
        if is_unnamed and stay not in ("head", "blocked"):
            self._names.put(slot, epoch, 0, b"")
            self._on_name(slot, epoch)

    def _on_blocked(self, session: Session) -> None:
        if (self.shared[session.slot] or _is_ripe(session)) and not self.is_applying:
            self.hurry(session)

    def hurry(self, session: Session) -> None:
        self._urgent[session] = None
        self._has_urgent.set()

    def _on_end(self, session: Session, cause: str) -> None:
        if self._urgent:
            self._urgent.pop(session, None)
        if self._changed:
            self._changed.pop(session, None)
        if self.shared[session.slot] and cause != ON_PEER and not self.is_applying:
            if cause == "killed" and len(self._killed) < self._table.capacity:
                self._killed[session.client_key] = None
                self._has_urgent.set()
            elif self.is_heard:
                self._ended[session.client_key] = cause in _FINAL

    def set_heard(self, is_heard: bool) -> None:
        self.is_heard = is_heard
        if is_heard:
            self._has_urgent.set()
        else:
            self._changed, self._ended = {}, {}

    async def keep_ripening(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            now = time.monotonic()
            self._young[0].append((now - _TICK, self._opened))
            self._opened = []
            for step, (age, waiting) in enumerate(zip(_AGES, self._young, strict=True)):
                while waiting and waiting[0][0] + age <= now:
                    opened, sessions = waiting.popleft()
                    if (unripe := await self._ripen(sessions)) and step + 1 < len(_AGES):
                        self._young[step + 1].append((opened, unripe))
            self._has_ripened.set()

    async def _ripen(self, sessions: list[Session]) -> list[Session]:
        """Returns those that are still opening. A catch-up brings what opened with no link."""
        if not self.is_heard:
            return []
        shared = self.shared
        sessions = [s for s in sessions if not (s.ended or shared[s.slot] or s.is_own)]
        self._changed |= {s: None for s in sessions if s.state is ESTABLISHED}
        opening = [s for s in sessions if s.state is OPENING]
        await self._controller.expiry.ask_states(opening)  # the answers reach _on_changed
        return [session for session in opening if session.state is OPENING]

    async def keep_sending(self) -> None:
        looked_at = time.monotonic()
        while True:
            with suppress(TimeoutError):  # ripening waits for the switch, which may hang
                async with asyncio.timeout(2 * _TICK):
                    await self._has_ripened.wait()
            self._has_ripened.clear()
            self._waiting_since, looked_at = looked_at, time.monotonic()
            if self._changed or self._ended:
                with suppress(Unheard):
                    await self.send(list(self._changed))
            self._waiting_since = None

    @property
    def lag(self) -> float:
        """At most how many seconds the oldest change has waited for the peer to apply it."""
        return 0 if self._waiting_since is None else time.monotonic() - self._waiting_since

    async def keep_hurrying(self) -> None:
        """Sends blocks, kills and FTP's edits at once, past all that waits for the window."""
        room = asyncio.Semaphore(_WINDOW)
        async with asyncio.TaskGroup() as calls:
            while await self._has_urgent.wait():
                await room.acquire()
                if self.is_heard and (self._urgent or self._killed):
                    calls.create_task(self._send_urgent()).add_done_callback(
                        lambda _: room.release()
                    )
                    await asyncio.sleep(0)
                else:
                    room.release()
                    self._has_urgent.clear()

    async def _send_urgent(self) -> None:
        with suppress(Unheard):
            await self._deliver(list(islice(self._urgent, _BATCH)))

    def unshared(self) -> Iterator[Session]:
        slot = -1
        while (slot := self.shared.find(0, slot + 1)) >= 0:
            session = self._table.in_slot(slot)
            if session and session.state is not CLOSING and not session.is_own:
                yield session

    async def hand_over(self) -> None:
        """Returns once the peer has all that is here, however young."""
        sessions, presumed = [*self._urgent, *self._changed], steady() - _PRESUMED_SECONDS
        unsure: list[Session] = []
        for session in self.unshared():
            is_unsure = session.state is OPENING and session.began <= presumed
            (unsure if is_unsure else sessions).append(session)
        await self.send(sessions)  # first, since a switch that hangs would answer no query
        await self._controller.expiry.ask_states(unsure)  # nobody asked while the link was down
        await self.send(unsure)
        await self._deliver([])  # the peer applies batches in order, so this waits for all

    async def send_all(self) -> None:
        sessions, expiry = list(self._table), self._controller.expiry
        for start in range(0, len(sessions), _WINDOW * _BATCH):
            some = [s for s in sessions[start : start + _WINDOW * _BATCH] if not s.is_own]
            await expiry.ask_states([session for session in some if session.state is OPENING])
            await self.send(s for s in some if self.shared[s.slot] or _is_ripe(s))
            self._opened += [s for s in some if s.state is OPENING]

    async def send(self, sessions: Iterable[Session], *, with_traffic: bool = False) -> None:
        """Returns once the peer has applied these, and all ends so far. Raises Unheard."""
        remaining, ends = iter(sessions), len(self._ended) + len(self._killed)
        try:
            async with asyncio.TaskGroup() as calls:
                while (some := list(islice(remaining, _BATCH))) or ends > 0:
                    ends -= _BATCH
                    await self._window.acquire()
                    call = calls.create_task(self._deliver(some, with_traffic=with_traffic))
                    call.add_done_callback(lambda _: self._window.release())
                    await asyncio.sleep(0)
        except* Unheard as errors:
            unheard = errors.exceptions[0]
        else:
            return
        raise unheard  # Debian 12's Python wraps in a group what is raised inside an except*

    async def _deliver(self, sessions: list[Session], *, with_traffic: bool = False) -> None:
        if not self.is_heard:
            raise Unheard("the peer takes no sessions")
        shared, generation, now = self.shared, self.generation, steady()
        sessions = [session for session in sessions if not session.ended]
        ends, killed = self._take_ends(sessions)
        new = [session for session in sessions if not shared[session.slot]]
        urgent = self._urgent.keys() & sessions if self._urgent else ()
        given = [session.traffic for session in sessions] if with_traffic else []
        copies = list(map(self.pack, sessions, repeat(now), given or repeat(None)))
        forget = self._changed.pop
        for session in sessions:
            shared[session.slot] = generation
            forget(session, None)
        for session in urgent:
            del self._urgent[session]
        try:
            await self._call(packing.pack_batch(self._controller.context.gateways, ends, copies))
        except BaseException:  # also a cancellation, when another batch of the same send fails
            self._killed |= dict.fromkeys(killed)
            self._urgent |= dict.fromkeys(session for session in urgent if not session.ended)
            for session in new:
                if not session.ended:
                    shared[session.slot] = 0
            raise
        for session, traffic in zip(sessions, given, strict=False):
            session.add_traffic(traffic, -1)
        self._controller.context.events["copies_sent"] += len(new)

    def _take_ends(self, sessions: list[Session]) -> tuple[dict[Key, bool], list[Key]]:
        """The next ends, with any that must not arrive after a later session with its key."""
        ended, killed = self._ended, self._killed
        keys = [session.client_key for session in sessions] if ended or killed else []
        ends = dict(ended.popitem() for _ in range(min(len(ended), _BATCH)))
        ends |= {key: ended.pop(key) for key in ended.keys() & keys}
        kills = [killed.popitem()[0] for _ in range(min(len(killed), _BATCH))]
        for key in killed.keys() & keys:
            del killed[key]
            kills.append(key)
        return ends | dict.fromkeys(kills, True), kills

    def pack(self, session: Session, now: float, traffic: Traffic | None = None) -> bytes:
        slot, state, age = session.slot, session.state, now - session.began
        flags, rest = session.epoch & EPOCH_FLAGS | (0 if self.shared[slot] else IS_NEW), b""
        if state is CLOSING:
            flags |= IS_CLOSING
        elif state is OPENING and age >= _PRESUMED_SECONDS:
            flags |= IS_OPENING
        if slot in self._table.blocked:
            flags |= IS_BLOCKED
        if session.home_bucket is not None or session.handed_over:
            name = self._names.undecoded(slot, session.epoch)
            is_old = session.began <= self._controller.adoption.finished_at
            if name is None and is_old and not self.was_received[slot]:
                name = 0, b""  # an earlier controller had its name
            if name:
                flags |= HAS_NAME | (IS_JUDGED if _is_judged(session, *name) else 0)
                rest = packing.pack_name(name)
        if flags & EPOCH_PROXIED:
            flags |= HAS_EDITS
            algs = self._controller.first_packets.forwarder.algs
            rest += packing.pack_edits(algs.edits_of(session))
        if traffic:
            flags |= HAS_TRAFFIC
            rest += packing.pack_traffic(traffic)
        keys = session.client_key, session.server_key
        return pack_copy(flags, *keys, session.gateways, age) + rest


def _is_ripe(session: Session) -> bool:
    """Sessions with the firewall's own stack are never copied, as their sockets stay here."""
    return session.state is ESTABLISHED and not session.is_own


def _is_judged(session: Session, application: int, domain: bytes) -> bool:
    """Under an allow list, a session that has yet to show its name is still at its start."""
    profile = session.rule.profile
    return bool(domain) or not application or not profile or profile.allow_domains is None
