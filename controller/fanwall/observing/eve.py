"""Sessions and denials as EVE records. They carry the inside addresses, as Suricata's do."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from fanwall.observing.community_id import community_id
from fanwall.policy.model import ICMP, ICMP6, TCP, UDP, Flow, Interface
from fanwall.sessions.describing import address_text
from fanwall.sessions.session import Session, State

_PROTOCOLS = {ICMP: "ICMP", TCP: "TCP", UDP: "UDP", 47: "GRE", 50: "ESP", ICMP6: "IPv6-ICMP"}
_STATES = {State.OPENING: "new", State.ESTABLISHED: "established", State.CLOSING: "closed"}
_TIMEOUTS = ("idle", "closed", "half_open")


class Ending(NamedTuple):
    session: Session
    cause: str
    time: float
    home: str | None


class Denial(NamedTuple):
    time: float
    interface: Interface
    arrives: Flow
    inside: Flow
    reason: str  # "policy", or the limit that it met
    action: str
    rule: str | None


def timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="microseconds")[:-3] + "00"


def _ends(flow: Flow) -> dict[str, Any]:
    ends: dict[str, Any] = {
        "src_ip": address_text(flow.version, flow.source),
        "dest_ip": address_text(flow.version, flow.destination),
    }
    if flow.protocol in (TCP, UDP):
        ends.update(src_port=flow.source_port, dest_port=flow.destination_port)
    return ends


def _record(kind: str, moment: float, interface: Interface, flow: Flow) -> dict[str, Any]:
    record = {
        "timestamp": timestamp(moment),
        "event_type": kind,
        "in_iface": interface.name,
        **_ends(flow),
        "proto": _PROTOCOLS.get(flow.protocol) or f"{flow.protocol:03}",
        "community_id": community_id(flow),
    }
    if flow.protocol in (ICMP, ICMP6):
        record["icmp_type"], record["icmp_code"] = divmod(flow.destination_port, 256)
    return record


def flow_record(ending: Ending) -> dict[str, Any]:
    session = ending.session
    arrives, inside, leaves = session.client
    record = _record("flow", ending.time, session.ingress, inside)
    if session.vlan:
        record["vlan"] = [session.vlan]
    record["flow"] = {
        "pkts_toserver": session.traffic.packets,
        "pkts_toclient": session.traffic.reply_packets,
        "bytes_toserver": session.traffic.bytes,
        "bytes_toclient": session.traffic.reply_bytes,
        "start": timestamp(session.began),
        "end": record["timestamp"],
        "age": int(ending.time - session.began),
        "state": _STATES[session.state],
        "reason": "timeout" if ending.cause in _TIMEOUTS else "forced",
    }
    record["fanwall"] = {
        "id": session.slot,
        "ended": ending.cause,
        "rule": session.rule.name,
        "action": session.rule.action,
        "from": session.ingress.zone.name,
        "to": session.egress.zone.name,
        "home": ending.home,
    }
    if arrives != leaves:
        record["fanwall"].update(before_nat=_ends(arrives), after_nat=_ends(leaves))
    return record


def drop_record(denial: Denial) -> dict[str, Any]:
    record = _record("drop", denial.time, denial.interface, denial.inside)
    record["drop"] = {"reason": denial.reason}
    record["fanwall"] = {
        "rule": denial.rule,
        "action": denial.action,
        "from": denial.interface.zone.name,
    }
    if denial.arrives != denial.inside:
        record["fanwall"]["before_nat"] = _ends(denial.arrives)
    return record
