"""The file that compiler.py writes and prefilter.c reads, on the same machine."""

from collections.abc import Iterator
from ctypes import Structure, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, sizeof
from enum import IntEnum, IntFlag

VARIABLES = 8  # the first stands for none
PORT_KEY_BYTES = 3  # one more than a port, so that a range can end after the last
ADDRESS_KEY_BYTES = 17  # the IP version, and then the address from the left
UNBOUNDED = 1 << 32


class Op(IntEnum):
    CONTENT = 0
    PCRE = 1
    ISDATAAT = 2
    BYTE_TEST = 3
    BYTE_JUMP = 4
    BYTE_EXTRACT = 5
    BYTE_MATH = 6
    ENTROPY = 7


class Is(IntFlag):
    RELATIVE = 1 << 0
    NEGATED = 1 << 1
    NOCASE = 1 << 2
    ENDSWITH = 1 << 3
    LITTLE = 1 << 4
    FROM_BEGINNING = 1 << 5
    FROM_END = 1 << 6
    RETRIED = 1 << 7  # if the steps after it fail, a later occurrence may still let them match
    LAST = 1 << 8  # of its clause: no later step depends on where it matched


class Operator(IntEnum):
    EQUAL = 0
    LESS = 1
    GREATER = 2
    AT_MOST = 3
    AT_LEAST = 4
    AND = 5
    XOR = 6
    ADD = 7
    SUBTRACT = 8
    MULTIPLY = 9
    DIVIDE = 10
    SHIFT_LEFT = 11
    SHIFT_RIGHT = 12


class Span(Structure):
    """An array in the file. A set is the keys at which membership starts and ends, by turns."""

    _fields_ = (("at", c_uint32), ("count", c_uint32))


class Step(Structure):
    _fields_ = (
        ("offset", c_int64),  # or a content's distance
        ("value", c_uint64),  # a content's depth or within, a pcre's options, or an operand
        ("millibits", c_uint64),  # what an entropy is compared with
        ("text", Span),  # a content, in lower case if NOCASE; or a pcre
        ("mask", c_uint32),
        ("multiplier", c_uint32),
        ("post_offset", c_int32),
        ("regex", c_uint32),  # a pcre's number
        ("flags", c_uint16),
        ("rare", c_uint16 * 2),  # the places of a content's two rarest bytes
        ("op", c_uint8),
        ("operator", c_uint8),
        ("offset_variable", c_uint8),
        ("value_variable", c_uint8),
        ("result_variable", c_uint8),
        ("width", c_uint8),
        ("base", c_uint8),  # of a number in digits, or 0
        ("align", c_uint8),
    )


class Ends(Structure):
    """A rule's header: sets for the sender, and then for the receiver."""

    _fields_ = (("ports", Span * 2), ("addresses", Span * 2))


class Rule(Structure):
    _fields_ = (
        ("steps", Span),
        ("ends", c_uint32),
        ("number", c_uint32),  # its place among the filter rules
        ("shortest", c_uint32),
        ("longest", c_uint32),
        ("trigger_end", c_uint32),  # its trigger counts only if it ends by here
        ("is_conditional", c_uint32),
    )


class Scanner(Structure):
    """Finds triggers. Without a database it has one trigger, which every packet sets off."""

    _fields_ = (
        ("database", Span),  # Hyperscan's, serialized
        ("triggers", Span),  # of spans of rules
        ("reach", c_uint32),  # how much of a payload to scan
        ("number", c_uint32),
    )


class PortMap(Structure):
    _fields_ = (
        ("starts", Span),  # of port keys
        ("scanners", Span),  # of spans of scanners: for the ports before each start, and the rest
    )


class Transport(Structure):
    _fields_ = (
        ("scanners", Span),  # for any port
        ("by_port", PortMap * 2),  # the sender's, and the receiver's
        ("stay_home", Span),  # of ends
        ("pins", Span),
    )


class Program(Structure):
    _fields_ = (
        ("digest", c_uint64),
        ("bytes", c_uint64),
        ("scanners", c_uint32),
        ("regexes", c_uint32),
        ("tcp", Transport),
        ("udp", Transport),
    )


_STRUCTURES = {
    Span: "span",
    Step: "step",
    Ends: "ends",
    Rule: "rule",
    Scanner: "scanner",
    PortMap: "port_map",
    Transport: "transport",
    Program: "program",
}


def c_header() -> str:
    return "\n".join(_lines()) + "\n"


def _lines() -> Iterator[str]:
    yield "/* Generated from layout.py, which describes each field. */"
    yield from ("#ifndef FANWALL_LAYOUT_H", "#define FANWALL_LAYOUT_H", "#include <stdint.h>")
    yield f"enum {{ {VARIABLES = }, {PORT_KEY_BYTES = }, {ADDRESS_KEY_BYTES = } }};"
    for enum in (Op, Is, Operator):
        members = (f"{enum.__name__.upper()}_{member.name} = {member.value}" for member in enum)
        yield f"enum {{ {', '.join(members)} }};"
    for structure, name in _STRUCTURES.items():
        yield f"struct {name} {{"
        yield from (f"    {_declaration(field[0], field[1])};" for field in structure._fields_)
        yield "};"
        yield f'_Static_assert(sizeof(struct {name}) == {sizeof(structure)}, "{name} differs");'
    yield "#endif"


def _declaration(name: str, kind: type) -> str:
    if length := getattr(kind, "_length_", 0):
        return _declaration(f"{name}[{length}]", vars(kind)["_type_"])
    if kind in _STRUCTURES:
        return f"struct {_STRUCTURES[kind]} {name}"
    return f"{'' if kind in (c_int32, c_int64) else 'u'}int{8 * sizeof(kind)}_t {name}"
