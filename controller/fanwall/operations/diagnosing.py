"""Why a connection fails: what the policy in force says of it, and what became of its tries."""

import asyncio
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fanwall.daemon import Daemon
from fanwall.observing.drops import MEANINGS
from fanwall.observing.journal import Journal
from fanwall.observing.text import span
from fanwall.operations.listing import describe_ending, refresh, select
from fanwall.policy import values
from fanwall.policy.explain import Explanation, explain, find_ingress, parse_flow
from fanwall.policy.model import TCP, UDP, Action, Flow, ip
from fanwall.sessions.describing import describe
from fanwall.sessions.session import Session

_SHOWN = 5
_ENDINGS = {
    "policy": "a commit or a schedule ended it",
    "blocked": "an address of it was blocked",
    "killed": "it was ended with `fanwall sessions --kill`",
    "idle": "it timed out, idle",
    "refused_by_switch": "the switch had no room for it",
}


class Diagnosing:
    def __init__(self, daemon: Daemon, journal: Journal) -> None:
        self._daemon = daemon
        self._journal = journal

    async def why(
        self, protocol: str, source: str, destination: str, place: str | None = None
    ) -> dict[str, Any]:
        controller, flow = self._daemon.controller, parse_flow(protocol, source, destination)
        any_port = values.endpoint(source)[2] is None

        def is_a_try(other: Flow) -> bool:
            return flow == (other._replace(source_port=flow.source_port) if any_port else other)

        def test(session: Session, _: str | None) -> bool:
            return session.client.arrives.source == flow.source and is_a_try(session.client.arrives)

        explanation = await self._explain(flow, place)
        open_now = (await select(controller, [test]))[-_SHOWN:]
        await refresh(controller, open_now)
        endings = [ending for ending in self._journal.endings if test(ending.session, None)]
        sessions = [describe_ending(ending) for ending in endings[-_SHOWN:]]
        sessions += [describe(session, controller) for session in open_now]
        sessions = sessions[-_SHOWN:]

        findings: list[str] = []
        if explanation.action.permits:
            findings += self._lack_of_servers(explanation.action)
            limited = [d for d in self._journal.denials if d.reason != "policy"]
            for denial in [denial for denial in limited if is_a_try(denial.arrives)][-1:]:
                ago = span(time.time() - denial.time)
                findings.append(f"A try was refused {ago} ago: {MEANINGS[denial.reason]}.")
            if sessions:
                findings.append(_when(sessions[-1]))
                findings += self._signatures(sessions[-1]) or _fate(sessions[-1])
            elif not findings and not explanation.path.local and not _is_stateless(explanation):
                findings.append(
                    "No try has opened a session lately. If one was made, it did not get this far:"
                    " see the client's route, and the drops in `fanwall status`."
                )
        return explanation.as_json() | {
            "explanation": list(explanation.as_lines()),
            "findings": findings,
            "sessions": sessions,
        }

    async def _explain(self, flow: Flow, place: str | None) -> Explanation:
        """By the blocks that are in force, whatever their files now say."""
        policy, blocks = self._daemon.policy, self._daemon.controller.blocks
        if policy.block_lists:
            policy = replace(policy, block_lists=())
        ingress = find_ingress(policy, place, flow)
        found = await asyncio.to_thread(explain, policy, ingress, flow, time.time())
        for address in (flow.source, flow.destination, found.path.destination):
            if blocks.cover(flow.version, address):
                detail = f"{ip(flow.version, address)} is blocked; see `fanwall block list --all`"
                return replace(
                    found, action=Action.DENY, rule=None, reason="block_list", detail=detail
                )
        return found

    def _lack_of_servers(self, action: Action) -> Iterator[str]:
        servers = self._daemon.controller.servers.status().values()
        if action is Action.INSPECT and not any(server["live"] for server in servers):
            fate = self._daemon.policy.on_failure
            yield f"No inspection server is live, and the policy's on_failure is {fate}."

    def _signatures(self, session: dict[str, Any]) -> list[str]:
        mark = session["community_id"].encode()
        alerts = [json.loads(line)["alert"] for line in self._journal.alerts if mark in line]
        dropping = {
            f"Suricata dropped its packets: {alert.get('signature')}"
            f" (sid {alert.get('signature_id')})."
            for alert in alerts
            if alert.get("action") == "blocked"
        }
        return sorted(dropping)[:_SHOWN]


def _is_stateless(explanation: Explanation) -> bool:
    return bool(explanation.rule and explanation.rule.stateless)


def _when(session: dict[str, Any]) -> str:
    now = time.time()
    ago = session["age"] + (now - session.get("ended_at", now))
    return f"The last try that got a session began {span(ago)} ago."


def _fate(session: dict[str, Any]) -> Iterator[str]:
    if not session["packets"]:
        yield (
            "No packet of it left."
            " The next hop may not answer ARP or ND; see the drops in `fanwall status`."
        )
    elif not session["reply_packets"]:
        yield "The firewall passed it, and nothing came back from the server."
    elif session["protocol"] == TCP and session["state"] == "opening":
        yield (
            "The firewall passed it and the server answered, but the handshake did not"
            " finish. Probably nothing listens on that port."
        )
    elif session["protocol"] == UDP:
        yield "The firewall passed it, and an answer or an ICMP error came back."
    else:
        yield "The firewall passed it in both directions."
    if cause := _ENDINGS.get(session.get("ended", "")):
        yield f"Its session is over: {cause}."
