"""A valid policy's warnings: shadowed rules, those that cannot work, and harmful block lists."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from fanwall.flows import ip
from fanwall.policy.bogons import MULTICAST, PRIVATE, exemptions, in_force, listed_whole
from fanwall.policy.decision import matchers
from fanwall.policy.lint_rules import PING, Mistakes, forward_target
from fanwall.policy.load_selector import ALWAYS_SELF
from fanwall.policy.matcher import Matcher, bits_at
from fanwall.policy.model import SELF, AddressSet, Forward, Policy, Rule, Schedule, Selector
from fanwall.policy.networks import networks_of
from fanwall.policy.overlap import Box, OutOfBudget, boxes, common, first_matches, sets_of
from fanwall.policy.problems import Problem, quote
from fanwall.policy.ranges import intersect, subtract
from fanwall.policy.reach import Reach

# How many ranges the searches for shadowed rules may visit in all, and the least that each may.
_BUDGET = 2_000_000
_SMALLEST_BUDGET = 200
_MOST_NAMED = 3


def warnings(policy: Policy, now: float | None = None) -> list[Problem]:
    analysis = _Analysis(policy, time.time() if now is None else now)
    found = [*analysis.dead_rules(), *analysis.dead_nat(), *_missing_servers(policy)]
    return sorted({Problem(policy.name, line, cause) for line, cause in found})


def notes(policy: Policy) -> Iterator[Problem]:
    """What is worth knowing, but fails no strict check."""
    for interface in policy.interfaces.values():
        if interface.zone.name == SELF.name:
            cause = f'"self" means your zone of that name; write {ALWAYS_SELF} for the firewall'
            yield Problem(policy.name, interface.line, cause)
            return


def list_warnings(policy: Policy, path: Path, listed: AddressSet) -> Iterator[Problem]:
    """A block list applies in every zone, and so can stop the site's own traffic."""
    causes = [*_cut_off(policy, in_force(policy, listed))]
    exempt = networks_of(exemptions(policy, listed))
    if kept := [f"{ip(version, first)}/{length}" for version, first, length in exempt]:
        causes.append(f"holds the site's own {_listed(kept)}, left unblocked")
    if any(interface.wire_to for interface in policy.interfaces.values()):
        if not policy.home_networks and (private := [*listed_whole(listed, PRIVATE)]):
            causes.append(
                f"blocks {_listed(list(map(str, private)))} on the wire too; "
                "if your hosts are in there, name their networks under home_networks"
            )
        if any(listed_whole(listed, MULTICAST)):
            causes.append(
                "blocks multicast on the wire, but for that of the link, such as VRRP and OSPF"
            )
    return (Problem(str(path), 0, cause) for cause in causes)


def _cut_off(policy: Policy, blocked: AddressSet) -> Iterator[str]:
    for route in policy.routes:
        version, name = route.version, quote(route.interface.name)
        if route.gateway is None:
            # Ignore the firewall's own addresses, which may be exempt from the list.
            left = subtract((route.range,), blocked.of(version))
            if not subtract(left, policy.own_ranges.of(version)):
                network = f"{ip(version, route.network)}/{route.length}"
                yield f"blocks {network}, the network of {name}; take it off the list"
        elif blocked.holds(version, route.gateway) and not ip(version, route.gateway).is_link_local:
            yield (
                f"blocks {ip(version, route.gateway)}, the router on {name}, "
                "and so its ICMP errors; take it off the list"
            )


