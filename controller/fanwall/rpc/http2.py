"""HTTP/2's frames (RFC 9113), as far as gRPC uses them: no push, and no priorities."""

import struct
from collections.abc import Iterator, Sequence
from typing import Protocol

import hpack

from fanwall.errors import FanwallError
from fanwall.rpc.headers import Decoder, Encoder

Headers = Sequence[tuple[bytes, bytes]]

NO_ERROR, REFUSED_STREAM, CANCEL = 0, 7, 8  # why a stream is reset
STREAM_WINDOW = 1 << 22  # bytes that the other end may send on one, beyond those acknowledged
MAX_STREAMS = 1024
LAST_STREAM_ID = _LARGEST_WINDOW = (1 << 31) - 1

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = struct.Struct("!IBI")  # three bytes of length and one of type; flags; stream
_SETTING = struct.Struct("!HI")
_DATA, _HEADERS, _, _RESET, _SETTINGS, _PUSH, _PING, _GOAWAY, _WINDOW, _CONTINUATION = range(10)
_END_STREAM = _ACK = 0x01
_END_HEADERS, _PADDED, _PRIORITY = 0x04, 0x08, 0x20
_TABLE_SIZE, _ENABLE_PUSH, _MAX_STREAMS, _INITIAL_WINDOW, _MAX_FRAME, _MAX_HEADERS = range(1, 7)
_FIRST_WINDOW, _FIRST_FRAME_BYTES = 65535, 16384
_CONNECTION_WINDOW = 1 << 30  # so wide that only the streams' windows hold a sender back
_FRAME_BYTES = 1 << 20
_HEADER_BYTES = 1 << 24  # a failed batch has a status for each update
_OUR_SETTINGS = {
    _ENABLE_PUSH: 0,
    _MAX_STREAMS: MAX_STREAMS,
    _INITIAL_WINDOW: STREAM_WINDOW,
    _MAX_FRAME: _FRAME_BYTES,
    _MAX_HEADERS: _HEADER_BYTES,
}
_FIXED_LENGTHS = {_RESET: 4, _PING: 8, _WINDOW: 4}


class Broken(FanwallError):
    """The other end has broken the protocol, or is leaving it."""


class Listener(Protocol):
    def on_headers(self, stream_id: int, headers: Headers) -> None: ...

    def on_data(self, stream_id: int, data: bytes, counted: int) -> None:
        """`counted` is what it took of the stream's window."""

    def on_end(self, stream_id: int) -> None: ...

    def on_reset(self, stream_id: int) -> None: ...

    def on_credit(self, stream_id: int, amount: int) -> None:
        """That much more may be sent on the stream."""


