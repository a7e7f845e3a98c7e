"""The entries that make the switch carry a session."""

from typing import NamedTuple

from fanwall.entries import Entry, Row, Shape
from fanwall.policy.model import ICMP, TCP, UDP, Flow
from fanwall.sessions.session import Session

SESSION_TABLES = {4: "sessions4", 6: "sessions6"}

_MATCHES = {
    version: Shape(
        table,
        "zone vlan protocol src dst src_port dst_port",
        "session",
        "slot epoch reply inspect monitor lane",
    )
    for version, table in SESSION_TABLES.items()
}
_AS_IS = Shape("exits", "slot epoch reply", "as_is", "limit")
_REWRITTEN = {"port": "address port", "echo": "address id", "address": "address"}
_SOURCES = {
    kind: Shape("exits", "slot epoch reply", f"from_{kind}", f"{params} limit")
    for kind, params in _REWRITTEN.items()
}
_DESTINATIONS = {
    kind: Shape("destination_nat", "slot reply", f"to_{kind}", params)
    for kind, params in _REWRITTEN.items()
}


class Rows(NamedTuple):
    matches: list[Row]  # let packets in; the server's is first, so that no answer can outrun it
    exits: list[Row]  # let packets out, translate their source and count them
    destinations: list[Row]


def rows_of(session: Session) -> Rows:
    rows, client = Rows([], [], []), session.client
    slot, epoch, vlan, limit = session.slot, session.epoch, session.vlan, session.limit
    inspection = (session.lane is not None, session.monitored, session.lane or 0)
    for reply, interface, (arrives, inside, leaves) in (
        (1, session.egress, client.reversed()),
        (0, session.ingress, client),
    ):
        key = (interface.zone.id, vlan, *arrives[1:])
        rows.matches.append((_MATCHES[arrives.version], (*key, slot, epoch, reply, *inspection)))
        if inside == leaves:
            rows.exits.append((_AS_IS, (slot, epoch, reply, limit)))
        else:
            kind, values = _rewriting(leaves, leaves.source, leaves.source_port)
            rows.exits.append((_SOURCES[kind], (slot, epoch, reply, *values, limit)))
        if arrives != inside:
            kind, values = _rewriting(inside, inside.destination, inside.destination_port)
            rows.destinations.append((_DESTINATIONS[kind], (slot, reply, *values)))
    return rows


def entries_of(session: Session) -> list[Entry]:
    return [shape.entry(values) for rows in rows_of(session) for shape, values in rows]


def _rewriting(flow: Flow, address: int, port: int) -> tuple[str, tuple[int, ...]]:
    if flow.protocol in (TCP, UDP):
        return "port", (address, port)
    if flow.protocol == ICMP:
        return "echo", (address, flow.source_port)
    return "address", (address,)
