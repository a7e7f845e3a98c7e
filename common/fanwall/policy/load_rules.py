"""The rules section."""

from collections.abc import Mapping

from fanwall.policy import schema, values
from fanwall.policy.document import Node
from fanwall.policy.load_network import Network
from fanwall.policy.load_profiles import check_profile
from fanwall.policy.load_selector import Selectors
from fanwall.policy.model import Action, Rule, Schedule
from fanwall.policy.problems import one_named, quote
from fanwall.policy.profiles import Profile
from fanwall.policy.reader import Fields, Reader

MAX_RULES = 32_000
MAX_RATE_LIMITS = 255  # each takes a meter in the switch


def read_rules(
    reader: Reader,
    section: Node | None,
    selectors: Selectors,
    schedules: Mapping[str, Schedule],
    network: Network,
    profiles: Mapping[str, Profile],
) -> tuple[Rule, ...]:
    """The rules that are in force. A disabled one is checked like the others, and left out."""
    rules: list[Rule] = []
    lines: dict[str, int] = {}
    parse_action = values.one_of(Action, "action")
    find_schedule = one_named("schedule", schedules, "declare it under schedules")
    find_profile = one_named("profile", profiles, "declare it under profiles")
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
        via = _read_via(fields, network)
        profile = fields.get("profile", find_profile)
        is_disabled = fields.get("disabled", values.switch, False)
        if selector is None or action is None:
            continue
        rule = Rule(
            name=name,
            id=len(rules) + 1,
            selector=selector,
            action=action,
            stateless=stateless,
            log=log,
            rate_limit=rate_limit,
            schedule=schedule,
            express_after=express_after,
            via=via,
            profile=profile,
            line=node.line,
        )
        _check_options(rule, fields)
        check_profile(rule, fields)
        if not is_disabled:
            rules.append(rule)
    limited = [rule for rule in rules if rule.rate_limit]
    if len(limited) > MAX_RATE_LIMITS:
        cause = f"more than {MAX_RATE_LIMITS} rules have a rate_limit; use fewer"
        reader.report(limited[MAX_RATE_LIMITS].line, cause)
    return tuple(rules)


def _read_via(fields: Fields, network: Network) -> tuple[str, ...]:
    if "via" not in fields or not network.complete:
        return ()
    find = one_named("interface", network.interfaces, "name the interface of an uplink")
    interfaces = fields.each("via", find)
    names = tuple(interface.name for interface in interfaces)
    for interface in interfaces:
        name = quote(interface.name)
        if interface.wire_to:
            fields.report("via", f"{name} is on a wire, which has no routes; remove it from via")
        elif names.count(interface.name) > 1:
            fields.report("via", f"via names {name} twice; remove one")
    return names


def _check_self(rule: Rule, fields: Fields) -> None:
    """The switch hands the stack's packets to the controller, past the servers and the routes."""
    advice = "; give self a rule of its own" if rule.selector.to_zones != frozenset() else ""
    if rule.action.inspects:
        cause = f"a rule to self takes action allow, deny or reject, not {rule.action}"
        fields.report("action", cause + advice)
    for key in ("stateless", "rate_limit", "via"):
        if getattr(rule, key):
            fields.report(key, f"a rule to self takes no {key}{advice or '; remove it'}")


def _check_options(rule: Rule, fields: Fields) -> None:
    if rule.selector.to_self:
        _check_self(rule, fields)
    if rule.stateless and rule.action is not Action.ALLOW:
        fields.report("stateless", f"stateless goes with action allow, not {rule.action}")
    for key in ("log", "rate_limit", "via"):
        if getattr(rule, key) and rule.stateless:
            fields.report(key, f"{key} needs sessions; remove it, or remove stateless")
    for key in ("rate_limit", "via"):
        if getattr(rule, key) and not rule.action.permits:
            fields.report(key, f"{rule.action} lets nothing through; remove {key}")
    if rule.express_after and rule.action is not Action.INSPECT:
        fields.report("express_after", f"express_after goes with action inspect, not {rule.action}")
