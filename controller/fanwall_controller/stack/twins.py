"""Keeps a TAP device for each routed interface, with its name, MAC address, MTU and addresses."""

import fcntl
import json
import os
import struct
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Interface, IPv6Interface
from pathlib import Path
from typing import Any

from fanwall.errors import FanwallError
from fanwall.policy.model import Interface
from fanwall_controller.stack.namespace import Namespace

_TUN = "/dev/net/tun"
_TUNSETIFF, _TUNSETCARRIER = 0x400454CA, 0x400454E2
_TAP_WITHOUT_HEADER = 0x0002 | 0x1000
_LONGEST_NAME = 15
_LEAST_IPV6_MTU = 1280
_UNRESOLVED_BYTES = 16_384  # that may wait for a silent router; see introducing.py
# Names that Linux refuses, or gives to devices that it may put in every namespace.
_TAKEN = {"all", "default", "lo", "sit0", "tunl0", "gre0", "gretap0", "erspan0", "ip6tnl0"}
_TAKEN |= {"ip6gre0", "ip_vti0", "ip6_vti0"}

# A new namespace copies the machine's IPv4 settings, so each one that matters is stated.
_IPV4 = {
    "forwarding": 0,
    "accept_redirects": 0,
    "send_redirects": 0,
    "accept_source_route": 0,
    "rp_filter": 0,  # the switch has checked the source, against routes that Linux may lack
    "proxy_arp": 0,
    "route_localnet": 0,
    "arp_filter": 0,
    "arp_ignore": 1,  # one zone must not learn the addresses that we have in another
    "arp_announce": 2,
    "arp_notify": 1,
    "promote_secondaries": 1,  # removing one address must not take its subnet's others along
}
_IPV6 = {
    "disable_ipv6": 0,
    "accept_ra": 0,
    "accept_redirects": 0,
    "addr_gen_mode": 1,  # none: we add the link-local address, so that it follows the MAC address
    "ndisc_notify": 1,
    "keep_addr_on_down": 1,
    "optimistic_dad": 1,  # an address works at once, while Linux checks that it is no duplicate
    "use_optimistic": 1,
}
_SETTINGS = {
    f"{family}/conf/{scope}/{name}": value
    for family, settings in (("ipv4", _IPV4), ("ipv6", _IPV6))
    for scope in ("all", "default")
    for name, value in settings.items()
} | {
    # Linux forwards IPv6 by the first. The second only makes each link act as a router's.
    "ipv6/conf/all/forwarding": 0,
    "ipv6/conf/default/forwarding": 1,
}

Link = Mapping[str, Any]  # as `ip -json address` shows it
_NEW: Link = {"address": None, "mtu": None, "flags": (), "addr_info": ()}
_HAS_IPV6 = Path("/proc/net/if_inet6").exists()


def device_name(name: str) -> str:
    """The interface's own name, if Linux allows that."""
    if name.isascii() and len(name) <= _LONGEST_NAME and name not in _TAKEN:
        return name
    start = name.encode("ascii", "ignore")[:8].decode()
    return f"{start}+{zlib.crc32(name.encode()) & 0xFFFFFF:06x}"


@dataclass
class Twin:
    name: str
    tap: int
    addresses: list[str] = field(default_factory=list)  # those that we gave it, and no daemon's

    def set_carrier(self, is_up: bool) -> None:
        fcntl.ioctl(self.tap, _TUNSETCARRIER, struct.pack("i", is_up))


