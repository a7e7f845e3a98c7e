"""Python's view of the header formats, read from the P4 source that defines them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from struct import Struct
from typing import TYPE_CHECKING

P4SRC = Path(__file__).parent / "p4src"

_SOURCE = re.sub(
    r"//.*", "", "".join((P4SRC / name).read_text() for name in ("headers.p4", "messages.p4"))
)
STRUCT_CODES = {1: "B", 2: "H", 4: "I"}  # by bytes


@dataclass(frozen=True)
class Field:
    name: str
    offset: int  # in bits, from the start of the header
    width: int


@dataclass(frozen=True)
class Header:
    name: str
    fields: tuple[Field, ...]

    @cached_property
    def size(self) -> int:
        return sum(field.width for field in self.fields) // 8

    @cached_property
    def _places(self) -> dict[str, tuple[int, int]]:
        """Each field's shift and mask within the header taken as one integer."""
        return {
            field.name: (self.size * 8 - field.offset - field.width, (1 << field.width) - 1)
            for field in self.fields
        }

    def pack(self, **values: int) -> bytes:
        """The header's bytes. Fields left out are zero."""
        packed = 0
        for name, value in values.items():
            shift, mask = self._places[name]
            if not 0 <= value <= mask:
                raise ValueError(f"{value} does not fit {self.name}.{name}")
            packed |= value << shift
        return packed.to_bytes(self.size)

    def unpack(self, data: bytes, offset: int = 0) -> dict[str, int]:
        if len(data) < offset + self.size:
            raise ValueError(f"{self.name} is cut short")
        packed = int.from_bytes(data[offset : offset + self.size])
        return {name: packed >> shift & mask for name, (shift, mask) in self._places.items()}

    def layout(self, *names: str) -> Struct:
        """A Struct for some whole-byte fields, named in order. It is faster than unpack()."""
        codes, end = "!", 0
        for field in (field for name in names for field in self.fields if field.name == name):
            codes += f"{(field.offset - end) // 8}x{STRUCT_CODES[field.width // 8]}"
            end = field.offset + field.width
        return Struct(f"{codes}{self.size - end // 8}x")


CONSTANTS: Mapping[str, int] = {
    name: int(value, 0) for name, value in re.findall(r"const bit<\d+> (\w+) = (\w+);", _SOURCE)
}
# In an epoch: a data connection, which its control connection's rule permits.
EPOCH_EXPECTED = 0x2000

_ENUM_SOURCES = re.findall(r"enum bit<(\d+)> (\w+) \{(.*?)\}", _SOURCE, re.DOTALL)
_ENUM_WIDTHS = {name: int(width) for width, name, _ in _ENUM_SOURCES}
ENUMS: Mapping[str, Mapping[str, int]] = {
    name: {member: int(value, 0) for member, value in re.findall(r"(\w+) = (\w+)", body)}
    for _, name, body in _ENUM_SOURCES
}


def _header(name: str, body: str) -> Header:
    fields: list[Field] = []
    offset = 0
    for bits, enum, field in re.findall(r"(?:bit<(\d+)>|(\w+)) (\w+);", body):
        fields.append(Field(field, offset, int(bits) if bits else _ENUM_WIDTHS[enum]))
        offset += fields[-1].width
    return Header(name, tuple(fields))


HEADERS: Mapping[str, Header] = {
    name: _header(name, body)
    for name, body in re.findall(r"header (\w+) \{(.*?)\}", _SOURCE, re.DOTALL)
}

if TYPE_CHECKING:
    # The enums' members come from the P4 source, which a type checker cannot see.
    class _OpenEnum(type):
        def __getattr__(cls, name: str) -> "_Member": ...

    class _Member(int, metaclass=_OpenEnum):
        name: str

    Kind = _Member
    Reason = _Member
    Spread = _Member
else:
    Kind = IntEnum("Kind", ENUMS["kind_t"])
    Reason = IntEnum("Reason", ENUMS["reason_t"])
    Spread = IntEnum("Spread", ENUMS["spread_t"])

SHIM = HEADERS["shim_h"]
MACS = HEADERS["ethernet_h"].size
_SHIM_END = MACS + SHIM.size
SHIM_TYPE = CONSTANTS["TYPE_SHIM"]
_MESSAGE_START = bytes(MACS) + CONSTANTS["TYPE_MESSAGE"].to_bytes(2)
_SHORTEST_FRAME = 60


def with_shim(frame: bytes, shim: bytes) -> bytes:
    return frame[:MACS] + shim + frame[MACS:]


def without_shim(frame: bytes) -> bytes:
    return frame[:MACS] + frame[_SHIM_END:]


def add_shim(frame: bytes, **fields: int) -> bytes:
    return with_shim(frame, SHIM.pack(ether_type=SHIM_TYPE, **fields))


def split_shim(frame: bytes) -> tuple[dict[str, int], bytes]:
    """A frame's shim, and the frame without it."""
    return SHIM.unpack(frame, MACS), without_shim(frame)


def message(body: bytes = b"", **fields: int) -> bytes:
    """A frame whose shim carries a body from messages.p4 and no packet."""
    return add_shim(_MESSAGE_START + body, **fields).ljust(_SHORTEST_FRAME, b"\0")


def message_body(frame: bytes) -> bytes:
    """The body of a message that split_shim has returned."""
    return frame[len(_MESSAGE_START) :]
