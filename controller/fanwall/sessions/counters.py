"""Brings sessions' counters, and with them their time of last activity, up to date."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from finsy.proto import p4r
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from fanwall.entries import Entry
from fanwall.sessions.session import Session, Traffic
from fanwall.switch import Switch
from fanwall.turns import give_way

_KEYED_BATCH = 512
_TURN = 1000

# A ReadResponse of entries or direct counters, with its repeated messages declared single. Protobuf
# merges those, so their fields come out as columns, which Python reads several times as fast.
_COLUMNS_SCHEMA = """
name: "columns.proto"
message_type { name: "Response" field { name: "entities" number: 1 type_name: "Entity" } }
message_type { name: "Entity"
    field { name: "entries" number: 2 type_name: "Entry" }
    field { name: "cells" number: 8 type_name: "Cell" } }
message_type { name: "Cell"
    field { name: "entries" number: 1 type_name: "Entry" }
    field { name: "counts" number: 2 type_name: "Count" label: LABEL_REPEATED } }
message_type { name: "Entry"
    field { name: "matches" number: 2 type_name: "Match" }
    field { name: "counts" number: 7 type_name: "Count" label: LABEL_REPEATED } }
message_type { name: "Match"
    field { name: "field_ids" number: 1 type: TYPE_UINT32 label: LABEL_REPEATED }
    field { name: "exact" number: 2 type_name: "Exact" } }
message_type { name: "Exact"
    field { name: "values" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Count"
    field { name: "bytes" number: 1 type: TYPE_UINT64 }
    field { name: "packets" number: 2 type: TYPE_UINT64 } }
"""
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_COLUMNS_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_Columns: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Response"))


async def read_traffic(switch: Switch, sessions: Sequence[Session]) -> None:
    """Hold the table's `writing` lock: one missing entry would fail the whole read."""
    for start in range(0, len(sessions), _KEYED_BATCH):
        by_slot = {session.slot: session for session in sessions[start : start + _KEYED_BATCH]}
        keys = [
            (("slot", slot), ("epoch", session.epoch), ("reply", reply))
            for slot, session in by_slot.items()
            for reply in (0, 1)
        ]
        cells = (
            p4r.DirectCounterEntry(table_entry=switch.pipeline.encode(Entry("exits", key, "")))
            for key in keys
        )
        await _read(switch, [p4r.Entity(direct_counter_entry=cell) for cell in cells], by_slot)


async def read_all_traffic(switch: Switch, sessions: Iterable[Session]) -> None:
    """One read of the whole table, which needs no lock, and costs far less for each session."""
    every = switch.pipeline.encode(Entry("exits", (), ""))
    every.counter_data.SetInParent()  # Stratum cannot read all direct counters by themselves
    by_slot = {session.slot: session for session in sessions}
    await _read(switch, [p4r.Entity(table_entry=every)], by_slot)


async def _read(switch: Switch, entities: list[p4r.Entity], by_slot: Mapping[int, Session]) -> None:
    halves: dict[int, Any] = {}  # by slot: the direction that came first
    async for response in switch.read_encoded(entities):
        cells = _cells(switch, response)
        while turn := list(islice(cells, _TURN)):  # BMv2 answers in one message
            now = time.monotonic()
            for slot, epoch, reply, count in turn:
                session = by_slot.get(slot)
                if session is None or session.epoch != epoch:
                    continue
                other = halves.pop(slot, None)
                if other is None:
                    halves[slot] = count
                    continue
                sent, answered = (other, count) if reply else (count, other)
                new = Traffic(sent.packets, sent.bytes, answered.packets, answered.bytes)
                # Reads can overtake each other, and an older one must not look like activity.
                if new > session.traffic:
                    session.traffic, session.last_active = new, now
            await give_way()


def _cells(switch: Switch, response: bytes) -> Iterator[tuple[int, int, int, Any]]:
    """Each one's slot, epoch, direction and counts."""
    entities = _Columns.FromString(response).entities
    keyed = entities.HasField("cells")
    matches = (entities.cells if keyed else entities).entries.matches
    counts = (entities.cells if keyed else entities.entries).counts
    ids = {field.name: field.id for field in switch.pipeline.tables["exits"].match_fields}
    # A switch may give the key's fields in any order, but keeps to one.
    order = matches.field_ids[: len(ids)] or list(ids.values())
    slots, epochs, replies = (
        map(int.from_bytes, matches.exact.values[order.index(ids[name]) :: len(ids)])
        for name in ("slot", "epoch", "reply")
    )
    return zip(slots, epochs, replies, counts[:], strict=True)
