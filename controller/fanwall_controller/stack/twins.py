"""Keeps a TAP device for each routed interface, with its name, MAC address, MTU and addresses."""

import fcntl
import json
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fanwall.errors import FanwallError
from fanwall.policy.model import Interface
from fanwall_controller.stack.namespace import Namespace

_TUN = "/dev/net/tun"
_TUNSETIFF, _TUNSETCARRIER = 0x400454CA, 0x400454E2
_TAP_WITHOUT_HEADER = 0x0002 | 0x1000
_LONGEST_NAME = 15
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
    "addr_gen_mode": 0,
    "ndisc_notify": 1,
    "keep_addr_on_down": 1,
    "optimistic_dad": 1,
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
    addresses: list[str]  # those that the policy gave it; a daemon may have added others
    index: int = 0

    def set_carrier(self, is_up: bool) -> None:
        fcntl.ioctl(self.tap, _TUNSETCARRIER, struct.pack("i", is_up))


class Twins:
    """Every method waits for Linux, so the event loop calls them in a thread."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        held = namespace.keeper.held()
        self.by_name = {name: Twin(name, tap, note) for name, (tap, note) in held.items()}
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

    def links(self) -> dict[str, Link]:
        return {link["ifname"]: link for link in json.loads(self._namespace.ip("address show"))}

    def hand_to_keeper(self) -> None:
        for twin in self.by_name.values():
            self._namespace.keeper.hold(twin.name, twin.tap, twin.addresses)

    def remove(self, name: str) -> None:
        os.close(self.by_name.pop(name).tap)
        self._namespace.keeper.release(name)

    def become(self, wanted: Mapping[str, Interface]) -> None:
        """Changes only what differs. `wanted` is by device name."""
        for name in self.by_name.keys() - wanted.keys():
            self.remove(name)
        for name in wanted:
            if name not in self.by_name:
                self._add(name)
        links, commands = self.links(), ["link set dev lo up"]
        for name, interface in wanted.items():
            twin = self.by_name[name]
            twin.index = links[name]["ifindex"]
            commands += _changes(twin, links[name], interface)
        self._namespace.ip(*commands)
        for name, interface in wanted.items():
            self.by_name[name].addresses = [str(own) for own in interface.addresses]
        self.hand_to_keeper()

    def _add(self, name: str) -> None:
        tap = self._open_tun()
        try:
            fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
        except OSError as error:
            os.close(tap)
            raise FanwallError(f"cannot make the link {name}: {error.strerror}") from None
        self.by_name[name] = Twin(name, tap, [])


def _changes(twin: Twin, link: Link, interface: Interface) -> Iterator[str]:
    device, mac = f"dev {twin.name}", interface.mac.to_bytes(6).hex(":")
    present = {f"{each['local']}/{each['prefixlen']}" for each in link["addr_info"]}
    wanted = {str(own): own for own in interface.addresses}
    if link["address"] != mac:
        yield f"link set {device} address {mac}"
    if link["mtu"] != interface.mtu:
        yield f"link set {device} mtu {interface.mtu}"
    for address in present.intersection(twin.addresses) - wanted.keys():
        yield f"address delete {address} {device}"
    for address, own in wanted.items():
        if address not in present:
            yield f"address add {address} {device} {'broadcast +' if own.version == 4 else ''}"
    if "UP" not in link["flags"]:
        yield f"link set {device} up"
