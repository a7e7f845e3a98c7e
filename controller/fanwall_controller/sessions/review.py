"""Judges existing sessions again: after a change of policy, and on finding them in the switch."""

from fanwall.policy import decide, spoofed
from fanwall.policy.decision import inside_flow
from fanwall.policy.model import Interface, Policy, Rule
from fanwall_controller.sessions import nat
from fanwall_controller.sessions.session import Session, Views


def judge(
    policy: Policy, ingress: Interface, client: Views, egress_zone: int, now: float
) -> tuple[Rule, Interface] | None:
    """The rule and egress interface, if the policy would open this session, with the same NAT."""
    arrives, inside, leaves = client
    rule, action, path = decide(policy, ingress, arrives, now)
    if (
        rule
        and action.permits
        and not rule.stateless
        and path.egress
        and path.egress.zone.id == egress_zone
        and inside_flow(arrives, path) == inside
        and nat.permits(inside, leaves, path.source)
        and not spoofed(policy, ingress, arrives.version, arrives.source)
    ):
        return rule, path.egress
    return None


def judge_again(
    policy: Policy, session: Session, now: float
) -> tuple[Rule, Interface, Interface] | None:
    """The rule and both interfaces, if the session may go on under `policy`."""
    ingress = policy.interfaces.get(session.ingress.name)
    if ingress is None or ingress.zone.id != session.ingress.zone.id:
        return None
    found = judge(policy, ingress, session.client, session.egress.zone.id, now)
    return found and (found[0], ingress, found[1])
