"""Corrects alerts on monitored sessions: Suricata says "blocked", but it dropped only a copy."""

from collections import deque
from typing import Any

from fanwall.packets.community_id import community_id
from fanwall.policy.model import Policy
from fanwall_controller.sessions.session import Session

_KEPT_ENDED = 100_000  # an alert can arrive after its session has ended


def as_monitored(record: dict[str, Any]) -> dict[str, Any]:
    """Rewrites a "blocked" alert to say that the packet was allowed, and would have dropped."""
    changes = {"alert": record["alert"] | {"action": "allowed"}, "fanwall": {"would_drop": True}}
    if "verdict" in record:
        changes["verdict"] = {"action": "alert"}
    return record | changes


class MonitoredSessions:
    """Indexes monitored sessions by Community ID, an alert's only reference to its session."""

    def __init__(self) -> None:
        self._by_id: dict[str, Session] = {}
        self._open: dict[Session, str] = {}
        self._ended: deque[tuple[Session, str]] = deque()

    def on_inspected(self, session: Session) -> None:
        if session.monitored:
            key = self._open[session] = community_id(session.client.inside)
            self._by_id[key] = session
        elif self._by_id:
            self._by_id.pop(community_id(session.client.inside), None)

    def on_end(self, session: Session, _cause: str) -> None:
        if key := self._open.pop(session, None):
            self._ended.append((session, key))
        if len(self._ended) > _KEPT_ENDED:
            oldest, key = self._ended.popleft()
            if self._by_id.get(key) is oldest:
                del self._by_id[key]

    def raised(self, record: dict[str, Any], policy: Policy) -> bool:
        """Whether the alert is on monitored traffic."""
        if str(record.get("community_id")) in self._by_id:
            return True
        # A flow inside a tunnel has no session, but a policy that only monitors drops nothing.
        return {rule.action.monitors for rule in policy.rules if rule.action.inspects} == {True}
