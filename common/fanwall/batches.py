"""Carrying data of any length between a server and the controller, over a link that may lose some.

A batch is compressed and cut into parts. The sender repeats all parts until the batch is
acknowledged. The receiver keeps the parts that arrive, so each repeat fills more of the gaps.
"""

import asyncio
import secrets
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from fanwall.headers import HEADERS

PART_BYTES = 512  # fits the smallest MTU
MAX_RECORD_BYTES = 1 << 20  # one line of JSON from a server
RECORDS_BYTES = 64 << 10  # a batch of such lines, unless one alone is longer

_HEADER = HEADERS["alerts_h"]
_PARTS_AT_ONCE = 16  # BMv2 queues only 64 packets
_PAUSE_SECONDS = 0.005
_REPEAT_SECONDS = 0.5


class Damaged(Exception):
    """A part or a batch that makes no sense. Its sender will repeat it."""


class Batch(NamedTuple):
    number: int
    data: bytes | None  # None for a repeat of a whole batch, which needs acknowledging again


def batch_numbers() -> Iterator[int]:
    """Starts at random, so that a restarted sender's batch is not mistaken for an old one."""
    return count(secrets.randbits(62))


def split_batch(number: int, data: bytes) -> list[bytes]:
    """Compresses a batch and cuts it into parts, each the body of one message."""
    packed = zlib.compress(data)
    pieces = [packed[start : start + PART_BYTES] for start in range(0, len(packed), PART_BYTES)]
    return [
        _HEADER.pack(batch=number, part=part, parts=len(pieces), length=len(piece)) + piece
        for part, piece in enumerate(pieces)
    ]


async def deliver(
    parts: Sequence[bytes], send: Callable[[bytes], None], done: asyncio.Event
) -> None:
    while not done.is_set():
        for position, part in enumerate(parts, 1):
            send(part)
            if position % _PARTS_AT_ONCE == 0:
                await asyncio.sleep(_PAUSE_SECONDS)
                if done.is_set():
                    return
        with suppress(TimeoutError):
            async with asyncio.timeout(_REPEAT_SECONDS):
                await done.wait()


class Assembler:
    """Puts one sender's batches together."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._most_parts = most_bytes // PART_BYTES + 8  # zlib can make data a little longer
        self._number = self._size = 0
        self._parts: dict[int, bytes] = {}
        self._is_whole = False

    def add(self, body: bytes) -> Batch | None:
        header = _HEADER.unpack(body.ljust(_HEADER.size, b"\0"))
        number, part, size = header["batch"], header["part"], header["parts"]
        piece = body[_HEADER.size :][: header["length"]]
        if not part < size <= self._most_parts or not len(piece) == header["length"] <= PART_BYTES:
            raise Damaged
        if (number, size) != (self._number, self._size):
            if 0 < self._number - number < 1 << 32:
                return None  # a late part of an earlier batch
            self._number, self._size, self._parts, self._is_whole = number, size, {}, False
        if self._is_whole:
            return Batch(number, None) if part == 0 else None
        self._parts[part] = piece
        if len(self._parts) < size:
            return None
        data = self._inflate(b"".join(self._parts.pop(each) for each in range(size)))
        self._is_whole = True
        return Batch(number, data)

    def _inflate(self, packed: bytes) -> bytes:
        inflater = zlib.decompressobj()
        with suppress(zlib.error):
            data = inflater.decompress(packed, self._most_bytes + 1)
            if inflater.eof:
                return data
        raise Damaged
