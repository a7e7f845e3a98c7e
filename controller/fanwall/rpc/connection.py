"""What both ends share: messages on HTTP/2 streams, under flow control."""

import asyncio
import struct
from typing import cast

from finsy.proto import rpc_code

from fanwall.errors import FanwallError
from fanwall.rpc import http2
from fanwall.rpc.http2 import Headers

CONTENT_TYPE = (b"content-type", b"application/grpc")
MAX_MESSAGE_BYTES = 1 << 30  # BMv2 answers a read in one message

_PREFIX = struct.Struct("!?I")  # whether it is compressed, and its length
_PREFIX_BYTES = _PREFIX.size
_READ_BYTES = 1 << 18
_DRAINED_BYTES = 1 << 18
_ACKNOWLEDGED_AT_ONCE = 1 << 14


class RpcError(FanwallError):
    """A call ended with a gRPC status code. `status` is an encoded google.rpc.Status, or empty."""

    def __init__(self, code: int, message: str, status: bytes = b"") -> None:
        super().__init__(message)
        self.code = code
        self.status = status


class Call:
    def __init__(self, connection: "Connection", stream_id: int) -> None:
        self.headers: dict[bytes, bytes] = {}  # and trailers, from the other end
        self.credit = 0  # what the other end has added to its window, less what was sent
        self._connection = connection
        self._id = stream_id
        self._incoming = bytearray()
        self._unacknowledged = 0
        self._outgoing = bytearray()
        self._trailers: Headers | None = None  # to send after what is outgoing
        self._finished = False
        self._ended = False  # by the other end
        self._failure: RpcError | None = None
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()

    @property
    def backlog(self) -> int:
        return len(self._outgoing)

    @property
    def has_ended(self) -> bool:
        """At the other end, so that receive() will not wait."""
        return self._ended

    def send(self, message: bytes) -> None:
        """Queues a message. If the call has failed, receive says so."""
        if not self._finished:
            self._outgoing += _PREFIX.pack(False, len(message))
            self._outgoing += message
            self._connection.flush_soon(self)

    def finish(self, trailers: Headers = ()) -> None:
        if not self._finished:
            self._finished, self._trailers = True, trailers
            self._connection.flush(self)

    async def drain(self) -> None:
        while self.backlog > _DRAINED_BYTES:
            self._writable.clear()
            await self._writable.wait()

    async def receive(self) -> list[bytes]:
        """All the messages that have come: at least one, until the other end has finished."""
        while True:
            messages = self._take_messages()
            self._acknowledge()
            if messages:
                return messages
            if self._ended:
                if self._incoming:
                    raise RpcError(rpc_code.INTERNAL, "the last message is cut short")
                return []
            if self._failure:
                raise self._failure
            self._readable.clear()
            await self._readable.wait()

    def close(self) -> None:
        """Cancels the call, unless it is over."""
        if self._connection.calls.pop(self._id, None):
            self._cancel()
        self.fail(RpcError(rpc_code.CANCELLED, "the call was cancelled"))

    def _cancel(self) -> None:
        if self._failure or not self._ended or not self._finished or self._trailers is not None:
            self._connection.http.reset(self._id, self._connection.RESET_CODE)
            self._connection.flush_soon()

    def fail(self, failure: RpcError) -> None:
        self._failure = self._failure or failure
        self._finished, self._trailers = True, None
        self._outgoing.clear()
        self._readable.set()
        self._writable.set()

    def on_data(self, data: bytes, counted: int) -> None:
        self._unacknowledged += counted
        if self._unacknowledged > http2.STREAM_WINDOW:
            raise http2.Broken("the other end sends more than it may")
        self._incoming += data
        self._readable.set()

    def on_end(self) -> None:
        self._ended = True
        self._readable.set()

    def transmit(self) -> bool:
        """Sends as much as the windows allow, and returns whether that was all."""
        http = self._connection.http
        while self._outgoing:
            room = http.room(self.credit)
            if room <= 0:
                return False
            last = room >= len(self._outgoing) and self._trailers == ()
            data = self._outgoing[:room]
            http.send_data(self._id, data, end=last)
            self.credit -= len(data)
            del self._outgoing[:room]
            self._writable.set()
            if last:
                self._trailers = None
        trailers, self._trailers = self._trailers, None
        if trailers:
            http.send_headers(self._id, trailers, end=True)
            self.close()
        elif trailers is not None:
            http.send_data(self._id, b"", end=True)
        return True

    def _take_messages(self) -> list[bytes]:
        incoming, start, messages = self._incoming, 0, []
        size, unpack = len(incoming), _PREFIX.unpack_from
        while (body := start + _PREFIX_BYTES) <= size:
            compressed, length = unpack(incoming, start)
            if compressed:
                raise RpcError(rpc_code.UNIMPLEMENTED, "messages may not be compressed")
            if length > MAX_MESSAGE_BYTES:
                raise RpcError(rpc_code.RESOURCE_EXHAUSTED, f"a message has {length} bytes")
            if body + length > size:
                break
            start = body + length
            messages.append(bytes(incoming[body:start]))
        del incoming[:start]
        return messages

    def _acknowledge(self) -> None:
        """Only what has been asked for, so that a slow reader slows the sender."""
        if self._unacknowledged >= _ACKNOWLEDGED_AT_ONCE and not (self._ended or self._failure):
            self._connection.http.widen(self._id, self._unacknowledged)
            self._connection.flush_soon()
            self._unacknowledged = 0


