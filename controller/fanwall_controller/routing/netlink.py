"""Reads rtnetlink's route messages. pyroute2 takes 16 times as long, 24 µs for each route."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from struct import Struct, error
from typing import NamedTuple

from fanwall.policy.routes import Key

DONE, FAILED = 3, 2
NEW_LINK, DELETE_LINK, NEW_ADDRESS, DELETE_ADDRESS = 16, 17, 20, 21
NEW_ROUTE, DELETE_ROUTE, NEW_NEXTHOP, DELETE_NEXTHOP = 24, 25, 104, 105
REPLACES = 0x100
# Links, both versions' addresses and routes, and nexthop objects.
GROUPS = sum(1 << group - 1 for group in (1, 5, 7, 9, 11, 32))
OUR_PROTOCOL = 102  # marks the policy's routes in the stack

_HEADER, _ATTRIBUTE = Struct("=IHH8x"), Struct("=HH")
_ROUTE, _NEXT_HOP = Struct("=BBBBBBxB4x"), Struct("=HBxi")
_NUMBER = Struct("=I")
_GET_ROUTE, _REQUEST_DUMP = 26, 0x301
_VERSIONS: dict[int, int] = {socket.AF_INET: 4, socket.AF_INET6: 6}
_WIDTHS = {4: 4, 6: 16}
_MAIN_TABLE = 254
_DESTINATION, _LINK, _GATEWAY, _PRIORITY, _MULTIPATH = 1, 4, 5, 6, 9
_OTHER_FAMILY_GATEWAY, _ENCAPSULATION, _NEXTHOP_ID = 18, 22, 30
_UNICAST, _DISCARDS = 1, (6, 7, 8)  # blackhole, unreachable and prohibit
_DEAD = 1
_NOT_LEARNED = (1, 2, OUR_PROTOCOL)  # ICMP redirects, and the networks of addresses
_PROTOCOLS = {11: "zebra", 12: "bird", 18: "keepalived", 42: "babel", 186: "bgp", 187: "isis"}
_PROTOCOLS |= {188: "ospf", 189: "rip", 190: "ripng", 192: "eigrp", 196: "zebra"}

DUMP_REQUEST = _HEADER.pack(_HEADER.size + _ROUTE.size, _GET_ROUTE, _REQUEST_DUMP) + bytes(12)


class Way(NamedTuple):
    """A route of Linux's, less its prefix. Many routes share one."""

    metric: int
    protocol: str
    hops: tuple[tuple[int, int], ...]  # each link's index, and its gateway or 0
    discards: bool = False
    nexthop: int = 0  # the id of its nexthop object
    obstacle: str | None = None  # why no switch could follow it


def messages(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each message's type, flags and body."""
    start = 0
    while start + _HEADER.size <= len(data):
        length, kind, flags = _HEADER.unpack_from(data, start)
        if length < _HEADER.size:
            return
        yield kind, flags, data[start + _HEADER.size : start + length]
        start += length + 3 & ~3


def parse_route(body: bytes) -> tuple[Key, Way] | None:
    """None unless it is a route that a daemon or a user has put in the main table."""
    with suppress(error, KeyError):
        family, length, from_length, tos, table, protocol, kind = _ROUTE.unpack_from(body)
        version, start, network = _VERSIONS[family], _ROUTE.size, 0
        if table != _MAIN_TABLE or protocol in _NOT_LEARNED or length > 8 * _WIDTHS[version]:
            return None
        # Linux puts the destination second. What follows is parsed once, for all that share it.
        while length:
            size, name = _ATTRIBUTE.unpack_from(body, start)
            value, start = body[start + 4 : start + size], start + max(size + 3 & ~3, 4)
            if name == _DESTINATION and len(value) == _WIDTHS[version]:
                network = int.from_bytes(value)
                break
        way = _parse_way(version, protocol, kind, bool(from_length or tos), body[start:])
        return way and ((version, network, length), way)
    return None


@lru_cache(maxsize=4096)
def _parse_way(version: int, protocol: int, kind: int, is_choosy: bool, data: bytes) -> Way | None:
    if is_choosy or (kind != _UNICAST and kind not in _DISCARDS):
        return None
    found = _attributes(data)
    metric, nexthop = _number(found, _PRIORITY), _number(found, _NEXTHOP_ID)
    name = _PROTOCOLS.get(protocol, "kernel")
    if kind in _DISCARDS:
        return Way(metric, name, (), True, nexthop)
    paths = list(_paths(found[_MULTIPATH])) if _MULTIPATH in found else []
    paths += [(_number(found, _LINK), found)] if _LINK in found else []
    obstacle = None
    if any(_ENCAPSULATION in each for _, each in paths):
        obstacle = "the switch cannot add an MPLS label or a tunnel's header"
    elif any(_OTHER_FAMILY_GATEWAY in each for _, each in paths):
        obstacle = "an IPv4 route needs an IPv4 router; turn off BGP's extended next hops"
    elif nexthop and not paths:
        obstacle = "Linux hides its routers; set net.ipv4.nexthop_compat_mode to 1 in the stack"
    width = _WIDTHS[version]
    hops = {(link, int.from_bytes(each.get(_GATEWAY, b"")[:width])) for link, each in paths}
    return Way(metric, name, tuple(sorted(hops)), False, nexthop, obstacle)


def is_ours(body: bytes) -> bool:
    return body[5:6] == bytes((OUR_PROTOCOL,))


def parse_nexthop_id(body: bytes) -> int:
    return _number(_attributes(body[8:]), 1)


def _number(attributes: dict[int, bytes], name: int) -> int:
    value = attributes.get(name, b"")
    return int(_NUMBER.unpack(value)[0]) if len(value) == _NUMBER.size else 0


def _attributes(data: bytes) -> dict[int, bytes]:
    found, start = {}, 0
    while start + _ATTRIBUTE.size <= len(data):
        size, name = _ATTRIBUTE.unpack_from(data, start)
        found[name & 0x3FFF] = data[start + _ATTRIBUTE.size : start + size]
        start += max(size + 3 & ~3, _ATTRIBUTE.size)
    return found


def _paths(data: bytes) -> Iterator[tuple[int, dict[int, bytes]]]:
    start = 0
    while start + _NEXT_HOP.size <= len(data):
        size, flags, link = _NEXT_HOP.unpack_from(data, start)
        if not flags & _DEAD:
            yield link, _attributes(data[start + _NEXT_HOP.size : start + size])
        start += max(size + 3 & ~3, _NEXT_HOP.size)
