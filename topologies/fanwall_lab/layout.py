"""The hosts that a policy implies: one for each interface, with its addresses."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from ipaddress import (
    IPv4Address,
    IPv4Interface,
    IPv6Address,
    IPv6Interface,
    ip_address,
    ip_interface,
)
from itertools import chain, islice

from fanwall.flows import ip
from fanwall.policy.leases import Lease, example_leases, with_leases
from fanwall.policy.model import DhcpRelay, Interface, Policy, Route

Address = IPv4Address | IPv6Address
LinkAddress = IPv4Interface | IPv6Interface

# Documentation addresses that stand for the internet, behind a default route.
INTERNET = tuple(
    ip_address(address)
    for last in (10, 11, 12)
    for address in (f"203.0.113.{last}", f"2001:db8:e::{last}")
)
_WIRE_NETWORKS = (ip_interface("10.0.0.0/16"), ip_interface("2001:db8::/64"))
_NEARBY = 256  # how many addresses on each side of the firewall's are tried for a host


@dataclass(frozen=True)
class HostPlan:
    interface: Interface
    addresses: tuple[LinkAddress, ...]
    routers: tuple[Address, ...] = ()  # the firewall's address, one for each IP version
    beyond: tuple[Address, ...] = ()  # loopback addresses that stand for networks behind the host
    offer: Lease | None = None  # what it leases to the firewall
    relays: tuple[Interface, ...] = ()  # the interfaces that relay DHCP to it

    @property
    def name(self) -> str:
        return self.interface.name

    def address(self, version: int = 4) -> Address:
        return next(own.ip for own in self.addresses if own.version == version)


def plan_hosts(policy: Policy) -> list[HostPlan]:
    offers = example_leases(policy)
    policy = with_leases(policy, offers)
    wired = [interface for interface in policy.interfaces.values() if interface.wire_to]
    return [
        _wire_host(interface, wired.index(interface) + 1)
        if interface.wire_to
        else _routed_host(policy, interface, offers.get(interface.name))
        for interface in policy.interfaces.values()
    ]


def _wire_host(interface: Interface, number: int) -> HostPlan:
    return HostPlan(interface, tuple(_sibling(net, int(net) + number) for net in _WIRE_NETWORKS))


def _routed_host(policy: Policy, interface: Interface, offer: Lease | None) -> HostPlan:
    routes = [route for route in policy.routes if route.interface == interface]
    fixed = [own for own in interface.addresses if not offer or own != offer.address]
    addresses = [_gateway(interface, offer.router)] if offer and offer.router else []
    addresses += [host for own in fixed for host in islice(_free(policy, own), 1)]
    addresses += [
        _gateway(interface, ip(route.version, route.gateway)) for route in routes if route.gateway
    ]
    routers = {own.version: own.ip for own in reversed(interface.addresses)}
    beyond = [address for route in routes if route.gateway for address in _beyond(policy, route)]
    relays = [each for each in policy.interfaces.values() if _servers(policy, each, interface)]
    published = [forward.inside for forward in policy.forwards]
    served = _reached_by(policy, interface, published)
    served += [server for each in relays for server in _servers(policy, each, interface)]
    beyond += [address for address in served if all(address != host.ip for host in addresses)]
    return HostPlan(
        interface,
        tuple({host.ip: host for host in addresses}.values()),
        tuple(routers.values()),
        tuple(dict.fromkeys(beyond)),
        offer,
        tuple(relays),
    )


def _sibling(own: LinkAddress, address: int) -> LinkAddress:
    return ip_interface((ip(own.version, address), own.network.prefixlen))


def _free(policy: Policy, own: LinkAddress) -> Iterator[LinkAddress]:
    """Free addresses in the network of `own`: first those above it, then those below."""
    first, last = int(own.network.network_address), int(own.network.broadcast_address)
    if last - first > 1:
        first, last = first + 1, last - 1
    after = range(int(own) + 1, min(last, int(own) + _NEARBY) + 1)
    before = range(int(own) - 1, max(first, int(own) - _NEARBY) - 1, -1)
    for address in chain(after, before):
        if address not in policy.own_addresses[own.version]:
            yield _sibling(own, address)


def _gateway(interface: Interface, gateway: Address) -> LinkAddress:
    for own in interface.addresses:
        if gateway in own.network:
            return _sibling(own, int(gateway))
    return ip_interface(
        (gateway, 64 if gateway.is_link_local and gateway.version == 6 else gateway.max_prefixlen)
    )


def _beyond(policy: Policy, route: Route) -> list[Address]:
    """A few addresses that this route leads to, whatever its metric. Rival routes share them."""
    first, last = route.range
    candidates = [*INTERNET] if route.length == 0 else [ip(route.version, min(first + 1, last))]
    candidates += [ip(each.version, each.probe) for each in policy.routes if each.probe]

    def leads_to(address: Address) -> bool:
        best = policy.route(address.version, int(address))
        is_probe = route.probe == int(address) and not (best and best.gateway is None)
        return address.version == route.version and (
            is_probe or (best is not None and best.range == route.range)
        )

    return list(filter(leads_to, candidates))


def _servers(policy: Policy, relay: Interface, interface: Interface) -> list[Address]:
    """The DHCP servers behind `interface` that `relay` passes requests to."""
    servers = relay.dhcp.servers if isinstance(relay.dhcp, DhcpRelay) else ()
    return _reached_by(policy, interface, servers)


def _reached_by(policy: Policy, interface: Interface, addresses: Iterable[int]) -> list[Address]:
    return [
        ip(4, address)
        for address in addresses
        if (route := policy.route(4, address)) and route.interface == interface
    ]
