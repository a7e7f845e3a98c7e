"""The work that a capturing host left to its network card: checksums, and cutting to size."""

from collections.abc import Iterator
from itertools import count

from fanwall.flows import TCP, UDP
from fanwall.packets.parsing import FIN, IPV6_FRAGMENT, MORE_FRAGMENTS, SYN, ones_sum
from fanwall_replay.packets import IP_HEADER, Ends, Packet
from fanwall_replay.rewriting import (
    CHECKSUM_POSITION,
    IPV4_CHECKSUM_POSITION,
    pseudo_header_sum,
    put,
    seal_ip,
    seal_transport,
)

_PSH, _CWR = 0x08, 0x80
_TCP_HEADER = 20
_LONGEST_PACKET = 0xFFFF
_SMALLEST_MSS = 88  # as in Linux
_END_OF_OPTIONS, _NO_OPERATION = 0, 1
_MSS_OPTION = b"\x02\x04"


class Checksums:
    """Tells checksums that were left to a card from those that were wrong on the wire.

    One was left to a card if it is 0 or sums just the pseudo-header, or if none of its sender's is
    right. So every packet must be surveyed before any is completed.
    """

    def __init__(self) -> None:
        self._careful_senders: set[tuple[int, bytes]] = set()

    def survey(self, packet: Packet) -> None:
        sender = packet.ends[:2]
        if sender not in self._careful_senders and _has_checksum(packet) and _is_right(packet):
            self._careful_senders.add(sender)

    def complete(self, packet: Packet) -> Packet:
        """The packet as its card would have sent it: the same object, if it needs nothing."""
        ip_checksum = packet.network + IPV4_CHECKSUM_POSITION
        needs_ip = packet.version == 4 and packet.frame[ip_checksum : ip_checksum + 2] == b"\0\0"
        needs_length = _stated_length(packet) == 0 < _length(packet) <= _LONGEST_PACKET
        needs_transport = self._was_left_to_card(packet)
        if not (needs_ip or needs_length or needs_transport):
            return packet
        frame = bytearray(packet.frame)
        if needs_length:
            _set_length(frame, packet, packet.end)
        if needs_ip or needs_length:
            seal_ip(frame, packet)
        if needs_transport:
            seal_transport(frame, packet.ends, packet.transport, packet.end)
        return packet if frame == packet.frame else packet._replace(frame=bytes(frame))

    def _was_left_to_card(self, packet: Packet) -> bool:
        if not _has_checksum(packet):
            return False
        if packet.ends[:2] not in self._careful_senders:
            return True
        ends, length = packet.ends, packet.end - packet.transport
        partial = (0, pseudo_header_sum(ends, length), pseudo_header_sum(ends, 0))
        return _checksum(packet) % 0xFFFF in partial


def _checksum(packet: Packet) -> int:
    position = packet.transport + CHECKSUM_POSITION[packet.ends.protocol]
    return int.from_bytes(packet.frame[position : position + 2])


def _has_checksum(packet: Packet) -> bool:
    protocol = packet.ends.protocol
    if protocol not in (TCP, UDP) or packet.is_fragment or not packet.has_transport_header:
        return False
    return protocol == TCP or _checksum(packet) != 0


def _is_right(packet: Packet) -> bool:
    segment = packet.frame[packet.transport : packet.end]
    return (pseudo_header_sum(packet.ends, len(segment)) + ones_sum(segment)) % 0xFFFF == 0


def _length_field(packet: Packet) -> tuple[int, int]:
    """Where the IP header states its length, and where the bytes that it counts begin."""
    if packet.version == 4:
        return packet.network + 2, packet.network
    return packet.network + 4, packet.network + IP_HEADER[6]


def _stated_length(packet: Packet) -> int:
    position, _ = _length_field(packet)
    return int.from_bytes(packet.frame[position : position + 2])


def _length(packet: Packet) -> int:
    return packet.end - _length_field(packet)[1]


def _set_length(frame: bytearray, packet: Packet, end: int) -> None:
    position, start = _length_field(packet)
    put(frame, position, end - start)


class Cutter:
    """Cuts packets that exceed an MTU: TCP into segments of the agreed size, else fragments."""

    def __init__(self) -> None:
        self._segment_sizes: dict[Ends, int] = {}
        self._fragment_ids = count(1)

    def note_handshake(self, packet: Packet) -> None:
        if packet.tcp_flags & SYN and (size := _offered_segment_size(packet)):
            self._segment_sizes[packet.ends.reverse()] = max(size, _SMALLEST_MSS)

    def cut(self, packet: Packet, mtu: int) -> list[bytes]:
        """The frames that carry an oversize packet. One that cannot be cut is returned whole."""
        if packet.is_tcp and not packet.is_fragment:
            agreed = self._segment_sizes.get(packet.ends, mtu)
            options = packet.payload - packet.transport - _TCP_HEADER
            size = min(agreed - options, mtu - (packet.payload - packet.network))
            pieces = list(_segments(packet, size)) if size > 0 else []
        elif packet.version == 4 or not packet.has_ip_options:
            pieces = list(_fragments(packet, mtu, next(self._fragment_ids)))
        else:
            pieces = []
        return pieces or [packet.frame]


def _offered_segment_size(packet: Packet) -> int | None:
    options = packet.frame[packet.transport + _TCP_HEADER : packet.payload]
    while len(options) >= 4 and options[0] != _END_OF_OPTIONS:
        if options.startswith(_MSS_OPTION):
            return int.from_bytes(options[2:4])
        options = options[1 if options[0] == _NO_OPERATION else max(options[1], 2) :]
    return None


def _segments(packet: Packet, size: int) -> Iterator[bytes]:
    transport, data = packet.transport, packet.data
    sequence = int.from_bytes(packet.frame[transport + 4 : transport + 8])
    for number, start in enumerate(range(0, len(data), size)):
        frame = bytearray(packet.frame[: packet.payload] + data[start : start + size])
        flags = packet.tcp_flags
        if start:
            put(frame, transport + 4, (sequence + bool(flags & SYN) + start) % 2**32, 4)
            flags &= ~(_CWR | SYN)
        if start + size < len(data):
            flags &= ~(FIN | _PSH)
        frame[transport + 13] = flags
        if packet.version == 4:
            put(frame, packet.network + 4, (packet.id + number) % 2**16)
        _set_length(frame, packet, len(frame))
        seal_ip(frame, packet)
        seal_transport(frame, packet.ends, transport, len(frame))
        yield bytes(frame)


def _fragments(packet: Packet, mtu: int, ipv6_id: int) -> Iterator[bytes]:
    network, body = packet.network, packet.frame[packet.transport : packet.end]
    if packet.fragment_offset + len(body) > _LONGEST_PACKET:
        return
    size = (mtu - (packet.transport - network) - (8 if packet.version == 6 else 0)) & ~7
    for start in range(0, len(body), size):
        more = packet.more_fragments or start + size < len(body)
        offset = packet.fragment_offset + start
        frame = bytearray(packet.frame[: packet.transport])
        if packet.version == 4:
            put(frame, network + 6, MORE_FRAGMENTS * more | offset // 8)
        else:
            frame[network + 6] = IPV6_FRAGMENT
            frame += bytes([packet.ends.protocol, 0]) + (offset | more).to_bytes(2)
            frame += ipv6_id.to_bytes(4)
        frame += body[start : start + size]
        _set_length(frame, packet, len(frame))
        seal_ip(frame, packet)
        yield bytes(frame)
