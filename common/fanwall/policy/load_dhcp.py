"""An interface's keys for DHCP and router advertisements."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Network
from typing import TypeVar

from fanwall.flows import ip
from fanwall.policy import schema, values
from fanwall.policy.model import UNROUTABLE, DhcpRelay, DhcpServer, Interface, Policy
from fanwall.policy.problems import Invalid, quote
from fanwall.policy.ranges import Range, Ranges, intersect, merge, size
from fanwall.policy.reader import Fields, Reader

T = TypeVar("T")

MAX_LEASES = 65_536  # on one interface
MAX_SERVERS = 8  # of one kind, such as DNS. They must fit in one DHCP message
SHORTEST_LEASE = 120  # seconds; dnsmasq gives none shorter
SLAAC_LENGTH = 64

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


def or_dhcp(parse: Callable[[str], T]) -> Callable[[str], T | None]:
    """Extends a parser of `addresses` to skip the word dhcp."""
    return lambda text: None if text.lower() == "dhcp" else parse(text)


def read_dhcp(reader: Reader, interface: Interface, fields: Fields) -> Interface:
    """The interface, with what its fields say about DHCP and router advertisements."""
    words = fields.each("addresses", str.lower)
    is_client = "dhcp" in words
    if len(interface.addresses) < len(words) - words.count("dhcp"):
        return interface  # a bad address has been reported, and these checks would repeat that
    if is_client and ipv4_networks(interface):
        fields.report("addresses", "dhcp gives the IPv4 address; remove it or the fixed one")
    dhcp, resolvers = _read_service(reader, interface, fields) if "dhcp" in fields else (None, [])
    advertises, own_resolvers = _read_advertisements(reader, interface, fields)
    if resolvers and not advertises:
        fields.report(
            "dhcp",
            f"DHCP cannot carry the IPv6 resolver {ip(6, resolvers[0])};"
            " remove it, or add router_advertisements: true",
        )
    return replace(
        interface,
        dhcp=dhcp,
        is_dhcp_client=is_client,
        router_advertisements=advertises,
        advertised_dns=tuple(own_resolvers or resolvers),
    )


def _read_service(
    reader: Reader, interface: Interface, outer: Fields
) -> tuple[DhcpServer | DhcpRelay | None, list[int]]:
    """The server or relay, and the IPv6 addresses under `dns`."""
    node = outer.node("dhcp")
    if node and not isinstance(node.value, dict):
        outer.report(
            "dhcp",
            "write dhcp: {range: FIRST-LAST} to serve addresses, dhcp: {relay: ADDRESS} to relay,"
            " or addresses: dhcp to take one",
        )
        return None, []
    if not ipv4_networks(interface):
        outer.report("dhcp", f"{quote(interface.name)} needs a fixed IPv4 address to offer DHCP")
        return None, []
    problems = len(reader.problems)
    fields = reader.fields(node, "dhcp", schema.DHCP)
    if "relay" in fields:
        for key in {*fields} & {*schema.DHCP["properties"]} - {"relay"}:
            fields.report(key, f"a relay takes no {key}; set that on the DHCP server")
        return DhcpRelay(tuple(_servers(fields, "relay", 4)[4])), []
    ranges = merge(fields.each("range", lambda text: _leasable(interface, text)))
    if size(ranges) > MAX_LEASES:
        fields.report("range", f"a range holds at most {MAX_LEASES:,} addresses; use a smaller one")
    fixed = _read_fixed(reader, interface, fields)
    if not ranges and not fixed and len(reader.problems) == problems:
        outer.report("dhcp", 'dhcp needs "range", the addresses to lease, or "fixed" or "relay"')
    dns = _servers(fields, "dns")
    server = DhcpServer(
        ranges=ranges,
        dns=tuple(dns[4]),
        lease=fields.get("lease", _lease_time, DhcpServer.lease),
        domain=fields.get("domain", _domain),
        ntp=tuple(_servers(fields, "ntp", 4)[4]),
        fixed=fixed,
    )
    return server, dns[6]


def _read_fixed(
    reader: Reader, interface: Interface, fields: Fields
) -> tuple[tuple[int, int], ...]:
    def one_address(text: str) -> int:
        values.address(text)
        return _leasable(interface, text)[0]

    by_mac: dict[int, int] = {}
    taken: set[int] = set()
    for name, node in reader.named(fields.node("fixed"), "fixed", MAX_LEASES).items():
        mac = reader.attempt(node.line, values.mac, name)
        address = reader.value(node, f"the address of {quote(name)}", one_address)
        if mac is None or address is None:
            continue
        if mac in by_mac or address in taken:
            twice = name if mac in by_mac else ip(4, address)
            reader.report(node.line, f"{twice} is listed twice under fixed; remove one")
        by_mac[mac] = address
        taken.add(address)
    return tuple(by_mac.items())


def _read_advertisements(
    reader: Reader, interface: Interface, fields: Fields
) -> tuple[bool, list[int]]:
    """Whether the interface advertises, and the resolvers that this key names."""
    key = "router_advertisements"
    node = fields.node(key)
    if node and isinstance(node.value, dict):
        settings = reader.fields(node, key, schema.ADVERTISEMENTS)
        advertises, resolvers = True, _servers(settings, "dns", 6)[6]
    else:
        advertises, resolvers = fields.get(key, values.switch, False), []
    if advertises and not advertised_prefixes(interface):
        fields.report(
            key,
            f"hosts configure themselves only from a /{SLAAC_LENGTH}; give"
            f' {quote(interface.name)} an address such as "2001:db8::1/{SLAAC_LENGTH}"',
        )
    return advertises, resolvers


def advertised_prefixes(interface: Interface) -> list[int]:
    """The networks from which hosts can make themselves an address."""
    networks = (own.network for own in interface.addresses if own.version == 6)
    usable = (net for net in networks if net.prefixlen == SLAAC_LENGTH and not net.is_link_local)
    return sorted({int(network.network_address) for network in usable})


def ipv4_networks(interface: Interface) -> list[IPv4Network]:
    return [own.network for own in interface.addresses if isinstance(own.network, IPv4Network)]


def _leasable(interface: Interface, text: str) -> Range:
    version, (first, last) = values.address_range(text)
    if version == 6:
        raise Invalid("DHCP leases only IPv4 addresses; use router_advertisements for IPv6")
    low, high, networks = IPv4Address(first), IPv4Address(last), ipv4_networks(interface)
    network = next((each for each in networks if low in each and high in each), None)
    if network is None:
        raise Invalid(
            f"{text} is not within the network of {quote(interface.name)};"
            f" use addresses from {' or '.join(map(str, networks))}"
        )
    reserved = {
        **{network.network_address: "the network's own", network.broadcast_address: "a broadcast"},
        **{
            IPv4Address(own.ip): "the firewall's" for own in interface.addresses if own.version == 4
        },
    }
    for address, whose in reserved.items():
        if low <= address <= high:
            raise Invalid(f"cannot lease {address}, which is {whose} address; leave it out")
    return first, last


def _servers(fields: Fields, key: str, only: int | None = None) -> dict[int, list[int]]:
    """The servers under a key, by IP version, in the order given."""

    def parse(text: str) -> tuple[int, int]:
        version, address = values.address(text)
        if only and version != only:
            raise Invalid(f"{key} takes only IPv{only} addresses here; remove {text}")
        host = ip(version, address)
        if any(host in hole for hole in UNROUTABLE) and not host.is_link_local:
            raise Invalid(f"{text} is not a host's address; name a server that others can reach")
        return version, address

    found = list(dict.fromkeys(fields.each(key, parse)))
    if len(found) > MAX_SERVERS:
        fields.report(key, f"{key} takes at most {MAX_SERVERS} servers; remove some")
    return {wanted: [each for version, each in found if version == wanted] for wanted in (4, 6)}


def _lease_time(text: str) -> float:
    seconds = values.duration(text)
    if seconds < SHORTEST_LEASE:
        raise Invalid(f"a lease of {quote(text)} is too short; use 2m or more")
    return seconds


def _domain(text: str) -> str:
    name = text.lower().removesuffix(".")
    if len(name) > 128 or not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name):
        raise Invalid(f"{quote(text)} is not a domain of up to 128 characters, like example.org")
    return name


def dhcp_conflicts(policy: Policy) -> Iterator[tuple[int, str]]:
    """The line and cause of each problem that shows only once the whole policy is read."""
    for interface in policy.interfaces.values():
        name = quote(interface.name)
        if isinstance(service := interface.dhcp, DhcpServer):
            leased = merge([*service.ranges, *((each, each) for _, each in service.fixed)])
            routers = (r.gateway for r in policy.routes if r.version == 4 and r.gateway)
            others: dict[str, tuple[Ranges, Ranges]] = {
                "a NAT address": (leased, policy.nat_addresses.v4),
                # A router may have a fixed lease.
                "a route's next router": (
                    service.ranges,
                    merge((a, a) for a in {*routers} - {each for _, each in service.fixed}),
                ),
            }
            for what, (ours, theirs) in others.items():
                for first, _ in intersect(ours, theirs)[:1]:
                    cause = f"{name} would lease {ip(4, first)}, which is {what}; leave it out"
                    yield interface.line, cause
        elif isinstance(service, DhcpRelay):
            for server in service.servers:
                if fault := _relay_fault(policy, interface, server):
                    yield interface.line, f"{name} cannot relay to {ip(4, server)}: {fault}"


def _relay_fault(policy: Policy, interface: Interface, server: int) -> str | None:
    route = policy.route(4, server)
    if server in policy.own_addresses[4]:
        return "that is the firewall itself; give it a range instead"
    if route is None and not any(each.is_dhcp_client for each in policy.interfaces.values()):
        return "no route leads there; add one"
    if route and route.interface == interface and route.gateway is None:
        return "that server is on the same link, and needs no relay; remove dhcp"
    return None
