"""What has happened lately: ended sessions, denials and alerts, in memory and in the log."""

import asyncio
import json
import logging
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from fanwall.clock import steady
from fanwall.flows import Flow, maker
from fanwall.headers import Kind
from fanwall.policy import Decision
from fanwall.policy.decision import inside_flow
from fanwall.policy.model import Action, Interface
from fanwall.text import printable
from fanwall_controller.config.store import Revision
from fanwall_controller.controller import Controller
from fanwall_controller.daemon import Daemon
from fanwall_controller.inspection.names import Refusal
from fanwall_controller.p4runtime.switch import Refused
from fanwall_controller.sessions.session import Record, Session
from fanwall_controller.sessions.table import ON_PEER
from fanwall_controller.telemetry.alert_gathering import AlertGathering
from fanwall_controller.telemetry.alert_sessions import AlertSessions, as_monitored, is_monitored
from fanwall_controller.telemetry.alert_view import is_blocked
from fanwall_controller.telemetry.describing import describe_names
from fanwall_controller.telemetry.eve import (
    NO_NAME,
    TIMEOUTS,
    Denial,
    Ending,
    drop_line,
    flood_line,
    flow_lines,
    revision_line,
    session_fields,
)
from fanwall_controller.telemetry.outputs import Log
from fanwall_controller.telemetry.profile_alerts import profile_name, refusal_alert, under_profile
from fanwall_controller.telemetry.usage import Usage

_logger = logging.getLogger(__name__)

KEPT = 10_000  # endings, denials and alerts that stay in memory: this many of each
_KEPT_ALERT_BYTES = 32 << 20
_REFUSALS_A_SECOND = 500  # that become alerts; a client can cause one with each DNS query
_FEWEST, _MOST = 256, 1024  # records that are logged at once
_make_ending = maker(Ending)
_COMPACT = json.JSONEncoder(separators=(",", ":"))


