"""Entries that clamp TCP's MSS to the MTU of each routed interface."""

from collections.abc import Iterator
from itertools import product

from fanwall.policy.model import Policy
from fanwall.program.entries import Entry, Match, entry

MSS_TABLES = ("incoming_mss", "outgoing_mss")

_HEADER_BYTES = {4: 40, 6: 60}  # of IP and TCP, without options (RFC 6691)


def mss_entries(policy: Policy) -> Iterator[Entry]:
    routed = (interface for interface in policy.interfaces.values() if not interface.wire_to)
    for interface, version, table in product(routed, _HEADER_BYTES, MSS_TABLES):
        key: dict[str, Match] = {"interface": interface.id, "ipv6": int(version == 6)}
        yield entry(table, key, "clamp", mss=interface.mtu - _HEADER_BYTES[version])
