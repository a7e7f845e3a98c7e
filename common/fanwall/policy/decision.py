"""What a policy does with a first packet. The switch's tables must agree with this."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import finalize
from zlib import crc32

from fanwall.flows import Flow, maker
from fanwall.policy.matcher import Matcher, bits_at, lowest, positions
from fanwall.policy.model import (
    Action,
    AddressSet,
    Forward,
    Interface,
    Policy,
    Route,
    Rule,
    Selector,
    SourceNat,
    SourceNatKind,
)
from fanwall.policy.own_stack import implied_rules, is_dhcp_answer, is_ping, stack_addresses
from fanwall.policy.placement import is_deferred
from fanwall.policy.ranges import Range, Ranges, contains, merge, subtract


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
    route: Route | None = None  # None on a wire too
    has_choice: bool = False  # whether other next hops in that zone, live or not, lead there


class Decision(NamedTuple):
    rule: Rule | None  # None: no rule matches, or there is no route
    action: Action
    path: Path


class Matchers(NamedTuple):
    rules: Matcher
    forwards: Matcher
    source_nats: Matcher
    choices: dict[tuple[int, int, int], SourceChoice | None]  # cached by NAT rule, egress, gateway
    stack: AddressSet
    implied_rules: tuple[Rule, ...]
    implied: Matcher
    deferred: int  # a bit for each rule that the switch leaves to the controller


_make_path, _make_decision = maker(Path), maker(Decision)
_matchers: dict[int, Matchers] = {}  # keyed by id(policy), and removed when the policy is freed
_WIDEST_INSIDE_ROUTE = 8  # an interface with a wider route is an uplink


def matchers(policy: Policy) -> Matchers:
    """A policy's lookup structures. Building them is slow, so call this before traffic comes."""
    found = _matchers.get(id(policy))
    if found is None and policy.configured is not policy:
        found = _matchers[id(policy)] = matchers(policy.configured)
        finalize(policy, _matchers.pop, id(policy))
    elif found is None:
        implied = tuple(implied_rules(policy))
        found = _matchers[id(policy)] = Matchers(
            Matcher([rule.selector for rule in policy.rules], policy.zones, policy.contents),
            Matcher([forward.selector for forward in policy.forwards], policy.zones),
            Matcher(
                [_translated_by(nat) for nat in policy.source_nats], policy.zones, policy.contents
            ),
            {},
            stack_addresses(policy),
            implied,
            Matcher([rule.selector for rule in implied], policy.zones),
            bits_at(n for n, rule in enumerate(policy.rules) if is_deferred(policy, rule)),
        )
        finalize(policy, _matchers.pop, id(policy))
    return found


def decide(
    policy: Policy, interface: Interface, flow: Flow, now: float, route: Route | None = None
) -> Decision:
    """With `route`, judges a session that leaves that way. Without, also chooses the route."""
    path = translate(policy, interface, flow, route)
    egress, local, destination, destination_port, forward, _, _, has_choice = path
    inside = flow.to(destination, destination_port) if forward else flow
    if egress is None:
        rule = _rule_for_stack(policy, interface, inside, now) if local else None
        return Decision(rule, rule.action if rule else Action.DENY, path)
    rule = first_rule(policy, interface.zone.name, egress.zone.name, inside, now)
    if rule is None:
        return Decision(None, Action.DENY, path)
    if has_choice and route is None and rule.action.permits and not rule.stateless:
        path = _choose_path(policy, interface, flow, path, rule)
    return _make_decision((rule, rule.action, path))


def first_rule(
    policy: Policy, from_zone: str, to_zone: str | None, inside: Flow, now: float
) -> Rule | None:
    found = matchers(policy).rules.matching(from_zone, to_zone, inside)
    while found:
        rule = policy.rules[lowest(found)]
        if rule.schedule is None or rule.schedule.active(now):
            return rule
        found &= found - 1
    return None


def was_deferred(policy: Policy, interface: Interface, flow: Flow, path: Path, now: float) -> bool:
    """Whether the first rule to match in the switch is a deferred one; see placement.py."""
    prepared, to_zone = matchers(policy), path.egress.zone.name if path.egress else None
    inside, deferred = inside_flow(flow, path), prepared.deferred
    found = prepared.rules.matching(interface.zone.name, to_zone, inside, untested=deferred)
    for position in positions(found):
        schedule = policy.rules[position].schedule
        if schedule is None or schedule.active(now):
            return bool(deferred >> position & 1)
    return False


def reaches_stack(decision: Decision, flow: Flow) -> bool:
    """A rule without `to` lets only ping in. What else it permits finds every port closed."""
    rule, action, path = decision
    return bool(rule and action.permits and path.local and (rule.selector.to_self or is_ping(flow)))


def _rule_for_stack(policy: Policy, interface: Interface, flow: Flow, now: float) -> Rule | None:
    prepared, zone = matchers(policy), interface.zone.name
    if found := prepared.implied.matching(zone, None, flow):
        return prepared.implied_rules[lowest(found)]
    in_passing = None  # a rule that permits the packet, but opens no port for it
    for position in positions(prepared.rules.matching(zone, None, flow)):
        rule = policy.rules[position]
        if rule.schedule and not rule.schedule.active(now):
            continue
        if rule.selector.to_self or (rule.action.permits and is_ping(flow)):
            return rule
        if not rule.action.permits:
            return in_passing or rule
        in_passing = in_passing or rule
    return in_passing


