"""The rules section."""

from collections.abc import Mapping

from fanwall.policy import schema, values
from fanwall.policy.document import Node
from fanwall.policy.load_network import one_named
from fanwall.policy.load_selector import Selectors
from fanwall.policy.model import Action, Rule, Schedule
from fanwall.policy.problems import quote
from fanwall.policy.reader import Fields, Reader

MAX_RULES = 32_000
MAX_RATE_LIMITS = 255  # each takes a meter in the switch


def read_rules(
    reader: Reader, section: Node | None, selectors: Selectors, schedules: Mapping[str, Schedule]
) -> tuple[Rule, ...]:
    rules = []
    lines: dict[str, int] = {}
    parse_action = values.one_of(Action, "action")
    find_schedule = one_named("schedule", schedules, "declare it under schedules")
    for number, node in enumerate(reader.items(section, "rules", MAX_RULES), 1):
        fields = reader.fields(node, "a rule", schema.RULE)
        name = fields.get("name", values.label, f"rule-{number}")
        if name in lines:
            fields.report("name", f"line {lines[name]} also has a rule {quote(name)}; rename one")
        lines.setdefault(name, node.line)
        selector = selectors.read(fields)
        action = fields.get("action", parse_action)
        stateless = fields.get("stateless", values.switch, False)
        log = fields.get("log", values.switch, False)
        rate_limit = fields.get("rate_limit", values.bandwidth)
        express_after = fields.get("express_after", values.byte_count)
        schedule = fields.get("schedule", find_schedule)
        if selector is None or action is None:
            continue
        rule = Rule(
            name=name,
            id=number,
            selector=selector,
            action=action,
            stateless=stateless,
            log=log,
            rate_limit=rate_limit,
            schedule=schedule,
            express_after=express_after,
            line=node.line,
        )
        _check_options(rule, fields)
        rules.append(rule)
    limited = [rule for rule in rules if rule.rate_limit]
    if len(limited) > MAX_RATE_LIMITS:
        cause = f"more than {MAX_RATE_LIMITS} rules have a rate_limit; use fewer"
        reader.report(limited[MAX_RATE_LIMITS].line, cause)
    return tuple(rules)


def _check_options(rule: Rule, fields: Fields) -> None:
    if rule.stateless and rule.action is not Action.ALLOW:
        fields.report("stateless", f"stateless goes with action allow, not {rule.action}")
    for key, is_set in (("log", rule.log), ("rate_limit", rule.rate_limit)):
        if is_set and rule.stateless:
            fields.report(key, f"{key} needs sessions; remove it, or remove stateless")
    if rule.rate_limit and not rule.action.permits:
        fields.report("rate_limit", f"{rule.action} lets nothing through; remove rate_limit")
    if rule.express_after and rule.action is not Action.INSPECT:
        fields.report("express_after", f"express_after goes with action inspect, not {rule.action}")
