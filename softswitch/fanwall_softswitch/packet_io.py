"""Converts between frames on the CPU port and P4Runtime's packet-in and packet-out."""

import asyncio
import logging
import socket
import struct
from collections.abc import Iterable

from finsy.proto import p4i, p4r

from .arbitration import Arbitration
from .imitation import Plain
from .library import MAX_FRAME_BYTES
from .status import Refused, invalid
from .translate.layout import Slot

LENGTH = struct.Struct("=I")  # precedes each frame on the socket to runtime/ports.c
MESSAGE_BYTES = LENGTH.size + MAX_FRAME_BYTES
PACKET_INS_PER_TURN = 256
MAX_BACKLOG_BYTES = 16 << 20
SOURCE_MAC = slice(6, 12)

log = logging.getLogger(__name__)


def shortest_bytes(value: int) -> bytes:
    return value.to_bytes(max(1, (value.bit_length() + 7) // 8))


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

    def packet_in(self, frame: bytes) -> p4r.StreamMessageResponse | None:
        if len(frame) < self._size:
            return None
        response = p4r.StreamMessageResponse()
        response.packet.payload = frame[self._size :]
        for slot in self._slots.values():
            value = slot.get(int.from_bytes(frame[: self._size]))
            response.packet.metadata.add(metadata_id=slot.id, value=shortest_bytes(value))
        return response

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
        asyncio.get_running_loop().add_reader(cpu, self._relay_packet_ins)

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
            await asyncio.get_running_loop().sock_sendall(self._socket, message)

    def _relay_packet_ins(self) -> None:
        relayed = 0
        while relayed < PACKET_INS_PER_TURN:
            try:
                size = self._socket.recv_into(self._buffer)
            except BlockingIOError:
                return
            message, end = bytes(self._buffer[:size]), 0
            while end < size:
                start = end + LENGTH.size
                end = start + LENGTH.unpack_from(message, end)[0]
                self._relay(message[start:end])
                relayed += 1

    def _relay(self, frame: bytes) -> None:
        primary = self._arbitration.primary
        response = self._in_header.packet_in(frame[: self._longest_in])
        if response and primary and primary.call.backlog < MAX_BACKLOG_BYTES:
            primary.call.send(response.SerializeToString())
        else:
            self.undelivered += 1
