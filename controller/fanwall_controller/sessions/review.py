"""Judges existing sessions again: after a change of policy, and on finding them in the switch."""

from fanwall.flows import TCP, UDP, Flow
from fanwall.packets.rewriting import reverse
from fanwall.policy import decide, spoofed
from fanwall.policy.decision import Decision, first_rule, inside_flow, reaches_stack
from fanwall.policy.model import SELF, Interface, Policy, Rule
from fanwall.policy.own_stack import FROM_STACK, STACK, has_link_source
from fanwall_controller.sessions import nat
from fanwall_controller.sessions.session import Record, Session, Views

_CONTROL_PORTS = {TCP: 21, UDP: 69}


def judge(
    policy: Policy, ingress: Interface, record: Record, now: float
) -> tuple[Rule, Interface] | None:
    """The rule and egress interface, if the policy would open this session, with the same NAT."""
    client, egress_zone = record.client, record.server_key[0]
    arrives = client.arrives
    if ingress is STACK or record.is_expected:
        egress = _egress_in(policy, egress_zone, ingress, client.inside)
        if egress is None:
            return None
        rule = (
            FROM_STACK if ingress is STACK else _control_rule(policy, ingress, egress, client, now)
        )
        return (rule, egress) if rule else None
    is_for_stack = egress_zone == SELF.id
    if not (is_for_stack and has_link_source(ingress, arrives)) and spoofed(
        policy, ingress, arrives.version, arrives.source
    ):
        return None
    decision = decide(policy, ingress, arrives, now)
    rule, _, path = decision
    if is_for_stack:
        return (rule, STACK) if rule and reaches_stack(decision, arrives) else None
    if found := _if_same(decision, client, egress_zone):
        return found
    if path.local or (path.egress and path.egress.zone.id != egress_zone):
        return None
    # It may have the address of an uplink that a new session would not take.
    for route in policy.routing_table.standing(arrives.version, path.destination):
        by_it = route.gateway and decide(policy, ingress, arrives, now, route)
        if by_it and (found := _if_same(by_it, client, egress_zone)):
            return found
    return None


def _egress_in(policy: Policy, zone: int, ingress: Interface, inside: Flow) -> Interface | None:
    if ingress.wire_to:
        ways = [policy.interfaces[ingress.wire_to]]
    else:
        routes = policy.routing_table.ranked(inside.version, inside.destination)
        ways = [route.interface for route in routes]
        if ingress is STACK:  # it reaches link-local addresses too
            ways += policy.interfaces.values()
    return next((way for way in ways if way.zone.id == zone), None)


def _control_rule(
    policy: Policy, ingress: Interface, egress: Interface, data: Views, now: float
) -> Rule | None:
    """The rule that would let either host open a control connection for this data connection."""
    onward = ingress.zone.name, egress.zone.name, data.inside
    back = egress.zone.name, ingress.zone.name, reverse(data.inside)
    port = _CONTROL_PORTS[data.inside.protocol]
    for from_zone, to_zone, flow in (onward, back):
        rule = first_rule(policy, from_zone, to_zone, flow.to(flow.destination, port), now)
        if rule and rule.action.permits and rule.selector.has_alg(flow.protocol, port):
            return rule
    return None


def _if_same(decision: Decision, client: Views, egress_zone: int) -> tuple[Rule, Interface] | None:
    (rule, action, path), (arrives, inside, leaves) = decision, client
    if (
        rule
        and action.permits
        and not rule.stateless
        and path.egress
        and path.egress.zone.id == egress_zone
        and inside_flow(arrives, path) == inside
        and nat.permits(inside, leaves, path.source)
    ):
        return rule, path.egress
    return None


def judge_again(
    policy: Policy, session: Session, now: float
) -> tuple[Rule, Interface, Interface] | None:
    """The rule and both interfaces, if the session may go on under `policy`."""
    ingress = STACK if session.ingress is STACK else policy.interfaces.get(session.ingress.name)
    if ingress is None or ingress.zone.id != session.ingress.zone.id:
        return None
    found = judge(policy, ingress, session, now)
    return found and (found[0], ingress, found[1])