class Session:
    """One end of a connection, without its socket. It keeps nothing for a stream."""

    def __init__(self, listener: Listener, *, client_side: bool) -> None:
        self.output = bytearray(_PREFACE if client_side else b"")
        self._listener = listener
        self._input = bytearray()
        self._preface_due = b"" if client_side else _PREFACE
        self._encoder, self._decoder = Encoder(), Decoder()
        self._decoder.max_header_list_size = _HEADER_BYTES
        self._block = bytearray()  # of headers that a later frame completes
        self._block_of: tuple[int, int] | None = None  # their stream and flags
        self._received = 0  # since the connection's window was last widened
        self._window = self._stream_window = _FIRST_WINDOW  # these three are the other end's
        self._frame_bytes = _FIRST_FRAME_BYTES
        self._send(_SETTINGS, 0, 0, b"".join(_SETTING.pack(*s) for s in _OUR_SETTINGS.items()))
        self.widen(0, _CONNECTION_WINDOW)

    def room(self, credit: int) -> int:
        """For one frame of data, on a stream that has got `credit` more than it has sent."""
        return min(self._window, self._stream_window + credit, self._frame_bytes)

    def send_data(self, stream_id: int, data: bytes | bytearray, *, end: bool) -> None:
        self._window -= len(data)
        self._send(_DATA, _END_STREAM if end else 0, stream_id, data)

    def send_headers(self, stream_id: int, headers: Headers, *, end: bool = False) -> None:
        block, size = self._encoder.encode(headers), self._frame_bytes
        kind, flags = _HEADERS, _END_STREAM if end else 0
        while len(block) > size:
            self._send(kind, flags, stream_id, block[:size])
            kind, flags, block = _CONTINUATION, 0, block[size:]
        self._send(kind, flags | _END_HEADERS, stream_id, block)

    def reset(self, stream_id: int, code: int) -> None:
        self._send(_RESET, 0, stream_id, code.to_bytes(4))

    def widen(self, stream_id: int, amount: int) -> None:
        self._send(_WINDOW, 0, stream_id, amount.to_bytes(4))

    def _send(self, kind: int, flags: int, stream_id: int, payload: bytes | bytearray) -> None:
        self.output += _FRAME.pack(len(payload) << 8 | kind, flags, stream_id)
        self.output += payload

    def receive(self, data: bytes | memoryview) -> None:
        """Tells the listener of each frame that is now whole. Raises Broken."""
        self._input += data
        if self._preface_due:
            self._take_preface()
        for kind, flags, stream_id, payload in self._take_frames():
            if (kind == _CONTINUATION) != (self._block_of is not None):
                raise _violation("headers are out of order")
            if kind == _DATA:
                self._on_data(flags, stream_id, payload)
            elif kind in (_HEADERS, _CONTINUATION):
                self._on_headers(flags, stream_id, payload)
            else:
                self._on_control(kind, flags, stream_id, payload)

    def _take_preface(self) -> None:
        come = bytes(self._input[: len(self._preface_due)])
        if not self._preface_due.startswith(come):
            raise _violation("it has no HTTP/2 preface")
        self._preface_due = self._preface_due[len(come) :]
        del self._input[: len(come)]

    def _take_frames(self) -> Iterator[tuple[int, int, int, bytes]]:
        waiting = self._input
        while len(waiting) >= _FRAME.size:
            length_and_kind, flags, stream_id = _FRAME.unpack_from(waiting)
            length, kind = divmod(length_and_kind, 256)
            if length > _FRAME_BYTES or length != _FIXED_LENGTHS.get(kind, length):
                raise _violation(f"a frame of type {kind} has {length} bytes")
            end = _FRAME.size + length
            if len(waiting) < end:
                return
            payload = bytes(waiting[_FRAME.size : end])
            del waiting[:end]
            yield kind, flags, stream_id & LAST_STREAM_ID, payload

    def _on_data(self, flags: int, stream_id: int, payload: bytes) -> None:
        self._received += len(payload)
        if self._received >= _CONNECTION_WINDOW // 2:
            self.widen(0, self._received)
            self._received = 0
        data = _unpadded(payload) if flags & _PADDED else payload
        self._listener.on_data(stream_id, data, len(payload))
        if flags & _END_STREAM:
            self._listener.on_end(stream_id)

    def _on_headers(self, flags: int, stream_id: int, payload: bytes) -> None:
        if self._block_of is None:
            self._block_of = stream_id, flags
            payload = _unpadded(payload) if flags & _PADDED else payload
            payload = payload[5:] if flags & _PRIORITY else payload
        first_stream_id, first_flags = self._block_of
        self._block += payload
        if stream_id != first_stream_id or len(self._block) > _HEADER_BYTES:
            raise _violation("headers do not end")
        if not flags & _END_HEADERS:
            return
        try:
            headers = self._decoder.decode(bytes(self._block), raw=True)
        except hpack.HPACKError as error:
            raise _violation(str(error)) from None
        self._block.clear()
        self._block_of = None
        self._listener.on_headers(stream_id, headers)
        if first_flags & _END_STREAM:
            self._listener.on_end(stream_id)

    def _on_control(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        """A frame of an unknown type is to be ignored."""
        if kind == _WINDOW:
            amount = int.from_bytes(payload) & _LARGEST_WINDOW
            if stream_id:
                self._listener.on_credit(stream_id, amount)
            else:
                self._window += amount
        elif kind == _RESET:
            self._listener.on_reset(stream_id)
        elif kind == _PING and not flags & _ACK:
            self._send(_PING, _ACK, 0, payload)
        elif kind == _SETTINGS and not flags & _ACK:
            self._on_settings(payload)
        elif kind == _GOAWAY:
            raise Broken("the other end is shutting down")
        elif kind == _PUSH:
            raise _violation("it pushes a stream")

    def _on_settings(self, payload: bytes) -> None:
        if len(payload) % _SETTING.size:
            raise _violation("its settings are cut short")
        for setting, value in _SETTING.iter_unpack(payload):
            if setting == _INITIAL_WINDOW:
                self._stream_window = value
            elif setting == _MAX_FRAME:
                self._frame_bytes = min(max(value, _FIRST_FRAME_BYTES), _FRAME_BYTES)
            elif setting == _TABLE_SIZE and value < self._encoder.header_table_size:
                self._encoder.header_table_size = value
        self._send(_SETTINGS, _ACK, 0, b"")


def _violation(cause: str) -> Broken:
    return Broken(f"the other end does not speak gRPC: {cause}")


def _unpadded(payload: bytes) -> bytes:
    if not payload or payload[0] >= len(payload):
        raise _violation("a frame is shorter than its padding")
    return payload[1 : len(payload) - payload[0]]
