"""Numbers, times and tables for a terminal. All is plain text, so it suits grep and awk too."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def printable(text: str) -> str:
    """Escapes control characters, so that text from a file or a packet cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def scaled(number: float) -> str:
    if number < 1000:
        return str(round(number))
    for prefix in "kMGTP":  # noqa: B007 (used after the loop)
        number /= 1000
        if number < 999.95:
            break
    return f"{number:.1f}{prefix}"


@lru_cache(maxsize=4096)
def span(seconds: float) -> str:
    whole = max(int(seconds), 0)
    if whole < 60:
        return f"{whole}s"
    if whole < 3600:
        return f"{whole // 60}m{whole % 60:02}s"
    if whole < 86400:
        return f"{whole // 3600}h{whole // 60 % 60:02}m"
    return f"{whole // 86400}d{whole // 3600 % 24:02}h"


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def endpoint(address: str, port: int | None) -> str:
    if port is None:
        return address
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """A heading that starts with ">" has its column aligned to the right."""
    lines = [[heading.removeprefix(">") for heading in headings], *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    layout = "  ".join(
        f"%{width if heading.startswith('>') else -width}s"
        for heading, width in zip(headings, widths, strict=True)
    )
    return (printable((layout % tuple(line)).rstrip()) for line in lines)


def print_lines(lines: Iterable[str]) -> None:
    print("\n".join(lines))
