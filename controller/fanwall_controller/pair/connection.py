"""One authenticated connection to the peer, as a stream of frames.

A frame is its header, its channel's name and its payload. The first each way is a HELLO.
"""

import asyncio
import socket
import ssl
import struct
from collections.abc import Iterator
from enum import IntEnum
from math import inf
from typing import NamedTuple

from fanwall.errors import FanwallError

LARGEST_PAYLOAD = 1 << 20
_PIECE = 1 << 16  # of a long request or reply, so that other frames can go in between
_LAST_ACK = struct.Struct("56xI")  # tcpi_last_ack_recv, in milliseconds
_LARGEST_BACKLOG = 64 << 20
_HEADER = struct.Struct("!BBII")  # kind, length of the channel's name, call, length of the payload


class LinkDown(FanwallError):
    """The peer cannot be reached, or was lost before it answered."""


class Kind(IntEnum):
    HELLO = 1
    HEARTBEAT = 2
    MESSAGE = 3
    REQUEST_PIECE = 4
    REQUEST = 5  # or its last piece
    REPLY_PIECE = 6
    REPLY = 7
    REFUSAL = 8


class Frame(NamedTuple):
    kind: Kind
    channel: str = ""
    call: int = 0
    payload: bytes = b""

    def pack(self) -> bytes:
        name = self.channel.encode("ascii")
        if len(self.payload) > LARGEST_PAYLOAD:
            raise ValueError(f"a frame holds at most {LARGEST_PAYLOAD} bytes")
        return (
            _HEADER.pack(self.kind, len(name), self.call, len(self.payload)) + name + self.payload
        )

    def pieces(self, kind: Kind) -> Iterator["Frame"]:
        """Cuts the payload up. All but the last piece are of this kind."""
        for start in range(0, len(self.payload) or 1, _PIECE):
            is_last = start + _PIECE >= len(self.payload)
            piece = self.payload[start : start + _PIECE]
            yield Frame(self.kind if is_last else kind, self.channel, self.call, piece)


async def read_frame(reader: asyncio.StreamReader) -> Frame:
    try:
        kind, name_length, call, length = _HEADER.unpack(await reader.readexactly(_HEADER.size))
        if length > LARGEST_PAYLOAD:
            raise LinkDown(f"it sent a frame of {length:,} bytes, which is too long")
        kind, name = Kind(kind), (await reader.readexactly(name_length)).decode("ascii")
        return Frame(kind, name, call, await reader.readexactly(length))
    except (asyncio.IncompleteReadError, OSError):
        raise LinkDown("it closed the connection") from None
    except ValueError:
        raise LinkDown("it sent a garbled frame") from None


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.why_closed = ""

    @classmethod
    async def secure(cls, plain: socket.socket, context: ssl.SSLContext) -> "Connection":
        """Shakes hands on a connected socket, as the side that the context is for."""
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if context.protocol == ssl.PROTOCOL_TLS_CLIENT:
            return cls(*await asyncio.open_connection(sock=plain, ssl=context, server_hostname=""))
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        transport, protocol = await loop.connect_accepted_socket(
            lambda: asyncio.StreamReaderProtocol(reader), plain, ssl=context
        )
        return cls(reader, asyncio.StreamWriter(transport, protocol, reader, loop))

    @property
    def backlog(self) -> int:
        return 0 if self.why_closed else self._writer.transport.get_write_buffer_size()

    def unacknowledged(self) -> float:
        """Seconds since the last ACK from the far end."""
        if self._writer.is_closing():
            return inf
        own = self._writer.get_extra_info("socket")
        info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_ACK.size)
        return float(_LAST_ACK.unpack(info)[0]) / 1000

    async def read(self) -> Frame:
        frame = await read_frame(self._reader)
        if self.why_closed:
            raise LinkDown(self.why_closed)
        return frame

    def write(self, frame: Frame) -> bool:
        if self._writer.is_closing():
            self.close("it closed the connection")
        elif self.backlog > _LARGEST_BACKLOG:
            self.close(f"it fell {_LARGEST_BACKLOG >> 20} MiB behind")
        if not self.why_closed:
            self._writer.write(frame.pack())
        return not self.why_closed

    async def drain(self) -> None:
        try:
            if not self.why_closed:
                await self._writer.drain()
        except OSError:
            self.close("it closed the connection")
        if self.why_closed:
            raise LinkDown(self.why_closed)

    def close(self, why: str) -> None:
        """Keeps the first reason. A TLS goodbye would wait for a peer that may be dead."""
        if not self.why_closed:
            self.why_closed = why
            self._writer.transport.abort()
