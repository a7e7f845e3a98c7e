"""From a policy to the switch's static entries. Pure: no file, clock or switch is touched."""

from collections.abc import Mapping
from dataclasses import dataclass

from fanwall.garbage import collector_paused
from fanwall.policy.ids import IdPool
from fanwall.policy.live_classes import CLASS_TABLES, ForwardEntry, ZoneCodes
from fanwall.policy.model import DEFAULT_RULE, Policy, Rule, Schedule
from fanwall.policy.plan_mss import MSS_TABLES, mss_entries
from fanwall.policy.plan_network import MAX_GATEWAYS, interface_entries, network_entries
from fanwall.policy.plan_rules import RuleCompiler, counter_index, probe_counters
from fanwall.policy.problems import Invalid, PolicyError, Problem
from fanwall.policy.routes import Answer, Hop
from fanwall.program.entries import Entry

RULE_TABLES = ("services", "source_ports", "forwards", "rules")
POLICY_TABLES = (*CLASS_TABLES, *RULE_TABLES)
LINK_TABLES = ("mtus", "links", *MSS_TABLES)


@dataclass(frozen=True)
class Plan:
    policy_entries: tuple[Entry, ...]  # keyed by generation, so that two fit side by side
    network_entries: tuple[Entry, ...]
    interface_entries: tuple[Entry, ...]  # write these last: they select the generation
    gateways: Mapping[Hop, int]  # a controller gives ids of its own, which outlast a commit
    counters: Mapping[str, int]  # each rule's index in rule_hits
    generation: int
    running: frozenset[Schedule]
    probe_counters: Mapping[Answer, int]  # in rule_hits too
    # What it takes to follow routes into other zones; see live_classes.py.
    zone_codes: ZoneCodes
    forwards: tuple[ForwardEntry, ...]

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.policy_entries + self.network_entries + self.interface_entries


def make_plan(
    policy: Policy,
    generation: int = 0,
    now: float | None = None,
    picks_up: bool = False,
    *,
    drafted: Plan | None = None,
) -> Plan:
    """Without `now`, every schedule counts as active.

    `drafted` is an earlier plan of this policy. Its rule entries are reused if they still apply.
    """
    policy = policy.configured
    running = policy.schedules if now is None else policy.active_schedules(now)

    def applies(rule: Rule) -> bool:
        return rule.schedule is None or rule.schedule in running

    gateway_ids = IdPool[Hop]("next routers", MAX_GATEWAYS)
    counters = {rule.name: counter_index(rule, generation) for rule in policy.rules}
    counters[DEFAULT_RULE if DEFAULT_RULE not in counters else f"({DEFAULT_RULE})"] = 0
    try:
        with collector_paused():
            if drafted and (drafted.generation, drafted.running) == (generation, running):
                policy_entries = drafted.policy_entries
                zone_codes, forwards = drafted.zone_codes, drafted.forwards
            else:
                compiler = RuleCompiler(policy, generation)
                policy_entries = (*compiler.class_entries(), *compiler.rule_entries(applies))
                zone_codes, forwards = compiler.zone_codes, compiler.forwards
            return Plan(
                policy_entries=policy_entries,
                network_entries=(*network_entries(policy, gateway_ids), *mss_entries(policy)),
                interface_entries=tuple(interface_entries(policy, generation, picks_up)),
                gateways=gateway_ids.given,
                counters=counters,
                generation=generation,
                running=running,
                probe_counters=probe_counters(policy),
                zone_codes=zone_codes,
                forwards=forwards,
            )
    except Invalid as error:
        raise PolicyError(Problem(policy.name, 1, str(error))) from None
