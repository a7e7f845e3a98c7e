"""Deciding whether new rules may replace those that a server is running."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fanwall.errors import FanwallError
from fanwall.site import Verdict
from fanwall.system import Account
from fanwall_inspect.ruleset import Rejection, RuleSet, Sources, load_ruleset
from fanwall_inspect.suricata.program import UNMET_REQUIREMENT

log = logging.getLogger(__name__)

# The settings that Suricata reads again at a reload. All others need a restart.
_RELOADED = (
    "classification-file",
    "reference-config-file",
    "reputation-categories-file",
    "reputation-files",
    "threshold-file",
    "vars",
)
_LISTED_CAUSES, _LONGEST_CAUSE = 20, 1000
# A published set has a few rules for protocols that are turned off, or for another Suricata.
_RULES_PER_EXCUSE = 100


class Running(NamedTuple):
    ruleset: RuleSet
    skipped: Sequence[Rejection]


class _Tested(NamedTuple):
    ruleset: RuleSet
    broken: list[Rejection]  # newly rejected
    skipped: list[Rejection]  # rejected before too, or meant for another Suricata


def reloaded_ruleset(
    running: RuleSet, skipped: Sequence[Rejection], sources: Sources, account: Account
) -> RuleSet:
    """Reads the sources again. Raises if Suricata rejects a rule that it was not skipping."""
    fresh, broken, skipped = _test(
        load_ruleset(sources, account), Running(running, skipped), account
    )
    if broken:
        others = f" (and {len(broken) - 1} more)" if len(broken) > 1 else ""
        raise FanwallError(f"{broken[0]}{others}")
    if not _accepted(fresh, skipped):
        raise FanwallError("the files hold no rule that Suricata accepts")
    return fresh


def judge(
    name: str, fresh: RuleSet, running: Running | None, account: Account
) -> tuple[RuleSet, Verdict]:
    """Like a reload, but excuses a few rules in a large file that the server was not running."""
    fresh, rejected, skipped = _test(fresh, running, account)
    accepted = _accepted(fresh, [*rejected, *skipped])
    if not accepted:
        raise FanwallError(f"Suricata accepts none of the rules. {[*rejected, *skipped][0]}")
    old_files = {rule.signature.path for rule in running.ruleset.rules} if running else set()
    sizes = Counter(rule.signature.path for rule in fresh.rules)
    faults = Counter(rejection.signature.path for rejection in rejected)
    broken: list[Rejection] = []
    for rejection in rejected:
        path = rejection.signature.path
        is_excused = path not in old_files and faults[path] * _RULES_PER_EXCUSE <= sizes[path]
        (skipped if is_excused else broken).append(rejection)
    counts = len(broken), first_few(broken), len(skipped), first_few(skipped)
    return fresh, Verdict(name, None, accepted, *counts)


def first_few(causes: Sequence[object]) -> tuple[str, ...]:
    """Suricata's causes can quote a whole rule, and a report must fit one batch."""
    return tuple(str(cause)[:_LONGEST_CAUSE] for cause in causes[:_LISTED_CAUSES])


def _accepted(ruleset: RuleSet, rejected: Sequence[Rejection]) -> int:
    return len(ruleset.rules) + len(ruleset.rejected) - len(rejected)


def _test(fresh: RuleSet, running: Running | None, account: Account) -> _Tested:
    proven: set[str] = set()
    known: set[str] = set()
    if running:
        fresh = _with_fixed_settings(fresh, running.ruleset)
        known = {rejection.signature.text for rejection in running.skipped}
        # A rule that loaded before loads again under the same settings, so test only the others.
        if fresh.settings == running.ruleset.settings:
            proven = {rule.text for rule in running.ruleset.rules}
    untested = [r for r in fresh.rules if r.text not in proven or r.signature.text in known]
    # A new rule can also displace a proven one that has its sid.
    sids = {rule.sid for rule in untested}
    chosen = [rule for rule in fresh.rules if rule.sid in sids]
    tested = _Tested(fresh, [], [])
    for rejection in fresh.checked(chosen, account).rejected:
        is_known = rejection.signature.text in known or rejection.cause == UNMET_REQUIREMENT
        (tested.skipped if is_known else tested.broken).append(rejection)
    return tested


def _with_fixed_settings(fresh: RuleSet, running: RuleSet) -> RuleSet:
    fixed = running.settings.without(*_RELOADED)
    if fresh.settings.without(*_RELOADED) != fixed:
        log.warning("settings other than variables and the files they name need a restart")
    kept = {
        name: content for name, content in running.files.items() if name in fixed.values.values()
    }
    settings = fixed.updated(fresh.settings.only(*_RELOADED).values)
    return replace(fresh, settings=settings, files={**fresh.files, **kept})
