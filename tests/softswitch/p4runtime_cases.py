"""P4Runtime writes, good and bad, each with the code that BMv2 answers."""

from finsy.proto import p4r
from finsy.proto.google.rpc.code_pb2 import (
    ALREADY_EXISTS,
    INVALID_ARGUMENT,
    NOT_FOUND,
    OK,
    OUT_OF_RANGE,
    PERMISSION_DENIED,
    UNIMPLEMENTED,
    UNKNOWN,
)

from fanwall.program.entries import Entry, entry
from fanwall.program.pipeline import DELETE, INSERT, MODIFY
from tests.softswitch.features import replicas, update


def table_writes(program):
    def row(table, match, rank=0, /, action="answer", **fields):
        params = {"value": 5} if action == "answer" else {}
        message = program.encode(entry(table, match, action, rank, **params))
        message.MergeFrom(p4r.TableEntry(**fields))
        return message

    def exact(odd, **fields):
        return row("exacts", {"wide": 2**127, "odd": odd}, **fields)

    def ternary(field_id, **match):
        return row("ternaries", {}, 4, match=[{"field_id": field_id, **match}])

    def default(table, action="answer"):
        return row(table, {}, action=action, is_default_action=True)

    limit = {"cir": 1000, "cburst": 100, "pir": 2000, "pburst": 200}
    rows = [
        (INSERT, exact(1, metadata=b"note" * 50, controller_metadata=9), OK),
        (INSERT, exact(1), ALREADY_EXISTS),
        (INSERT, exact(2, counter_data={"packet_count": 3, "byte_count": 300}), OK),
        (MODIFY, exact(2), OK),
        (INSERT, exact(3), OK),
        (DELETE, exact(3), OK),
        (DELETE, exact(3), NOT_FOUND),
        (MODIFY, exact(3), NOT_FOUND),
        (p4r.Update.UNSPECIFIED, exact(3), INVALID_ARGUMENT),
        (INSERT, exact(2**13), INVALID_ARGUMENT),
        (INSERT, exact(3, priority=1), INVALID_ARGUMENT),
        (INSERT, exact(3, table_id=0x02000001), INVALID_ARGUMENT),
        (INSERT, exact(3, action=""), INVALID_ARGUMENT),
        (INSERT, exact(3, action="missed"), PERMISSION_DENIED),
        (INSERT, exact(3, meter_config=limit), INVALID_ARGUMENT),
        (INSERT, exact(3, idle_timeout_ns=10**9), INVALID_ARGUMENT),
        (INSERT, exact(3, time_since_last_hit={}), INVALID_ARGUMENT),
        (INSERT, row("exacts", {"odd": 1}), INVALID_ARGUMENT),
        (
            INSERT,
            program.encode(entry("exacts", {"wide": 1, "odd": 1}, "answer")),
            INVALID_ARGUMENT,
        ),
        (INSERT, row("prefixes", {"small": 1}), OK),
        (INSERT, row("prefixes", {"small": 1, "wide": (2**127, 9)}), OK),
        (INSERT, row("prefixes", {"small": 1, "wide": (1, 127)}), INVALID_ARGUMENT),
        (INSERT, row("prefixes", {"small": 1, "wide": (0, 129)}), INVALID_ARGUMENT),
        (INSERT, row("ternaries", {}, 1), OK),
        (INSERT, row("ternaries", {"a": (4, 6)}, 2), OK),
        (INSERT, row("ternaries", {"a": (4, 6)}, 3), OK),
        (INSERT, row("ternaries", {"a": (4, 6)}), INVALID_ARGUMENT),
        (INSERT, row("ternaries", {"a": (1, 6)}, 2), INVALID_ARGUMENT),
        (INSERT, ternary(1, ternary={"value": b"\0", "mask": b"\0"}), INVALID_ARGUMENT),
        (INSERT, ternary(1, exact={"value": b"\1"}), INVALID_ARGUMENT),
        (INSERT, ternary(9, exact={"value": b"\1"}), INVALID_ARGUMENT),
        (INSERT, ternary(3, range={"low": b"\0\0\0\3", "high": b"\1\0"}), OK),
        (INSERT, ternary(3, range={"low": b"\3", "high": b"\2"}), INVALID_ARGUMENT),
        (INSERT, ternary(4, optional={"value": b"\0"}), OK),
        (INSERT, row("policed", {"small": 1}, action="metered", meter_config=limit), OK),
        (INSERT, row("policed", {"small": 2}, action="metered"), OK),
        *((INSERT, row("short_keys", {"small": n}), OK if n < 4 else UNKNOWN) for n in range(5)),
        (INSERT, row("constants", {"b": (1, 1)}, 1), UNKNOWN),
        (MODIFY, default("constants"), PERMISSION_DENIED),
        (MODIFY, default("prefixes"), OK),
        (MODIFY, default("ternaries"), OK),
        (MODIFY, default("ternaries", action=""), OK),
        (INSERT, default("prefixes"), INVALID_ARGUMENT),
        (DELETE, default("prefixes"), INVALID_ARGUMENT),
    ]
    return [(update(kind, table_entry=message), code) for kind, message, code in rows]