def translate(policy: Policy, interface: Interface, flow: Flow, route: Route | None = None) -> Path:
    """Finds the destination NAT, the best route and the source NAT, whatever the rules say."""
    if interface.wire_to:
        far_end = policy.interfaces[interface.wire_to]
        return Path(far_end, False, flow.destination, flow.destination_port, None, None)
    if interface.is_dhcp_client and is_dhcp_answer(interface, flow):
        return Path(None, True, flow.destination, flow.destination_port, None, None)

    dialled, table = flow.destination, policy.routing_table
    forward = _find_forward(policy, interface, flow) if policy.forwards else None
    if forward:
        flow = flow.to(forward.translate(dialled), forward.port or flow.destination_port)
    version, _, _, destination, _, port = flow
    route = route or table.find(version, destination)
    if route is None or destination == route.network:
        local = matchers(policy).stack.holds(version, destination)
        if local or route is None:
            return Path(None, local, destination, port, forward, None)

    standing = table.standing(version, destination)
    source: SourceChoice | None
    if forward and route.interface.id == interface.id:
        # Hairpin NAT: without it, the server would answer the client directly, bypassing the NAT.
        source = SourceChoice(SourceNatKind.HAIRPIN, ((dialled, dialled),), None, forward.line)
    else:
        source = _choose_source(policy, interface, route, standing, flow)
    has_choice = len(standing) > 1 and bool(route.gateway) and has_rival(route, standing)
    fields = route.interface, False, destination, port, forward, source, route, has_choice
    return _make_path(fields)


def has_rival(route: Route, routes: Iterable[Route]) -> bool:
    """Whether any of the routes leads into the same zone by another next hop."""
    zone, hop = route.interface.zone.id, route.hop
    return any(other.interface.zone.id == zone and other.hop != hop for other in routes)


def _choose_path(policy: Policy, interface: Interface, flow: Flow, best: Path, rule: Rule) -> Path:
    """Picks a new session's route among the live ones into the zone that the rule has permitted."""
    assert best.egress
    table, zone = policy.routing_table, best.egress.zone.id
    equals, live = (
        [route for route in routes if route.gateway and route.interface.zone.id == zone]
        for routes in (
            table.best(flow.version, best.destination),
            table.live(flow.version, best.destination),
        )
    )
    if len(equals) > 1:
        # By the sender's socket, so that all of its peers see it at one address (RFC 4787).
        turn = crc32((flow.source << 16 | flow.source_port).to_bytes(18)) % len(equals)
        equals = equals[turn:] + equals[:turn]
    routes = [*equals, *live]
    named = [route for name in rule.via for route in routes if route.interface.name == name]
    if not named and (mapped := _mapped_address(policy, interface, flow, best)):
        # A longer route by a link that is no uplink, such as a partner's, is not passed over.
        uplinks = _uplinks(table.standing(flow.version, best.destination))
        if best.egress.id in uplinks:
            named = [route for route in routes if is_on(route.interface, mapped)]
    for route in (*named, *routes):
        path = best if route is best.route else translate(policy, interface, flow, route)
        if path.source is None or path.source.addresses:
            return path
    return best


def _mapped_address(policy: Policy, ingress: Interface, flow: Flow, path: Path) -> int | None:
    """The sender's outside address, if it has one of its own."""
    assert path.egress
    inside = inside_flow(flow, path)
    found = matchers(policy).source_nats.matching(ingress.zone.name, path.egress.zone.name, inside)
    if found and (nat := policy.source_nats[lowest(found)]).kind is SourceNatKind.ONE_TO_ONE:
        return _mapping_of(nat, inside)
    return None


def _mapping_of(nat: SourceNat, flow: Flow) -> int:
    return nat.addresses.v4[0][0] + flow.source - nat.selector.source.v4[0][0]


def networks_of(interface: Interface) -> Ranges:
    networks = (own.network for own in interface.addresses if own.version == 4)
    return merge((int(each.network_address), int(each.broadcast_address)) for each in networks)


def is_on(interface: Interface, address: int) -> bool:
    return contains(networks_of(interface), address)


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
    policy: Policy, ingress: Interface, route: Route, standing: Sequence[Route], flow: Flow
) -> SourceChoice | None:
    """The first NAT rule with an address for this way out. A choice of none means a drop."""
    if not policy.source_nats:
        return None
    prepared, egress, gateway = matchers(policy), route.interface, route.gateway
    found = prepared.source_nats.matching(ingress.zone.name, egress.zone.name, flow)
    choice = None
    while found:
        position = lowest(found)
        nat, key = policy.source_nats[position], (position, egress.id, gateway or 0)
        if key in prepared.choices:
            choice = prepared.choices[key]
        else:
            choice = _choice_by(nat, egress, gateway, flow)
            is_one_for_all = gateway or len(egress.addresses) == 1
            if is_one_for_all and nat.kind is not SourceNatKind.ONE_TO_ONE:
                prepared.choices[key] = choice
        if choice is None or not nat.addresses.v4 or len(standing) == 1:
            return choice
        choice = choice._replace(addresses=_usable_on(egress, standing, choice.addresses))
        if choice.addresses:
            return choice
        found &= found - 1
    return choice


def _uplinks(routes: Iterable[Route]) -> dict[int, Interface]:
    return {r.interface.id: r.interface for r in routes if r.length < _WIDEST_INSIDE_ROUTE}


def _usable_on(egress: Interface, standing: Sequence[Route], addresses: Ranges) -> Ranges:
    """An address on one uplink's network is not used on another, whose provider would drop it."""
    uplinks = _uplinks(standing)
    if uplinks.pop(egress.id, None):
        for other in uplinks.values():
            addresses = subtract(addresses, networks_of(other))
    return addresses


def _choice_by(
    nat: SourceNat, egress: Interface, gateway: int | None, flow: Flow
) -> SourceChoice | None:
    addresses = nat.addresses.of(flow.version)
    if nat.kind is SourceNatKind.EXEMPT:
        return None
    if nat.kind is SourceNatKind.ONE_TO_ONE:
        mapped = _mapping_of(nat, flow)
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
