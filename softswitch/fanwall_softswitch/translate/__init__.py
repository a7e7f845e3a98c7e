"""Translates p4c's BMv2 JSON for v1model into C. What it cannot translate, it refuses by name."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter

from finsy.proto import p4i

from fanwall.errors import FanwallError

from . import tables
from .actions import field_lists, translate_action
from .calculations import calculations, checksums
from .expressions import Expressions
from .layout import Table
from .parser import deparser, parser
from .program import Array, Program
from .source import Json, Names, Unsupported, block, comment, stage

__all__ = ("Translation", "Unsupported", "translate")


@dataclass(frozen=True)
class Translation:
    source: str
    tables: list[Table]  # in the runtime's order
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
    controls = {control["name"]: control for control in program.json["pipelines"]}
    every_table = [
        Table(program, p4info, actions, node)
        for control in controls.values()
        for node in control["tables"]
    ]
    if missing := {t.preamble.name for t in p4info.tables} - {t.name for t in every_table}:
        raise FanwallError(
            f"P4Info has tables that the program lacks: {', '.join(sorted(missing))}"
        )
    if any(step["op"].startswith("clone") for step in _steps(program, controls["egress"])):
        raise Unsupported("cloning in egress")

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
        *stage("ingress", _control(program, controls["ingress"], every_table)),
        *stage("egress", _control(program, controls["egress"], every_table)),
        *deparser(program),
        *field_lists(program),
        *_inventory(program, every_table),
        f"enum {{ READS_TIME = {int(program.reads_time)} }};",
        '#include "v1model.h"',
        "",
    ]
    return Translation("\n".join(lines), every_table, program.arrays)


def _steps(program: Program, control: Json) -> list[Json]:
    used = {number for table in control["tables"] for number in table["action_ids"]}
    return [step for a in program.json["actions"] if a["id"] in used for step in a["primitives"]]


def _control(program: Program, control: Json, every_table: list[Table]) -> list[str]:
    scope = Expressions(program)
    nodes = {node["name"]: node for node in (*control["tables"], *control["conditionals"])}
    names = Names()
    labels = {name: names.claim(f"at_{name}") for name in nodes}
    positions = {table.name: position for position, table in enumerate(every_table)}

    def jump(name: str | None) -> str:
        return "return;" if name is None else f"goto {labels[name]};"

    body = [jump(control["init_table"])]
    for name in _in_running_order(nodes):
        node = nodes[name]
        body += [f"{labels[name]}:", comment(node, name)]
        if name in positions:
            body += tables.apply(scope, every_table[positions[name]], positions[name], jump)
        else:
            condition = scope.number(node["expression"]).test()
            body += [f"if ({condition}) {jump(node['true_next'])}", jump(node["false_next"])]
    return body


def _in_running_order(nodes: Mapping[str, Json]) -> list[str]:
    """Also refuses a loop, which would hold the forwarding thread for ever."""
    order: TopologicalSorter[str] = TopologicalSorter()
    for name, node in nodes.items():
        order.add(name)
        following = [node.get(way) for way in ("true_next", "false_next", "base_default_next")]
        for later in filter(None, [*following, *node.get("next_tables", {}).values()]):
            order.add(later, name)
    return list(order.static_order())


def _inventory(program: Program, every_table: list[Table]) -> list[str]:
    shapes = [f"&{table.c_name}," for table in every_table]
    sizes = [
        f"sizeof({array.cell_type}) * {array.words or 1} * {array.size},"
        for array in program.arrays.values()
    ]
    members = [
        f".table_count = {len(shapes)},",
        f".array_count = {len(sizes)},",
        *block(".tables = (const struct table_shape *const[])", [*shapes, "NULL,"], "},"),
        *block(".array_bytes = (const size_t[])", [*sizes, "0,"], "},"),
    ]
    return [*block("const struct program program =", members, "};"), ""]
