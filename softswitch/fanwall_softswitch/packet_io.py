"""Converts between frames on the CPU port and P4Runtime's packet-in and packet-out."""

import asyncio
import logging
import socket
import struct
from collections.abc import Iterable
from functools import lru_cache

from finsy.proto import p4i, p4r

from .arbitration import Arbitration
from .imitation import Plain
from .library import MAX_FRAME_BYTES
from .status import Refused, invalid
from .translate.layout import Slot

LENGTH = struct.Struct("=I")  # precedes each frame on the socket to runtime/ports.c
MESSAGE_BYTES = LENGTH.size + MAX_FRAME_BYTES
PACKET_INS_PER_TURN = 256
MODERATION_SECONDS = 0.002
MODERATED_FROM = 8  # packet-ins within that time
MAX_BACKLOG_BYTES = 16 << 20
SOURCE_MAC = slice(6, 12)

log = logging.getLogger(__name__)


def shortest_bytes(value: int) -> bytes:
    return value.to_bytes(max(1, (value.bit_length() + 7) // 8))


@lru_cache(maxsize=2048)
def _before_payload(length: int) -> bytes:
    """An encoded packet-in without metadata, less the frame of that length that ends it."""
    encoded = p4r.StreamMessageResponse(packet=p4r.PacketIn(payload=bytes(length)))
    return encoded.SerializeToString().removesuffix(bytes(length))


class ControllerHeader:
    """A @controller_header. Where the program has none, it has no fields and no bytes."""

    def __init__(self, p4info: p4i.P4Info, name: str) -> None:
        headers = [h for h in p4info.controller_packet_metadata if h.preamble.name == name]
        fields = headers[0].metadata if headers else ()
        self._size = (sum(field.bitwidth for field in fields) + 7) // 8
        self._slots: dict[int, Slot] = {}
        offset = 8 * self._size
        for field in fields:
            offset -= field.bitwidth
            self._slots[field.id] = Slot(field.id, offset, field.bitwidth)

    def packet_in(self, frame: bytes) -> bytes | None:
        """An encoded StreamMessageResponse."""
        if not self._size:
            return _before_payload(len(frame)) + frame
        if len(frame) < self._size:
            return None
        response = p4r.StreamMessageResponse()
        response.packet.payload = frame[self._size :]
        for slot in self._slots.values():
            value = slot.get(int.from_bytes(frame[: self._size]))
            response.packet.metadata.add(metadata_id=slot.id, value=shortest_bytes(value))
        return response.SerializeToString()

    def frame(self, packet: p4r.PacketOut, longest: int) -> bytes:
        header = 0
        for metadata in packet.metadata:
            slot = self._slots.get(metadata.metadata_id)
            value = int.from_bytes(metadata.value)
            if slot is None or value >> slot.width:
                raise invalid(f"metadata {metadata.metadata_id} is unknown, or its value too wide")
            header |= value << slot.offset
        frame = header.to_bytes(self._size) + packet.payload
        if not 0 < len(frame) <= longest:
            raise invalid(f"it has {len(frame)} bytes")
        return frame


class CpuPort:
    """Joins the forwarding thread's socket to the primary controller's stream."""

    def __init__(self, cpu: socket.socket, arbitration: Arbitration, imitation: Plain) -> None:
        self.undelivered = 0  # packet-ins dropped: no controller, or one too far behind
        self.ignored_source: bytes | None = None  # packet-outs from this MAC address are discarded
        self._socket = cpu
        self._arbitration = arbitration
        self._longest_in = imitation.longest_packet_in
        self._longest_out = imitation.longest_packet_out
        self._buffer = memoryview(bytearray(MESSAGE_BYTES))
        self._sending = asyncio.Lock()
        self.follow(p4i.P4Info())
        self._loop = asyncio.get_running_loop()
        self._counted_since, self._counted = 0.0, 0  # packet-ins in the current period
        self._has_more = False  # whether the last turn left packet-ins unread
        self._listen()

    def _listen(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._on_readable)

    def _on_readable(self) -> None:
        """Moderates frequent packet-ins, as a NIC does its interrupts: they go on in batches, since
        waking both processes costs as much as several packets."""
        now = self._loop.time()
        if now >= self._counted_since + MODERATION_SECONDS:
            self._counted_since, self._counted = now, 0
        self._counted += self._relay_packet_ins()
        if self._counted >= MODERATED_FROM:
            self._loop.remove_reader(self._socket.fileno())
            self._poll_later()

    def _poll_later(self) -> None:
        self._loop.call_later(0 if self._has_more else MODERATION_SECONDS, self._poll)

    def _poll(self) -> None:
        if self._relay_packet_ins() >= MODERATED_FROM:
            self._poll_later()
        else:
            self._listen()

    def follow(self, p4info: p4i.P4Info) -> None:
        self._in_header = ControllerHeader(p4info, "packet_in")
        self._out_header = ControllerHeader(p4info, "packet_out")

    async def packets_out(self, packets: Iterable[p4r.PacketOut]) -> None:
        message = bytearray()
        for packet in packets:
            if self.ignored_source and packet.payload[SOURCE_MAC] == self.ignored_source:
                continue
            try:
                frame = self._out_header.frame(packet, self._longest_out)
            except Refused as refusal:
                log.warning("dropped a packet-out: %s", refusal)
                continue
            if len(message) + LENGTH.size + len(frame) > MESSAGE_BYTES:
                await self._send(message)
                message.clear()
            message += LENGTH.pack(len(frame)) + frame
        if message:
            await self._send(message)

    async def _send(self, message: bytearray) -> None:
        async with self._sending:
            await self._loop.sock_sendall(self._socket, message)

    def _relay_packet_ins(self) -> int:
        relayed = 0
        while relayed < PACKET_INS_PER_TURN:
            try:
                size = self._socket.recv_into(self._buffer)
            except BlockingIOError:
                break
            message, end = bytes(self._buffer[:size]), 0
            while end < size:
                start = end + LENGTH.size
                end = start + LENGTH.unpack_from(message, end)[0]
                self._relay(message[start:end])
                relayed += 1
        self._has_more = relayed >= PACKET_INS_PER_TURN
        return relayed

    def _relay(self, frame: bytes) -> None:
        primary = self._arbitration.primary
        response = self._in_header.packet_in(frame[: self._longest_in])
        if response and primary and primary.call.backlog < MAX_BACKLOG_BYTES:
            primary.call.send(response)
        else:
            self.undelivered += 1