class Journal:
    def __init__(self, daemon: Daemon, log: Log | None, all_sessions: bool) -> None:
        """Without `all_sessions`, the log has only the sessions of rules that say `log: true`."""
        self.log = log
        self.endings: deque[Ending] = deque(maxlen=KEPT)
        self.denials: deque[Denial] = deque(maxlen=KEPT)
        self.alerts: deque[bytes] = deque()  # lines of JSON
        self.alert_total = 0
        self.usage = Usage()
        self.alert_counts: Counter[tuple[str, str]] = Counter()  # by server and action
        self.alert_arrived = asyncio.Event()  # set, then replaced, at each alert
        self.gathering = AlertGathering(
            self._on_alert, self._on_report, self._send_receipt, daemon.events
        )
        self._daemon = daemon
        self._all_sessions = all_sessions
        self._alert_bytes = 0
        self._refusal_second = self._refusals_left = 0
        self._unread: dict[Session, Ending] = {}  # their final counters are still to be read
        self._unlogged: deque[Ending] = deque()
        self._has_unlogged = asyncio.Event()
        daemon.on_start.append(self._watch)

    def log_revision(self, revision: Revision, remark: str = "") -> None:
        how = revision.cause + (f" by {revision.user}" if revision.user else "") + remark
        why = f": {printable(revision.comment)}" if revision.comment else ""
        _logger.info("revision %d is in force (%s)%s", revision.number, how, why)
        if self.log:
            self.log.add(revision_line(revision))

    def _watch(self, controller: Controller) -> None:
        self._controller = controller
        self._finish(list(self._unread))  # left unread when the last connection broke
        self._sessions = AlertSessions(controller.table)
        controller.table.on_inspected.append(self._sessions.on_inspected)
        controller.table.on_end += [self._on_end, self._sessions.on_end]
        controller.table.before_removal.append(self._read_final_counters)
        controller.first_packets.on_denied.append(self._on_denied)
        controller.guard.on_change.append(self._on_flood)
        controller.punts.on_alerts.append(self.gathering.on_part)
        controller.servers.reports.names.on_refusal = self._on_refusal

    def _on_end(self, session: Session, cause: str) -> None:
        if cause == ON_PEER:
            return
        home, name = None, NO_NAME
        if session.home_bucket is not None or session.handed_over:
            servers = self._controller.servers
            home, name = servers.home_of(session), servers.reports.name_of(session)
        ending = _make_ending((session, cause, steady(), home, name))
        if cause in TIMEOUTS or not session.installed:  # expiry has just read the final counters
            self._record(ending)
        else:
            self._unread[session] = ending

    async def _read_final_counters(self, sessions: Sequence[Record]) -> None:
        if not any(session in self._unread for session in sessions):
            return
        unread = list(self._unread)  # all of them, since one whole-table read may cover them
        whole = [s for s in unread if s.installed and self._unread[s].cause != "refused_by_switch"]
        with suppress(Refused):  # old counts in the log are no reason to hold up the removal
            await self._controller.table.counters.read_locked(whole)
        self._finish(unread)

    def _finish(self, sessions: Sequence[Session]) -> None:
        for session in sessions:
            self._record(self._unread.pop(session))

    def _record(self, ending: Ending) -> None:
        self.endings.append(ending)
        if ending.home or ending.name.application:
            self.usage.count(ending)
        if self.log and (self._all_sessions or ending.session.rule.log):
            if not self._unlogged:
                self._has_unlogged.set()
            self._unlogged.append(ending)

    async def keep_logging(self) -> None:
        """Logs ended sessions a few at a time, since a commit can end a million at once."""
        try:
            while await self._has_unlogged.wait():
                self._has_unlogged.clear()
                while self._unlogged:
                    # Batches grow with the queue, so that the log keeps up with a busy controller.
                    self._log_endings(min(max(len(self._unlogged) // 4, _FEWEST), _MOST))
                    await asyncio.sleep(0.002)
        finally:
            self._log_endings(len(self._unlogged))

    def _log_endings(self, most: int) -> None:
        endings = [self._unlogged.popleft() for _ in range(min(most, len(self._unlogged)))]
        if self.log:
            self.log.add(*flow_lines(endings))

    def _on_denied(self, interface: Interface, flow: Flow, decision: Decision, cause: str) -> None:
        name = decision.rule.name if decision.rule else None
        action = decision.action if cause == "policy" else Action.DENY
        inside = inside_flow(flow, decision.path)
        denial = Denial(steady(), interface, flow, inside, cause, action, name)
        self.denials.append(denial)
        if self.log:
            self.log.add(drop_line(denial))

    def _on_flood(self, flood: dict[str, Any]) -> None:
        if self.log:
            self.log.add(flood_line(flood))

    def _on_alert(self, server_id: int, alert: dict[str, Any]) -> None:
        alert.pop("fanwall", None)
        if session := self._sessions.find(alert, self._daemon.policy):
            name = self._controller.servers.reports.name_of(session)
            alert["fanwall"] = session_fields(session) | describe_names(session, name)
            alert = under_profile(alert, session)
        self._keep_alert(server_id, alert, session)

    def _on_refusal(self, server_id: int, refusal: Refusal) -> None:
        policy, table = self._daemon.policy, self._controller.table
        self.usage.refusals[profile_name(policy, refusal.profile) or "", refusal.cause] += 1
        if (second := int(steady())) != self._refusal_second:
            self._refusal_second, self._refusals_left = second, _REFUSALS_A_SECOND
        if not self._refusals_left:
            self._daemon.events["refusals_unlogged"] += 1
            return
        self._refusals_left -= 1
        place = refusal.slot, refusal.epoch
        session = table.at(*place) or table.lately_ended(*place)
        alert = refusal_alert(refusal, session, policy)
        if session:
            alert["fanwall"] = session_fields(session) | describe_names(session, refusal.name)
        self._keep_alert(server_id, alert, session)

    def _keep_alert(self, server_id: int, alert: dict[str, Any], session: Session | None) -> None:
        names = {server.id: server.name for server in self._daemon.policy.servers}
        server = names.get(server_id, str(server_id))
        if is_blocked(alert) and is_monitored(session, self._daemon.policy):
            alert = as_monitored(alert)
        self.alert_counts[server, "blocked" if is_blocked(alert) else "allowed"] += 1
        line = _COMPACT.encode(alert | {"host": server}).encode() + b"\n"
        if self.log:
            self.log.add(line)
        self.alerts.append(line)
        self.alert_total += 1
        self._alert_bytes += len(line)
        while len(self.alerts) > KEPT or self._alert_bytes > _KEPT_ALERT_BYTES:
            self._alert_bytes -= len(self.alerts.popleft())
        self.alert_arrived.set()
        self.alert_arrived = asyncio.Event()

    def alerts_after(self, number: int, most: int) -> tuple[int, list[bytes]]:
        """Kept alerts after the `number`th, preceded by the number of the last one returned."""
        forgotten = self.alert_total - len(self.alerts)
        start = max(number - forgotten, 0)
        lines = list(islice(self.alerts, start, start + most))
        return forgotten + start + len(lines), lines

    def _on_report(self, server_id: int, report: dict[str, Any]) -> None:
        self._controller.servers.on_report(server_id, report)

    def _send_receipt(self, server_id: int, body: bytes) -> None:
        self._controller.context.signal(Kind.RECEIPT, body, home=server_id)
