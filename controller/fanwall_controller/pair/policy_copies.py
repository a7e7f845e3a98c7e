"""The policy on the link: what the active offers, and the revisions and files that it names.

The peer's paths are only keys in the store. Nothing is ever written to one.
"""

import hashlib
import json
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from ipaddress import IPv4Address, IPv4Interface, ip_address
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, TypeAdapter

from fanwall.policy.leases import Lease
from fanwall.policy.members import Host
from fanwall.signatures.index import Index
from fanwall.transfer import MAX_FILE_BYTES, Parcel, name_of
from fanwall_controller.config.store import KEPT_REVISIONS, Revision
from fanwall_controller.pair.copier import decode, garbled

_SAME_CLOCK_SECONDS = 2
_FILE = struct.Struct("!32sI")  # a parcel's file: its name, and its length when compressed


def _path(text: str) -> str:
    if "\0" in text or not text or len(bytes(Path(text))) > 4096:
        raise ValueError("not a path")
    return text


def _address(text: str) -> str:
    if "%" in text:
        raise ValueError("not an address")
    ip_address(text)
    return text


def _storable(text: str) -> str:
    return text.encode().decode()  # raises for a lone surrogate, which SQLite would refuse


Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
UnixTime = Annotated[float, Field(ge=0, lt=1 << 36)]
Number = Annotated[int, Field(ge=0, lt=1 << 62)]
PathText = Annotated[str, AfterValidator(_path)]
Text = Annotated[str, AfterValidator(_storable)]
Address = Annotated[str, AfterValidator(_address)]


def clock_offset(now: float, peer_now: float) -> int:
    """What turns the peer's Unix times into ours."""
    offset = now - peer_now
    return round(offset) if abs(offset) >= _SAME_CLOCK_SECONDS else 0


@dataclass(frozen=True)
class UplinkLease:
    address: IPv4Interface
    router: IPv4Address | None
    dns: tuple[IPv4Address, ...]
    expires: Annotated[float, Field(ge=0)]

    def by_our_clock(self, offset: int) -> Lease:
        return Lease(self.address, self.router, self.dns, self.expires + offset)


@dataclass(frozen=True)
class Offer:
    now: UnixTime
    # Each revision's number and digest, latest first.
    history: Annotated[list[tuple[Number, Digest]], Field(min_length=1, max_length=KEPT_REVISIONS)]
    confirm_in: Annotated[float, Field(allow_inf_nan=False)] | None  # seconds
    parcels: list[Digest]  # the roots of the revisions' files, as far as they are kept
    feeds: dict[PathText, tuple[Digest, Number]]  # each with its size; also earlier policies'
    hosts: list[tuple[Host, dict[Address, UnixTime | None]]]
    leases: dict[str, UplinkLease]

    def pack(self) -> bytes:
        return json.dumps(asdict(self), default=str).encode()

    @staticmethod
    def unpack(packed: bytes) -> "Offer":
        offer = decode(_OFFER, packed)
        numbers = [number for number, _ in offer.history]
        if numbers != sorted(set(numbers), reverse=True):
            raise garbled()
        return offer


@dataclass(frozen=True)
class _Copied:
    """A revision without what is one member's own: its clock's deadline, and its file's stamp."""

    number: Number
    time: UnixTime
    cause: Literal["start", "commit", "rollback", "unconfirmed"]
    path: PathText
    text: Text
    ids: dict[str, dict[str, Annotated[int, Field(ge=0, lt=1 << 16)]]]
    user: Text | None
    comment: Text | None
    parcels: dict[Literal["signatures"], Digest]


_OFFER, _COPIED = TypeAdapter(Offer), TypeAdapter(_Copied)


def pack_revision(revision: Revision) -> bytes:
    shared = {name: getattr(revision, name) for name in _Copied.__dataclass_fields__}
    return json.dumps(shared, default=str, sort_keys=True).encode()


def digest_of(revision: Revision) -> str:
    """The same on both members, although the ids of each one's own servers may differ."""
    return name_of(pack_revision(replace(revision, ids={})))


def unpack_revision(packed: bytes, number: int, digest: str) -> Revision:
    copied = decode(_COPIED, packed)
    fields: dict[str, Any] = vars(copied) | {"path": Path(copied.path)}
    revision = Revision(**fields)
    if (revision.number, digest_of(revision)) != (number, digest):
        raise garbled()
    return revision


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def pack_files(files: Mapping[str, bytes]) -> bytes:
    return b"".join(
        part
        for name, packed in files.items()
        for part in (_FILE.pack(bytes.fromhex(name), len(packed)), packed)
    )


def _files(packed: bytes) -> Iterator[tuple[str, bytes]]:
    at = 0
    while at < len(packed):
        name, length = _FILE.unpack_from(packed, at)
        file = packed[at + _FILE.size : (at := at + _FILE.size + length)]
        inflater = zlib.decompressobj()
        if name_of(inflater.decompress(file, MAX_FILE_BYTES + 1)) != name.hex() or not inflater.eof:
            raise garbled()
        yield name.hex(), file


def unpack_parcel(root: str, packed: bytes, known: Mapping[str, bytes]) -> Parcel:
    """`known` has the files that the peer was asked to leave out."""
    try:
        files = {**known, **dict(_files(packed))}
        names = root, *Index.of(Parcel(root, files)).names.values()
        return Parcel(root, {name: files[name] for name in names})
    except (struct.error, zlib.error, KeyError):
        raise garbled() from None


def is_ahead(own: Sequence[str], is_confirmed: bool, offer: Offer) -> bool:
    """Whether the history with these digests is the offered one, and more."""
    latest = offer.history[0][1]
    if latest == own[0]:
        return is_confirmed and offer.confirm_in is not None
    return latest in own


def left_out(own: Mapping[str, Revision], offer: Offer) -> list[Revision]:
    """An operator's commits that the offered history would replace."""
    offered, oldest = {digest for _, digest in offer.history}, offer.history[-1][0]
    return [
        revision
        for digest, revision in own.items()
        if digest not in offered
        and revision.number >= oldest
        and revision.cause in ("commit", "rollback")
    ]
