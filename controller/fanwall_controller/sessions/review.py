"""Judges existing sessions again: after a change of policy, and on finding them in the switch."""

from fanwall.policy import decide, spoofed
from fanwall.policy.decision import Decision, inside_flow, reaches_stack
from fanwall.policy.model import SELF, Interface, Policy, Rule
from fanwall.policy.own_stack import FROM_STACK, STACK, has_link_source
from fanwall_controller.sessions import nat
from fanwall_controller.sessions.session import Session, Views


def judge(
    policy: Policy, ingress: Interface, client: Views, egress_zone: int, now: float
) -> tuple[Rule, Interface] | None:
    """The rule and egress interface, if the policy would open this session, with the same NAT."""
    arrives = client.arrives
    if ingress is STACK:
        in_zone = (each for each in policy.interfaces.values() if each.zone.id == egress_zone)
        return next(((FROM_STACK, each) for each in in_zone if not each.wire_to), None)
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
    found = judge(policy, ingress, session.client, session.egress.zone.id, now)
    return found and (found[0], ingress, found[1])
