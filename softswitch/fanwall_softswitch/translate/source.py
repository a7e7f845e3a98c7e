"""Builds C text. Strings from the JSON reach the compiler only after being sanitised here."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from fanwall.errors import FanwallError

Json = Mapping[str, Any]

RESERVED = re.compile(
    "asm|auto|bool|break|case|char|const|continue|default|do|double|else|enum|errno|extern|false"
    "|float|for|goto|i386|if|inline|int|linux|long|register|restrict|return|short|signed|sizeof"
    "|static|struct|switch|true|typedef|typeof|union|unix|unsigned|void|volatile|while"
    "|p|pipeline|is_valid|[ui][0-9]+|[A-Z_0-9]*"
)


class Unsupported(FanwallError):
    def __init__(self, feature: str) -> None:
        super().__init__(f"the embedded switch does not support {feature}")


class Names:
    """Distinct C identifiers, as near to the P4 names as C allows."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def claim(self, p4_name: str) -> str:
        name = re.sub(r"^[0-9_]+|_+$", "", re.sub(r"[^A-Za-z0-9]+", "_", p4_name)) or "unnamed"
        stem = name = f"{name}_p4" if RESERVED.fullmatch(name) else name
        copies = 1
        while name in self._taken:
            copies += 1
            name = f"{stem}_{copies}"
        self._taken.add(name)
        return name


def comment(node: Json, what: str) -> str:
    """A C comment with the node's file and line in the P4 source."""
    info = node.get("source_info")
    text = f"{str(info['filename']).rpartition('/')[2]}:{info['line']}, {what}" if info else what
    return f"/* {re.sub(r'[^A-Za-z0-9 _.,:$-]', '_', text)} */"


def storage_type(width: int) -> str:
    return next(f"u{bits}" for bits in (8, 16, 32, 64, 128) if width <= bits)


def checked_width(width: object, what: str) -> int:
    if width == "*":
        raise Unsupported(f"varbit fields ({what})")
    if not isinstance(width, int) or not 0 <= width <= 128:
        raise Unsupported(f"fields of over 128 bits ({what})")
    return width


def ones(width: int) -> int:
    return (1 << width) - 1


def literal(value: int) -> str:
    if value >> 64:
        return f"U128({value >> 64:#x}, {value & ones(64):#x})"
    return str(value) if value < 256 else f"{value:#x}"


def indent(lines: Iterable[str]) -> list[str]:
    """Labels stay in the margin."""
    return [line if not line or line.endswith(":") else f"    {line}" for line in lines]


def block(opening: str, body: Iterable[str], closing: str = "}") -> list[str]:
    return [f"{opening} {{".lstrip(), *indent(body), closing]


def function(signature: str, body: Iterable[str]) -> list[str]:
    return [signature, "{", *indent(body), "}", ""]


def stage(name: str, body: Iterable[str]) -> list[str]:
    return function(f"INLINE void {name}(struct pipeline *pipeline, struct packet *p)", body)
