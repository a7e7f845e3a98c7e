"""Only sessions are translated, so a stateless rule must not match what NAT applies to."""

from collections.abc import Iterator

from fanwall.policy.decision import matchers
from fanwall.policy.matcher import Matcher
from fanwall.policy.model import Policy, Rule, SourceNatKind
from fanwall.policy.overlap import Box, OutOfBudget, boxes, common, first_matches
from fanwall.policy.problems import quote
from fanwall.policy.reach import Reach

_BUDGET = 100_000


def stateless_conflicts(policy: Policy) -> Iterator[tuple[int, str]]:
    rules = [rule for rule in policy.rules if rule.stateless]
    if not rules or not (policy.forwards or policy.source_nats):
        return
    targets = Matcher([forward.translated for forward in policy.forwards], policy.zones)
    reach = Reach(policy)
    for rule in rules:
        if line := _first_conflict(reach, rule, targets):
            yield (
                rule.line,
                f"stateless rule {quote(rule.name)} would let packets skip the NAT on line {line}; "
                'narrow one of them, or exempt this traffic with "masquerade: false"',
            )


def _first_conflict(reach: Reach, rule: Rule, targets: Matcher) -> int | None:
    policy = reach.policy
    for box in boxes(reach, rule.selector, wires=False):
        if box.version != 4:
            continue
        for position in targets.touching(box.from_zone, box.to_zone, 4, box.sets):
            return policy.forwards[position].line
        if box.to_zone and (line := _source_conflict(policy, box)):
            return line
    return None


def _source_conflict(policy: Policy, box: Box) -> int | None:
    nats = policy.source_nats
    matcher = matchers(policy).source_nats
    selectors = [nat.selector for nat in nats]
    exemptions = 0
    for position in matcher.touching(box.from_zone, box.to_zone, 4, box.sets):
        if nats[position].kind is SourceNatKind.EXEMPT:
            exemptions |= 1 << position & ~matcher.varying
        elif part := common(box, selectors[position]):
            try:
                if None in first_matches([part], selectors, matcher, exemptions, _BUDGET):
                    return nats[position].line
            except OutOfBudget:
                return nats[position].line
    return None
