"""Tells hosts of a prefix, resolver or router that is no longer advertised (RFC 9096).

dnsmasq forgets these as it restarts, and hosts would go on using them for up to a day.
"""

import json
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fanwall.headers import Kind
from fanwall.packets.making import icmp
from fanwall.packets.parsing import ETHER_TYPES
from fanwall.policy.load_dhcp import SLAAC_LENGTH, advertised_prefixes
from fanwall.policy.model import Policy
from fanwall_controller.config.uplink_leases import replace_file
from fanwall_controller.dhcp.dnsmasq_config import ROUTER_SECONDS
from fanwall_controller.p4runtime.context import Context

_REPEATS, _REPEAT_SECONDS = 3, 1.0
_ALL_NODES, _ALL_NODES_MAC = 0xFF02 << 112 | 1, bytes.fromhex("333300000001")
_ADVERTISEMENT = (134, 0)
_PREFIX_OPTION, _DNS_OPTION = 3, 25
_ON_LINK_AND_AUTONOMOUS = 0xC0
_HOST_HOP_LIMIT, _LINK_HOP_LIMIT = 64, 255


class Advertised(NamedTuple):
    port: int
    vlan: int | None
    mac: int
    routers: list[int]  # the link-local addresses that hosts may know us by
    prefixes: list[int]
    dns: list[int]


def advertised(policy: Policy) -> list[Advertised]:
    return [
        Advertised(
            each.port,
            each.vlan,
            each.mac,
            [each.link_local, *(int(own) for own in each.addresses if own.is_link_local)],
            advertised_prefixes(each),
            list(each.advertised_dns),
        )
        for each in policy.interfaces.values()
        if each.router_advertisements
    ]


def withdrawing(old: Advertised, current: list[Advertised]) -> Iterator[bytes]:
    """The frames that take back whatever part of `old` is not advertised any more."""
    on_link = (each for each in current if (each.port, each.vlan) == (old.port, old.vlan))
    new = next(on_link, old._replace(routers=[], prefixes=[], dns=[]))
    options = b"".join(
        struct.pack("!4B12x", _PREFIX_OPTION, 4, SLAAC_LENGTH, _ON_LINK_AND_AUTONOMOUS)
        + prefix.to_bytes(16)
        for prefix in old.prefixes
        if prefix not in new.prefixes
    )
    if dns := [each.to_bytes(16) for each in old.dns if each not in new.dns]:
        options += struct.pack("!BB6x", _DNS_OPTION, 1 + 2 * len(dns)) + b"".join(dns)
    lifetimes = {router: 0 for router in old.routers if router not in new.routers}
    if options and not lifetimes:
        lifetimes = {new.routers[0]: ROUTER_SECONDS}
    link = _ALL_NODES_MAC + old.mac.to_bytes(6) + ETHER_TYPES[6].to_bytes(2)
    for router, lifetime in lifetimes.items():
        body = struct.pack("!BxH8x", _HOST_HOP_LIMIT, lifetime) + options
        yield link + icmp(6, router, _ALL_NODES, _ADVERTISEMENT, body, _LINK_HOP_LIMIT)


class Withdrawals:
    def __init__(self, file: Path) -> None:
        """The file has what was last advertised, for a policy that is edited between two runs."""
        self._file = file
        self._current: list[Advertised] = []
        self._pending: list[tuple[Advertised, int]] = []  # each with its remaining repeats
        self._next = 0.0
        with suppress(OSError, ValueError, TypeError, AttributeError, OverflowError):
            stored = [Advertised(*each) for each in json.loads(file.read_text())]
            for each in stored:
                list(withdrawing(each, []))  # raises if the file is damaged
            self._current = stored

    def follow(self, policy: Policy) -> bool:
        """Returns whether the policy withdraws anything."""
        before, self._current = self._current, advertised(policy)
        if before == self._current:
            return False
        with suppress(OSError):  # only a withdrawal at the next start depends on it
            replace_file(self._file, json.dumps(self._current))
        gone = [(old, _REPEATS) for old in before if any(withdrawing(old, self._current))]
        self._pending += gone
        self._next = 0
        return bool(gone)

    def send_due(self, context: Context) -> None:
        if not self._pending or time.monotonic() < self._next:
            return
        self._next = time.monotonic() + _REPEAT_SECONDS
        ids = {(each.port, each.vlan): each.id for each in context.policy.interfaces.values()}
        for old, _ in self._pending:
            if interface_id := ids.get((old.port, old.vlan)):
                for frame in withdrawing(old, self._current):
                    context.send(frame, Kind.EMIT, interface=interface_id)
        self._pending = [(old, left - 1) for old, left in self._pending if left > 1]
