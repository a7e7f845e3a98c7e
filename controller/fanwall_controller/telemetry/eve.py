"""Sessions and denials as EVE records. They carry the inside addresses, as Suricata's do."""

import time
from functools import lru_cache
from typing import Any, NamedTuple

from fanwall.clock import unix_time
from fanwall.flows import ICMP, ICMP6, TCP, UDP, WITH_PORTS, Flow
from fanwall.packets.community_id import community_id
from fanwall.policy.model import Interface
from fanwall_controller.sessions.session import Session, State
from fanwall_controller.telemetry.describing import address_text

_PROTOCOLS = {ICMP: "ICMP", TCP: "TCP", UDP: "UDP", 47: "GRE", 50: "ESP", ICMP6: "IPv6-ICMP"}
_STATES = {State.OPENING: "new", State.ESTABLISHED: "established", State.CLOSING: "closed"}
TIMEOUTS = ("idle", "closed", "half_open")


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


@lru_cache(maxsize=1024)
def _to_the_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def timestamp(moment: float) -> str:
    seconds, microseconds = divmod(round(moment * 1e6), 1_000_000)
    return f"{_to_the_second(seconds)}.{microseconds:06}+0000"


def _ends(flow: Flow) -> dict[str, Any]:
    version, protocol, source, destination, source_port, destination_port = flow
    ends: dict[str, Any] = {
        "src_ip": address_text(version, source),
        "dest_ip": address_text(version, destination),
    }
    if protocol in WITH_PORTS:
        ends["src_port"], ends["dest_port"] = source_port, destination_port
    return ends


def _record(kind: str, moment: float, interface: Interface, flow: Flow) -> dict[str, Any]:
    record = {
        "timestamp": timestamp(unix_time(moment)),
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
    if session.vlans:
        record["vlan"] = session.vlans
    packets, octets, reply_packets, reply_octets = session.traffic
    record["flow"] = {
        "pkts_toserver": packets,
        "pkts_toclient": reply_packets,
        "bytes_toserver": octets,
        "bytes_toclient": reply_octets,
        "start": timestamp(unix_time(session.began)),
        "end": record["timestamp"],
        "age": int(ending.time - session.began),
        "state": _STATES[session.state],
        "reason": "timeout" if ending.cause in TIMEOUTS else "forced",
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
