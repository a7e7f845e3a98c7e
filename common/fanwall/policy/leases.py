"""What a DHCP lease adds to the policy of an uplink, and which leases are unfit. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from math import inf
from operator import attrgetter

from fanwall.policy.load_routes import is_unroutable
from fanwall.policy.model import Interface, Policy
from fanwall.policy.problems import quote
from fanwall.policy.routes import Origin, Route, prefix_text

_SHORTEST_PREFIX = 8  # a larger network would take a part of the internet from the other uplinks
_RESERVED = IPv4Network("240.0.0.0/4")
_EXAMPLES = (IPv4Network("100.64.0.0/16"), IPv4Network("198.18.0.0/16"))


@dataclass(frozen=True)
class Lease:
    address: IPv4Interface
    router: IPv4Address | None
    dns: tuple[IPv4Address, ...] = ()
    expires: float = inf  # Unix time


def with_leases(policy: Policy, leases: Mapping[str, Lease]) -> Policy:
    """Applies the leases, which are by interface. Skips the unfit; the earlier win a conflict."""
    for name, lease in leases.items():
        interface = policy.interfaces.get(name)
        if interface and awaits_lease(interface) and not refusal(policy, interface, lease):
            policy = _with_lease(policy, interface, lease)
    return policy


def awaits_lease(interface: Interface) -> bool:
    return interface.is_dhcp_client and interface.address_for(4, 0) is None


def _with_lease(policy: Policy, bare: Interface, lease: Lease) -> Policy:
    interface = replace(bare, addresses=(lease.address, *bare.addresses))
    network, address = lease.address.network, int(lease.address.ip)
    key = 4, int(network.network_address), network.prefixlen
    routes = [
        replace(route, interface=interface) if route.interface.id == bare.id else route
        for route in policy.routes
    ]
    routes.append(Route(*key, interface, None, origin=Origin.CONNECTED, line=bare.line))
    waiting = [route for route in policy.dhcp_routes if route.interface.id == bare.id]
    if not any(route.origin == Origin.DHCP or route.length == 0 for route in waiting):
        waiting.append(Route(4, 0, 0, bare, None, origin=Origin.DHCP, line=bare.line))
    for route in waiting:
        if route.origin != Origin.DHCP:
            routes.append(replace(route, interface=interface))
        elif lease.router:
            routes.append(replace(route, interface=interface, gateway=int(lease.router)))
    forwards = [
        replace(forward, outside=(address, address))
        for name, forward in policy.dhcp_forwards
        if name == bare.name
    ]
    return replace(
        policy,
        interfaces={**policy.interfaces, bare.name: interface},
        routes=tuple(routes),
        forwards=tuple(sorted((*policy.forwards, *forwards), key=attrgetter("line"))),
    )


def refusal(policy: Policy, interface: Interface, lease: Lease) -> str | None:
    """Why the interface must not use this lease. Anyone on its link could have sent it."""
    own, network, router = lease.address.ip, lease.address.network, lease.router
    if network.prefixlen < _SHORTEST_PREFIX:
        return f"its network is larger than a /{_SHORTEST_PREFIX}"
    if not _is_host(own, network):
        return f"{own} is not a host's address"
    if clash := _elsewhere(policy, interface, network):
        return f"its network overlaps {clash}"
    if router is None:
        return None
    if router == own or not _is_host(router, network):
        return f"{router} cannot be its router"
    if clash := _elsewhere(policy, interface, IPv4Network(router)):
        return f"its router {router} is in {clash}"
    return None


def _is_host(address: IPv4Address, network: IPv4Network) -> bool:
    edges = (network.network_address, network.broadcast_address) if network.prefixlen < 31 else ()
    return not (is_unroutable(4, int(address), 32) or address in _RESERVED or address in edges)


def _elsewhere(policy: Policy, interface: Interface, network: IPv4Network) -> str | None:
    """Names a network of the site that overlaps this one."""
    low, high = int(network.network_address), int(network.broadcast_address)
    for route in policy.routes:
        if route.version != 4 or route.interface.id == interface.id or route.length == 0:
            continue
        is_by_other_uplink = route.gateway and route.interface.zone.id == interface.zone.id
        first, last = route.range
        if first <= high and low <= last and not is_by_other_uplink:
            return f"{prefix_text(route.key)}, which is reached by {quote(route.interface.name)}"
    return None


def example_leases(policy: Policy) -> dict[str, Lease]:
    """A made-up lease for each DHCP uplink: what a lab's hosts offer, and what `check` assumes."""
    networks = (each for block in _EXAMPLES for each in block.subnets(new_prefix=24))
    offers = (Lease(IPv4Interface((int(net[100]), 24)), net[1]) for net in networks)
    leases = {}
    for interface in filter(awaits_lease, policy.interfaces.values()):
        fitting = (lease for lease in offers if not refusal(policy, interface, lease))
        if lease := next(fitting, None):
            leases[interface.name] = lease
    return leases


def with_example_leases(policy: Policy) -> Policy:
    return with_leases(policy, example_leases(policy))
