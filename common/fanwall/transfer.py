"""Large files that the site names by their hashes, on their way from the controller to a server.

The server asks for one window of pieces at a time, and again for those that it misses. So the
controller keeps no state, sends nothing that a server has, and outruns neither it nor the switch.
"""

import hashlib
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from fanwall.headers import HEADERS

MAX_FILE_BYTES = 512 << 20  # uncompressed
LONGEST_PIECE = 1400
WINDOW_PIECES = 32  # BMv2 queues only 64 packets
PIECE = HEADERS["piece_h"]

_NAME = re.compile(r"[0-9a-f]{64}")
_FAST = 2  # zlib's default takes three times as long, to save a sixth


@dataclass(frozen=True)
class Parcel:
    """Files that belong together. `root` names the one that lists the others; empty for none."""

    root: str = ""
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # compressed, by name

    @staticmethod
    def of(root: bytes, others: Iterable[bytes], before: "Parcel | None" = None) -> "Parcel":
        """Compresses what `before` lacks, which for tens of megabytes needs a thread."""
        known, files = before.files if before else {}, {}
        for content in (root, *others):
            name = name_of(content)
            files[name] = known.get(name) or zlib.compress(content, _FAST)
        return Parcel(name_of(root), files)

    def read(self, name: str) -> bytes:
        return zlib.decompress(self.files[name])


def name_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_name(text: object) -> str:
    """Raises ValueError unless this is a hash, and so is safe in a path."""
    if not isinstance(text, str) or not _NAME.fullmatch(text):
        raise ValueError("a file's name is not a SHA-256")
    return text


def key_of(name: str) -> int:
    return int(name[:16], 16)


def is_piece(body: bytes) -> bool:
    """Whether a body is a piece or a request for some, and not a part of a batch."""
    return len(body) >= PIECE.size and not PIECE.unpack(body)["zero"]


def answer(request: bytes, parcels: Iterable[Parcel], mtu: int) -> Iterator[bytes]:
    """The pieces that a server asks for. None of a file that is no longer offered."""
    asked = PIECE.unpack(request)
    key, first = asked["file"], asked["offset"]
    files = (item for parcel in parcels for item in parcel.files.items())
    packed = next((packed for name, packed in files if key_of(name) == key), b"")
    length = max(1, min(asked["length"], mtu, LONGEST_PIECE))
    end = min(first + asked["size"], first + WINDOW_PIECES * length, len(packed))
    for offset in range(first, end, length):
        data = packed[offset : min(offset + length, end)]
        yield PIECE.pack(file=key, length=len(data), offset=offset, size=len(packed)) + data
