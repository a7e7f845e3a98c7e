"""Warnings about a valid policy: shadowed or unreachable rules, and harmful block lists."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fanwall.flows import ip
from fanwall.policy.bogons import MULTICAST, PRIVATE, exemptions, in_force, listed_whole
from fanwall.policy.decision import matchers
from fanwall.policy.matcher import Matcher, bits_at
from fanwall.policy.model import ANY_ADDRESS, AddressSet, Forward, Policy, Rule, Schedule, Selector
from fanwall.policy.networks import networks_of
from fanwall.policy.overlap import Box, OutOfBudget, boxes, common, first_matches, sets_of
from fanwall.policy.problems import Problem, quote
from fanwall.policy.ranges import intersect, subtract

# How many ranges the searches for shadowed rules may visit in all, and the least that each may.
_BUDGET = 2_000_000
_SMALLEST_BUDGET = 200
_MOST_NAMED = 3


def warnings(policy: Policy) -> list[Problem]:
    analysis = _Analysis(policy)
    found = [*analysis.dead_rules(), *analysis.dead_nat(), *_missing_servers(policy)]
    return sorted({Problem(policy.name, line, cause) for line, cause in found})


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
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._matchers = matchers(policy)
        self._selectors = [rule.selector for rule in policy.rules]
        self._always = _rules_where(policy, lambda rule: rule.schedule is None)
        self._denying = _rules_where(policy, lambda rule: not rule.action.permits)
        searches = len(policy.rules) + len(policy.forwards) + len(policy.source_nats)
        self._budget = max(_BUDGET // max(searches, 1), _SMALLEST_BUDGET)

    def dead_rules(self) -> Iterator[tuple[int, str]]:
        rules = self._policy.rules
        passed: defaultdict[Schedule | None, int] = defaultdict(int)
        for position, rule in enumerate(rules):
            # A rule with a schedule shadows only rules that have the same schedule.
            earlier = passed[None] | passed[rule.schedule]
            passed[rule.schedule] |= 1 << position
            region = boxes(self._policy, rule.selector)
            shadowing = self._shadowing(region, self._selectors, self._matchers.rules, earlier)
            if shadowing:
                names = [
                    f"{quote(rules[each].name)} (line {rules[each].line})" for each in shadowing
                ]
                yield (
                    rule.line,
                    f"rule {quote(rule.name)} is shadowed by {_listed(names)}; "
                    "move it up or remove it",
                )
            elif shadowing is not None:
                yield rule.line, f"rule {quote(rule.name)} never matches: {self._unreached(rule)}"
            elif advice := self._outside_address(rule):
                yield rule.line, f"rule {quote(rule.name)} misses a forward: {advice}"

    def dead_nat(self) -> Iterator[tuple[int, str]]:
        policy = self._policy
        selectors = [nat.selector for nat in policy.source_nats]
        for position, nat in enumerate(policy.source_nats):
            region = (
                box
                for box in boxes(policy, nat.selector, wires=False)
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
                yield (
                    forward.line,
                    f"no rule permits this forward to {_target(forward)}; add one with that "
                    "destination, since rules see the inside address and port",
                )

    def _shadowing(
        self, region: Iterable[Box], selectors: Sequence[Selector], matcher: Matcher, among: int
    ) -> list[int] | None:
        """The selectors that together cover the whole region, or None if that is not certain."""
        shadowing = set()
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
        for box in boxes(self._policy, forward.translated, wires=False):
            for position in matcher.touching(box.from_zone, box.to_zone, 4, box.sets):
                part = common(box, rules[position].selector)
                if part and rules[position].action.permits:
                    earlier = denying & (1 << position) - 1
                    if self._shadowing([part], self._selectors, matcher, earlier) is None:
                        return True
        return False

    def _unreached(self, rule: Rule) -> str:
        if advice := self._outside_address(rule):
            return advice
        if any(boxes(self._policy, replace(rule.selector, source=ANY_ADDRESS))):
            return "its source does not route back by its from zones; check from and routes"
        if rule.selector.to_zones:
            zones = " or ".join(map(quote, sorted(rule.selector.to_zones)))
            return f"no route or wire takes its destination to {zones}; check to and routes"
        return "no route leads to its destination; check routes"

    def _outside_address(self, rule: Rule) -> str | None:
        """Advice for a rule that names a forward's outside address in place of the inside one."""
        selector = rule.selector
        if len(selector.destination.v4) != 1:
            return None
        first, last = selector.destination.v4[0]
        if first != last or not self._policy.nat_addresses.holds(4, first):
            return None
        for forward in self._policy.forwards:
            from_all = forward.from_zones is None or (
                selector.from_zones is not None and selector.from_zones <= forward.from_zones
            )
            takes_all = intersect(selector.services, forward.services) == selector.services
            if from_all and takes_all and forward.outside[0] <= first <= forward.outside[1]:
                target = _target(replace(forward, inside=forward.translate(first)))
                return f"rules see addresses after destination NAT; name {target} instead"
        return None


def _rules_where(policy: Policy, test: Callable[[Rule], bool]) -> int:
    return bits_at(position for position, rule in enumerate(policy.rules) if test(rule))


def _arriving(policy: Policy, forward: Forward) -> Iterator[Box]:
    for zone in sorted(forward.from_zones or policy.zones):
        yield Box(zone, None, 4, sets_of(forward.selector, 4))


def _target(forward: Forward) -> str:
    return str(ip(4, forward.inside)) + (f" port {forward.port}" if forward.port else "")


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _shadowed_nat(lines: Iterable[int]) -> str:
    places = _listed([f"line {line}" for line in sorted(set(lines))])
    return f"this NAT rule is shadowed by {places}; move it up or remove it"


def _missing_servers(policy: Policy) -> Iterator[tuple[int, str]]:
    inspecting = next((rule for rule in policy.rules if rule.action.inspects), None)
    if inspecting and not policy.servers:
        yield (
            inspecting.line,
            f"rule {quote(inspecting.name)} inspects, but there are no servers; "
            "list them under inspection",
        )
