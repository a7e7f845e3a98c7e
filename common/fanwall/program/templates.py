"""Serialised table entries with gaps for their values. Filling them is far faster than protobuf."""

import re
from collections.abc import Callable
from itertools import chain
from struct import Struct

from finsy.proto import p4r

from fanwall.headers import STRUCT_CODES

Filler = Callable[[tuple[int, ...]], bytes]  # fills in keys, then parameters; ignores extras

_WIDENED = {3: 4}  # P4Runtime allows a leading zero, and struct has no code for three bytes


def template(entry: p4r.TableEntry, serialise: Callable[[p4r.TableEntry], bytes]) -> Filler:
    """Finds where the values go, by comparing the entry serialised with all zeros and all ones."""
    clear, full = (serialise(_filled(entry, byte)) for byte in (b"\0", b"\xff"))
    difference = bytes(a ^ b for a, b in zip(clear, full, strict=True))
    spans = [found.span() for found in re.finditer(b"\xff+", difference)]
    edges = [0, *chain.from_iterable(spans), len(clear)]
    fixed = tuple(clear[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    widths = [end - start for start, end in spans]
    if widths and all(width in STRUCT_CODES for width in widths):
        return _by_struct(fixed, widths)
    text = b"%b".join(part.replace(b"%", b"%%") for part in fixed)
    return lambda values: text % tuple(map(int.to_bytes, values, widths))


def _filled(entry: p4r.TableEntry, byte: bytes) -> p4r.TableEntry:
    def like(value: bytes) -> bytes:
        return byte * _WIDENED.get(len(value), len(value))

    for match in entry.match:
        field = getattr(match, match.WhichOneof("field_match_type") or "")
        field.value = like(field.value)
        if match.HasField("ternary"):
            field.mask = field.value
    for param in entry.action.action.params:
        param.value = like(param.value)
    return entry


def _by_struct(fixed: tuple[bytes, ...], widths: list[int]) -> Filler:
    """Compiles one call of Struct.pack, as collections.namedtuple compiles its constructor."""
    layout, arguments = f"!{len(fixed[0])}s", [repr(fixed[0])]
    for number, (width, after) in enumerate(zip(widths, fixed[1:], strict=True)):
        layout += f"{STRUCT_CODES[width]}{len(after)}s"
        arguments += f"values[{number}]", repr(after)
    source = f"lambda values: pack({', '.join(arguments)})"
    filler: Filler = eval(source, {"pack": Struct(layout).pack})
    return filler