class _Analysis:
    def __init__(self, policy: Policy, now: float) -> None:
        self._policy = policy
        self._reach = Reach(policy)
        self._mistakes = Mistakes(self._reach, now)
        self._matchers = matchers(policy)
        self._selectors = [rule.selector for rule in policy.rules]
        self._always = _rules_where(policy, lambda rule: rule.schedule is None)
        self._denying = _rules_where(policy, lambda rule: not rule.action.permits)
        self._opening = _rules_where(policy, lambda rule: rule.selector.to_self) & ~self._denying
        searches = len(policy.rules) + len(policy.forwards) + len(policy.source_nats)
        self._budget = max(_BUDGET // max(searches, 1), _SMALLEST_BUDGET)

    def dead_rules(self) -> Iterator[tuple[int, str]]:
        passed: defaultdict[Schedule | None, int] = defaultdict(int)
        for position, rule in enumerate(self._policy.rules):
            # A rule with a schedule shadows only rules that have the same schedule.
            earlier = passed[None] | passed[rule.schedule]
            passed[rule.schedule] |= 1 << position
            for fault in self._faults(position, earlier):
                yield rule.line, f"rule {quote(rule.name)} {fault}"

    def _faults(self, position: int, earlier: int) -> Iterator[str]:
        rules, matcher = self._policy.rules, self._matchers.rules
        rule = rules[position]
        region = list(boxes(self._reach, rule.selector))
        if fatal := self._mistakes.fatal(rule, region):
            yield fatal
        elif shadowing := self._shadowing_rules(position, region, earlier):
            names = [f"{quote(rules[each].name)} (line {rules[each].line})" for each in shadowing]
            yield f"is shadowed by {_listed(names)}; move it up or remove it"
        else:
            yield from self._mistakes.partial(rule, region)
            for box in self._mistakes.untranslated(rule, region):
                if self._shadowing([box], self._selectors, matcher, earlier) is None:
                    yield (
                        f"lets private addresses of {quote(box.from_zone)} out with no NAT, so no "
                        f"answer comes back; add {{to: {box.to_zone}, masquerade: true}} under "
                        "nat, or false if a router beyond does the NAT"
                    )
                    break

    def _shadowing_rules(
        self, position: int, region: Sequence[Box], earlier: int
    ) -> list[int] | None:
        """At the stack, a rule that permits without naming it decides only for ping."""
        rule, matcher = self._policy.rules[position], self._matchers.rules
        if rule.action.permits:
            decides_ports = rule.selector.to_self
        else:  # if no later rule opens a port, it is closed with or without this one
            decides_ports = rule.selector.to_self or bool(self._opening >> position)
        plain, ports = [], []
        for box in region:
            if box.to_zone or not (decides_ports or rule.action.permits):
                plain.append(box)
                continue
            source, destination, services, source_ports = box.sets
            if ping := intersect(services, PING):
                plain.append(box._replace(sets=(source, destination, ping, source_ports)))
            if decides_ports and (rest := subtract(services, PING)):
                ports.append(box._replace(sets=(source, destination, rest, source_ports)))
        found: set[int] = set()
        for part, among in ((plain, earlier), (ports, earlier & (self._opening | self._denying))):
            if (shadowing := self._shadowing(part, self._selectors, matcher, among)) is None:
                return None
            found.update(shadowing)
        return sorted(found)

    def dead_nat(self) -> Iterator[tuple[int, str]]:
        policy = self._policy
        selectors = [nat.selector for nat in policy.source_nats]
        for position, nat in enumerate(policy.source_nats):
            region = (
                box
                for box in boxes(self._reach, nat.selector, wires=False)
                if box.version == 4 and box.to_zone
            )
            earlier = (1 << position) - 1
            shadowing = self._shadowing(region, selectors, self._matchers.source_nats, earlier)
            if shadowing:
                yield nat.line, _shadowed_nat(policy.source_nats[each].line for each in shadowing)
            elif shadowing is not None:
                yield (
                    nat.line,
                    "this NAT rule never applies: no IPv4 route fits its zones and addresses",
                )

        selectors = [forward.selector for forward in policy.forwards]
        for position, forward in enumerate(policy.forwards):
            earlier = (1 << position) - 1
            arriving = _arriving(policy, forward)
            if shadowing := self._shadowing(arriving, selectors, self._matchers.forwards, earlier):
                yield forward.line, _shadowed_nat(policy.forwards[each].line for each in shadowing)
            elif not self._is_permitted(forward):
                yield _unpermitted(forward)
        for _, forward in policy.dhcp_forwards:
            if not self._is_permitted(forward):
                yield _unpermitted(forward)

    def _shadowing(
        self, region: Iterable[Box], selectors: Sequence[Selector], matcher: Matcher, among: int
    ) -> list[int] | None:
        """The selectors that together cover the whole region, or None if that is not certain."""
        shadowing = set()
        among &= ~matcher.varying  # their files and hosts may hold nothing
        try:
            for position in first_matches(region, selectors, matcher, among, self._budget):
                if position is None:
                    return None
                shadowing.add(position)
        except OutOfBudget:
            return None
        return sorted(shadowing)

    def _is_permitted(self, forward: Forward) -> bool:
        """Whether a rule permits some of the forward's traffic before any rule denies it."""
        rules = self._policy.rules
        matcher = self._matchers.rules
        denying = self._always & self._denying
        for box in boxes(self._reach, forward.translated, wires=False):
            for position in matcher.touching(box.from_zone, box.to_zone, 4, box.sets):
                part = common(box, rules[position].selector)
                if part and rules[position].action.permits:
                    earlier = denying & (1 << position) - 1
                    if self._shadowing([part], self._selectors, matcher, earlier) is None:
                        return True
        return False


def _rules_where(policy: Policy, test: Callable[[Rule], bool]) -> int:
    return bits_at(position for position, rule in enumerate(policy.rules) if test(rule))


def _arriving(policy: Policy, forward: Forward) -> Iterator[Box]:
    for zone in sorted(forward.from_zones or policy.zones):
        yield Box(zone, None, 4, sets_of(forward.selector, 4))


def _unpermitted(forward: Forward) -> tuple[int, str]:
    return forward.line, (
        f"no rule permits this forward to {forward_target(forward)}; add one with that "
        "destination, since rules see the inside address and port"
    )


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _shadowed_nat(lines: Iterable[int]) -> str:
    places = _listed([f"line {line}" for line in sorted(set(lines))])
    return f"this NAT rule is shadowed by {places}; move it up or remove it"


def _missing_servers(policy: Policy) -> Iterator[tuple[int, str]]:
    inspecting = next((rule for rule in policy.rules if rule.action.inspects), None)
    # A policy that names NICs is for `fanwall up`, which adds servers of its own.
    if inspecting and not policy.servers and not policy.devices:
        yield (
            inspecting.line,
            f"rule {quote(inspecting.name)} inspects, but there are no servers; "
            "list them under inspection, unless `fanwall up` is to start them",
        )
