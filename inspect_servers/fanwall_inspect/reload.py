"""Deciding whether new rules may replace those that a server is running."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from fanwall.errors import FanwallError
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


def reloaded_ruleset(
    running: RuleSet, skipped: Sequence[Rejection], sources: Sources, account: Account
) -> RuleSet:
    """Reads the sources again. Raises if Suricata rejects a rule that it was not skipping."""
    fresh = load_ruleset(sources, account)
    fixed = running.settings.without(*_RELOADED)
    if fresh.settings.without(*_RELOADED) != fixed:
        log.warning("settings other than variables and the files they name need a restart")
    kept = {
        name: content for name, content in running.files.items() if name in fixed.values.values()
    }
    settings = fixed.updated(fresh.settings.only(*_RELOADED).values)
    fresh = replace(fresh, settings=settings, files={**fresh.files, **kept})

    # A rule that loaded before loads again under the same settings, so test only the others.
    proven = {rule.text for rule in running.rules} if settings == running.settings else set()
    known = {rejection.signature.text for rejection in skipped}
    untested = [
        rule for rule in fresh.rules if rule.text not in proven and rule.signature.text not in known
    ]
    # A new rule can also displace a proven one that has its sid.
    sids = {rule.sid for rule in untested}
    untested = [rule for rule in fresh.rules if rule.sid in sids]
    checked = fresh.checked(untested, account)
    broken = [
        rejection
        for rejection in checked.rejected
        if rejection.signature.text not in known and rejection.cause != UNMET_REQUIREMENT
    ]
    if broken:
        others = f" (and {len(broken) - 1} more)" if len(broken) > 1 else ""
        raise FanwallError(f"{broken[0]}{others}")
    if all(rule.signature.text in known for rule in fresh.rules):
        raise FanwallError("the files hold no rule that Suricata accepts")
    return fresh
