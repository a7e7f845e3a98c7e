"""Sessions, denials and commits as EVE records. They carry the inside addresses, as Suricata's do.

Each line is formatted directly, in half the time that building and serialising a dict takes. Any
text that comes from the policy goes through _quoted().
"""

import json
import time
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic_core import to_json

from fanwall.clock import unix_time
from fanwall.flows import ICMP, ICMP6, TCP, UDP, WITH_PORTS, Fields, Flow
from fanwall.packets.community_id import community_id
from fanwall.policy.model import Interface
from fanwall_controller.config.store import Revision
from fanwall_controller.inspection.names import Name
from fanwall_controller.sessions.keys import ends_in, vlan_in
from fanwall_controller.sessions.session import Session, State
from fanwall_controller.telemetry.describing import address_text, escaped

_NAMES = {ICMP: "ICMP", TCP: "TCP", UDP: "UDP", 47: "GRE", 50: "ESP", ICMP6: "IPv6-ICMP"}
_PROTOCOLS = [_NAMES.get(number, f"{number:03}") for number in range(256)]
PROTOCOL_NUMBERS = {name: number for number, name in enumerate(_PROTOCOLS)}
ICMPS = (ICMP, ICMP6)
_STATES = {State.OPENING: "new", State.ESTABLISHED: "established", State.CLOSING: "closed"}
TIMEOUTS = ("idle", "closed", "half_open")


NO_NAME = Name()


class Ending(NamedTuple):
    session: Session
    cause: str
    time: float
    home: str | None
    name: Name = NO_NAME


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


def _timestamp(moment: float) -> str:
    seconds, microseconds = divmod(round(moment * 1e6), 1_000_000)
    return f"{_to_the_second(seconds)}.{microseconds:06}+0000"


@lru_cache(maxsize=16384)
def _quoted(name: str | None) -> str:
    return to_json(name).decode()


def _ends(flow: Fields) -> str:
    version, protocol, source, destination, source_port, destination_port = flow
    sender, receiver = address_text(version, source), address_text(version, destination)
    if protocol in WITH_PORTS:
        return (
            f'"src_ip":"{sender}","dest_ip":"{receiver}",'
            f'"src_port":{source_port},"dest_port":{destination_port}'
        )
    return f'"src_ip":"{sender}","dest_ip":"{receiver}"'


def _start(kind: str, stamp: str, interface: Interface, flow: Fields, ends: str) -> str:
    """The fields that every record begins with."""
    protocol = flow[1]
    start = (
        f'{{"timestamp":"{stamp}","event_type":"{kind}","in_iface":{_quoted(interface.name)},'
        f'{ends},"proto":"{_PROTOCOLS[protocol]}","community_id":"{community_id(flow)}"'
    )
    if protocol in ICMPS:
        icmp_type, code = divmod(flow[5], 256)
        return f'{start},"icmp_type":{icmp_type},"icmp_code":{code}'
    return start


def flow_lines(endings: Iterable[Ending]) -> list[bytes]:
    lines, clock_step = [], unix_time(0)
    for session, cause, moment, home, (application, domain) in endings:
        arrives, leaves = ends_in(session.client_key, session.server_key)
        version, protocol, source, destination, source_port, destination_port = inside = arrives
        before = ends = _ends(arrives)
        if destination != leaves[3] or destination_port != leaves[5]:
            inside = version, protocol, source, leaves[3], source_port, leaves[5]
            ends = _ends(inside)
        nat = ""
        if arrives != leaves:
            nat = f',"before_nat":{{{before}}},"after_nat":{{{_ends(leaves)}}}'
        vlan = ""
        if vlan_in(session.client_key):
            vlan = f',"vlan":{to_json(session.vlans).decode()}'
        stamp, began, rule = _timestamp(moment + clock_step), session.began, session.rule
        names = f',"application":"{application}"' if application else ""
        if domain:
            names += f',"domain":"{escaped(domain)}"'
        if rule.profile:
            names += f',"profile":{_quoted(rule.profile.name)}'
        packets, octets, reply_packets, reply_octets = session.traffic
        line = (
            f'{_start("flow", stamp, session.ingress, inside, ends)}{vlan},"flow":{{'
            f'"pkts_toserver":{packets},"pkts_toclient":{reply_packets},'
            f'"bytes_toserver":{octets},"bytes_toclient":{reply_octets},'
            f'"start":"{_timestamp(began + clock_step)}","end":"{stamp}",'
            f'"age":{int(moment - began)},"state":"{_STATES[session.state]}",'
            f'"reason":"{"timeout" if cause in TIMEOUTS else "forced"}"}},'
            f'"fanwall":{{"id":{session.slot},"ended":"{cause}","rule":{_quoted(rule.name)},'
            f'"action":{_quoted(rule.action)},"from":{_quoted(session.ingress.zone.name)},'
            f'"to":{_quoted(session.egress.zone.name)},"home":{_quoted(home)}{names}{nat}}}}}\n'
        )
        lines.append(line.encode())
    return lines


def alert_start(session: Session | None) -> str:
    """The first fields of an alert that the controller raises now."""
    stamp = _timestamp(time.time())
    if session is None:
        return f'{{"timestamp":"{stamp}","event_type":"alert"'
    inside = session.client.inside
    return _start("alert", stamp, session.ingress, inside, _ends(inside))


def session_fields(session: Session) -> dict[str, Any]:
    """What an alert says of its session, by the names in a flow's record."""
    rule, (arrives, _, leaves) = session.rule, session.client
    fields: dict[str, Any] = {
        "id": session.slot,
        "rule": rule.name,
        "action": rule.action,
        "from": session.ingress.zone.name,
        "to": session.egress.zone.name,
    }
    if arrives != leaves:
        fields["before_nat"], fields["after_nat"] = json.loads(
            f"[{{{_ends(arrives)}}},{{{_ends(leaves)}}}]"
        )
    return fields


def revision_line(revision: Revision) -> bytes:
    return _event_line("commit", revision.time, revision.summary())


def flood_line(flood: dict[str, Any]) -> bytes:
    return _event_line("flood", time.time(), flood)


def _event_line(kind: str, moment: float, fields: dict[str, Any]) -> bytes:
    record = {"timestamp": _timestamp(moment), "event_type": kind, "fanwall": fields}
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def role_line(before: str, role: str, why: str) -> bytes:
    change = {"role": role, "before": before, "why": why}
    record = {"timestamp": _timestamp(time.time()), "event_type": "pair", "fanwall": change}
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def drop_line(denial: Denial) -> bytes:
    moment, interface, arrives, inside, reason, action, rule = denial
    start = _start("drop", _timestamp(unix_time(moment)), interface, inside, _ends(inside))
    nat = "" if arrives == inside else f',"before_nat":{{{_ends(arrives)}}}'
    return (
        f'{start},"drop":{{"reason":{_quoted(reason)}}},"fanwall":{{"rule":{_quoted(rule)},'
        f'"action":{_quoted(action)},"from":{_quoted(interface.zone.name)}{nat}}}}}\n'
    ).encode()
