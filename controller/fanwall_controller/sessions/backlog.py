"""A ledger's sessions that are still to be adopted, counted and indexed in bulk."""

import secrets
from collections.abc import Iterator
from struct import Struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fanwall.flows import ICMP
from fanwall_controller.sessions.keys import KEY_LENGTHS, Key
from fanwall_controller.sessions.ledger import (
    BLOCKED,
    FREE,
    HEAD,
    INSPECTED,
    KEY_HEAD,
    KEY_LENGTH,
    KEY_TAIL,
    REMOVING,
    TAIL,
    WHOLE,
    WRITING,
    Contents,
)
from fanwall_controller.sessions.session import Record
from fanwall_controller.sessions.tally import Tally

_Column = NDArray[Any]

_CLIENT, _SERVER = 0, 1
# Where a key has its fields; see `keys`. The destination is that of an IPv4 key.
_ZONE, _PROTOCOL, _SOURCE_PORT, _DESTINATION_PORT, _SOURCE, _DESTINATION = 0, 1, 2, 4, 6, 10
_EPOCH, _HOME, _FLAGS = 2 * KEY_HEAD, HEAD.size - 2, HEAD.size - 1
_WORDS = Struct("<QQxQQQ")  # what is hashed of a key: its head but for one byte, and its tail
_SLOT_BITS = 24
_SLOT = (1 << _SLOT_BITS) - 1
_HASH = (1 << 64) - 1 - _SLOT


class Damaged(Exception):
    """The ledger holds what no controller writes."""


