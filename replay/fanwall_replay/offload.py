"""Redoes what the capturing host offloaded to its network card: checksums and segmentation."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from fanwall.flows import TCP, UDP
from fanwall.packets.fragments import ipv4_fragment_header, ipv6_fragment_header
from fanwall.packets.parsing import FIN, IPV6_HEADER, SYN, TCP_HEADER, Fragment, Packet
from fanwall.packets.rewriting import (
    CHECKSUM_AT,
    IPV4_CHECKSUM_AT,
    pseudo_header_sum,
    seal_ipv4,
    seal_transport,
    transport_is_intact,
)
from fanwall_replay.ends import Ends, swapped

_PSH, _CWR = 0x08, 0x80
_LONGEST_PACKET = 0xFFFF
_SMALLEST_MSS = 88  # as in Linux
_END_OF_OPTIONS, _NO_OPERATION = 0, 1
_MSS_OPTION = b"\x02\x04"
# By IP version: the offset of the length field, and the header bytes that it does not count.
_LENGTH_FIELDS = {4: (2, 0), 6: (4, IPV6_HEADER)}


class Checksums:
    """Tells checksums that were offloaded from those that were really wrong.

    A checksum counts as offloaded if it is 0, if it sums only the pseudo-header, or if its sender
    never sent a right one. So survey() must see every packet before complete() sees any.
    """

    def __init__(self) -> None:
        self._checksumming_senders: set[tuple[int, int, int]] = set()

    def survey(self, packet: Packet) -> None:
        sender, senders = packet.flow[:3], self._checksumming_senders
        if sender not in senders and _has_checksum(packet) and transport_is_intact(packet):
            senders.add(sender)

    def complete(self, packet: Packet) -> Packet:
        """The packet as the card would have sent it, or the same object if nothing changes."""
        version, saved = packet.flow.version, packet.ip
        length_at, uncounted = _LENGTH_FIELDS[version]
        needs_ip = version == 4 and not (saved[IPV4_CHECKSUM_AT] or saved[IPV4_CHECKSUM_AT + 1])
        has_length = saved[length_at] or saved[length_at + 1]
        needs_length = not has_length and 0 < len(saved) - uncounted <= _LONGEST_PACKET
        needs_transport = self._was_offloaded(packet)
        if not (needs_ip or needs_length or needs_transport):
            return packet
        ip = bytearray(saved)
        if needs_length:
            _set_length(ip, version)
        elif needs_ip:
            seal_ipv4(ip)
        if needs_transport:
            seal_transport(ip, packet.flow, packet.transport)
        return packet if ip == saved else replace(packet, ip=bytes(ip))

    def _was_offloaded(self, packet: Packet) -> bool:
        if not _has_checksum(packet):
            return False
        if packet.flow[:3] not in self._checksumming_senders:
            return True
        addresses, length = pseudo_header_sum(packet.flow, 0), len(packet.ip) - packet.transport
        partial = (0, addresses, (addresses + length) % 0xFFFF)
        return _checksum(packet) % 0xFFFF in partial


def _checksum(packet: Packet) -> int:
    at = packet.transport + CHECKSUM_AT[packet.flow.protocol]
    return packet.ip[at] << 8 | packet.ip[at + 1]


def _has_checksum(packet: Packet) -> bool:
    protocol = packet.flow.protocol
    if protocol not in (TCP, UDP) or not packet.payload or (packet.fragment and packet.is_fragment):
        return False
    return protocol == TCP or _checksum(packet) != 0


def _set_length(ip: bytearray, version: int) -> None:
    """Sets the IP header's length field, and the IPv4 checksum that covers it."""
    at, uncounted = _LENGTH_FIELDS[version]
    ip[at : at + 2] = (len(ip) - uncounted).to_bytes(2)
    if version == 4:
        seal_ipv4(ip)


class Cutter:
    """Cuts packets that exceed an MTU: TCP into segments of the MSS, others into fragments."""

    def __init__(self) -> None:
        self._segment_sizes: dict[Ends, int] = {}
        self._fragment_ids = count(1)

    def note_handshake(self, packet: Packet) -> None:
        if packet.tcp_flags & SYN and (size := _offered_segment_size(packet)):
            self._segment_sizes[swapped(packet.flow)] = max(size, _SMALLEST_MSS)

    def cut(self, packet: Packet, mtu: int) -> list[bytes]:
        """The frames that carry an oversize packet. One that cannot be cut is returned whole."""
        if packet.is_tcp and not packet.is_fragment:
            agreed = self._segment_sizes.get(packet.flow, mtu)
            options = packet.payload - packet.transport - TCP_HEADER
            size = min(agreed - options, mtu - packet.payload)
            pieces = list(_segments(packet, size)) if size > 0 else []
        elif packet.flow.version == 4 or not packet.has_ip_options:
            pieces = list(_fragments(packet, mtu, next(self._fragment_ids)))
        else:
            pieces = []
        return pieces or [packet.frame]


def _offered_segment_size(packet: Packet) -> int | None:
    options = packet.ip[packet.transport + TCP_HEADER : packet.payload]
    while len(options) >= 4 and options[0] != _END_OF_OPTIONS:
        if options.startswith(_MSS_OPTION):
            return int.from_bytes(options[2:4])
        options = options[1 if options[0] == _NO_OPERATION else max(options[1], 2) :]
    return None


def _segments(packet: Packet, size: int) -> Iterator[bytes]:
    transport, data = packet.transport, packet.data
    sequence = int.from_bytes(packet.ip[transport + 4 : transport + 8])
    for number, start in enumerate(range(0, len(data), size)):
        ip = bytearray(packet.ip[: packet.payload] + data[start : start + size])
        if start:
            advance = bool(packet.tcp_flags & SYN) + start
            ip[transport + 4 : transport + 8] = ((sequence + advance) % 2**32).to_bytes(4)
            ip[transport + 13] &= ~(_CWR | SYN)
        if start + size < len(data):
            ip[transport + 13] &= ~(FIN | _PSH)
        if packet.flow.version == 4:
            ip[4:6] = ((packet.ident + number) % 2**16).to_bytes(2)
        _set_length(ip, packet.flow.version)
        seal_transport(ip, packet.flow, transport)
        yield packet.link + ip


def _fragments(packet: Packet, mtu: int, ipv6_id: int) -> Iterator[bytes]:
    ip, shared, is_ipv4 = packet.ip, packet.transport, packet.flow.version == 4
    body = ip[shared:]
    if packet.fragment_offset + len(body) > _LONGEST_PACKET:
        return
    size = (mtu - shared - (0 if is_ipv4 else 8)) & ~7
    for start in range(0, len(body), size):
        data, offset = body[start : start + size], packet.fragment_offset + start
        more = bool(packet.fragment and packet.fragment.more) or start + size < len(body)
        if is_ipv4:
            without_flags = ip[:6] + bytes(2) + ip[8:shared]  # this clears Don't Fragment
            header = ipv4_fragment_header(without_flags, offset, offset + len(data), more)
        else:
            first = Fragment(ipv6_id, 0, more=True, shared=shared, protocol_at=6)
            header = ipv6_fragment_header(ip, first, offset, len(data), more)
        yield packet.link + header + data
