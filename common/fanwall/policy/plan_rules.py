"""Switch entries for the rules, and for the tables that map addresses and ports to class ids.

A rule's entry matches on those ids, so that a long list of addresses costs the rule no entries.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from fanwall.flows import ADDRESS_BITS, ICMP, ICMP6, UDP
from fanwall.policy.classes import Classes, Sets, Term, Ternary, ternaries
from fanwall.policy.live_classes import NAMED_BITS, ForwardEntry, zoned_forwards
from fanwall.policy.model import (
    ANY_ADDRESS,
    ANY_PORT,
    ANY_SERVICE,
    IPV6_START,
    SERVICE_BITS,
    Action,
    AddressSet,
    Forward,
    Interface,
    Policy,
    Rule,
    Selector,
    address_set,
    service_key,
)
from fanwall.policy.own_stack import DHCP_CLIENT, implied_rules, link_group_rules, stack_addresses
from fanwall.policy.placement import switch_rules
from fanwall.policy.plan_network import INTERFACE_BITS, cover_ids, exactly
from fanwall.policy.prefix_tables import prefix_table
from fanwall.policy.problems import PolicyError, Problem, quote
from fanwall.policy.ranges import Prefix, Ranges, merge, prefixes
from fanwall.policy.routes import Answer
from fanwall.program.entries import Entry, Match, entry

MAX_ENTRIES = 500_000  # in one table; far more than any switch holds

DENY, PERMIT, REPORT, STATELESS = range(4)  # verdict_t in metadata.p4

_ZONE_BITS = 6
_BROADCAST = 0xFFFFFFFF
_ECHO_REPLY = {4: service_key(ICMP, 0), 6: service_key(ICMP6, 129 << 8)}
_START = {4: 0, 6: IPV6_START}

_Keys = tuple[tuple[str, Match], ...]
_Condition = tuple[Term, ...]


class _Conditions(NamedTuple):
    source: _Condition
    destination: _Condition
    to_zones: _Condition | None  # on the zone that the destination is routed to; None if no zone
    to_stack: _Condition | None  # on the destination; None if `to` does not name the stack
    service: _Condition
    source_port: _Condition


def counter_index(rule: Rule, generation: int) -> int:
    """A rule's cell in rule_hits. Each generation has its own, and cell 0 is the default rule's."""
    return 2 * rule.id - 1 + generation


def probe_counters(policy: Policy) -> dict[Answer, int]:
    """The cells in rule_hits that count the answers to probes. They follow the rules' cells."""
    answers = sorted({route.probe_answer for route in policy.routes if route.probe})
    return {answer: cell for cell, answer in enumerate(answers, 2 * len(policy.rules) + 2)}


def _probe_rule(answer: Answer) -> Rule:
    version, source, destination = answer
    selector = Selector(
        to_zones=frozenset(),
        source=address_set(version, ((source, source),)),
        destination=address_set(version, ((destination, destination),)),
        services=((_ECHO_REPLY[version],) * 2,),
        to_self=True,
    )
    return Rule("(probe)", 0, selector, Action.ALLOW)


def verdict(rule: Rule) -> int:
    if rule.action.permits:
        return STATELESS if rule.stateless else PERMIT
    return REPORT if rule.action is Action.REJECT or rule.log else DENY


