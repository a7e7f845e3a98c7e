"""Writes a Wireshark dissector for the shim, from the P4 source that defines it."""

from collections.abc import Iterator
from pathlib import Path

from fanwall.headers import CONSTANTS, ENUMS, HEADERS, Field, Header

_LOGIC = Path(__file__).with_name("dissector.lua")
_BODIES = (
    *("heartbeat", "reports", "report", "roster", "alerts", "receipt"),
    *("records", "record", "forward", "order", "go", "recall", "ask", "answer"),
)
_CONSTANTS = (
    *("TYPE_SHIM", "TYPE_MESSAGE"),
    *("SESSION_SPREAD", "SESSION_BLOCKED", "SESSION_UNFILTERED"),
)
_HEXADECIMAL = ("session_flags", "digest", "boot", "trusted", "release", "places")
_ADDRESS_BITS = 128


def dissector() -> str:
    return "\n".join(_definitions()) + "\n\n" + _LOGIC.read_text()


def _definitions() -> Iterator[str]:
    yield "-- Written by `fanwall dissector`."
    for name in _CONSTANTS:
        yield f"local {name} = {CONSTANTS[name]:#06x}"
    for kind in ("RECORDS", "ASK"):  # the first and last of the messages between servers
        yield f"local KIND_{kind} = {ENUMS['kind_t'][kind]}"
    yield "local names = {"
    for enum, members in ENUMS.items():
        pairs = ", ".join(f'[{value}] = "{member}"' for member, value in members.items())
        yield f"    {enum.removesuffix('_t')} = {{{pairs}}},"
    yield "}"
    yield "local headers = {"
    yield from _header("shim", "fanwall", HEADERS["shim_h"])
    for body in _BODIES:
        yield from _header(body, f"fanwall.{body}", HEADERS[f"{body}_h"])
    yield "}"


def _header(name: str, prefix: str, header: Header) -> Iterator[str]:
    # Ethernet has read the shim's type by the time that it calls the dissector.
    skipped = 2 if name == "shim" else 0
    yield f"    {name} = {{size = {header.size - skipped},"
    for field in header.fields:
        if field.name not in ("pad", "ether_type"):
            yield f"        {_field(prefix, field, skipped)},"
    yield "    },"


def _field(prefix: str, field: Field, skipped: int) -> str:
    start, lead = divmod(field.offset, 8)
    size = (lead + field.width + 7) // 8
    mask = ((1 << field.width) - 1) << (8 * size - lead - field.width) if field.width % 8 else 0
    base = "HEX" if field.name in _HEXADECIMAL else "DEC"
    is_enum = f"{field.name}_t" in ENUMS and field.width == 8
    arguments = f'"{prefix}.{field.name}", "{field.name}"'
    if field.width == _ADDRESS_BITS:
        kind = "ipv6"
    else:
        kind = f"uint{8 * size}"
        arguments += f", base.{base}, {f'names.{field.name}' if is_enum else 'nil'}"
        arguments += f", {mask:#x}" if mask else ""
    return (
        f'{{name = "{field.name}", at = {start - skipped}, size = {size}, '
        f"field = ProtoField.{kind}({arguments})}}"
    )
