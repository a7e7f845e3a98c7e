"""Translates p4c's BMv2 JSON for v1model into C. What it cannot translate, it refuses by name."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from finsy.proto import p4i

from fanwall.errors import FanwallError

from . import prefetches, tables
from .actions import field_lists, translate_action
from .calculations import calculations, checksums
from .controls import control, may_interleave
from .layout import Table
from .parser import deparser, parser
from .program import Array, Program
from .source import Unsupported, block

__all__ = ("Translation", "Unsupported", "translate")


@dataclass(frozen=True)
class Translation:
    source: str
    table_ids: list[int]  # P4Info may list more, which p4c found unreachable
    arrays: Mapping[tuple[str, str], Array]


def translate(device_config: bytes, p4info: p4i.P4Info) -> Translation:
    try:
        return _translate(Program(json.loads(device_config)), p4info)
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as e:
        raise FanwallError(
            f"the program is not v1model JSON from p4c-bm2-ss that fits its P4Info: {e!r}"
        ) from e


def _translate(program: Program, p4info: p4i.P4Info) -> Translation:
    calculated = calculations(program)
    actions = {node["id"]: translate_action(program, node) for node in program.json["actions"]}
    controls = {graph["name"]: graph for graph in program.json["pipelines"]}
    every_table = [
        Table(program, p4info, actions, node)
        for graph in controls.values()
        for node in graph["tables"]
    ]

    lines = [
        "/* Generated from BMv2 JSON by fanwall_softswitch. */",
        '#include "hashes.h"',
        '#include "pipeline.h"',
        "",
        *program.declarations(),
        *calculated,
        *(line for action in actions.values() for line in action.source),
        *(line for table in every_table for line in tables.shape(table)),
        *parser(program),
        *checksums(program),
        *control(program, "ingress", controls["ingress"], every_table),
        *control(program, "egress", controls["egress"], every_table),
        *prefetches.cells(program, controls["ingress"], every_table),
        *deparser(program),
        *field_lists(program),
        *_inventory(program, every_table),
        f"enum {{ READS_TIME = {int(program.reads_time)} }};",
        f"enum {{ MAY_INTERLEAVE = {int(may_interleave(program, controls))} }};",
        '#include "v1model.h"',
        "",
    ]
    table_ids = [table.info.preamble.id for table in every_table if table.info.preamble.id]
    return Translation("\n".join(lines), table_ids, program.arrays)


def _inventory(program: Program, every_table: list[Table]) -> list[str]:
    shapes = [f"&{table.c_name}," for table in every_table]
    sizes = [f"{size}," for size in program.array_bytes()]
    members = [
        f".table_count = {len(shapes)},",
        f".array_count = {len(sizes)},",
        *block(".tables = (const struct table_shape *const[])", [*shapes, "NULL,"], "},"),
        *block(".array_bytes = (const size_t[])", [*sizes, "0,"], "},"),
    ]
    return [*block("const struct program program =", members, "};"), ""]
