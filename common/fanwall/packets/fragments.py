"""Reassembles IP fragments to judge the whole datagram, then refragments it as it arrived."""

import struct
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise

from fanwall.packets.parsing import (
    DONT_FRAGMENT,
    IPV4_HEADER,
    IPV6_FRAGMENT,
    IPV6_HEADER,
    MORE_FRAGMENTS,
    Drop,
    Fragment,
    Packet,
    parse_ip,
)
from fanwall.packets.rewriting import seal_ipv4

MAX_FRAGMENTS = 128  # of one datagram
MAX_BYTES = 4 << 20  # of unfinished datagrams, for each zone
WAIT_SECONDS = 15
_OVERHEAD = 512  # bytes charged for each fragment's bookkeeping, so tiny ones are bounded too
_MAX_LENGTH = 0xFFFF


@dataclass(slots=True)
class Datagram:
    packet: Packet  # reassembled
    first: Fragment | None = None  # of the first fragment; None if it arrived whole
    cuts: tuple[int, ...] = (0,)  # the offset of each fragment
    is_partial: bool = False  # truncated by the switch, so it can be judged but not forwarded

    def longest(self) -> int:
        """The IP length of the longest fragment, or of the packet if it is not fragmented."""
        return max(map(len, _pieces(self, None))) if self.first else len(self.packet.ip)

    def answered_by(self, link: bytes, ip: bytes) -> "Datagram":
        """The echo reply `ip`, fragmented like this request so that it fits the same path."""
        packet = parse_ip(link, ip)
        if not self.first:
            return Datagram(packet)
        first = self.first._replace(shared=packet.transport, protocol_at=6)
        length = len(ip) - packet.transport
        return Datagram(packet, first, tuple(cut for cut in self.cuts if cut < length))

    def frames(self, mtu: int | None = None) -> list[bytes]:
        """The original fragments as frames, split further where they exceed `mtu`."""
        if not self.first and (mtu is None or len(self.packet.ip) <= mtu):
            return [self.packet.frame]
        return [self.packet.link + piece for piece in _pieces(self, mtu)]


def _pieces(datagram: Datagram, mtu: int | None) -> list[bytes]:
    ip, first = datagram.packet.ip, datagram.first
    shared = first.shared if first else datagram.packet.transport
    data = ip[shared:]
    step = (mtu - shared) // 8 * 8 if mtu and datagram.packet.may_fragment else _MAX_LENGTH
    pieces = []
    for cut, next_cut in pairwise((*datagram.cuts, len(data))):
        fits = mtu is None or shared + next_cut - cut <= mtu
        starts = (cut,) if fits else range(cut, next_cut, step)
        for start, end in pairwise((*starts, next_cut)):
            more = end < len(data)
            if first and datagram.packet.flow.version == 6:
                header = ipv6_fragment_header(ip, first, start, end - start, more)
            else:
                header = ipv4_fragment_header(
                    ip[: IPV4_HEADER if start else shared], start, end, more
                )
            pieces.append(header + data[start:end])
    return pieces


