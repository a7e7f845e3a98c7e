"""What profiles add to a replay's alerts, which the servers' own logs know nothing of."""

import json
from typing import Any

from fanwall.policy import values
from fanwall.policy.profiles import Profile
from fanwall_controller.telemetry.alert_sessions import as_monitored
from fanwall_controller.telemetry.alert_view import is_blocked
from fanwall_controller.telemetry.profile_alerts import REFUSED
from fanwall_lab.firewall import Firewall


class Profiles:
    def __init__(self, firewall: Firewall) -> None:
        """To be made while the firewall still runs."""
        self._by_name = firewall.settings.policy.profiles
        sessions = firewall.call("sessions") if self._by_name else ()
        self._names = {each["community_id"]: each.get("profile") for each in sessions}
        alerts = firewall.call("alerts") if self._by_name else ()
        self.refusals = sorted(_line(each) for each in alerts if _is_refusal(each))

    def with_real_action(self, line: bytes) -> bytes:
        """One of Suricata's alerts, with the action that its session's profile made of it."""
        record = json.loads(line.decode(errors="replace")) if self._by_name else {}
        profile = self._by_name.get(self._names.get(record.get("community_id")) or "")
        if not profile or _is_refusal(record):
            return line
        if not _drops(profile, record):
            record = as_monitored(record) if is_blocked(record) else record
        else:
            record["alert"]["action"] = "blocked"
        return _line(record)


def _is_refusal(record: dict[str, Any]) -> bool:
    return bool(record.get("alert", {}).get("category") == REFUSED)


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def _drops(profile: Profile, record: dict[str, Any]) -> bool:
    ends = [values.address(record[end]) for end in ("src_ip", "dest_ip")]
    sid, severity = record["alert"]["signature_id"], record["alert"]["severity"]
    return profile.drops(sid, severity, ends, as_written=is_blocked(record))
