"""Which files and hosts of address groups go into the switch, and what it does without the rest.

A rule that names one that is left out is *deferred*: the switch sends the controller every first
packet that the rule could match, whatever its action, and the controller decides.
"""

from collections.abc import Iterator
from dataclasses import replace

from fanwall.policy.members import Members, Source
from fanwall.policy.model import Action, AddressSet, Policy, Rule, Selector
from fanwall.policy.ranges import intersect


def is_deferred(policy: Policy, rule: Rule) -> bool:
    return rule.selector.varies and not policy.in_switch.issuperset(rule.selector.sources)


def switch_rules(policy: Policy) -> Iterator[Rule]:
    """The rules as the switch has them. One that is deferred has no id, and so counts no hits."""
    flat: dict[int, AddressSet] = {}  # keyed by id(), so that rules share a group's ranges

    def now(members: Members | None, fixed: AddressSet) -> AddressSet:
        if members and id(members) not in flat:
            flat[id(members)] = AddressSet.from_line(members.flattened(policy.contents))
        return flat[id(members)] if members else fixed

    for rule in policy.rules:
        selector = rule.selector
        if not selector.varies:
            yield rule
        elif is_deferred(policy, rule):
            yield Rule(rule.name, 0, selector, Action.ALLOW, schedule=rule.schedule, line=rule.line)
        else:
            source = now(selector.source_members, selector.source)
            destination = now(selector.destination_members, selector.destination)
            if any(source) and any(destination):
                selector = replace(selector, source=source, destination=destination)
                yield replace(rule, selector=selector)


def pinned(policy: Policy) -> dict[Source, Rule]:
    """The sources that the switch must hold, each with a stateless rule that depends on it.

    The controller gets only first packets, so it cannot stand in for a stateless rule.
    """
    found: dict[Source, Rule] = {}
    stateless: list[Rule] = []
    for rule in reversed(policy.rules):
        if rule.stateless:
            stateless.append(rule)
        if rule.selector.varies:
            hidden = (each for each in stateless if _overlap(rule.selector, each.selector))
            if needy := next(hidden, None):
                found |= dict.fromkeys(rule.selector.sources, needy)
    return found


def _overlap(one: Selector, other: Selector) -> bool:
    zones = (one.from_zones, other.from_zones), (one.to_zones, other.to_zones)
    return bool(
        one.to_zones != frozenset()  # only self, which no stateless rule reaches
        and all(mine is None or theirs is None or mine & theirs for mine, theirs in zones)
        and intersect(one.services, other.services)
        and intersect(one.source_ports, other.source_ports)
        and any(
            intersect(one.source.of(version), other.source.of(version))
            and intersect(one.destination.of(version), other.destination.of(version))
            for version in (4, 6)
        )
    )


def restricting(policy: Policy) -> dict[Source, Rule]:
    """The sources whose addresses a rule keeps out, so that more passes while they are unknown."""
    return {
        source: rule
        for rule in reversed(policy.rules)
        for members in rule.selector.members
        for source, adds in members.signed_sources()
        if adds != rule.action.permits
    }


def describe_groups(policy: Policy) -> dict[str, dict[str, object]]:
    """For `check` and `status`. `networks` counts those of a group's files and hosts."""
    contents = policy.contents
    return {
        name: {
            "networks": sum(contents[each].size for each in sources if each in contents),
            "judged_by": "switch" if policy.in_switch.issuperset(sources) else "controller",
            "unknown": [str(each) for each in sources if each not in contents],
        }
        for name, members in policy.groups.items()
        if (sources := members.sources) and policy.sources.keys() >= set(sources)
    }
