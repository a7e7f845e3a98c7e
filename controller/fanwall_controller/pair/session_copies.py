"""How sessions travel between a pair's members, in packed batches.

A session is named by its client's key. Slots, epochs, home buckets and rules differ between the
members, so the receiver chooses those itself.
"""

import struct
from collections.abc import Iterable, Mapping
from struct import Struct
from typing import NamedTuple

from pydantic import TypeAdapter

from fanwall.errors import FanwallError
from fanwall.flows import maker
from fanwall.headers import EPOCH_EXPECTED
from fanwall.policy.routes import Hop
from fanwall_controller.sessions.ftp_edits import Edits
from fanwall_controller.sessions.keys import KEY_LENGTHS, Key
from fanwall_controller.sessions.session import EPOCH_PROXIED, Traffic

# A copy's flags. It is established unless it is opening or closing.
IS_OPENING, IS_CLOSING = 0x01, 0x02
IS_NEW = 0x04  # the sender opened it, and has not sent it before
IS_BLOCKED = 0x08
IS_JUDGED = 0x10  # a home has seen its start, so its profile must not wait for that again
HAS_NAME, HAS_EDITS, HAS_TRAFFIC = 0x20, 0x40, 0x80  # which of these follow its keys
EPOCH_FLAGS = EPOCH_PROXIED | EPOCH_EXPECTED  # as in its epoch

_HEADER = Struct("!BHH")  # the numbers of routers, ends and copies, which follow in that order
_ROUTER = Struct("!BBB16s")  # the sender's id for it, and its hop
_END = Struct("!?B")  # whether it is final, and the length of the key that follows
_COPY = Struct("!HBHI")  # flags, the length of each key, gateways, and age in centiseconds
_NAME = Struct("!BB")  # the application, and the length of the domain that follows
_LENGTH, _TRAFFIC = Struct("!H"), Struct("!4Q")
_EDITS = TypeAdapter(Edits)
_OLDEST = 0xFFFFFFFF

Name = tuple[int, bytes]


class Copy(NamedTuple):
    flags: int
    client_key: Key
    server_key: Key
    out: Hop | None  # the routers that its two directions are pinned to
    back: Hop | None
    began: float  # by the receiver's steady()
    name: Name | None
    edits: Edits | None
    traffic: Traffic | None  # what the sender has carried, for the receiver to log


class Batch(NamedTuple):
    """An end is final if it holds whichever member carries the session, as a kill does."""

    ends: list[tuple[Key, bool]]  # these came first
    copies: list[Copy]


_make_copy = maker(Copy)


def pack_copy(flags: int, client_key: Key, server_key: Key, gateways: int, age: float) -> bytes:
    centiseconds = int(100 * age) if age < _OLDEST / 100 else _OLDEST
    return _COPY.pack(flags, len(client_key), gateways, centiseconds) + client_key + server_key


def pack_name(name: Name) -> bytes:
    return _NAME.pack(name[0], len(name[1])) + name[1]


def pack_edits(edits: Edits) -> bytes:
    text = _EDITS.dump_json(edits)
    return _LENGTH.pack(len(text)) + text


def pack_traffic(traffic: Traffic) -> bytes:
    return _TRAFFIC.pack(*traffic)


def pack_batch(gateways: Mapping[Hop, int], ends: Mapping[Key, bool], copies: list[bytes]) -> bytes:
    parts: Iterable[bytes] = (
        _HEADER.pack(len(gateways), len(ends), len(copies)),
        *(_ROUTER.pack(id_, *hop[:2], hop[2].to_bytes(16)) for hop, id_ in gateways.items()),
        *(_END.pack(is_final, len(key)) + key for key, is_final in ends.items()),
        *copies,
    )
    return b"".join(parts)


def unpack_batch(data: bytes, now: float) -> Batch:
    try:
        return _unpack(data, now)
    except (struct.error, ValueError):
        raise FanwallError("a batch of sessions is garbled") from None


def _unpack(data: bytes, now: float) -> Batch:
    routers, ends, copies = _HEADER.unpack_from(data)
    at = _HEADER.size + routers * _ROUTER.size
    hops = {
        number: (interface, version, int.from_bytes(address))
        for number, interface, version, address in _ROUTER.iter_unpack(data[_HEADER.size : at])
    }
    batch = Batch([], [])
    for _ in range(ends):
        is_final, length = _END.unpack_from(data, at)
        if length not in KEY_LENGTHS:
            raise ValueError
        at += _END.size + length
        batch.ends.append((data[at - length : at], is_final))
    for _ in range(copies):
        flags, length, gateways, age = _COPY.unpack_from(data, at)
        if length not in KEY_LENGTHS:
            raise ValueError
        at += _COPY.size + 2 * length
        client, server = data[at - 2 * length : at - length], data[at - length : at]
        name = edits = traffic = None
        if flags & HAS_NAME:
            application, length = _NAME.unpack_from(data, at)
            at += _NAME.size + length
            name = application, data[at - length : at]
        if flags & HAS_EDITS:
            (length,) = _LENGTH.unpack_from(data, at)
            at += _LENGTH.size + length
            edits = _EDITS.validate_json(data[at - length : at])
        if flags & HAS_TRAFFIC:
            traffic = Traffic(*_TRAFFIC.unpack_from(data, at))
            at += _TRAFFIC.size
        out, back, began = hops.get(gateways & 0xFF), hops.get(gateways >> 8), now - age / 100
        batch.copies.append(
            _make_copy((flags, client, server, out, back, began, name, edits, traffic))
        )
    if at != len(data):
        raise ValueError
    return batch
