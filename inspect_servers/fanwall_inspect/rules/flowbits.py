"""Whether a rule can safely gain a `tcp.hdr` match, as guards and pins do (see agent/probes.py).

Suricata takes any rule with a buffer for an application-layer rule. If such a rule sets a flowbit
and none tests it, the rules that do test it match their payloads only as a parser makes progress.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from fanwall.signatures.syntax import Rule
from fanwall_inspect.rules import keywords, reach

_PAYLOAD = keywords.PAYLOAD_MATCHES | keywords.OPAQUE


@dataclass(frozen=True)
class Flowbits:
    tested_with_payload: frozenset[str] = frozenset()
    set_with_buffer: frozenset[str] = frozenset()

    @staticmethod
    def of(rules: Iterable[Rule | None]) -> "Flowbits":
        tested: set[str] = set()
        buffered: set[str] = set()
        for rule in rules:
            if rule is None or "flowbits" not in rule.keywords:
                continue
            reads_application = reach.reads_application_layer(rule)
            if rule.keywords & _PAYLOAD and not reads_application:
                tested |= _bits(rule, "isset")
            if reads_application or _may_have_other_buffer(rule):
                buffered |= _bits(rule, "set")
        return Flowbits(frozenset(tested), frozenset(buffered))

    def allow_buffer(self, rule: Rule) -> bool:
        """Whether the rule, or a copy of its conditions, can gain a buffer to no other effect."""
        at_stake = _bits(rule, "set") | (_bits(rule, "isset") & self.set_with_buffer)
        return at_stake.isdisjoint(self.tested_with_payload)


def _may_have_other_buffer(rule: Rule) -> bool:
    possible = keywords.PACKET_BUFFERS | keywords.SCRIPTS | {"app-layer-event", "app-layer-state"}
    return bool(rule.keywords & possible or rule.keywords - keywords.KNOWN)


def _bits(rule: Rule, command: str) -> set[str]:
    options = (option for option in rule.all("flowbits") if option.arguments[0] == command)
    return {bit for option in options for bit in option.bits}
