"""Whether a plan fits the tables of a compiled P4 program."""

from collections import Counter
from typing import NamedTuple

from fanwall.flows import ADDRESS_BITS
from fanwall.policy.bogons import LINK_DESTINATIONS, LINK_SOURCES, listed_whole
from fanwall.policy.model import AddressSet, Policy, address_set
from fanwall.policy.networks import Network, link_entries, networks_of
from fanwall.policy.plan import POLICY_TABLES, Plan
from fanwall.policy.problems import Problem, quote
from fanwall.program.pipeline import Pipeline

_ADVICE = {
    "sources": "use fewer source addresses, or networks rather than ranges",
    "destinations": "use fewer destination addresses, or networks rather than ranges",
    "services": "use fewer ports and port ranges",
    "source_ports": "use fewer source ports",
    "forwards": "use fewer port forwards",
    "routes": "use fewer routes",
    "gateway_links": "use fewer routers",
    "mtus": "use fewer different MTUs",
    "interfaces": "use fewer interfaces",
    "links": "use fewer interfaces",
    "rule_hits": "use fewer rules",
    "blocked_sources": "use shorter block lists",
}


class Usage(NamedTuple):
    needed: int
    room: int


def room_in(pipeline: Pipeline, table: str) -> int:
    """The entries available. A commit holds two policies at once, so each gets half a table."""
    if table == "rule_hits":
        return (pipeline.counters[table].size - 1) // 2
    return pipeline.size(table) // (2 if table in POLICY_TABLES else 1)


def prefix_room(plan: Plan, pipeline: Pipeline) -> dict[int, int]:
    """By IP version, the prefixes that fit if each needs a route and both of its classes."""
    planned = Counter(entry.table for entry in plan.policy_entries)
    return {
        version: min(
            pipeline.size(f"routes{version}"),
            *(
                room_in(pipeline, table) - planned[table]
                for table in (f"sources{version}", f"destinations{version}")
            ),
        )
        for version in ADDRESS_BITS
    }


def usage(plan: Plan, pipeline: Pipeline, blocked: AddressSet | None = None) -> dict[str, Usage]:
    """The entries needed and available, by table."""
    tables = {
        table: Usage(needed, room_in(pipeline, table))
        for table, needed in Counter(entry.table for entry in plan.entries).items()
    }
    rules = len(plan.counters) - 1 + (len(plan.probe_counters) + 1) // 2
    tables["rule_hits"] = Usage(rules, room_in(pipeline, "rule_hits"))
    for version in ADDRESS_BITS:
        if blocked and (runs := blocked.of(version)):
            needed = sum(1 for _ in networks_of(address_set(version, runs)))
            needed += link_entries(_wide_networks(blocked), version)
            table = f"blocked_sources{version}"
            tables[table] = Usage(needed, room_in(pipeline, table))
    return tables


def _wide_networks(blocked: AddressSet) -> set[Network]:
    """The networks of the blocked ranges that contain a whole link scope, such as fe80::/10."""
    runs = {
        (scope.version, blocked.run_of(scope.version, scope.first))
        for scope in listed_whole(blocked, LINK_SOURCES + LINK_DESTINATIONS)
    }
    return {n for version, run in runs if run for n in networks_of(address_set(version, (run,)))}


def table_overflows(
    policy: Policy, plan: Plan, pipeline: Pipeline, blocked: AddressSet | None = None
) -> list[Problem]:
    """One problem for each table that overflows. Give a plan made without `now`, with all rules."""
    problems = []
    for table, (needed, room) in usage(plan, pipeline, blocked).items():
        if needed <= room:
            continue
        line, advice = 1, _ADVICE.get(table.rstrip("46"), "")
        if table == "rules":
            line, advice = _blame_rules(policy, plan, room)
        elif table == "rule_hits":
            line = policy.rules[min(room, len(policy.rules) - 1)].line
        cause = (
            f"does not fit the switch: table {table} needs {needed:,} entries "
            f"and has room for {room:,}; {advice}"
        )
        problems.append(Problem(policy.name, line, cause))
    return problems


def _blame_rules(policy: Policy, plan: Plan, room: int) -> tuple[int, str]:
    """A line and advice: for the rule with the most entries, or else the first that overflows."""
    indexes = [dict(e.params)["counter_index"] for e in plan.policy_entries if e.table == "rules"]
    by_index = {plan.counters[rule.name]: rule for rule in policy.rules}
    own = Counter(index for index in indexes if index in by_index)  # the rest are implied rules'
    if not own:
        return 1, "use fewer probes and DHCP relays"
    index, entries = own.most_common(1)[0]
    if entries == 1:
        return next(
            by_index[each] for each in indexes[room:] if each in by_index
        ).line, "use fewer rules"
    rule = by_index[index]
    return rule.line, (
        f"use fewer rules, negations and groups that overlap in part "
        f"({quote(rule.name)} takes the most, {entries:,})"
    )
