"""From a policy to the switch's static entries. Pure: no file, clock or switch is touched."""

from collections.abc import Mapping
from dataclasses import dataclass

from fanwall.garbage import collector_paused
from fanwall.policy.ids import IdPool
from fanwall.policy.model import DEFAULT_RULE, Policy, Rule, Schedule
from fanwall.policy.plan_network import MAX_GATEWAYS, Gateway, interface_entries, network_entries
from fanwall.policy.plan_rules import RuleCompiler, counter_index
from fanwall.policy.problems import Invalid, PolicyError, Problem
from fanwall.program.entries import Entry

POLICY_TABLES = (
    *("sources4", "sources6", "destinations4", "destinations6"),
    *("services", "source_ports", "forwards", "rules"),
)
NETWORK_TABLES = ("routes4", "routes6", "mtus", "links")


@dataclass(frozen=True)
class Plan:
    policy_entries: tuple[Entry, ...]  # keyed by generation, so that two fit side by side
    network_entries: tuple[Entry, ...]
    interface_entries: tuple[Entry, ...]  # write these last: they select the generation
    gateways: Mapping[Gateway, int]
    counters: Mapping[str, int]  # each rule's index in rule_hits
    generation: int
    running: frozenset[Schedule]

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.policy_entries + self.network_entries + self.interface_entries


def make_plan(
    policy: Policy,
    generation: int = 0,
    now: float | None = None,
    picks_up: bool = False,
    *,
    gateways: Mapping[Gateway, int] | None = None,
    drafted: Plan | None = None,
) -> Plan:
    """Without `now`, every schedule counts as active. The given gateways keep their ids.

    `drafted` is an earlier plan of this policy. Its rule entries are reused if they still apply.
    """
    running = policy.schedules if now is None else policy.active_schedules(now)

    def applies(rule: Rule) -> bool:
        return rule.schedule is None or rule.schedule in running

    gateway_ids = IdPool("next routers", MAX_GATEWAYS, gateways)
    counters = {rule.name: counter_index(rule, generation) for rule in policy.rules}
    counters[DEFAULT_RULE if DEFAULT_RULE not in counters else f"({DEFAULT_RULE})"] = 0
    try:
        with collector_paused():
            if drafted and (drafted.generation, drafted.running) == (generation, running):
                policy_entries = drafted.policy_entries
            else:
                compiler = RuleCompiler(policy, generation)
                policy_entries = (*compiler.class_entries(), *compiler.rule_entries(applies))
            return Plan(
                policy_entries=policy_entries,
                network_entries=tuple(network_entries(policy, gateway_ids)),
                interface_entries=tuple(interface_entries(policy, generation, picks_up)),
                gateways=gateway_ids.given,
                counters=counters,
                generation=generation,
                running=running,
            )
    except Invalid as error:
        raise PolicyError(Problem(policy.name, 1, str(error))) from None
