"""Decodes P4Runtime reads of the session tables fast, since they can hold millions of entries."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import compress
from operator import itemgetter
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from fanwall.program.entries import Row, Shape
from fanwall.program.pipeline import Pipeline
from fanwall_controller.sessions.rows import EGRESS_KEYS, SHAPES

# A ReadResponse of entries or direct counters, with its repeated messages declared single. Protobuf
# merges those, so their fields come out as columns, which Python reads several times as fast.
_SCHEMA = """
name: "columns.proto"
message_type { name: "Response" field { name: "entities" number: 1 type_name: "Entity" } }
message_type { name: "Entity"
    field { name: "entries" number: 2 type_name: "Entry" }
    field { name: "cells" number: 8 type_name: "Cell" } }
message_type { name: "Cell"
    field { name: "entries" number: 1 type_name: "Entry" }
    field { name: "counts" number: 2 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Entry"
    field { name: "matches" number: 2 type_name: "Match" }
    field { name: "choice" number: 3 type_name: "Choice" }
    field { name: "counts" number: 7 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Match"
    field { name: "ids" number: 1 type: TYPE_UINT32 label: LABEL_REPEATED }
    field { name: "exact" number: 2 type_name: "Exact" } }
message_type { name: "Exact"
    field { name: "values" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Choice" field { name: "actions" number: 1 type_name: "Action" } }
message_type { name: "Action"
    field { name: "ids" number: 1 type: TYPE_UINT32 label: LABEL_REPEATED }
    field { name: "params" number: 4 type_name: "Param" } }
message_type { name: "Param"
    field { name: "ids" number: 2 type: TYPE_UINT32 label: LABEL_REPEATED }
    field { name: "values" number: 3 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Counts"
    field { name: "bytes" number: 1 type: TYPE_UINT64 label: LABEL_REPEATED }
    field { name: "packets" number: 2 type: TYPE_UINT64 label: LABEL_REPEATED } }
"""
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_Response: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Response"))
_Counts: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Counts"))


def cells_in(pipeline: Pipeline, response: bytes) -> Iterator[tuple[tuple[int, ...], int, int]]:
    """The key, packets and bytes of the `egress_sessions` entries that have counted anything."""
    entities = _Response.FromString(response).entities
    keyed = entities.HasField("cells")
    matches = (entities.cells if keyed else entities).entries.matches
    encoded = (entities.cells if keyed else entities.entries).counts[:]
    keys = zip(*_keys(pipeline, "egress_sessions", EGRESS_KEYS.keys, matches), strict=True)
    if len(encoded) * len(EGRESS_KEYS.keys) != len(matches.ids):
        raise ValueError("the switch has left out an entry's counters")
    counted = list(filter(None, encoded))
    columns = _Counts.FromString(b"".join(counted))
    packets, octets = columns.packets[:], columns.bytes[:]
    if not len(packets) == len(octets) == len(counted):  # protobuf omits a zero, so realign them
        cells = list(map(_Counts.FromString, counted))
        packets, octets = [sum(c.packets) for c in cells], [sum(c.bytes) for c in cells]
    return zip(compress(keys, encoded), packets, octets, strict=True)


def rows_in(pipeline: Pipeline, table: str, response: bytes) -> Iterator[Row]:
    entries = _Response.FromString(response).entities.entries
    shapes = {pipeline.action(table, shape.action).preamble.id: shape for shape in SHAPES[table]}
    names = SHAPES[table][0].keys
    keys = zip(*_keys(pipeline, table, names, entries.matches), strict=True)
    actions = entries.choice.actions
    param_ids, params = tuple(actions.params.ids), tuple(map(int.from_bytes, actions.params.values))

    @cache
    def in_order(shape: Shape, ids: tuple[int, ...]) -> "itemgetter[Any]":
        by_id = {param.id: param.name for param in pipeline.action(table, shape.action).params}
        given = [*names, *(by_id[each] for each in ids)]
        return itemgetter(*map(given.index, shape.keys + shape.params))

    start = 0
    for key, action_id in zip(keys, actions.ids[:], strict=True):
        shape = shapes[action_id]
        end = start + len(shape.params)
        yield shape, in_order(shape, param_ids[start:end])(key + params[start:end])
        start = end


def _keys(
    pipeline: Pipeline, table: str, names: Sequence[str], matches: Any
) -> list[Iterator[int]]:
    """A column of values for each key field. All entries list their fields in the same order."""
    ids = {field.name: field.id for field in pipeline.tables[table].match_fields}
    order = matches.ids[: len(ids)] or list(ids.values())
    return [
        map(int.from_bytes, matches.exact.values[order.index(ids[name]) :: len(ids)])
        for name in names
    ]
