"""The entries that make the switch carry a session."""

from collections.abc import Iterator
from typing import NamedTuple

from finsy.proto import p4r

from fanwall.flows import ICMP, TCP, UDP, Flow, maker
from fanwall.packets.parsing import VLAN_BITS, VLAN_MASK
from fanwall.packets.rewriting import reverse
from fanwall.program.entries import Row, Shape
from fanwall.program.pipeline import MODIFY, Pipeline, serialise
from fanwall_controller.sessions.session import Record, Session

SESSION_TABLES = {4: "sessions4", 6: "sessions6"}

_MATCHES = {
    version: Shape(
        table,
        "zone vlan inner_vlan protocol src dst src_port dst_port",
        "session",
        "slot epoch reply inspect monitor home_bucket",
    )
    for version, table in SESSION_TABLES.items()
}
_AS_IS = Shape("egress_sessions", "slot epoch reply", "as_is", "limit")
_REWRITTEN = {"port": "address port", "echo": "address id", "address": "address"}
_SOURCES = {
    kind: Shape("egress_sessions", "slot epoch reply", f"from_{kind}", f"{params} limit")
    for kind, params in _REWRITTEN.items()
}
_DESTINATIONS = {
    kind: Shape("destination_nat", "slot reply", f"to_{kind}", params)
    for kind, params in _REWRITTEN.items()
}
EGRESS_KEYS = Shape("egress_sessions", "slot epoch reply")
SHAPES = {
    "egress_sessions": [_AS_IS, *_SOURCES.values()],
    "destination_nat": [
        *_DESTINATIONS.values(),
        Shape("destination_nat", "slot reply", "NoAction"),
    ],
    **{shape.table: [shape] for shape in _MATCHES.values()},
}


class Rows(NamedTuple):
    matches: list[Row]  # let packets in; the reply's is first, so it is there before any reply
    egress: list[Row]  # let packets out, translate their source and count them
    destinations: list[Row]  # translate their destination


_make_rows = maker(Rows)


def rows_of(session: Record) -> Rows:
    arrives, inside, leaves = session.client
    slot, epoch, vlan, limit = session.slot, session.epoch, session.vlan, session.limit
    outer, inner = vlan & VLAN_MASK, vlan >> VLAN_BITS
    shape, answers = _MATCHES[arrives.version], reverse(leaves)
    inspection = (session.home_bucket is not None, session.monitored, session.home_bucket or 0)
    matches: list[Row] = [
        (shape, (session.server_key[0], outer, inner, *answers[1:], slot, epoch, 1, *inspection)),
        (shape, (session.client_key[0], outer, inner, *arrives[1:], slot, epoch, 0, *inspection)),
    ]
    egress: list[Row] = [(_AS_IS, (slot, epoch, 0, limit)), (_AS_IS, (slot, epoch, 1, limit))]
    destinations: list[Row] = []
    if inside != leaves:
        kind, values = _rewriting(leaves, leaves.source, leaves.source_port)
        egress[0] = _SOURCES[kind], (slot, epoch, 0, *values, limit)
        kind, values = _rewriting(inside, inside.source, inside.source_port)
        destinations.append((_DESTINATIONS[kind], (slot, 1, *values)))
    if arrives != inside:
        kind, values = _rewriting(inside, inside.destination, inside.destination_port)
        destinations.append((_DESTINATIONS[kind], (slot, 0, *values)))
        kind, values = _rewriting(arrives, arrives.destination, arrives.destination_port)
        egress[1] = _SOURCES[kind], (slot, epoch, 1, *values, limit)
    return _make_rows((matches, egress, destinations))


def egress_with_counts(pipeline: Pipeline, session: Session) -> Iterator[bytes]:
    """Updates that modify its egress entries, and set their counters to what was last read."""
    counts = session.counters
    for (shape, values), (packets, octets) in zip(
        rows_of(session).egress, (counts[:2], counts[2:]), strict=True
    ):
        entry = pipeline.encode(shape.entry(values))
        entry.counter_data.packet_count, entry.counter_data.byte_count = packets, octets
        yield serialise(MODIFY, p4r.Entity(table_entry=entry))


def _rewriting(flow: Flow, address: int, port: int) -> tuple[str, tuple[int, ...]]:
    if flow.protocol in (TCP, UDP):
        return "port", (address, port)
    if flow.protocol == ICMP:
        return "echo", (address, flow.source_port)
    return "address", (address,)
