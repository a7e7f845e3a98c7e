"""The entries that make the switch carry a session."""

from collections.abc import Iterator
from typing import NamedTuple

from finsy.proto import p4r

from fanwall.flows import ICMP, TCP, UDP, maker
from fanwall.packets.parsing import ICMP_OF, VLAN_BITS
from fanwall.program.entries import Row, Shape
from fanwall.program.pipeline import MODIFY, Pipeline, serialise
from fanwall_controller.sessions.keys import ends_in, flow_in, vlan_in
from fanwall_controller.sessions.session import EPOCH_PROXIED, Record, Session

SESSION_TABLES = {4: "sessions4", 6: "sessions6"}

_MATCHES = {
    version: Shape(
        table,
        "zone vlan inner_vlan protocol src dst src_port dst_port",
        "session",
        "slot epoch reply inspect monitor home_bucket profile",
    )
    for version, table in SESSION_TABLES.items()
}
_AS_IS = Shape("egress_sessions", "slot epoch reply", "as_is", "limit")
_REWRITTEN = {"port": "address port", "echo": "address id", "address": "address"}
_KINDS = {TCP: "port", UDP: "port", ICMP: "echo"}  # other protocols have only addresses rewritten
_SOURCES = {
    kind: Shape("egress_sessions", "slot epoch reply", f"from_{kind}", f"{params} limit")
    for kind, params in _REWRITTEN.items()
}
_DESTINATIONS = {
    kind: Shape("destination_nat", "slot reply", f"to_{kind}", params)
    for kind, params in _REWRITTEN.items()
}
PINNED = Shape("session_routes", "slot epoch reply", "use_gateway", "gateway")
_TO_SELF = Shape("session_routes", "slot epoch reply", "to_self", "gateway")
EGRESS_KEYS = Shape("egress_sessions", "slot epoch reply")
SHAPES = {
    "egress_sessions": [_AS_IS, *_SOURCES.values()],
    "destination_nat": [
        *_DESTINATIONS.values(),
        Shape("destination_nat", "slot reply", "NoAction"),
    ],
    "session_routes": [PINNED, _TO_SELF],
    **{shape.table: [shape] for shape in _MATCHES.values()},
}


class Rows(NamedTuple):
    matches: list[Row]  # let packets in; the reply's is first, so it is there before any reply
    egress: list[Row]  # let packets out, translate their source and count them
    destinations: list[Row]  # translate their destination, or fix their next hop


_make_rows = maker(Rows)


def rows_of(record: Record) -> Rows:
    client_key, server_key = record.client_key, record.server_key
    arrives, leaves = ends_in(client_key, server_key)
    version, protocol, source, destination, source_port, destination_port = arrives
    _, _, outside, server, outside_port, server_port = leaves
    slot, epoch, limit, home = record.slot, record.epoch, record.limit, record.home_bucket
    inner, outer = divmod(vlan_in(client_key), 1 << VLAN_BITS)
    inspected, monitored, profile, home = (
        home is not None,
        record.mode & 1,
        record.mode >> 1,
        home or 0,
    )
    if is_proxied := epoch & EPOCH_PROXIED:  # the controller translates it, and has it inspected
        inspected, monitored, profile, home = False, 0, 0, 0
    first, second = server_port, outside_port
    if protocol == ICMP_OF[version]:
        first, second = flow_in(server_key)[4:]
    # These are spelt out, since joining shorter tuples takes twice as long.
    replies = (
        server_key[0], outer, inner, protocol, server, outside, first, second,
        slot, epoch, 1, inspected, monitored, home, profile,
    )  # fmt: skip
    requests = (
        client_key[0], outer, inner, protocol, source, destination, source_port, destination_port,
        slot, epoch, 0, inspected, monitored, home, profile,
    )  # fmt: skip
    shape = _MATCHES[version]
    egress: list[Row] = [(_AS_IS, (slot, epoch, 0, limit)), (_AS_IS, (slot, epoch, 1, limit))]
    destinations: list[Row] = []
    kind = _KINDS.get(protocol, "address")
    if source != outside or source_port != outside_port:
        egress[0] = _source_row(kind, slot, epoch, 0, outside, outside_port, limit)
        destinations.append(_destination_row(kind, slot, 1, source, source_port))
    if destination != server or destination_port != server_port:
        if protocol == ICMP:  # destination NAT keeps the id
            server_port = destination_port = source_port
        destinations.append(_destination_row(kind, slot, 0, server, server_port))
        egress[1] = _source_row(kind, slot, epoch, 1, destination, destination_port, limit)
    if is_proxied:
        destinations.clear()
    if is_proxied or record.gateways or not (client_key[0] and server_key[0]):
        destinations += route_rows(record, record.gateways).values()
    return _make_rows(([(shape, replies), (shape, requests)], egress, destinations))


def route_rows(record: Record, gateways: int) -> dict[int, Row]:
    """By direction, the entries that take a session off the switch's routes."""
    rows: dict[int, Row] = {}
    for reply, gateway in enumerate(gateways.to_bytes(2, "little")):
        to_zone = (record.client_key if reply else record.server_key)[0]
        if record.is_proxied or not to_zone:
            rows[reply] = _TO_SELF, (record.slot, record.epoch, reply, gateway)
        elif gateway:
            rows[reply] = PINNED, (record.slot, record.epoch, reply, gateway)
    return rows


def _source_row(
    kind: str, slot: int, epoch: int, reply: int, address: int, port: int, limit: int
) -> Row:
    if kind == "address":
        return _SOURCES[kind], (slot, epoch, reply, address, limit)
    return _SOURCES[kind], (slot, epoch, reply, address, port, limit)


def _destination_row(kind: str, slot: int, reply: int, address: int, port: int) -> Row:
    values = (slot, reply, address) if kind == "address" else (slot, reply, address, port)
    return _DESTINATIONS[kind], values


def egress_with_counts(pipeline: Pipeline, session: Session) -> Iterator[bytes]:
    """Updates that modify its egress entries, and set their counters to what was last read."""
    counts = session.counters
    for (shape, values), (packets, octets) in zip(
        rows_of(session).egress, (counts[:2], counts[2:]), strict=True
    ):
        entry = pipeline.encode(shape.entry(values))
        entry.counter_data.packet_count, entry.counter_data.byte_count = packets, octets
        yield serialise(MODIFY, p4r.Entity(table_entry=entry))
