"""Finds what in a policy cannot work without a stack."""

from collections.abc import Iterator

from fanwall.flows import ICMP, ICMP6
from fanwall.policy.model import Policy
from fanwall.policy.problems import Problem, quote


def _needs(policy: Policy) -> Iterator[tuple[int, str]]:
    if policy.pair:
        yield policy.pair.line, "a pair"
    for interface in policy.interfaces.values():
        if interface.dhcp or interface.is_dhcp_client:
            yield interface.line, f"DHCP on {quote(interface.name)}"
        if interface.router_advertisements:
            yield interface.line, f"advertising a router on {quote(interface.name)}"
    for rule in policy.rules:
        # The controller can answer a ping by itself.
        protocols = ((first >> 16, last >> 16) for first, last in rule.selector.services)
        is_icmp = all(first == last and first in (ICMP, ICMP6) for first, last in protocols)
        if rule.selector.to_self and rule.action.permits and not is_icmp:
            yield rule.line, f"rule {quote(rule.name)}"


def unmet_needs(policy: Policy, why_no_stack: str) -> list[Problem]:
    lack = f"needs the firewall's own stack, and there is none: {why_no_stack}"
    return [Problem(policy.name, line, f"{what} {lack}") for line, what in _needs(policy)]
