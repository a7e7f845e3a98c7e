"""The addresses of the firewall's own stack, and the traffic that reaches it with no rule."""

from collections.abc import Iterator
from dataclasses import replace
from ipaddress import ip_network

from fanwall.flows import ICMP, ICMP6, UDP, Flow
from fanwall.policy.model import (
    SELF,
    Action,
    AddressSet,
    DhcpRelay,
    Interface,
    Policy,
    Rule,
    Selector,
    service_key,
)
from fanwall.policy.ranges import Range, Ranges, contains, intersect, merge

DHCP_SERVER, DHCP_CLIENT = 67, 68
_BOOT_REQUEST = b"\x01"
_IGMP, VRRP = 2, 112
VRRP_ADDRESSES = (0xFE80 << 112 | 0xFA_0001, 0xFE80 << 112 | 0xFA_0002)  # of a pair's members
_MLD_QUERY, _MLD_REPORT = 130, 131


def _range(text: str) -> Range:
    network = ip_network(text)
    return int(network.network_address), int(network.broadcast_address)


def _services(*services: tuple[int, int]) -> Ranges:
    return merge((service_key(*each), service_key(*each)) for each in services)


# Broadcast, and the multicast groups that never leave a link.
LINK_GROUPS = AddressSet(
    (_range("224.0.0.0/24"), _range("255.255.255.255")), (_range("ff02::/16"),)
)
LINK_LOCAL = _range("fe80::/10")
PING = _services((ICMP, 8 << 8), (ICMP6, 128 << 8))
_GROUP_MEMBERSHIP = _services((_IGMP, 0), (ICMP6, _MLD_QUERY << 8), (ICMP6, _MLD_REPORT << 8))

# Stands for the stack at one end of a session.
STACK = Interface(SELF.name, 0, 0, SELF, (), 0, None, 0xFFFF, None)


def _implied(name: str, selector: Selector) -> Rule:
    return Rule(f"({name})", 0, replace(selector, to_zones=frozenset(), to_self=True), Action.ALLOW)


FROM_STACK = _implied("from self", Selector())


def stack_addresses(policy: Policy) -> AddressSet:
    """Every destination that means the firewall itself, on a routed interface."""
    # A router also answers at the first address of each IPv6 network (RFC 4291, 2.6.1).
    anycast = (
        int(own.network.network_address)
        for interface in policy.interfaces.values()
        for own in interface.addresses
        if own.version == 6 and own.network.prefixlen < 127
    )
    own = policy.own_ranges
    return AddressSet(
        merge((*own.v4, *LINK_GROUPS.v4)),
        merge((*own.v6, *LINK_GROUPS.v6, LINK_LOCAL, *((each, each) for each in anycast))),
    )


def implied_rules(policy: Policy) -> Iterator[Rule]:
    """They go before the policy's rules, and open no session."""
    yield _implied(
        "group membership", Selector(destination=LINK_GROUPS, services=_GROUP_MEMBERSHIP)
    )
    if policy.pair:
        members = AddressSet(v6=(VRRP_ADDRESSES,))
        yield _implied("pair", Selector(destination=members, services=_services((VRRP, 0))))
    routed = policy.interfaces.values()
    to_server, to_client = _services((UDP, DHCP_SERVER)), _services((UDP, DHCP_CLIENT))
    if zones := frozenset(each.zone.name for each in routed if each.dhcp):
        from_client = ((DHCP_CLIENT, DHCP_CLIENT),)
        yield _implied("dhcp", Selector(zones, services=to_server, source_ports=from_client))
    relays = (each.dhcp for each in routed if isinstance(each.dhcp, DhcpRelay))
    if servers := merge((server, server) for relay in relays for server in relay.servers):
        yield _implied("dhcp relay", Selector(source=AddressSet(servers), services=to_server))
    if zones := frozenset(each.zone.name for each in routed if each.is_dhcp_client):
        yield _implied("dhcp client", Selector(zones, services=to_client))


def link_group_rules(policy: Policy) -> Iterator[Rule]:
    """What the switch does with a link's broadcasts, ahead of the rules. The controller judges
    those that it permits again, and the rest of a link's chatter never reaches the controller.
    """
    named = [r.selector for r in policy.rules if r.selector.to_self and r.action.permits]
    for selector in (Selector(services=PING), *named):
        groups = AddressSet.from_line(intersect(selector.destination.line(), LINK_GROUPS.line()))
        if groups != AddressSet():
            yield _implied("link", replace(selector, destination=groups))
    everything = _implied("link", Selector(destination=LINK_GROUPS))
    yield replace(everything, action=Action.DENY)


def is_ping(flow: Flow) -> bool:
    return contains(PING, service_key(flow.protocol, flow.destination_port))


def is_dhcp_answer(interface: Interface, flow: Flow) -> bool:
    """Such a packet may be addressed to the address on offer, which is not yet ours."""
    is_answer = (flow.version, flow.protocol, flow.destination_port) == (4, UDP, DHCP_CLIENT)
    return interface.is_dhcp_client and is_answer


def is_forged_dhcp(flow: Flow, data: bytes) -> bool:
    """A relay would pass a client's "reply" on to any of its links."""
    is_from_client = (flow.source_port, flow.destination_port) == (DHCP_CLIENT, DHCP_SERVER)
    return flow.protocol == UDP and is_from_client and data[:1] != _BOOT_REQUEST


def has_link_source(interface: Interface, flow: Flow) -> bool:
    """Whether the stack may hear from this source although no route leads back to it."""
    if flow.source == 0:  # a host that has no address yet
        return LINK_GROUPS.holds(flow.version, flow.destination)
    is_link_local = flow.version == 6 and LINK_LOCAL[0] <= flow.source <= LINK_LOCAL[1]
    return is_link_local or is_dhcp_answer(interface, flow)
