"""HPACK header compression with a cache, since nearly every call has the same headers."""

from collections.abc import Iterable
from typing import Any

import hpack

_MOST_REMEMBERED = 64


def _only_refers(block: bytes) -> bool:
    """Whether all fields are one-byte indexes (RFC 7541, 6.1), which leave the table unchanged."""
    return all(0x80 <= byte < 0xFF for byte in block)


class Encoder(hpack.Encoder):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[tuple[Any, ...], bytes] = {}

    def encode(self, headers: Any, huffman: bool = True) -> bytes:
        fields = tuple(headers)
        if fields in self._blocks and not self.header_table.resized:
            return self._blocks[fields]
        # hpack's Huffman coding takes quadratic time, and a status can be long.
        block = super().encode(fields, huffman=False)
        if _only_refers(block):
            self._blocks[fields] = block
        else:
            self._blocks.clear()
        return block


class Decoder(hpack.Decoder):
    def __init__(self) -> None:
        super().__init__()
        self._fields: dict[bytes, Iterable[hpack.HeaderTuple]] = {}

    def decode(self, data: bytes, raw: bool = False) -> Iterable[hpack.HeaderTuple]:
        if data in self._fields:
            return self._fields[data]
        fields = super().decode(data, raw)
        if _only_refers(data) and len(self._fields) < _MOST_REMEMBERED:
            self._fields[data] = fields
        else:
            self._fields.clear()
        return fields