def exact_key(program, odd):
    return program.encode(Entry("exacts", (("wide", 2**127), ("odd", odd)), ""))


def other_writes(program):
    def counter(index, **fields):
        cell = {"counter_id": program.counters["tally"].preamble.id, "data": {"packet_count": 4}}
        return {"counter_entry": cell | {"index": index and {"index": index}} | fields}

    def meter(index, **config):
        cell = {"meter_id": program.meters["pace"].preamble.id, "index": {"index": index}}
        return {"meter_entry": cell | {"config": config or None}}

    def direct(odd):
        data = {"packet_count": 8, "byte_count": 9}
        return {"direct_counter_entry": {"table_entry": exact_key(program, odd), "data": data}}

    rows = [
        (MODIFY, counter(1), OK),
        (INSERT, counter(1), INVALID_ARGUMENT),
        (MODIFY, counter(-1), INVALID_ARGUMENT),
        (MODIFY, counter(8), UNKNOWN),
        (MODIFY, counter(None), UNIMPLEMENTED),
        (MODIFY, counter(1, counter_id=5), INVALID_ARGUMENT),
        (MODIFY, direct(1), OK),
        (MODIFY, direct(3), INVALID_ARGUMENT),
        (MODIFY, meter(1, cir=1000, cburst=10, pir=4000, pburst=20), OK),
        (MODIFY, meter(2, cir=1000, cburst=10, pir=4000, pburst=20), OK),
        (MODIFY, meter(2), OK),
        (MODIFY, meter(3, cir=-2), INVALID_ARGUMENT),
        (MODIFY, meter(3, cburst=2**32), UNIMPLEMENTED),
        (MODIFY, meter(3, cir=2000, pir=1000), UNKNOWN),
        (DELETE, meter(1), INVALID_ARGUMENT),
        (INSERT, replicas("multicast_group", 0), INVALID_ARGUMENT),
        (INSERT, replicas("multicast_group", 2**15), OUT_OF_RANGE),
        (MODIFY, {"register_entry": {}}, UNIMPLEMENTED),
        (INSERT, {}, UNKNOWN),
    ]
    for kind in ("multicast_group", "clone_session"):
        rows += [
            (INSERT, replicas(kind, 1, (1, 0)), OK),
            (INSERT, replicas(kind, 1, (1, 0)), ALREADY_EXISTS),
            (MODIFY, replicas(kind, 1, (2, 3)), OK),
            (MODIFY, replicas(kind, 2), NOT_FOUND),
            (DELETE, replicas(kind, 2), NOT_FOUND),
            (INSERT, replicas(kind, 2, (1, 0), (1, 0)), INVALID_ARGUMENT),
        ]
    return [(update(kind, **entity), code) for kind, entity, code in rows]


def reads(program):
    def table(name, **fields):
        return {"table_id": program.tables[name].preamble.id, **fields}

    tally = program.counters["tally"].preamble.id
    entities = [
        *({"table_entry": table(name)} for name in program.tables),
        *({"table_entry": table(name, is_default_action=True)} for name in program.tables),
        {"table_entry": {}},
        {"table_entry": {"table_id": 0x02000001}},
        {"table_entry": table("exacts", counter_data={})},
        {"table_entry": table("policed", meter_config={})},
        *({"table_entry": exact_key(program, odd)} for odd in (1, 3)),
        *({"direct_counter_entry": {"table_entry": exact_key(program, odd)}} for odd in (1, 3)),
        *({"direct_counter_entry": {"table_entry": table(n)}} for n in ("exacts", "prefixes")),
        {"direct_counter_entry": {"table_entry": {}}},
        {"direct_counter_entry": {}},
        {"direct_meter_entry": {"table_entry": table("policed")}},
        {"counter_entry": {}},
        *({"counter_entry": {"counter_id": tally, "index": {"index": n}}} for n in (-1, 0, 1, 8)),
        {"meter_entry": {}},
        *(replicas(kind, n) for kind in ("multicast_group", "clone_session") for n in (0, 1, 2)),
        {"register_entry": {}},
        {},
    ]
    return [p4r.Entity(**entity) for entity in entities]