class Twins:
    """Its methods wait for Linux, so the event loop calls them in a thread."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        held = namespace.keeper.held()
        self.by_name = {name: Twin(name, tap, note) for name, (tap, note) in held.items()}
        self.links: dict[str, Link] = {}  # the twins, loopback, and any that a daemon made
        os.close(self._open_tun())
        if not held:
            namespace.set(_SETTINGS)

    def _open_tun(self) -> int:
        try:
            return self._namespace.keeper.open(_TUN, os.O_RDWR | os.O_NONBLOCK)
        except OSError as error:
            raise FanwallError(
                f"cannot open {_TUN}: {error.strerror}; load the module tun, and let the"
                " controller read and write that file, as the current fanwall.service does"
            ) from None

    def _change(self, *commands: str) -> None:
        shown = json.loads(self._namespace.ip(*commands, "address show"))
        self.links = {link["ifname"]: link for link in shown}

    def read(self) -> None:
        self._change()

    def unfit(self, wanted: Collection[str]) -> list[Twin]:
        """The twins that are not wanted, or that somebody has deleted or renamed."""
        twins = self.by_name.values()
        return [twin for twin in twins if twin.name not in wanted or twin.name not in self.links]

    def become(self, wanted: Mapping[str, Interface], *, retries_duplicates: bool) -> None:
        """Changes only what differs from the last reading. `wanted` is by device name."""
        for twin in self.unfit(wanted):
            os.close(self.by_name.pop(twin.name).tap)
            self._namespace.keeper.release(twin.name)
        commands = [] if "UP" in self.links["lo"]["flags"] else ["link set dev lo up"]
        for name, interface in wanted.items():
            twin = self.by_name.get(name) or self._add(name)
            commands += _changes(twin, self.links.get(name, _NEW), interface, retries_duplicates)
        if commands:
            try:
                self._change(*commands)
            except FanwallError:
                self.read()
                raise
        for name, interface in wanted.items():
            twin, addresses = self.by_name[name], list(_addresses(interface))
            if twin.addresses != addresses:
                twin.addresses = addresses
                self.hand_to_keeper(twin)

    def hand_to_keeper(self, twin: Twin) -> None:
        self._namespace.keeper.hold(twin.name, twin.tap, twin.addresses)

    def open_tap(self, name: str) -> int:
        tap = self._open_tun()
        request = struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER)
        try:
            fcntl.ioctl(tap, _TUNSETIFF, request)
        except OSError as error:
            os.close(tap)
            raise FanwallError(f"cannot make the link {name}: {error.strerror}") from None
        return tap

    def _add(self, name: str) -> Twin:
        twin = self.by_name[name] = Twin(name, self.open_tap(name))
        for is_router in (0, 1):  # Linux joins ff05::2 only when this changes
            self._namespace.set({f"ipv6/conf/{name}/forwarding": is_router})
        queues = (f"{family}/neigh/{name}/unres_qlen_bytes" for family in ("ipv4", "ipv6"))
        self._namespace.set(dict.fromkeys(queues, _UNRESOLVED_BYTES))
        self.hand_to_keeper(twin)
        return twin


def addresses_on(link: Link) -> dict[str, Mapping[str, Any]]:
    """A link's addresses with their prefix lengths, and what Linux says of each."""
    return {f"{each['local']}/{each['prefixlen']}": each for each in link["addr_info"]}


def _addresses(interface: Interface) -> dict[str, IPv4Interface | IPv6Interface]:
    has_ipv6 = _HAS_IPV6 and interface.mtu >= _LEAST_IPV6_MTU
    every = (IPv6Interface((interface.link_local, 64)), *interface.addresses)
    return {str(own): own for own in every if own.version == 4 or has_ipv6}


def _changes(twin: Twin, link: Link, interface: Interface, retries: bool) -> Iterator[str]:
    device, mac = f"dev {twin.name}", interface.mac.to_bytes(6).hex(":")
    present, wanted = addresses_on(link), _addresses(interface)
    for address in twin.addresses:
        if address in present and (
            address not in wanted or (retries and present[address].get("dadfailed"))
        ):
            del present[address]
            yield f"address delete {address} {device}"
    if link["address"] != mac:
        yield f"link set {device} address {mac}"
    if link["mtu"] != interface.mtu:
        yield f"link set {device} mtu {interface.mtu}"
    # Linux announces IPv4 addresses as the link comes up. An IPv6 address works at once only if it
    # is added after that.
    missing = [own for address, own in wanted.items() if address not in present]
    yield from (f"address add {own} {device} broadcast +" for own in missing if own.version == 4)
    if "UP" not in link["flags"]:
        yield f"link set {device} up"
    # In a pair, the search for a duplicate could find the peer, in the moment of a failover.
    check = "nodad" if interface.shared_link_local else "optimistic"
    yield from (f"address add {own} {device} {check}" for own in missing if own.version == 6)