def _column(data: bytes, stride: int, at: int, kind: str) -> _Column:
    layout = np.dtype({"names": ["it"], "formats": [kind], "offsets": [at], "itemsize": stride})
    return np.frombuffer(data, layout, len(data) // stride)["it"]


def _counts(column: _Column) -> Iterator[tuple[Any, int]]:
    values, counts = np.unique(column, return_counts=True)
    return zip(values.tolist(), counts.tolist(), strict=True)


class Backlog:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._states = states = np.frombuffer(contents.states, np.uint8)
        used = np.flatnonzero(states != FREE)
        lengths = self._heads(_FLAGS, "u1")[used] & KEY_LENGTH
        long = used[lengths > KEY_HEAD]
        if (
            (states > REMOVING).any()
            or not np.isin(lengths, KEY_LENGTHS).all()
            or (long >= len(contents.tails) // TAIL.size).any()
        ):
            raise Damaged
        self.half_written, self.half_removed = (
            list(map(contents.record, np.flatnonzero(states == state).tolist()))
            for state in (WRITING, REMOVING)
        )
        self.waiting = bytearray((states == WHOLE) | (states == WRITING))  # a byte for each slot
        self.count = self.waiting.count(1)
        self._next = 0
        self._salts = [secrets.randbits(64) | 1 for _ in _WORDS.unpack(bytes(_WORDS.size))]
        # A number for each key, in order: its hash, with the slot in the lowest bits.
        self._index = np.concatenate([self._hashed(side, used, long) for side in (0, 1)])
        self._index.sort()

    def _heads(self, at: int, kind: str) -> _Column:
        return _column(self._contents.heads, HEAD.size, at, kind)

    def _tails(self, at: int, kind: str) -> _Column:
        return _column(self._contents.tails, TAIL.size, at, kind)

    def _hashed(self, side: int, used: _Column, long: _Column) -> _Column:
        first, second, *others = map(np.uint64, self._salts)
        hashes = self._heads(side * KEY_HEAD, "<u8") * first
        hashes += self._heads(side * KEY_HEAD + 8, "<u8") * second
        for word, salt in enumerate(others):
            hashes[long] += self._tails(side * KEY_TAIL + 8 * word, "<u8")[long] * salt
        entries: _Column = hashes[used] & np.uint64(_HASH) | used.astype(np.uint64)
        return entries

    def take(self, slot: int) -> Record | None:
        """Each record can be taken once."""
        if slot >= len(self.waiting) or not self.waiting[slot]:
            return None
        self.waiting[slot] = 0
        self.count -= 1
        return self._contents.record(slot)

    def take_next(self) -> Record | None:
        slot = self.waiting.find(1, self._next)
        if slot < 0:
            return None
        self._next = slot
        return self.take(slot)

    def take_by_key(self, key: Key) -> Record | None:
        words = _WORDS.unpack(key.ljust(_WORDS.size, b"\0"))
        hashed = sum(map(int.__mul__, words, self._salts)) & _HASH
        index = self._index
        for place in range(index.searchsorted(np.uint64(hashed)), len(index)):
            entry: int = index.item(place)
            if entry & _HASH != hashed:
                break
            record = self._contents.record(entry & _SLOT)
            if key in (record.client_key, record.server_key) and self.take(record.slot):
                return record
        return None

    def blocked(self) -> dict[int, int]:
        """The epochs of the waiting sessions that are blocked, by slot."""
        is_waiting = np.frombuffer(self.waiting, np.bool_)
        slots = np.flatnonzero(is_waiting & (self._heads(_FLAGS, "u1") & BLOCKED != 0))
        return dict(zip(slots.tolist(), self._heads(_EPOCH, "<u2")[slots].tolist(), strict=True))

    def count_into(self, tally: Tally) -> None:
        """Does to an empty tally what adding each waiting session would."""
        slots = np.flatnonzero(np.frombuffer(self.waiting, np.uint8))
        flags = self._heads(_FLAGS, "u1")[slots]
        is_long = flags & KEY_LENGTH > KEY_HEAD
        short, long = slots[~is_long], slots[is_long]
        for version, some in ((4, short), (6, long)):
            tally.room[version] -= len(some)
            zones = _counts(self._heads(_ZONE, "u1")[some].astype(np.uint32))
            tally.by_zone.update({(zone, version): count for zone, count in zones})
        homes = self._heads(_HOME, "u1")[slots[flags & INSPECTED != 0]]
        tally.by_home_bucket.update(dict(_counts(homes.astype(np.uint32))))
        sources = self._heads(_SOURCE, ">u4")[short].astype(np.uint32)
        tally.by_source.update({(4, source): count for source, count in _counts(sources)})
        for source, count in _counts(self._ipv6_sources(long)):
            tally.by_source[6, int.from_bytes(source)] = count
        self._hold_ports(tally, short, sources)

    def _ipv6_sources(self, slots: _Column) -> _Column:
        in_head = KEY_HEAD - _SOURCE
        parts = self._heads(_SOURCE, f"{in_head}u1"), self._tails(0, f"{16 - in_head}u1")
        return np.hstack([part[slots] for part in parts]).view("V16").ravel()

    def _hold_ports(self, tally: Tally, slots: _Column, sources: _Column) -> None:
        """A sender is translated if its replies are addressed to another endpoint."""

        def field(side: int, at: int, kind: str) -> _Column:
            return self._heads(side * KEY_HEAD + at, kind)[slots].astype(np.int64)

        protocols, ports = field(_CLIENT, _PROTOCOL, "u1"), field(_CLIENT, _SOURCE_PORT, ">u2")
        addresses = field(_SERVER, _DESTINATION, ">u4")
        outside_ports = np.where(  # an ICMP id is the source port in both directions
            protocols == ICMP,
            field(_SERVER, _SOURCE_PORT, ">u2"),
            field(_SERVER, _DESTINATION_PORT, ">u2"),
        )
        translated = np.flatnonzero((sources != addresses) | (ports != outside_ports))
        endpoints = (protocols << 48 | addresses << 16 | outside_ports)[translated]
        order = endpoints.argsort()
        starts = np.flatnonzero(np.diff(endpoints[order], prepend=-1))
        firsts = translated[np.minimum.reduceat(order, starts)]  # the lowest slot of each endpoint
        columns = (each[firsts] for each in (protocols, sources, ports, addresses, outside_ports))
        counts = np.diff(starts, append=len(order))
        for row in zip(*(column.tolist() for column in (*columns, counts)), strict=True):
            tally.mappings.hold(*row)
