"""A policy as dnsmasq's configuration. Only addresses, numbers and checked names go into it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Network

from fanwall.flows import ip
from fanwall.policy.leases import awaits_lease
from fanwall.policy.load_dhcp import (
    SHORTEST_LEASE,
    SLAAC_LENGTH,
    advertised_prefixes,
    ipv4_networks,
)
from fanwall.policy.model import DhcpRelay, DhcpServer, Interface, Policy
from fanwall.policy.ranges import size
from fanwall_controller.stack.twins import device_name

LEASE_FILE = "leases"
ADVERTISING_SECONDS = 600
ROUTER_SECONDS = 3 * ADVERTISING_SECONDS

_ETHERNET_MTU = 1500
_COMMON = (
    "port=0",  # no DNS
    *("no-resolv", "no-hosts", "pid-file=", "log-facility=-", "quiet-dhcp", "quiet-ra"),
    f"dhcp-leasefile={LEASE_FILE}",
    "dhcp-authoritative",
    "dhcp-broadcast",  # each unicast offer would take a place in the whole machine's ARP table
)


def configuration(policy: Policy, uplink_dns: Sequence[IPv4Address]) -> str | None:
    """None if dnsmasq has nothing to do. `uplink_dns` is for the servers that name no resolver."""
    lines: list[str] = []
    for interface in policy.interfaces.values():
        if interface.dhcp or interface.router_advertisements:
            lines.append(f"interface={device_name(interface.name)}")
        if isinstance(interface.dhcp, DhcpServer):
            lines += _server(interface, _with_resolvers(interface.dhcp, policy, uplink_dns))
        elif isinstance(interface.dhcp, DhcpRelay):
            lines += _relay(policy, interface, interface.dhcp)
        if interface.router_advertisements:
            lines += _advertisements(interface)
    if not lines:
        return None
    servers = [i.dhcp for i in policy.interfaces.values() if isinstance(i.dhcp, DhcpServer)]
    # The default is 1,000. Leases from an earlier range count too, until they expire.
    most = 2 * sum(size(server.ranges) + len(server.fixed) for server in servers) + 65_536
    return "\n".join([*_COMMON, f"dhcp-lease-max={most}", *lines]) + "\n"


def _tag(interface: Interface) -> str:
    return f"net@{interface.id}"  # unlike any interface's name, which dnsmasq also sets as a tag


def _with_resolvers(
    server: DhcpServer, policy: Policy, uplink_dns: Sequence[IPv4Address]
) -> DhcpServer:
    if server.dns:
        return server
    if not uplink_dns and any(map(awaits_lease, policy.interfaces.values())):
        # Clients that start before the modem must soon ask again, and then get its resolvers.
        return replace(server, lease=SHORTEST_LEASE)
    return replace(server, dns=tuple(map(int, uplink_dns)))


def _server(interface: Interface, server: DhcpServer) -> Iterator[str]:
    # Without the link's own tag, a client elsewhere could pose as a relay and empty this range.
    start = f"dhcp-range=tag:{device_name(interface.name)},set:{_tag(interface)}"
    seconds = int(server.lease)

    def network_of(address: int) -> IPv4Network:
        return next(each for each in ipv4_networks(interface) if ip(4, address) in each)

    for first, last in server.ranges:
        yield f"{start},{ip(4, first)},{ip(4, last)},{network_of(first).netmask},{seconds}"
    ranged = {network_of(first) for first, _ in server.ranges}
    for network in sorted({network_of(address) for _, address in server.fixed} - ranged):
        yield f"{start},{network.network_address},static,{network.netmask},{seconds}"
    for mac, address in server.fixed:
        yield f"dhcp-host={mac.to_bytes(6).hex(':')},{ip(4, address)}"
    yield from _options(
        interface,
        ("option:dns-server", [ip(4, each) for each in server.dns]),
        ("option:ntp-server", [ip(4, each) for each in server.ntp]),
        ("option:domain-name", [f'"{server.domain}"'] if server.domain else []),
        ("option:mtu", [interface.mtu] if interface.mtu != _ETHERNET_MTU else []),
    )


def _relay(policy: Policy, interface: Interface, relay: DhcpRelay) -> Iterator[str]:
    own = next(own.ip for own in interface.addresses if own.version == 4)
    for server in relay.servers:
        route = policy.route(4, server)
        # Where the server's link is certain, take replies from no other.
        link = f",{device_name(route.interface.name)}" if route and not route.gateway else ""
        yield f"dhcp-relay={own},{ip(4, server)}{link}"


def _advertisements(interface: Interface) -> Iterator[str]:
    for prefix in advertised_prefixes(interface):
        yield f"dhcp-range=set:{_tag(interface)},{ip(6, prefix)},ra-only,{SLAAC_LENGTH},1d"
    device = device_name(interface.name)
    yield f"ra-param={device},mtu:{interface.mtu},{ADVERTISING_SECONDS},{ROUTER_SECONDS}"
    domain = interface.dhcp.domain if isinstance(interface.dhcp, DhcpServer) else None
    yield from _options(
        interface,
        ("option6:dns-server", [f"[{ip(6, each)}]" for each in interface.advertised_dns]),
        ("option6:domain-search", [f'"{domain}"'] if domain else []),
    )


def _options(interface: Interface, *options: tuple[str, Iterable[object]]) -> Iterator[str]:
    for name, values in options:
        if text := ",".join(map(str, values)):
            yield f"dhcp-option=tag:{_tag(interface)},{name},{text}"
