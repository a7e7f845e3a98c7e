"""A session as the control socket shows it."""

from functools import lru_cache
from socket import AF_INET, AF_INET6, inet_ntop
from typing import Any
from urllib.parse import quote

from fanwall.clock import steady
from fanwall.flows import TCP, UDP, Flow
from fanwall.packets.community_id import community_id
from fanwall_controller.controller import Controller
from fanwall_controller.inspection.names import Name
from fanwall_controller.sessions.session import Session


@lru_cache(maxsize=16384)
def address_text(version: int, address: int) -> str:
    if version == 4:
        return inet_ntop(AF_INET, address.to_bytes(4))
    return inet_ntop(AF_INET6, address.to_bytes(16))


@lru_cache(maxsize=4096)
def escaped(domain: str) -> str:
    """Percent-encodes a client's text, which is then safe in a terminal, in markup and in JSON."""
    return quote(domain, safe=":")


def describe_names(session: Session, name: Name) -> dict[str, str]:
    """Only those that are known."""
    described = {}
    if name.application:
        described["application"] = name.application
    if name.domain:
        described["domain"] = escaped(name.domain)
    if profile := session.rule.profile:
        described["profile"] = profile.name
    return described


def describe_flow(flow: Flow) -> dict[str, Any]:
    version, _, source, destination, source_port, destination_port = flow
    return {
        "source": address_text(version, source),
        "source_port": source_port,
        "destination": address_text(version, destination),
        "destination_port": destination_port,
    }


def describe(
    session: Session, controller: Controller, with_community_id: bool = True
) -> dict[str, Any]:
    """An open session, with its counters as last read and its addresses before any NAT."""
    servers = controller.servers
    described = describe_at(session, servers.home_of(session), steady(), with_community_id)
    if session.home_bucket is None and not session.handed_over:
        return described
    described |= describe_names(session, servers.reports.name_of(session))
    described["blocked"] = session.slot in controller.table.blocked
    if session.home_bucket is not None and not session.spread:
        if described["protocol"] not in (TCP, UDP):
            described["stays_home"] = "protocol"
        elif (stay := servers.reports.of(session.slot, session.epoch).stay) != "spreading":
            described["stays_home"] = stay
    return described


def describe_at(
    session: Session, home: str | None, now: float, with_community_id: bool = True
) -> dict[str, Any]:
    arrives, inside, leaves = session.client
    version, protocol, source, destination, source_port, destination_port = arrives
    packets, octets, reply_packets, reply_octets = session.traffic
    return {
        "id": session.slot,
        "community_id": community_id(inside) if with_community_id else None,
        "protocol": protocol,
        "source": address_text(version, source),
        "source_port": source_port,
        "destination": address_text(version, destination),
        "destination_port": destination_port,
        "translated": None if leaves == arrives else describe_flow(leaves),
        "from": session.ingress.zone.name,
        "to": session.egress.zone.name,
        "in_interface": session.ingress.name,
        "out_interface": session.egress.name,
        "own": session.is_own,
        "rule": session.rule.name,
        "state": str(session.state),
        "inspected": session.home_bucket is not None,
        "monitored": session.monitored,
        "handed_over": session.handed_over,
        "home": home,
        "blocked": False,
        "spread": session.spread and session.home_bucket is not None,
        "stays_home": None,
        "packets": packets,
        "bytes": octets,
        "reply_packets": reply_packets,
        "reply_bytes": reply_octets,
        "age": int(now - session.began),
    }
