"""Alerts on sessions that have a profile, whose agent has the last word and not Suricata."""

import json
from typing import Any

from fanwall.headers import ENUMS
from fanwall.policy.model import Policy
from fanwall_controller.inspection.names import Name, Refusal
from fanwall_controller.sessions.session import Session
from fanwall_controller.telemetry.alert_sessions import as_monitored
from fanwall_controller.telemetry.alert_view import is_blocked
from fanwall_controller.telemetry.describing import escaped
from fanwall_controller.telemetry.eve import alert_start

REFUSED = "Refused by a profile"  # the category of a refusal's alert
_FIRST_SID = 4_270_000_000  # a refusal's sid is this plus the number of its cause


def profile_name(policy: Policy, number: int) -> str | None:
    return next((each.name for each in policy.profiles.values() if each.id == number), None)


def refused(refusal: Refusal) -> str:
    """What a profile refused, in words that are safe to show."""
    application, domain = refusal.name
    return str(refusal._replace(name=Name(application, domain and escaped(domain))))


def refusal_alert(refusal: Refusal, session: Session | None, policy: Policy) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(alert_start(session) + "}")
    if refusal.name.application:
        record["app_proto"] = refusal.name.application
    profile = profile_name(policy, refusal.profile) or refusal.profile
    record["alert"] = {
        "action": "blocked",
        "gid": 1,
        "signature_id": _FIRST_SID + ENUMS["cause_t"].get(refusal.cause.upper(), 0),
        "rev": 1,
        "signature": f"profile {profile} refuses {refused(refusal)}",
        "category": REFUSED,
        "severity": 3,
    }
    return record


def under_profile(record: dict[str, Any], session: Session) -> dict[str, Any]:
    """One of Suricata's alerts, with the action that the session's profile made of it."""
    profile, alert = session.rule.profile, record["alert"]
    sid, severity = alert.get("signature_id"), alert.get("severity")
    if not (profile and isinstance(sid, int) and isinstance(severity, int)):
        return record
    record.pop("vlan", None)  # the agent may have shown Suricata a tag of its own
    if session.vlan:
        record["vlan"] = session.vlans
    flow, as_written = session.client.inside, is_blocked(record)
    ends = [(flow.version, flow.source), (flow.version, flow.destination)]
    if profile.drops(sid, severity, ends, as_written=as_written) == as_written:
        return record
    if as_written:
        return as_monitored(record)
    verdict = {"verdict": {"action": "drop"}} if "verdict" in record else {}
    return record | {"alert": alert | {"action": "blocked"}} | verdict
