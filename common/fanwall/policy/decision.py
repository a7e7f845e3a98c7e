"""What a policy does with a first packet. The switch's tables must agree with this."""

from dataclasses import replace
from typing import NamedTuple
from weakref import finalize

from fanwall.flows import Flow, maker
from fanwall.policy.matcher import Matcher, lowest
from fanwall.policy.model import (
    Action,
    AddressSet,
    Forward,
    Interface,
    Policy,
    Rule,
    Selector,
    SourceNat,
    SourceNatKind,
)
from fanwall.policy.ranges import Range, Ranges


class SourceChoice(NamedTuple):
    """The source NAT that applies. The controller picks the address and port from these."""

    kind: SourceNatKind
    addresses: Ranges
    ports: Range | None  # None: any. ONE_TO_ONE keeps the port
    line: int


class Path(NamedTuple):
    egress: Interface | None  # None if the packet is for the firewall itself, or has no route
    local: bool
    destination: int  # this and the port are after destination NAT
    destination_port: int
    forward: Forward | None
    source: SourceChoice | None


class Decision(NamedTuple):
    rule: Rule | None  # None: no rule matches, or there is no route
    action: Action
    path: Path


class Matchers(NamedTuple):
    rules: Matcher
    forwards: Matcher
    source_nats: Matcher
    choices: dict[tuple[int, int, int], SourceChoice | None]  # cached by NAT rule, egress, gateway


_make_path, _make_decision = maker(Path), maker(Decision)
_matchers: dict[int, Matchers] = {}  # keyed by id(policy), and removed when the policy is freed


def matchers(policy: Policy) -> Matchers:
    """A policy's lookup structures. Building them is slow, so call this before traffic comes."""
    found = _matchers.get(id(policy))
    if found is None:
        found = _matchers[id(policy)] = Matchers(
            Matcher([rule.selector for rule in policy.rules], policy.zones),
            Matcher([forward.selector for forward in policy.forwards], policy.zones),
            Matcher([_translated_by(nat) for nat in policy.source_nats], policy.zones),
            {},
        )
        finalize(policy, _matchers.pop, id(policy))
    return found


def decide(policy: Policy, interface: Interface, flow: Flow, now: float) -> Decision:
    path = translate(policy, interface, flow)
    egress, local, destination, destination_port, forward, _ = path
    if egress is None and not local:
        return Decision(None, Action.DENY, path)
    if forward:
        flow = flow.to(destination, destination_port)
    to_zone = egress.zone.name if egress else None
    found = matchers(policy).rules.matching(interface.zone.name, to_zone, flow)
    while found:
        rule = policy.rules[lowest(found)]
        if rule.schedule is None or rule.schedule.active(now):
            return _make_decision((rule, rule.action, path))
        found &= found - 1
    return Decision(None, Action.DENY, path)


def translate(policy: Policy, interface: Interface, flow: Flow) -> Path:
    """Finds the destination NAT, the route and the source NAT, whatever the rules say."""
    if interface.wire_to:
        far_end = policy.interfaces[interface.wire_to]
        return Path(far_end, False, flow.destination, flow.destination_port, None, None)

    dialled = flow.destination
    forward = _find_forward(policy, interface, flow) if policy.forwards else None
    if forward:
        flow = flow.to(forward.translate(dialled), forward.port or flow.destination_port)
    route = policy.routing_table.find(flow.version, flow.destination)
    if route is None:
        local = flow.destination in policy.own_addresses[flow.version]
        return Path(None, local, flow.destination, flow.destination_port, forward, None)

    source: SourceChoice | None
    if forward and route.interface.id == interface.id:
        # Hairpin NAT: without it, the server would answer the client directly, bypassing the NAT.
        source = SourceChoice(SourceNatKind.HAIRPIN, ((dialled, dialled),), None, forward.line)
    else:
        source = _choose_source(policy, interface, route.interface, route.gateway, flow)
    fields = route.interface, False, flow.destination, flow.destination_port, forward, source
    return _make_path(fields)


def spoofed(policy: Policy, interface: Interface, version: int, source: int) -> bool:
    """The reverse-path check, made before the rules: true if the source routes to another zone."""
    if interface.wire_to or not interface.zone.check_source:
        return False
    route = policy.routing_table.find(version, source)
    return route is None or route.interface.zone.id != interface.zone.id


def _find_forward(policy: Policy, interface: Interface, flow: Flow) -> Forward | None:
    if not policy.nat_addresses.holds(flow.version, flow.destination):
        return None
    found = matchers(policy).forwards.matching(interface.zone.name, None, flow)
    return policy.forwards[lowest(found)] if found else None


def _choose_source(
    policy: Policy, ingress: Interface, egress: Interface, gateway: int | None, flow: Flow
) -> SourceChoice | None:
    if not policy.source_nats:
        return None
    prepared = matchers(policy)
    found = prepared.source_nats.matching(ingress.zone.name, egress.zone.name, flow)
    if not found:
        return None
    position = lowest(found)
    key = position, egress.id, gateway or 0
    if key in prepared.choices:
        return prepared.choices[key]
    nat = policy.source_nats[position]
    choice = _choice_by(nat, egress, gateway, flow)
    is_one_for_all = gateway or len(egress.addresses) == 1
    if is_one_for_all and nat.kind is not SourceNatKind.ONE_TO_ONE:
        prepared.choices[key] = choice
    return choice


def _choice_by(
    nat: SourceNat, egress: Interface, gateway: int | None, flow: Flow
) -> SourceChoice | None:
    addresses = nat.addresses.of(flow.version)
    if nat.kind is SourceNatKind.EXEMPT:
        return None
    if nat.kind is SourceNatKind.ONE_TO_ONE:
        mapped = addresses[0][0] + flow.source - nat.selector.source.of(flow.version)[0][0]
        addresses = ((mapped, mapped),)
    elif nat.kind is SourceNatKind.MASQUERADE:
        own = egress.address_for(flow.version, gateway or flow.destination)
        assert own is not None  # the loader refuses a route by an interface without one
        addresses = ((own, own),)
    return SourceChoice(nat.kind, addresses, nat.ports, nat.line)


def _translated_by(nat: SourceNat) -> Selector:
    """The traffic that a source NAT rule applies to, which is only the IPv4 part."""
    return replace(nat.selector, source=AddressSet(v4=nat.selector.source.v4))


def inside_flow(flow: Flow, path: Path) -> Flow:
    if path.forward is None:
        return flow
    return flow.to(path.destination, path.destination_port)
