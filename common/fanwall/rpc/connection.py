"""What the gRPC client and server share: messages on HTTP/2 streams, under flow control."""

import asyncio
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from finsy.proto import rpc_code
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes

from fanwall.errors import FanwallError
from fanwall.rpc.headers import Decoder, Encoder

Headers = Sequence[tuple[bytes, bytes]]

UNIX = "unix:"  # starts the address of a Unix socket, as in gRPC's own library
CONTENT_TYPE = (b"content-type", b"application/grpc")
MAX_MESSAGE_BYTES = 1 << 30  # BMv2 answers a read in one message

_PREFIX = struct.Struct("!?I")  # gRPC's message prefix: the compressed flag and the length
_PREFIX_BYTES = _PREFIX.size
_READ_BYTES = 1 << 18
_DRAINED_BYTES = 1 << 18
_CONNECTION_WINDOW = 1 << 30
_ACKNOWLEDGED_AT_ONCE = 1 << 14
_SETTINGS: dict[SettingCodes | int, int] = {
    SettingCodes.INITIAL_WINDOW_SIZE: 1 << 22,
    SettingCodes.MAX_FRAME_SIZE: 1 << 20,
    SettingCodes.MAX_HEADER_LIST_SIZE: 1 << 24,  # a failed batch has a status for each update
    SettingCodes.MAX_CONCURRENT_STREAMS: 1024,
}


class RpcError(FanwallError):
    """A call ended with a gRPC status code. `status` is an encoded google.rpc.Status, or empty."""

    def __init__(self, code: int, message: str, status: bytes = b"") -> None:
        super().__init__(message)
        self.code = code
        self.status = status


class Call:
    def __init__(self, connection: "Connection", stream_id: int) -> None:
        self.headers: dict[bytes, bytes] = {}  # the headers and trailers received
        self._connection = connection
        self._id = stream_id
        self._incoming = bytearray()
        self._unacknowledged = 0
        self._outgoing = bytearray()
        self._trailers: Headers | None = None  # sent once _outgoing is empty
        self._finished = False
        self._ended = False  # the other end has finished sending
        self._failure: RpcError | None = None
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()

    @property
    def backlog(self) -> int:
        return len(self._outgoing)

    @property
    def has_ended(self) -> bool:
        """Whether the other end has finished sending, so that receive() will not wait."""
        return self._ended

    def send(self, message: bytes) -> None:
        """Queues a message. This never fails: receive() reports a failed call."""
        if not self._finished:
            if not (outgoing := self._outgoing):  # otherwise it is listed for sending already
                self._connection.flush_soon(self)
            outgoing += _PREFIX.pack(False, len(message))
            outgoing += message

    def finish(self, trailers: Headers = ()) -> None:
        if not self._finished:
            self._finished, self._trailers = True, trailers
            self._connection.flush(self)

    async def drain(self) -> None:
        while self.backlog > _DRAINED_BYTES:
            self._writable.clear()
            await self._writable.wait()

    async def receive(self) -> list[bytes]:
        """Waits for messages and returns all that have come, or none once the other end is done."""
        while True:
            messages = self._take_messages()
            if self._unacknowledged >= _ACKNOWLEDGED_AT_ONCE:
                self._acknowledge()
            if messages:
                return messages
            if self._ended:
                if self._incoming:
                    raise RpcError(rpc_code.UNAVAILABLE, "the last message is cut short")
                return []
            if self._failure:
                raise self._failure
            self._readable.clear()
            await self._readable.wait()

    def close(self) -> None:
        """Cancels the call, unless it is over."""
        if self._connection.calls.pop(self._id, None):
            self._acknowledge()
            if not self._ended or not self._finished or self._trailers is not None:
                with suppress(H2Error):
                    self._connection.http.reset_stream(self._id, self._connection.RESET_CODE)
                self._connection.flush_soon()
        self.fail(RpcError(rpc_code.CANCELLED, "the call was cancelled"))

    def fail(self, failure: RpcError) -> None:
        self._failure = self._failure or failure
        self._finished, self._trailers = True, None
        self._outgoing.clear()
        self._readable.set()
        self._writable.set()

    def on_data(self, data: bytes, flow_controlled_length: int) -> None:
        self._incoming += data
        self._unacknowledged += flow_controlled_length
        self._readable.set()

    def on_end(self) -> None:
        self._ended = True
        self._readable.set()

    def transmit(self) -> bool:
        """Sends as much as the windows allow, and returns whether that was all."""
        http = self._connection.http
        while self._outgoing:
            room = min(http.local_flow_control_window(self._id), http.max_outbound_frame_size)
            if room <= 0:
                return False
            last = room >= len(self._outgoing) and self._trailers == ()
            http.send_data(self._id, bytes(memoryview(self._outgoing)[:room]), end_stream=last)
            del self._outgoing[:room]
            self._writable.set()
            if last:
                self._trailers = None
        trailers, self._trailers = self._trailers, None
        if trailers:
            http.send_headers(self._id, trailers, end_stream=True)
            self.close()
        elif trailers is not None:
            http.end_stream(self._id)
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
        """Reopens the flow-control window only as data is read, so a slow reader slows the peer."""
        if self._unacknowledged:
            self._connection.acknowledge(self._id, self._unacknowledged)
            self._unacknowledged = 0


