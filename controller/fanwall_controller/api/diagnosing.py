"""`fanwall why`: what the policy says of a connection, and what became of its recent attempts."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fanwall.clock import steady
from fanwall.flows import TCP, Flow, ip
from fanwall.packets.community_id import community_id
from fanwall.policy import values
from fanwall.policy.decision import inside_flow
from fanwall.policy.explain import Explanation, explain, find_ingress, parse_flow
from fanwall.policy.model import Action
from fanwall.policy.own_stack import STACK, is_ping
from fanwall.text import counted, span
from fanwall_controller.api.listing import describe_ending, refresh, select
from fanwall_controller.api.server import Operations
from fanwall_controller.sessions.session import OPENING, Session
from fanwall_controller.sessions.uplinks import pinned_hop
from fanwall_controller.telemetry.alert_view import is_blocked, would_drop
from fanwall_controller.telemetry.describing import describe
from fanwall_controller.telemetry.drops import MEANINGS, SERVER_MEANINGS, zone_drops
from fanwall_controller.telemetry.eve import Ending
from fanwall_controller.telemetry.profile_alerts import REFUSED, profile_name, refused

_SHOWN = 5
_ENDINGS = {
    "policy": "a commit or a schedule ended it",
    "blocked": "an address of it was blocked",
    "killed": "it was ended with `fanwall sessions --kill`",
    "no_route": "its route was withdrawn or removed",
    "idle": "it timed out, idle",
    "reclaimed": "a flood left too little room, and its client had shown no sign of being real",
    "refused_by_switch": "the switch had no room for it",
}
# Drops of first packets that are counted only by zone, so their addresses are unknown.
_LOST_BY_ZONE = ("punt_rate", "source_limit", "overload")
_WATCH_SECONDS = 0.25


class Finding(NamedTuple):
    text: str
    cause: str | None = None  # a drop reason; set only on evidence, never on a guess


class _Try(NamedTuple):
    session: Session
    ending: Ending | None = None


class Diagnosing(Operations):
    async def why(
        self, protocol: str, source: str, destination: str, place: str | None = None
    ) -> dict[str, Any]:
        controller, flow = self._daemon.controller, parse_flow(protocol, source, destination)
        any_port = values.endpoint(source)[2] is None

        def is_a_try(other: Flow) -> bool:
            return flow == (other._replace(source_port=flow.source_port) if any_port else other)

        def test(session: Session, _: str | None) -> bool:
            return session.client.arrives.source == flow.source and is_a_try(session.client.arrives)

        explanation = self._explain(flow, place)
        open_now = (await select(controller, [test]))[-_SHOWN:]
        await refresh(controller, open_now)
        tries = [_Try(e.session, e) for e in self._journal.endings if test(e.session, None)]
        tries += [_Try(session) for session in open_now if not session.ended]
        tries = sorted(tries, key=lambda each: each.session.began)[-_SHOWN:]

        findings: list[Finding] = []
        if tries and (session := tries[-1].session).is_expected:
            text = "Its last try was a data connection that FTP or TFTP had announced"
            findings.append(Finding(f"{text}, and so rule {session.rule.name} permitted it."))
        if explanation.action.permits:
            since = tries[-1].session.began if tries else 0
            refusals = [
                denial
                for denial in self._journal.denials
                if denial.reason != "policy" and denial.time > since and is_a_try(denial.arrives)
            ]
            findings += await self._obstacles(explanation, tries[-1] if tries else None)
            for denial in refusals[-1:]:
                text = f"A try was refused {span(steady() - denial.time)} ago"
                findings.append(Finding(f"{text}: {MEANINGS[denial.reason]}.", denial.reason))
            if tries:
                findings += self._history(tries, explained=bool(_causes(findings)))
            findings += self._flood(explanation)
            if not _causes(findings):
                findings += await self._zone_losses(explanation.ingress.zone.name)
            if not findings and _opens_session(explanation):
                text = (
                    "No try has opened a session lately. If one was made, it did not get this far:"
                    " see the client's route, and the drops in `fanwall status`."
                )
                findings.append(Finding(text))
        return explanation.as_json() | {
            "explanation": list(explanation.as_lines()),
            "findings": [finding.text for finding in findings],
            "causes": _causes(findings),
            "sessions": [
                describe_ending(ending) if ending else describe(session, controller)
                for session, ending in tries
            ],
        }

    def _explain(self, flow: Flow, place: str | None) -> Explanation:
        """Explains the verdict, by the routes and blocks in force, whatever the files say now."""
        controller = self._daemon.controller
        policy, blocks = controller.context.policy, controller.blocks
        ingress = find_ingress(policy, place, flow)
        found = explain(policy, ingress, flow, time.time(), reads_lists=False)
        for view in (flow, inside_flow(flow, found.path)):
            if (address := blocks.stops(view)) is not None:
                detail = f"{ip(flow.version, address)} is blocked; see `fanwall block list --all`"
                return replace(
                    found, action=Action.DENY, rule=None, reason="block_list", detail=detail
                )
        return found

    async def _obstacles(self, explanation: Explanation, last: _Try | None) -> list[Finding]:
        """Present faults on the connection's path: dead servers, bad ports and silent next hops."""
        controller, policy = self._daemon.controller, self._daemon.policy
        ingress, path = explanation.ingress, explanation.path
        ends = [ingress, path.egress]
        if last and not last.ending:  # it may have another uplink than a new one would get
            ends += last.session.ingress, last.session.egress
        ports = {each.port for each in ends if each and each is not STACK}
        findings: list[Finding] = []
        if path.local or ingress is STACK:
            problems = self._daemon.problems()
            findings += (Finding(p["message"]) for p in problems if p["kind"] == "stack")
        if explanation.action is Action.INSPECT:
            if not any(server["live"] for server in controller.servers.status().values()):
                fate = policy.on_failure
                text = f"No inspection server is live, and the policy's on_failure is {fate}."
                findings.append(Finding(text, "no_server" if fate == "drop" else None))
                ports |= {server.port for server in policy.servers}
            elif last:
                home = last.ending.home if last.ending else controller.servers.home_of(last.session)
                ports |= {server.port for server in policy.servers if server.name == home}
        for problem in await controller.ports.problems(ports):
            findings.append(Finding(f"On its way, {problem}.", "port"))
        if not ingress.wire_to:
            findings += self._next_hops(explanation, last)
        return findings

    def _next_hops(self, explanation: Explanation, last: _Try | None) -> Iterator[Finding]:
        """Faults of the routers on the way there and back, as the last try has pinned them."""
        controller, flow, path = self._daemon.controller, explanation.flow, explanation.path
        table = controller.context.policy.routing_table
        for reply, address in ((False, path.destination), (True, flow.source)):
            hop = path.route.hop if path.route and path.route.gateway and not reply else None
            if last and not last.ending:
                hop = pinned_hop(controller.context, last.session, reply) or hop
                by_it = [each for each in table.standing(flow.version, address) if each.hop == hop]
                if by_it and all(map(table.fault, by_it)):
                    name = by_it[0].interface.name
                    text = f"Its session keeps to {name}, whose route is withdrawn"
                    yield Finding(f"{text}; see `fanwall routes`.", "route_withdrawn")
            if silent := controller.neighbours.silent_hop(flow.version, address, hop):
                asked = "ARP" if flow.version == 4 else "ND"
                text = f"The next hop {ip(flow.version, silent)} does not answer {asked}."
                yield Finding(text, "neighbour_silent")

    def _history(self, tries: Sequence[_Try], *, explained: bool) -> Iterator[Finding]:
        """What became of the last attempt. Guesses from counters only if no cause is known."""
        session, ending = tries[-1]
        yield Finding(
            f"The last try that got a session began {span(steady() - session.began)} ago."
        )
        drops = list(self._server_drops(tries))
        if not explained and not _causes(drops):
            yield Finding(_fate(session))
        yield from drops
        if ending and ending.cause in _ENDINGS:
            yield Finding(f"Its session is over: {_ENDINGS[ending.cause]}.")

    def _server_drops(self, tries: Sequence[_Try]) -> Iterator[Finding]:
        session = tries[-1].session
        reports = self._daemon.controller.servers.reports
        report = reports.of(session.slot, session.epoch)
        alerted = self._dropping_alerts(session)
        # An alert names a flow, and an earlier try may have had the same ports.
        reused = any(other.session.client == session.client for other in tries[:-1])
        # Where a profile lets signatures pass, an alert is no evidence of a drop.
        is_unsure = reused or (session.rule.profile and not session.monitored)
        sids = report.signatures or ([] if is_unsure else list(alerted))
        if session.monitored:
            lead = "It is only monitored, so it was allowed. Suricata would have dropped"
        else:
            lead = "Suricata dropped"
        for sid in sids[:_SHOWN]:
            name = alerted.get(sid, "a rule whose alert is suppressed, or has not come yet")
            cause = None if session.monitored else "signature"
            yield Finding(f"{lead} its packets: {name} (sid {sid}).", cause)
        explained = {"signature", "blocked_earlier"} if sids else set()
        if refusal := reports.names.refusal(session.slot, session.epoch):
            explained |= {refusal.cause, "blocked_earlier"}
            profile = profile_name(self._daemon.policy, refusal.profile) or refusal.profile
            if session.monitored:
                yield Finding(f"Profile {profile} would have refused {refused(refusal)}.")
            else:
                yield Finding(f"Profile {profile} refused {refused(refusal)}.", refusal.cause)
        for cause, packets in report.drops.items():
            if not session.monitored and cause not in explained:
                amount = counted(packets, "packet") if packets else "the session"
                yield Finding(f"Its server dropped {amount}: {SERVER_MEANINGS[cause]}.", cause)
        if report.reset and not session.monitored:
            failed = "fanwall could not carry the connection on, and reset both ends."
            yield Finding("Both ends were reset." if refusal else failed)
        elif report.stay == "blocked" and not session.monitored:
            yield Finding("The session is blocked, so all that follows is dropped too.")

    def _dropping_alerts(self, session: Session) -> dict[int, str]:
        """The messages of the drop rules that alerted on this session, by signature id."""
        mark = community_id(session.client.inside).encode()
        records = (json.loads(line) for line in self._journal.alerts if mark in line)
        dropping = (r["alert"] for r in records if is_blocked(r) or would_drop(r))
        alerts = (alert for alert in dropping if alert.get("category") != REFUSED)
        return {alert.get("signature_id"): alert.get("signature") for alert in alerts}

    def _flood(self, explanation: Explanation) -> Iterator[Finding]:
        guard, zone = self._daemon.controller.guard, explanation.ingress.zone
        if flood := guard.covering(zone, explanation.flow, is_local=explanation.path.local):
            yield Finding(f"Its first packet meets {flood['message']}.")
            if flood["state"] == "challenging":
                yield Finding(
                    "A client proves it by answering a wrong SYN-ACK with an RST. It cannot connect"
                    " if a firewall on its way drops either."
                )

    async def _zone_losses(self, zone: str) -> list[Finding]:
        """Watches the zone's drop counters briefly, since only a growing count is evidence."""

        async def counts() -> Counter[str]:
            zones = (await self._daemon.controller.status())["zones"]
            return zone_drops(zones[zone]) if zone in zones else Counter()

        before = await counts()
        await asyncio.sleep(_WATCH_SECONDS)
        grown = await counts() - before
        text = f"Zone {zone} is losing first packets now, perhaps this connection's too"
        return [Finding(f"{text}: {MEANINGS[c]}.", c) for c in _LOST_BY_ZONE if grown[c]]


def _causes(findings: Sequence[Finding]) -> list[str]:
    return list(dict.fromkeys(finding.cause for finding in findings if finding.cause))


def _opens_session(explanation: Explanation) -> bool:
    rule = explanation.rule
    if rule is None or rule.stateless:
        return False
    is_conversation = rule.id and rule.selector.to_self and not is_ping(explanation.flow)
    return not explanation.path.local or bool(is_conversation)


def _fate(session: Session) -> str:
    """What the session's counters suggest. They count the packets that left the firewall."""
    traffic, protocol = session.traffic, session.client.arrives.protocol
    if not traffic.packets:
        return "No packet of it has left the switch."
    if not traffic.reply_packets:
        return "The firewall passed it, and the server did not answer, unless by an ICMP error."
    if protocol == TCP and session.state is OPENING:
        return (
            "The firewall passed it and the server answered, but the handshake did not"
            " finish. Probably nothing listens on that port."
        )
    return "The firewall passed it in both directions."