def ipv4_fragment_header(old: bytes, start: int, end: int, more: bool) -> bytes:
    header = bytearray(old)
    header[0] = 0x40 | len(header) // 4
    header[2:4] = (len(header) + end - start).to_bytes(2)
    flags = int.from_bytes(header[6:8]) & DONT_FRAGMENT | (MORE_FRAGMENTS if more else 0)
    header[6:8] = (flags | start // 8).to_bytes(2)
    seal_ipv4(header)
    return bytes(header)


def ipv6_fragment_header(ip: bytes, first: Fragment, start: int, length: int, more: bool) -> bytes:
    header = bytearray(ip[: first.shared])
    header += struct.pack("!BxHI", header[first.protocol_at], start | more, first.ident)
    header[first.protocol_at] = IPV6_FRAGMENT
    header[4:6] = (len(header) - IPV6_HEADER + length).to_bytes(2)
    return bytes(header)


@dataclass
class _Unfinished:
    deadline: float
    pieces: dict[int, Packet] = field(default_factory=dict)  # by offset
    length: int | None = None  # known from the last fragment
    received: int = 0
    cost: int = _OVERHEAD
    is_invalid: bool = False  # after one bad fragment, the rest are dropped too (RFC 5722)


class Reassembly:
    """One zone's incomplete datagrams. When memory runs out, the oldest are dropped."""

    def __init__(self, events: Counter[str]) -> None:
        self._events = events
        self._waiting: OrderedDict[Hashable, _Unfinished] = OrderedDict()
        self._cost = 0

    def add(self, place: Hashable, packet: Packet, now: float) -> Datagram | None:
        """The datagram, if this packet completes it. Only fragments of equal `place` are joined."""
        fragment, flow = packet.fragment, packet.flow
        if fragment is None:
            return Datagram(packet)
        if fragment.offset == 0 and not fragment.more:  # an atomic fragment (RFC 6946)
            return _join({0: packet})
        self._forget_old(now)
        protocol = flow.protocol if flow.version == 4 else 0
        key = (place, flow.source, flow.destination, protocol, fragment.ident)
        unfinished = self._waiting.get(key)
        if unfinished is None:
            unfinished = self._waiting[key] = _Unfinished(now + WAIT_SECONDS)
            self._cost += unfinished.cost
        try:
            self._place(unfinished, packet, fragment)
        except Drop:
            unfinished.is_invalid = True
            raise
        if unfinished.received != unfinished.length:
            return None
        self._cost -= self._waiting.pop(key).cost
        return _join(unfinished.pieces)

    def _place(self, unfinished: _Unfinished, packet: Packet, fragment: Fragment) -> None:
        data = packet.data
        start, end = fragment.offset, fragment.offset + len(data)
        if unfinished.is_invalid:
            raise Drop("fragment_overlap")
        if not data or (fragment.more and len(data) % 8) or end > _MAX_LENGTH:
            raise Drop("bad_length")
        if len(unfinished.pieces) >= MAX_FRAGMENTS:
            raise Drop("too_many_fragments")
        earlier = unfinished.pieces.get(start)
        if earlier and earlier.fragment == fragment and earlier.data == data:
            return  # an exact duplicate is not an overlap
        for offset, piece in unfinished.pieces.items():
            piece_end = offset + len(piece.ip) - piece.transport
            if start < piece_end and (offset < end or not fragment.more):
                raise Drop("fragment_overlap")
        if unfinished.length is not None and (end > unfinished.length or not fragment.more):
            raise Drop("fragment_overlap")
        if not fragment.more:
            unfinished.length = end
        unfinished.pieces[start] = packet
        unfinished.received += len(data)
        unfinished.cost += len(packet.ip) + _OVERHEAD
        self._cost += len(packet.ip) + _OVERHEAD

    def _forget_old(self, now: float) -> None:
        while self._waiting:
            oldest = next(iter(self._waiting.values()))
            if oldest.deadline > now and self._cost < MAX_BYTES:
                return
            self._cost -= self._waiting.popitem(last=False)[1].cost
            self._events["fragments_unfinished"] += 1


def _join(pieces: dict[int, Packet]) -> Datagram:
    head, cuts = pieces[0], tuple(sorted(pieces))
    first = head.fragment
    assert first
    header = bytearray(head.ip[: first.shared])
    data = b"".join(pieces[cut].data for cut in cuts)
    length = len(header) + len(data) - (IPV6_HEADER if head.flow.version == 6 else 0)
    if length > _MAX_LENGTH:
        raise Drop("bad_length")
    if head.flow.version == 4:
        header = bytearray(ipv4_fragment_header(bytes(header), 0, len(data), more=False))
    else:
        header[first.protocol_at] = head.flow.protocol
        header[4:6] = length.to_bytes(2)
    whole = parse_ip(head.link, bytes(header) + data)
    if whole.fragment:
        raise Drop("malformed")
    # The first fragment must hold the ports, or other filters miss them (RFC 1858, RFC 7112).
    if len(cuts) > 1 and whole.transport - first.shared + 8 > cuts[1]:
        raise Drop("malformed")
    return Datagram(whole, first, cuts)
