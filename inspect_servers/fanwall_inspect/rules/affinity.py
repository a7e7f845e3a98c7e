"""Which sessions must share a home, because rules carry state from one to another."""

import re
from collections.abc import Iterable, Sequence
from enum import IntEnum

from fanwall.signatures.syntax import Option, Rule

_WIDE_TRACK = re.compile(r"\btrack\s+(by_src|by_dst|by_rule|ip_src|ip_dst)\b", re.IGNORECASE)
# Tracking by pair counts here too: a pair's new sessions can move to a server that joins.
_ANY_TRACK = re.compile(r"\btrack\s+(by_src|by_dst|by_rule|by_both|ip_\w+)\b", re.IGNORECASE)
_ONLY_LIMITS = re.compile(r"\btype\s+limit\b", re.IGNORECASE)
_SIGNATURE_ID = re.compile(r"\bsig_id\s+(\d+)")
_READS = ("isset", "isnotset")
_STATE = ("flowbits", "xbits", "hostbits", "flowint")


class Affinity(IntEnum):
    PAIR = 0  # sessions between the same two addresses
    CLIENT = 1  # sessions of the same client
    ALL = 2


def affinity_of(rules: Sequence[Rule], thresholds: str = "") -> tuple[Affinity, list[Rule]]:
    """The affinity, and the rules that make it ALL. `thresholds` is threshold.config's text."""
    written = {
        option.arguments[1]
        for rule in rules
        if "dataset" in rule.keywords
        for option in rule.all("dataset")
        if option.arguments[0] in ("set", "unset") and len(option.arguments) > 1
    }
    lines = [line.strip() for line in thresholds.splitlines() if _ANY_TRACK.search(line)]
    lines = [line for line in lines if not line.startswith(("#", "suppress"))]
    withheld = _signature_ids(line for line in lines if not _ONLY_LIMITS.search(line))
    escalated = _signature_ids(line for line in lines if line.startswith("rate_filter"))

    def is_named(rule: Rule, ids: set[str]) -> bool:
        return bool(ids) and ("0" in ids or rule.first("sid") in ids)

    deciding = [rule for rule in rules if rule.action != "alert" or is_named(rule, escalated)]
    causes = [
        rule
        for rule in deciding
        if is_named(rule, withheld) or any(map(_withholds_action, rule.options))
    ]
    causes += [
        rule
        for rule in _with_writers(deciding, rules)
        if any(_reads_shared_state(option, written, _ANY_TRACK) for option in rule.options)
    ]
    if causes:
        return Affinity.ALL, list(dict.fromkeys(causes))
    by_host = any(
        _reads_shared_state(option, written, _WIDE_TRACK) or _WIDE_TRACK.search(option.value)
        for rule in rules
        for option in rule.all("threshold", "detection_filter", "xbits", "hostbits", "dataset")
    )
    by_host |= any(map(_WIDE_TRACK.search, lines))
    return (Affinity.CLIENT if by_host else Affinity.PAIR), []


def _signature_ids(lines: Iterable[str]) -> set[str]:
    return {sid for line in lines for sid in _SIGNATURE_ID.findall(line)}


def _withholds_action(option: Option) -> bool:
    """Whether a threshold holds back the rule's action. Type `limit` holds back only alerts."""
    return (
        option.name in ("threshold", "detection_filter")
        and _ANY_TRACK.search(option.value) is not None
        and not _ONLY_LIMITS.search(option.value)
    )


def _reads_shared_state(option: Option, written_datasets: set[str], track: re.Pattern[str]) -> bool:
    if option.name == "dataset":
        return not written_datasets.isdisjoint(option.arguments[1:2])
    if option.name == "xbits":
        return option.arguments[0] in _READS and track.search(option.value) is not None
    return option.name == "hostbits" and option.arguments[0] in _READS


def _with_writers(deciding: list[Rule], rules: Sequence[Rule]) -> list[Rule]:
    """These rules, and all that write a variable which they read, however indirectly."""
    if not deciding:
        return []
    writers: dict[str, list[Rule]] = {}
    for rule in rules:
        for name in _variables(rule, reading=False):
            writers.setdefault(name, []).append(rule)
    found = list(deciding)
    for rule in found:
        for name in _variables(rule, reading=True):
            found += writers.pop(name, [])
    return found


def _variables(rule: Rule, *, reading: bool) -> list[str]:
    names = []
    for option in rule.all(*_STATE):
        if option.name == "flowint":
            names.append(option.arguments[0])
        elif (option.arguments[0] in _READS) == reading:
            names += option.bits
    return names
