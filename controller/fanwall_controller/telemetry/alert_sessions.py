"""Finds the session of an alert, which names only a flow's inside addresses and ports."""

import time
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from itertools import pairwise
from typing import Any

from fanwall.flows import Flow
from fanwall.packets.community_id import community_id
from fanwall.packets.parsing import VLAN_BITS, VLAN_MASK
from fanwall.packets.rewriting import reverse
from fanwall.policy import values
from fanwall.policy.model import Policy
from fanwall.policy.problems import Invalid
from fanwall_controller.sessions.keys import Key, ends_in, make_key
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.table import SessionTable
from fanwall_controller.telemetry.eve import ICMPS, PROTOCOL_NUMBERS

# An alert can arrive after its session has ended. Two generations of ended sessions are kept, each
# of at most this many keys and seconds.
_ENDED_KEYS, _ENDED_SECONDS = 50_000, 90


def flow_of(ends: Any, proto: Any) -> Flow | None:
    """The flow of an EVE record, or of its `before_nat` or `after_nat`."""
    with suppress(KeyError, TypeError, ValueError, AttributeError, OverflowError, Invalid):
        source, destination = ip_address(ends["src_ip"]), ip_address(ends["dest_ip"])
        ports = int(ends.get("src_port", 0)), int(ends.get("dest_port", 0))
        protocol = PROTOCOL_NUMBERS.get(proto) or values.protocol(proto)
        if source.version == destination.version and not (ports[0] | ports[1]) >> 16:
            return Flow(source.version, protocol, int(source), int(destination), *ports)
    return None


def is_monitored(session: Session | None, policy: Policy) -> bool:
    if session is None:  # a policy that only monitors drops nothing
        return {rule.action.monitors for rule in policy.rules if rule.action.inspects} == {True}
    return session.rule.action.monitors if session.home_bucket is None else session.monitored


def as_monitored(record: dict[str, Any]) -> dict[str, Any]:
    """Corrects a "blocked" alert on a monitored session, of which Suricata dropped only a copy."""
    changes = {
        "alert": record["alert"] | {"action": "allowed"},
        "fanwall": record.get("fanwall", {}) | {"would_drop": True},
    }
    if "verdict" in record:
        changes["verdict"] = {"action": "alert"}
    return record | changes


class AlertSessions:
    """With NAT at one end at most, the inside flow is one of a session's keys in the table.

    So only the others need an index, by Community ID: those with NAT at both ends, and ICMP, whose
    echo id is in the key and not in the alert.
    """

    def __init__(self, table: SessionTable) -> None:
        self._table = table
        self._by_id: dict[str, Session] = {}
        self._ended: dict[Key | str, Session] = {}
        self._ended_earlier: dict[Key | str, Session] = {}
        self._ages_at = time.monotonic() + _ENDED_SECONDS

    def on_inspected(self, session: Session) -> None:
        if _needs_index(session):
            self._by_id[community_id(session.client.inside)] = session

    def on_end(self, session: Session, _cause: str) -> None:
        ended = self._ended
        if self._by_id and _needs_index(session):
            ended[name := community_id(session.client.inside)] = session
            if self._by_id.get(name) is session:
                del self._by_id[name]
        elif session.home_bucket is not None or session.handed_over:
            ended[session.client_key] = ended[session.server_key] = session
        if len(ended) >= _ENDED_KEYS or time.monotonic() > self._ages_at:
            self._ended, self._ended_earlier = {}, ended
            self._ages_at = time.monotonic() + _ENDED_SECONDS

    def find(self, alert: dict[str, Any], policy: Policy) -> Session | None:
        """An open session comes before an ended one. A tunnel's stands for the flows inside it."""
        name = str(alert.get("community_id"))
        if session := self._by_id.get(name):
            return session
        for ends in (alert, alert.get("tunnel")):
            if isinstance(ends, dict) and (flow := flow_of(ends, ends.get("proto"))):
                keys, ways = list(_keys(flow, alert.get("vlan"), policy)), (flow, reverse(flow))
                for find in (self._table.find, self._ended.get, self._ended_earlier.get):
                    for session in filter(None, map(find, keys)):
                        if session.client.inside in ways:
                            return session
        return self._ended.get(name) or self._ended_earlier.get(name)


def _needs_index(session: Session) -> bool:
    client_key, server_key = session.client_key, session.server_key
    if client_key[1] in ICMPS:
        return True
    arrives, leaves = ends_in(client_key, server_key)
    return (arrives[3] != leaves[3] or arrives[5] != leaves[5]) and (
        arrives[2] != leaves[2] or arrives[4] != leaves[4]
    )


def _keys(flow: Flow, tags: Any, policy: Policy) -> Iterator[Key]:
    """The keys that either direction of the flow can have. Only those on a wire have VLAN ids."""
    vlans = [0]
    if isinstance(tags, list) and all(isinstance(tag, int) for tag in tags):
        ids = [tag & VLAN_MASK for tag in tags[:3]]  # one of them may be the agent's own
        vlans = [*(outer | inner << VLAN_BITS for outer, inner in pairwise(ids)), *ids, 0]
    zones = [bytes([zone.id]) for zone in policy.zones.values()]
    for vlan in vlans:
        for way in (flow, reverse(flow)):
            rest = make_key(0, vlan, way)[1:]
            yield from (zone + rest for zone in zones)