class RuleCompiler:
    """Inactive rules get classes too, so that a schedule changes only its own rules' entries."""

    def __init__(self, policy: Policy, generation: int) -> None:
        self._policy = policy
        self._generation = generation
        self._lines: dict[int, Ranges] = {}  # keyed by id() of an AddressSet
        self._zone_sets = Sets(((0, (1 << _ZONE_BITS) - 1),))
        self._probes = {_probe_rule(each): cell for each, cell in probe_counters(policy).items()}
        self._ingresses: dict[object, tuple[list[_Keys], list[_Keys]]] = {}
        self._source_sets = Sets(ANY_ADDRESS.line())
        self._destination_sets = Sets(ANY_ADDRESS.line())
        self._service_sets = Sets(ANY_SERVICE)
        self._port_sets = Sets(ANY_PORT)
        self._stack, self._rules = AddressSet(), tuple(switch_rules(policy))
        if not all(interface.wire_to for interface in policy.interfaces.values()):
            self._stack = stack_addresses(policy)
            implied = (*self._probes, *implied_rules(policy), *link_group_rules(policy))
            self._rules = (*implied, *self._rules)
        self._conditions = [self._require(rule) for rule in self._rules]
        self._sources = Classes(self._source_sets, 16, "source")
        self._destinations = Classes(self._destination_sets, NAMED_BITS, "destination")
        self._zones = Classes(self._zone_sets, _ZONE_BITS, "zone")
        self._services = Classes(self._service_sets, 16, "service")
        self._ports = Classes(self._port_sets, 8, "source port")
        self.zone_codes = {zone: self._zones.code(zone) for zone in range(1 << _ZONE_BITS)}
        self.forwards = tuple(self._forward_entries())

    def class_entries(self) -> Iterator[Entry]:
        for version in ADDRESS_BITS:
            yield from self._source_entries(version)
            yield from self._destination_entries(version)
        yield from self._service_entries()
        yield from self._source_port_entries()
        yield from zoned_forwards(self.forwards, self._policy.routing_table, self.zone_codes)
        yield from self._probe_answer_entries()
        yield from self._dhcp_answer_entries()

    def rule_entries(self, applies: Callable[[Rule], bool]) -> Iterator[Entry]:
        rules = self._rules
        generation = (("generation", self._generation),)
        total = 0
        for place, (rule, conditions) in enumerate(zip(rules, self._conditions, strict=True)):
            if not applies(rule):
                continue
            params = (("counter_index", self._cell(rule)), ("verdict", verdict(rule)))
            priority = len(rules) - place
            for factors in self._factors(rule, conditions):
                total += prod(map(len, factors))
                self._check_count(total, rule.line, f"rule {quote(rule.name)}")
                for parts in product(*factors):
                    yield Entry("rules", sum(parts, generation), "rule", params, priority)

    def _cell(self, rule: Rule) -> int:
        if rule.id:
            return counter_index(rule, self._generation)
        if rule in self._probes:
            return self._probes[rule]
        # What an implied rule permits is counted past the policy's cells, where nothing reads it.
        return 2 * len(self._policy.rules) + 1 if rule.action.permits else 0

    def _check_count(self, total: int, line: int, culprit: str) -> None:
        if total > MAX_ENTRIES:
            cause = (
                f"{culprit} takes its table past {MAX_ENTRIES:,} entries; "
                "use fewer groups that overlap in part, and fewer negations"
            )
            raise PolicyError(Problem(self._policy.name, line, cause))

    def _require(self, rule: Rule) -> _Conditions:
        selector = rule.selector
        to_zones: _Condition | None = None
        if selector.to_zones:
            ids = (self._policy.zones[name].id for name in selector.to_zones)
            to_zones = self._zone_sets.require(merge((n, n) for n in ids), may_negate=False)
        to_stack = None
        if selector.to_self:
            to_stack = self._destination_sets.require(self._line(self._stack), may_negate=False)
        return _Conditions(
            source=self._source_sets.require(self._line(selector.source)),
            destination=self._destination_sets.require(self._line(selector.destination)),
            to_zones=to_zones,
            to_stack=to_stack,
            service=self._service_sets.require(selector.services),
            source_port=self._port_sets.require(selector.source_ports),
        )

    def _line(self, addresses: AddressSet) -> Ranges:
        if id(addresses) not in self._lines:
            self._lines[id(addresses)] = addresses.line()
        return self._lines[id(addresses)]

    def _factors(self, rule: Rule, conditions: _Conditions) -> Iterator[list[list[_Keys]]]:
        """Yields lists of alternatives by field. A rule's entries are their cross product."""
        by_route, regardless = self._ingress(rule.selector.from_zones, rule.selector.to_zones)
        named = conditions.destination
        for ingress, zones, addresses in (
            (by_route, conditions.to_zones, named),
            (by_route, (), None if conditions.to_stack is None else named + conditions.to_stack),
            (regardless, (), named),
        ):
            if ingress and zones is not None and addresses is not None:
                destinations = [
                    (zone[0] << NAMED_BITS | address[0], zone[1] << NAMED_BITS | address[1])
                    for zone in self._zones.cover(zones)
                    for address in self._destinations.cover(addresses)
                ]
                yield [
                    ingress,
                    _keys("source", self._sources.cover(conditions.source)),
                    _keys("destination", destinations),
                    _keys("service", self._services.cover(conditions.service)),
                    _keys("source_port", self._ports.cover(conditions.source_port)),
                ]

    def _ingress(
        self, from_zones: frozenset[str] | None, to_zones: frozenset[str] | None
    ) -> tuple[list[_Keys], list[_Keys]]:
        """Ingress matches for a rule: where the route decides `to`, and where it is known."""
        if (from_zones, to_zones) not in self._ingresses:
            by_route, regardless = [], []
            for interface in self._interfaces_in(from_zones):
                far_end = self._policy.interfaces.get(interface.wire_to or "")
                if to_zones is None or (far_end and far_end.zone.name in to_zones):
                    regardless.append(interface)
                elif far_end is None:
                    by_route.append(interface)
            self._ingresses[from_zones, to_zones] = self._among(by_route), self._among(regardless)
        return self._ingresses[from_zones, to_zones]

    def _interfaces_in(self, zones: frozenset[str] | None) -> list[Interface]:
        every = self._policy.interfaces.values()
        return [each for each in every if zones is None or each.zone.name in zones]

    def _among(self, interfaces: list[Interface]) -> list[_Keys]:
        zones = frozenset(interface.zone.name for interface in interfaces)
        if len(self._interfaces_in(zones)) > len(interfaces):
            return self._by_interface(interfaces)
        every = [zone.id for zone in self._policy.zones.values()]
        return _keys("zone", cover_ids({each.zone.id for each in interfaces}, every, _ZONE_BITS))

    def _by_interface(self, interfaces: Iterable[Interface]) -> list[_Keys]:
        ids = {interface.id for interface in interfaces}
        return _keys("interface", cover_ids(ids, self._policy.interfaces_by_id, INTERFACE_BITS))

    def _address_prefixes(self, version: int, sets: Iterable[Ranges]) -> Iterator[Prefix]:
        start, width = _START[version], ADDRESS_BITS[version]
        yield from self._policy.routing_table.entries[version]
        for ranges in sets:
            for first, last in ranges:
                if (first >= IPV6_START) == (version == 6):
                    yield from prefixes(first - start, last - start, width)

    def _zone_of(self, version: int, address: int) -> int:
        route = self._policy.route(version, address)
        return route.interface.zone.id if route else 0

    def _source_entries(self, version: int) -> Iterator[Entry]:
        def classify(address: int) -> tuple[int, int]:
            return self._sources.code(_START[version] + address), self._zone_of(version, address)

        candidates = self._address_prefixes(version, self._source_sets.ranges)
        for prefix, (code, zone) in prefix_table(candidates, ADDRESS_BITS[version], classify):
            match: dict[str, Match] = {"generation": self._generation, "address": prefix}
            yield entry(f"sources{version}", match, "source", class_id=code, zone=zone)

    def _destination_entries(self, version: int) -> Iterator[Entry]:
        def classify(address: int) -> tuple[int, bool]:
            code = self._destinations.code(_START[version] + address)
            code |= self.zone_codes[self._zone_of(version, address)] << NAMED_BITS
            return code, self._stack.holds(version, address)

        sets = (self._stack.line(), *self._destination_sets.ranges)
        candidates = self._address_prefixes(version, sets)
        for prefix, (code, local) in prefix_table(candidates, ADDRESS_BITS[version], classify):
            match: dict[str, Match] = {"generation": self._generation, "address": prefix}
            yield entry(
                f"destinations{version}", match, "destination", class_id=code, local=int(local)
            )

    def _service_entries(self) -> Iterator[Entry]:
        for key, priority, code in _ternary_table(self._service_sets, self._services, SERVICE_BITS):
            match = {"generation": self._generation, **_service_match(key)}
            yield entry("services", match, "service", priority, class_id=code)

    def _source_port_entries(self) -> Iterator[Entry]:
        for key, priority, code in _ternary_table(self._port_sets, self._ports, 16):
            match: dict[str, Match] = {"generation": self._generation, "port": key}
            yield entry("source_ports", match, "source_port", priority, class_id=code)

    def _forward_entries(self) -> Iterator[ForwardEntry]:
        forwards = self._policy.forwards
        total = 0
        for place, forward in enumerate(forwards):
            routed = (each for each in self._interfaces_in(forward.from_zones) if not each.wire_to)
            for ingress, (address, destination), (service, service_class) in product(
                self._by_interface(routed),
                self._forwarded_addresses(forward),
                self._forwarded_services(forward),
            ):
                total += 1
                self._check_count(total, forward.line, "this forward")
                match: dict[str, Match] = {"generation": self._generation, **dict(ingress)}
                match |= {"address": address, **_service_match(service)}
                if service_class is None:
                    action, params = "destination", {"class_id": destination, "local": 0}
                else:
                    action = "forward"
                    params = {"dst_class": destination, "service_class": service_class}
                unzoned = entry("forwards", match, action, len(forwards) - place, **params)
                yield ForwardEntry(unzoned, forward.inside - forward.outside[0])

    def _probe_answer_entries(self) -> Iterator[Entry]:
        """Keeps a mapping of the interface's address from taking the answers to its probes."""
        policy, service = self._policy, _service_match(exactly(_ECHO_REPLY[4], SERVICE_BITS))
        for own in sorted({own for version, _, own in probe_counters(policy) if version == 4}):
            if policy.nat_addresses.holds(4, own):
                match: dict[str, Match] = {"generation": self._generation, **service}
                match["address"] = exactly(own, 32)
                params = {"class_id": self._local_class(own), "local": 1}
                yield entry("forwards", match, "destination", len(policy.forwards) + 1, **params)

    def _local_class(self, address: int) -> int:
        return self.zone_codes[0] << NAMED_BITS | self._destinations.code(address)

    def _dhcp_answer_entries(self) -> Iterator[Entry]:
        """A DHCP server may send its answer to the address on offer. Treats that as a broadcast."""
        clients = [each for each in self._policy.interfaces.values() if each.is_dhcp_client]
        service = _service_match(exactly(service_key(UDP, DHCP_CLIENT), SERVICE_BITS))
        params = {"class_id": self._local_class(_BROADCAST), "local": 1}
        for ingress in self._by_interface(clients) if clients else ():
            match: dict[str, Match] = {"generation": self._generation, **dict(ingress), **service}
            yield entry("forwards", match, "destination", len(self._policy.forwards) + 1, **params)

    def _forwarded_addresses(self, forward: Forward) -> Iterator[tuple[Ternary, int]]:
        """Outside addresses, with the classes of the inside addresses that they become."""
        shift = forward.inside - forward.outside[0]
        inside = forward.inside, forward.outside[1] + shift
        for (first, last), code in self._destinations.split(*inside):
            for address in ternaries(((first - shift, last - shift),), 32):
                yield address, code

    def _forwarded_services(self, forward: Forward) -> Iterator[tuple[Ternary, int | None]]:
        """The forward's services, each with its new class if the port is translated."""
        for service in ternaries(forward.services, SERVICE_BITS):
            if forward.port is None:
                yield service, None
            else:
                yield service, self._services.code(service_key(service[0] >> 16, forward.port))


def _keys(name: str, matches: list[Ternary]) -> list[_Keys]:
    return [((name, match),) if match[1] else () for match in matches]


def _service_match(service: Ternary) -> dict[str, Match]:
    value, mask = service
    return {"protocol": (value >> 16, mask >> 16), "port": (value & 0xFFFF, mask & 0xFFFF)}


def _ternary_table(sets: Sets, classes: Classes, width: int) -> Iterator[tuple[Ternary, int, int]]:
    """A longest-prefix table as ternary entries. Yields each match, priority and code."""
    candidates = (
        prefix for ranges in sets.ranges for run in ranges for prefix in prefixes(*run, width)
    )
    for (value, length), code in prefix_table(candidates, width, classes.code):
        yield (value, (1 << width) - (1 << width - length)), length + 1, code