class Connection(asyncio.BufferedProtocol):
    RESET_CODE = ErrorCodes.CANCEL

    def __init__(self, *, client_side: bool) -> None:
        self.http = H2Connection(
            H2Configuration(
                client_side=client_side,
                validate_outbound_headers=False,
                normalize_outbound_headers=False,
                validate_inbound_headers=False,
                normalize_inbound_headers=False,
            )
        )
        self.http.encoder, self.http.decoder = Encoder(), Decoder()
        self.calls: dict[int, Call] = {}
        self.failure: RpcError | None = None
        self._sending: set[Call] = set()
        self._flush_due = False
        # One buffer for all reads, since asyncio would otherwise allocate a new one for each.
        self._buffer = memoryview(bytearray(_READ_BYTES))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.http.initiate_connection()
        self.http.update_settings(_SETTINGS)
        # The other end may use a setting in the same packet that acknowledges it.
        self.http.max_inbound_frame_size = _SETTINGS[SettingCodes.MAX_FRAME_SIZE]
        self.http.increment_flow_control_window(_CONNECTION_WINDOW)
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
            for event in self.http.receive_data(self._buffer[:nbytes].tobytes()):
                self._handle(event)
        except H2Error as error:
            self.close(f"the other end does not speak gRPC: {error}")
        self.flush_soon()

    def on_request(self, stream_id: int, headers: Headers) -> None:
        """Called for each new call. Only the server overrides this."""

    def on_broken(self, call: Call, failure: RpcError) -> None:
        call.fail(failure)

    def acknowledge(self, stream_id: int, length: int) -> None:
        with suppress(H2Error):
            self.http.acknowledge_received_data(length, stream_id)
        self.flush_soon()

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
        for call in list(self._sending):
            try:
                if call.transmit():
                    self._sending.remove(call)
            except H2Error as error:
                self.on_broken(call, RpcError(rpc_code.UNAVAILABLE, f"the stream broke: {error}"))
        self._flush_due = False
        if (data := self.http.data_to_send()) and not self.failure:
            self._transport.write(data)

    def _handle(self, event: events.Event) -> None:
        call = self.calls.get(getattr(event, "stream_id", 0))
        match event:
            case events.DataReceived() if call:
                call.on_data(event.data, event.flow_controlled_length)
            case events.DataReceived():
                self.acknowledge(event.stream_id, event.flow_controlled_length)
            case events.StreamEnded() if call:
                call.on_end()
            case events.ResponseReceived() | events.TrailersReceived() if call:
                call.headers.update(event.headers)
            case events.RequestReceived():
                self.on_request(event.stream_id, event.headers)
            case events.StreamReset() if call:
                self.on_broken(call, RpcError(rpc_code.CANCELLED, "the other end cancelled"))
            case events.ConnectionTerminated():
                self.close("the other end is shutting down")