class Connection(asyncio.BufferedProtocol):
    RESET_CODE = http2.CANCEL

    def __init__(self, *, client_side: bool) -> None:
        self.http = http2.Session(self, client_side=client_side)
        self.calls: dict[int, Call] = {}
        self.failure: RpcError | None = None
        self._sending: set[Call] = set()
        self._flush_due = False
        # asyncio would otherwise allocate as much for each read.
        self._buffer = memoryview(bytearray(_READ_BYTES))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flush()

    def connection_lost(self, error: Exception | None) -> None:
        self.close(str(error or "the connection was closed"))

    def close(self, cause: str = "the connection was closed") -> None:
        self.failure = self.failure or RpcError(rpc_code.UNAVAILABLE, cause)
        for call in list(self.calls.values()):
            self.on_broken(call, self.failure)
        self._transport.close()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        try:
            self.http.receive(self._buffer[:nbytes])
        except http2.Broken as error:
            self.close(str(error))
        if self._sending or self.http.output:
            self.flush_soon()

    def on_headers(self, stream_id: int, headers: Headers) -> None:
        if call := self.calls.get(stream_id):
            call.headers.update(headers)

    def on_data(self, stream_id: int, data: bytes, counted: int) -> None:
        if call := self.calls.get(stream_id):
            call.on_data(data, counted)

    def on_end(self, stream_id: int) -> None:
        if call := self.calls.get(stream_id):
            call.on_end()

    def on_reset(self, stream_id: int) -> None:
        if call := self.calls.pop(stream_id, None):
            self.on_broken(call, RpcError(rpc_code.CANCELLED, "the other end cancelled"))

    def on_credit(self, stream_id: int, amount: int) -> None:
        if call := self.calls.get(stream_id):
            call.credit += amount

    def on_broken(self, call: Call, failure: RpcError) -> None:
        call.fail(failure)

    def flush_soon(self, call: Call | None = None) -> None:
        if call:
            self._sending.add(call)
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def flush(self, call: Call) -> None:
        self._sending.add(call)
        self._flush()

    def _flush(self) -> None:
        self._flush_due = False
        self._sending = {call for call in self._sending if not call.transmit()}
        if self.http.output:
            output, self.http.output = self.http.output, bytearray()
            if not self.failure:
                self._transport.write(output)
