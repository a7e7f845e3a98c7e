"""The link between a pair's controllers: one TCP connection, under TLS with their shared key.

The first member by name connects, and the other listens. Messages arrive in the order in
which they were sent, across all channels. None is repeated on a later connection, so whoever keeps
state at the peer catches it up from `on_connect`.
"""

import asyncio
import itertools
import logging
import os
import socket
import ssl
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from fanwall.errors import FanwallError
from fanwall.policy.pair import Pair
from fanwall.text import printable
from fanwall_controller.pair.connection import Connection, Frame, Kind, LinkDown
from fanwall_controller.pair.key import Key, read_key

log = logging.getLogger(__name__)

VERSION = 1  # of everything that is sent on any channel
LARGEST_CALL = 512 << 20
_SILENT_BEATS = 12
_HANDSHAKE_BEATS = 20
_KEY_BEATS = 4  # between looks at the key's file
_MOST_HANDSHAKES = 8

Listener = Callable[[bytes], Awaitable[None] | None]
Answerer = Callable[[bytes], Awaitable[bytes]]


class Link:
    def __init__(self, events: Counter[str], beat_seconds: float = 0.25) -> None:
        self.pair: Pair | None = None
        self.on_connect: list[Callable[[], None]] = []
        self.on_disconnect: list[Callable[[], None]] = []
        self.why_down = "it has not been reached yet"
        self.read_at = 0.0  # when the peer's last frame was read
        self._events, self._beat_seconds = events, beat_seconds
        self._listeners: dict[str, Listener] = {}
        self._answerers: dict[str, Answerer] = {}
        self._reconfigured = asyncio.Event()
        self._connection: Connection | None = None
        self._conversing = asyncio.Lock()
        self._replies: dict[int, asyncio.Future[bytes]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._calls = itertools.count(1)
        self._silent_beats: int | None = 0  # None while a listener keeps us from reading
        self._key: Key | None = None
        self._key_problem = self._peer_fingerprint = ""

    def configure(self, pair: Pair | None) -> None:
        """None stops the link. Another key file alone does not break the connection."""
        before, self.pair = self.pair, pair
        if before != pair and (not (before and pair) or replace(before, key=pair.key) != pair):
            self._reconfigured.set()

    @property
    def connected(self) -> bool:
        return self._connection is not None

    @property
    def backlog(self) -> int:
        """The bytes that wait for room in the socket."""
        return self._connection.backlog if self._connection else 0

    @property
    def key(self) -> Key | None:
        return self._key

    def peer_acknowledges(self, seconds: float) -> bool:
        """Whether the peer's kernel has answered that lately, however busy its controller is."""
        return self._connection is not None and self._connection.unacknowledged() < seconds

    def problems(self) -> list[str]:
        if not self.pair:
            return []
        found = [self._key_problem] if self._key_problem else []
        if not self.connected:
            found.append(self._no_link())
        elif self._key and self._peer_fingerprint not in ("", self._key.fingerprint):
            found.append(
                f"{self.pair.key} is not the key that {self.pair.peer.name} has, so the link will"
                " not come back after a break; copy one key to both members"
            )
        return found

    def listen(self, channel: str, listener: Listener) -> None:
        """If the listener returns an awaitable, no channel is read until that is done."""
        self._listeners[channel] = listener

    def answer(self, channel: str, answerer: Answerer) -> None:
        """Each call runs in a task of its own, which the loss of the link does not cancel."""
        self._answerers[channel] = answerer

    def send(self, channel: str, payload: bytes) -> bool:
        """Never waits. False if the link is down. A sender of much must `drain` as it goes."""
        frame = Frame(Kind.MESSAGE, channel, 0, payload)
        return self._connection is not None and self._connection.write(frame)

    async def drain(self) -> None:
        """Waits until little is left to send. Raises LinkDown."""
        await self._connected().drain()

    async def call(self, channel: str, payload: bytes = b"") -> bytes:
        """Returns the peer's answer. Raises LinkDown, or the FanwallError that it raised."""
        connection, call = self._connected(), next(self._calls) & 0xFFFFFFFF
        if len(payload) > LARGEST_CALL:
            raise FanwallError(f"cannot send the peer over {LARGEST_CALL >> 20} MiB at once")
        reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._replies[call] = reply
        try:
            request = Frame(Kind.REQUEST, channel, call, payload)
            with suppress(LinkDown):  # the reply then fails, with the cause
                await _write_long(connection, request, Kind.REQUEST_PIECE)
            return await reply
        finally:
            del self._replies[call]

    def _connected(self) -> Connection:
        if self._connection is None:
            raise LinkDown(self._no_link())
        return self._connection

    def _no_link(self) -> str:
        if not self.pair:
            return "this firewall is not one of a pair"
        return f"no link to {self.pair.peer.name} at {self.pair.peer.host}: {self.why_down}"

    def _report(self, why: str) -> None:
        if why != self.why_down and not self.connected:
            self.why_down = why
            log.warning("%s", self._no_link())

    async def keep_linked(self) -> None:
        while True:
            self._reconfigured.clear()
            self._key, self._key_problem = None, ""
            async with asyncio.TaskGroup() as tasks:
                jobs = (self._beat(), self._reach(self.pair)) if self.pair else ()
                running = [tasks.create_task(job) for job in jobs]
                await self._reconfigured.wait()
                for task in running:
                    task.cancel()

    async def _beat(self) -> None:
        """Counts silence in beats, not seconds, so that our own stall is not the peer's."""
        for beat in itertools.count():
            if beat % _KEY_BEATS == 0:
                self._read_key()
            if (connection := self._connection) and self._key:
                connection.write(Frame(Kind.HEARTBEAT, payload=self._key.fingerprint.encode()))
                if self._silent_beats is not None:
                    self._silent_beats += 1
                    if self._silent_beats > _SILENT_BEATS:
                        seconds = _SILENT_BEATS * self._beat_seconds
                        connection.close(f"it was silent for {seconds:g} s")
            await asyncio.sleep(self._beat_seconds)

    def _read_key(self) -> None:
        """A file that goes bad leaves the last good key in use."""
        try:
            if self.pair:
                self._key, self._key_problem = read_key(self.pair.key), ""
        except FanwallError as error:
            if str(error) != self._key_problem:
                log.error("%s", error)
            self._key_problem = str(error)

    async def _reach(self, pair: Pair) -> None:
        family = socket.AF_INET6 if ":" in pair.own.host else socket.AF_INET
        connects = pair.own_index == 0
        while True:
            try:
                if self._key is None:
                    raise LinkDown("this member has no key")
                with socket.socket(family) as own:
                    own.setblocking(False)
                    await (self._connect if connects else self._accept)(own, pair)
            except LinkDown as error:
                self._report(str(error))
            except OSError as error:
                doing = "connect to" if connects else "listen on"
                cause = os.strerror(error.errno) if error.errno else "no answer"
                self._report(f"cannot {doing} TCP port {pair.members[1].port}: {cause}")
            await asyncio.sleep(self._beat_seconds)

    async def _connect(self, own: socket.socket, pair: Pair) -> None:
        own.bind((pair.own.host, 0))
        async with asyncio.timeout(_SILENT_BEATS * self._beat_seconds):
            await asyncio.get_running_loop().sock_connect(own, (pair.peer.host, pair.peer.port))
        await self._meet(own.dup(), pair, is_client=True)

    async def _accept(self, own: socket.socket, pair: Pair) -> None:
        own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        own.bind((pair.own.host, pair.own.port))
        own.listen()
        self._report(f"it has not connected to TCP port {pair.own.port}")
        meetings: set[asyncio.Task[None]] = set()
        try:
            while True:
                plain, (address, *_) = await asyncio.get_running_loop().sock_accept(own)
                if address == pair.peer.host and len(meetings) <= _MOST_HANDSHAKES:
                    task = asyncio.create_task(self._meet(plain, pair, is_client=False))
                    meetings.add(task)
                    task.add_done_callback(meetings.discard)
                else:
                    self._events["pair_connections_refused"] += 1
                    plain.close()
                await asyncio.sleep(0)  # sock_accept does not yield while connections wait
        finally:
            for task in meetings:
                task.cancel()
            await asyncio.gather(*meetings, return_exceptions=True)

    async def _meet(self, plain: socket.socket, pair: Pair, *, is_client: bool) -> None:
        assert self._key
        connection = None
        try:
            async with asyncio.timeout(_HANDSHAKE_BEATS * self._beat_seconds):
                context = self._key.client if is_client else self._key.server
                connection = await Connection.secure(plain, context)
                await _greet(connection, pair)
        except (OSError, LinkDown) as error:
            self._events["pair_handshakes_failed"] += 1
            self._report(_why_handshake_failed(error, pair))
        else:
            if self._connection:  # the peer has restarted, or gave the old connection up first
                self._connection.close("it connected again")
            async with self._conversing:
                await self._converse(connection, pair)
        finally:
            if connection:
                connection.close("this member closed the connection")

    async def _converse(self, connection: Connection, pair: Pair) -> None:
        self._connection, self._silent_beats, self._peer_fingerprint = connection, 0, ""
        self._events["pair_links"] += 1
        log.info("linked to %s at %s", pair.peer.name, pair.peer.host)
        try:
            for listener in self.on_connect:
                listener()
            await self._read(connection)
        except LinkDown as error:
            connection.close(str(error))
        except Exception:
            log.exception("cannot use a message from %s", pair.peer.name)
            connection.close("it sent a message that this member could not use; see the log")
        finally:
            connection.close("this member closed the connection")
            self._connection, self.why_down = None, ""
            self._report(connection.why_closed)
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(LinkDown(self._no_link()))
            for listener in self.on_disconnect:
                listener()

    async def _read(self, connection: Connection) -> None:
        pieces: defaultdict[tuple[bool, int], bytearray] = defaultdict(bytearray)
        while True:
            kind, channel, call, payload = await connection.read()
            self._silent_beats, self.read_at = 0, time.monotonic()
            if kind == Kind.HEARTBEAT:
                self._peer_fingerprint = payload.decode(errors="replace")
            elif kind == Kind.MESSAGE:
                if channel not in self._listeners:
                    self._events["pair_messages_unheard"] += 1
                elif (work := self._listeners[channel](payload)) is not None:
                    self._silent_beats = None
                    await work
                    self._silent_beats = 0
            elif kind == Kind.HELLO:
                raise LinkDown("it sent a garbled frame")
            else:
                key = kind in (Kind.REQUEST_PIECE, Kind.REQUEST), call
                pieces[key] += payload
                if sum(map(len, pieces.values())) > LARGEST_CALL:
                    raise LinkDown(f"it sent over {LARGEST_CALL >> 20} MiB at once")
                if kind not in (Kind.REQUEST_PIECE, Kind.REPLY_PIECE):
                    self._complete(connection, Frame(kind, channel, call, bytes(pieces.pop(key))))

    def _complete(self, connection: Connection, frame: Frame) -> None:
        if frame.kind == Kind.REQUEST:
            task = asyncio.create_task(self._answer(connection, frame))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        elif (reply := self._replies.get(frame.call)) and not reply.done():
            if frame.kind == Kind.REPLY:
                reply.set_result(frame.payload)
            else:
                reply.set_exception(FanwallError(frame.payload.decode(errors="replace")))

    async def _answer(self, connection: Connection, request: Frame) -> None:
        kind = Kind.REFUSAL
        try:
            if request.channel not in self._answerers:
                raise FanwallError(f"the peer does not answer on the channel {request.channel}")
            kind, payload = Kind.REPLY, await self._answerers[request.channel](request.payload)
        except FanwallError as error:
            payload = str(error).encode(errors="replace")
        except Exception:
            log.exception("a request from the peer failed")
            payload = b"a fault in fanwall stopped the request; see the peer's log"
        with suppress(LinkDown):
            await _write_long(connection, Frame(kind, "", request.call, payload), Kind.REPLY_PIECE)


async def _write_long(connection: Connection, frame: Frame, kind_of_pieces: Kind) -> None:
    for piece in frame.pieces(kind_of_pieces):
        connection.write(piece)
        await connection.drain()
        if piece.kind == kind_of_pieces:
            await asyncio.sleep(0)


async def _greet(connection: Connection, pair: Pair) -> None:
    connection.write(Frame(Kind.HELLO, call=VERSION, payload=pair.own.name.encode()))
    hello = await connection.read()
    if hello.kind != Kind.HELLO:
        raise LinkDown("it sent a garbled frame")
    if hello.call != VERSION:
        raise LinkDown(
            f"it speaks version {hello.call} of the link, and this member {VERSION}; run the same"
            " release of fanwall on both"
        )
    if hello.payload == pair.own.name.encode():
        name = printable(pair.own.name)
        raise LinkDown(f"it calls itself {name} too; give both the same `pair` section")


def _why_handshake_failed(error: Exception, pair: Pair) -> str:
    if isinstance(error, LinkDown):
        return str(error)
    if isinstance(error, TimeoutError):
        return "it did not finish the handshake"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its key is not the one in {pair.key}; copy one key to both members"
    return f"it broke off the handshake; see that both members have the same {pair.key.name}"
