"""One direction of a TCP connection, in which some bytes are replaced by more or fewer."""

import struct
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from fanwall.packets.parsing import ACK, IP_HEADER, SYN, TCP_HEADER, Packet
from fanwall.packets.rewriting import seal_ipv4, seal_transport

_WRAP = 1 << 32
_KEPT_EDITS = 16  # a sender repeats nothing older, since it has had answers to them
_END_OF_OPTIONS, _NO_OPERATION, _SACK = 0, 1, 5
_NUMBER = struct.Struct("!I")


class _Edit(NamedTuple):
    start: int  # these are the sender's sequence numbers, unwrapped
    end: int
    text: bytes
    shift: int  # what earlier edits add to `start`

    @property
    def shift_after(self) -> int:
        return self.shift + len(self.text) - (self.end - self.start)


SavedEdit = tuple[int, int, str, int]


class EditedStream:
    def __init__(self, saved: Iterable[SavedEdit] = ()) -> None:
        self.next: int | None = None  # the sender's first byte that has not been seen
        self._edits = [_Edit(start, end, text.encode(), shift) for start, end, text, shift in saved]

    def saved(self) -> list[SavedEdit]:
        return [(start, end, text.decode(), shift) for start, end, text, shift in self._edits]

    def begin(self, start: int) -> None:
        """Reads on from there, or after the saved edits, which must not be made twice."""
        self.next = max(start, self._edits[-1].end) if self._edits else start

    def start_of(self, segment: Packet) -> int:
        """The unwrapped number of the segment's first byte of data."""
        number: int = _NUMBER.unpack_from(segment.ip, segment.transport + 4)[0]
        return self._unwrapped(number + bool(segment.tcp_flags & SYN))

    def _unwrapped(self, number: int) -> int:
        near = self.next
        if near is None:
            near = self._edits[-1].end if self._edits else number
        return near + (number - near + _WRAP // 2) % _WRAP - _WRAP // 2

    def edit(self, start: int, end: int, text: bytes) -> None:
        """Replaces bytes that have not been sent on yet."""
        shift = self._edits[-1].shift_after if self._edits else 0
        self._edits = [*self._edits[1 - _KEPT_EDITS :], _Edit(start, end, text, shift)]

    def _shifted(self, number: int) -> int:
        for edit in reversed(self._edits):
            if number >= edit.end:
                return number + edit.shift_after
            if number >= edit.start:
                return min(number, edit.start + len(edit.text)) + edit.shift
        return number + self._edits[0].shift

    def _unshifted(self, number: int) -> int:
        for edit in reversed(self._edits):
            if number >= edit.end + edit.shift_after:
                return number - edit.shift_after
            if number >= edit.start + edit.shift:  # part of a replacement counts as none of it
                return edit.start
        return number - self._edits[0].shift

    def sent(self, segment: Packet) -> Packet:
        """The sender's segment, as the receiver must get it. A repeated one is edited alike."""
        if not self._edits or segment.tcp_flags & SYN:
            return segment
        start, data = self.start_of(segment), segment.data
        for edit in reversed(self._edits):
            first, last = max(edit.start, start), min(edit.end, start + len(segment.data))
            if first < last:
                text = edit.text[
                    first - edit.start : None if last == edit.end else last - edit.start
                ]
                data = data[: first - start] + text + data[last - start :]
        ip = bytearray(segment.ip[: segment.payload] + data)
        _NUMBER.pack_into(ip, segment.transport + 4, self._shifted(start) % _WRAP)
        return _sealed(segment, ip)

    def answered(self, segment: Packet) -> Packet:
        """The receiver's segment, acknowledging bytes by the sender's own numbers."""
        if not self._edits or not segment.tcp_flags & ACK:
            return segment
        ip = bytearray(segment.ip)
        for at in (segment.transport + 8, *_sack_edges(segment)):
            number = self._unshifted(self._unwrapped(_NUMBER.unpack_from(ip, at)[0]))
            _NUMBER.pack_into(ip, at, number % _WRAP)
        return _sealed(segment, ip)


def _sack_edges(segment: Packet) -> range:
    ip, at, end = segment.ip, segment.transport + TCP_HEADER, segment.payload
    while at + 1 < end and ip[at] != _END_OF_OPTIONS:
        length = 1 if ip[at] == _NO_OPERATION else max(ip[at + 1], 2)
        if ip[at] == _SACK:
            return range(at + 2, min(at + length, end) - 3, 4)
        at += length
    return range(0)


def _sealed(segment: Packet, ip: bytearray) -> Packet:
    if segment.flow.version == 4:
        ip[2:4] = len(ip).to_bytes(2)
        seal_ipv4(ip)
    else:
        ip[4:6] = (len(ip) - IP_HEADER[6]).to_bytes(2)
    seal_transport(ip, segment.flow, segment.transport)
    return replace(segment, ip=bytes(ip))
