"""Totals by application and by profile. There are none by domain, since strangers choose those."""

from collections import Counter, defaultdict
from typing import Any

from fanwall.applications import APPLICATIONS
from fanwall.policy.model import Policy
from fanwall_controller.telemetry.eve import Ending

_REFUSALS = ("application", "domain", "no_name", "no_profile")


class Usage:
    """A session counts when it ends, so that a scrape never walks the table."""

    def __init__(self) -> None:
        # Sessions and bytes, by application and profile.
        self._totals: dict[tuple[str | None, str], list[int]] = defaultdict(lambda: [0, 0])
        self.refusals: Counter[tuple[str, str]] = Counter()  # by profile and cause

    def count(self, ending: Ending) -> None:
        profile, traffic = ending.session.rule.profile, ending.session.traffic
        totals = self._totals[ending.name.application, profile.name if profile else ""]
        totals[0] += 1
        totals[1] += traffic.bytes + traffic.reply_bytes

    def status(self, policy: Policy) -> dict[str, Any]:
        """The profile "" stands for none."""
        applications = {name: Counter(sessions=0, bytes=0) for name in APPLICATIONS}
        profiles = {name: Counter(sessions=0, bytes=0) for name in ("", *policy.profiles)}
        for (application, profile), (sessions, octets) in self._totals.items():
            for totals in (applications.get(application or ""), profiles.get(profile)):
                if totals is not None:
                    totals.update(sessions=sessions, bytes=octets)
        return {
            "applications": applications,
            "profiles": {
                name: {**totals, "refusals": {why: self.refusals[name, why] for why in _REFUSALS}}
                for name, totals in profiles.items()
            },
        }
