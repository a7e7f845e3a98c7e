"""A session as the control socket shows it."""

from socket import AF_INET, AF_INET6, inet_ntop
from typing import TYPE_CHECKING, Any

from fanwall.policy.model import Flow
from fanwall.sessions.session import Session

if TYPE_CHECKING:
    from fanwall.controller import Controller


def address_text(version: int, address: int) -> str:
    if version == 4:
        return inet_ntop(AF_INET, address.to_bytes(4))
    return inet_ntop(AF_INET6, address.to_bytes(16))


def _ends(flow: Flow) -> dict[str, Any]:
    return {
        "source": address_text(flow.version, flow.source),
        "source_port": flow.source_port,
        "destination": address_text(flow.version, flow.destination),
        "destination_port": flow.destination_port,
    }


def describe(session: Session, controller: "Controller") -> dict[str, Any]:
    arrives, _, leaves = session.client
    return {
        "id": session.slot,
        "protocol": arrives.protocol,
        **_ends(arrives),
        "translated": None if leaves == arrives else _ends(leaves),
        "from": session.ingress.zone.name,
        "to": session.egress.zone.name,
        "rule": session.rule.name,
        "state": session.state,
        "inspected": session.lane is not None,
        "home": controller.servers.home_of(session),
    }
