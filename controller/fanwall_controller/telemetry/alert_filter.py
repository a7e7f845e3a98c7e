"""The filters of `fanwall alerts`."""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, Literal

from fanwall.policy.model import Policy
from fanwall_controller.sessions.selecting import CommonFilter, read_community_id
from fanwall_controller.sessions.session import Views
from fanwall_controller.telemetry.alert_sessions import flow_of
from fanwall_controller.telemetry.alert_view import is_blocked, session_of, would_drop

AlertTest = Callable[[dict[str, Any]], bool]


class AlertFilter(CommonFilter):
    sid: int | None = None
    signature: str | None = None  # a part of its message, in either case
    severity: int | None = None  # or more severe; 1 is the most severe
    action: Literal["blocked", "allowed", "would-drop"] | None = None
    since: float | None = None  # Unix time

    def tests(self, policy: Policy) -> Iterator[AlertTest]:
        self.check_names(policy)
        if self.sid is not None:
            yield lambda record: record["alert"].get("signature_id") == self.sid
        if self.signature is not None:
            part = self.signature.casefold()
            yield lambda record: part in str(record["alert"].get("signature", "")).casefold()
        if self.severity is not None:
            severities = range(self.severity + 1)
            yield lambda record: record["alert"].get("severity") in severities
        if self.action == "would-drop":
            yield would_drop
        elif self.action:
            yield lambda record: is_blocked(record) == (self.action == "blocked")
        if self.server is not None:
            yield lambda record: record["host"] == self.server
        if self.rule is not None:
            yield lambda record: session_of(record).get("rule") == self.rule
        if self.profile is not None:
            yield lambda record: session_of(record).get("profile") == self.profile
        if self.zone is not None:
            yield lambda record: self.zone in map(session_of(record).get, ("from", "to"))
        if self.community_id is not None:
            wanted = read_community_id(self.community_id)
            yield lambda record: record.get("community_id") == wanted
        if (since := self.since) is not None:
            yield lambda record: _time(record) >= since
        if of_flows := list(self.flow_tests()):
            yield lambda record: bool((v := _views(record)) and all(t(v) for t in of_flows))


def _time(record: dict[str, Any]) -> float:
    try:
        return datetime.fromisoformat(record["timestamp"]).timestamp()
    except (KeyError, TypeError, ValueError):
        return 0


def _views(record: dict[str, Any]) -> Views | None:
    proto, session = record.get("proto"), session_of(record)
    if not (inside := flow_of(record, proto)):
        return None
    arrives, leaves = (flow_of(session.get(key), proto) for key in ("before_nat", "after_nat"))
    return Views(arrives or inside, inside, leaves or inside)
