"""What a stream carries. Suricata's cost, and the share of suspects, depend on it."""

import json
import random
import struct
import sysconfig
import uuid
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import cache
from ipaddress import IPv4Address
from itertools import accumulate
from pathlib import Path

# A payload is short, so that even a slow stream carries all of it, as a fast stream does.
_BYTES = 2 << 20
_PIECE_BYTES = 16 << 10
_RESOURCES = "users", "orders", "files", "sessions", "search", "invoices"

MARK = "FANWALL-BENCH-MARK"
_MARK_INTERVAL = 32 << 10  # 23 full segments, which fit in a stripe even if each has its own ACK


def _sample(files: Iterable[Path], magic: bytes = b"") -> bytes:
    """Joins pieces from random places in the files whose content starts with `magic`."""
    sizes = {file: file.stat().st_size for file in sorted(files) if _starts_with(file, magic)}
    chance, sample = random.Random(0), bytearray()
    while len(sample) < _BYTES:
        [file] = chance.choices(list(sizes), list(sizes.values()))
        with file.open("rb") as opened:
            opened.seek(chance.randrange(sizes[file]))
            sample += opened.read(_PIECE_BYTES)
    return bytes(sample[:_BYTES])


def _starts_with(file: Path, magic: bytes) -> bool:
    if file.is_symlink() or not file.is_file():
        return False
    with file.open("rb") as opened:
        return opened.read(len(magic)) == magic


def _noise() -> bytes:
    return random.Random(0).randbytes(_BYTES)


def _logs() -> bytes:
    """A web service's access log, with a JSON object on each line."""
    chance, lines, time = random.Random(0), bytearray(), 1.7e9
    while len(lines) < _BYTES:
        time += chance.expovariate(50)
        event = {
            "time": datetime.fromtimestamp(time, UTC).isoformat(),
            "request": str(uuid.UUID(int=chance.getrandbits(128), version=4)),
            "client": str(IPv4Address(chance.getrandbits(32))),
            "method": chance.choice(("GET", "GET", "GET", "POST", "PUT", "DELETE")),
            "path": f"/api/v2/{chance.choice(_RESOURCES)}/{chance.randrange(10**6)}",
            "status": chance.choice((200, 200, 200, 201, 304, 403, 404, 500)),
            "bytes": int(300 * chance.paretovariate(1.1)),
            "seconds": round(chance.expovariate(20), 4),
        }
        lines += f"{json.dumps(event)}\n".encode()
    return bytes(lines[:_BYTES])


def _floats() -> bytes:
    """A random walk in 64-bit floats, like an instrument's readings."""
    chance, count = random.Random(0), _BYTES // 8
    return struct.pack(f"<{count}d", *accumulate(chance.gauss() for _ in range(count)))


def _marked() -> bytes:
    """Noise with MARK at intervals, twice each time so that one copy is whole in some segment."""
    marked, marks = bytearray(_noise()), 2 * MARK.encode()
    for offset in range(0, _BYTES, _MARK_INTERVAL):
        marked[offset : offset + len(marks)] = marks
    return bytes(marked)


TLS, MARKED = "tls", "marked"
_PAYLOADS: dict[str, Callable[[], bytes]] = {
    "noise": _noise,
    "source": lambda: _sample(Path(sysconfig.get_path("stdlib")).glob("*.py")),
    "programs": lambda: _sample(Path("/usr/bin").iterdir(), b"\x7fELF"),
    "zeros": lambda: bytes(_BYTES),
    "logs": _logs,
    "floats": _floats,
    TLS: _noise,
    MARKED: _marked,
}
CLEAR = tuple(name for name in _PAYLOADS if name not in (TLS, MARKED))


@cache
def content(payload: str) -> bytes:
    """The bytes that a stream of this payload sends over and over."""
    return _PAYLOADS[payload]()
