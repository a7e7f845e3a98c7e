"""Ingress and egress: graphs of tables and conditions, which can pause as v1model.h describes."""

from collections.abc import Iterable, Mapping
from graphlib import TopologicalSorter

from . import prefetches, tables
from .expressions import Expressions
from .layout import Kind, Table
from .program import Program
from .source import Json, Names, block, comment, function

STATEFUL = ("register_array", "meter_array")


def _steps(program: Program, nodes: Iterable[Json]) -> list[Json]:
    used = {number for table in nodes for number in table["action_ids"]}
    return [step for a in program.json["actions"] if a["id"] in used for step in a["primitives"]]


def _state(steps: Iterable[Json]) -> set[str]:
    """The registers and meters that these primitives use. Counters do not mind the order."""
    return {p["value"] for step in steps for p in step["parameters"] if p["type"] in STATEFUL}


def may_interleave(program: Program, controls: Mapping[str, Json]) -> bool:
    """Whether packets may be interleaved: true if no two stages share a register or meter."""
    (parser,) = program.json["parsers"]
    operations = [step for state in parser["parse_states"] for step in state["parser_ops"]]
    in_parser = _state(step["parameters"][0] for step in operations if step["op"] == "primitive")
    ingress, egress = (
        _state(_steps(program, controls[n]["tables"])) for n in ("ingress", "egress")
    )
    return not in_parser and not ingress & egress


def control(program: Program, name: str, graph: Json, every_table: list[Table]) -> list[str]:
    scope = Expressions(program)
    nodes = {node["name"]: node for node in (*graph["tables"], *graph["conditionals"])}
    names = Names()
    labels = {each: names.claim(f"at_{each}") for each in nodes}
    positions = {table.name: position for position, table in enumerate(every_table)}

    def jump(to: str | None) -> str:
        return "return;" if to is None else f"goto {labels[to]};"

    body, resumptions = [], []
    for each in _in_running_order(nodes):
        node = nodes[each]
        body += [f"{labels[each]}:", comment(node, each)]
        if each in positions:
            position = positions[each]
            if pause := _pause(program, every_table[position], position):
                body += pause
                resumptions.append(f"case {position + 1}: {jump(each)}")
            body += tables.apply(scope, every_table[position], position, jump)
        else:
            condition = scope.number(node["expression"]).test()
            body += [f"if ({condition}) {jump(node['true_next'])}", jump(node["false_next"])]

    resume = [
        "u32 table = p->paused_at;",
        "p->paused_at = 0;",
        *block("switch (table)", resumptions),
    ]
    return function(
        f"static void {name}(struct pipeline *pipeline, struct packet *p, enum pause pause)",
        [*block("if (p->paused_at)", resume), jump(graph["init_table"]), *body],
    )


def _pause(program: Program, table: Table, position: int) -> list[str]:
    pause = [f"p->paused_at = {position + 1};", "return;"]
    large = f"is_large(&pipeline->tables[{position}])"
    lines = []
    if table.kind is Kind.HASHED and not table.fixed_entries:
        prefetch = prefetches.slot(table, position)
        lines += block(f"if (pause == FOR_ANY_TABLE && {large})", [*prefetch, *pause])
    if table.meter or _state(_steps(program, [table.node])):
        lines += block("if (pause != NEVER)", pause)
    elif prefetches.is_long_array(table):
        lines += block(f"if (pause != NEVER && {large})", pause)
    return lines


def _in_running_order(nodes: Mapping[str, Json]) -> list[str]:
    """Sorts the nodes topologically. That refuses a loop, which would hang forwarding."""
    order: TopologicalSorter[str] = TopologicalSorter()
    for name, node in nodes.items():
        order.add(name)
        following = [node.get(way) for way in ("true_next", "false_next", "base_default_next")]
        for later in filter(None, [*following, *node.get("next_tables", {}).values()]):
            order.add(later, name)
    return list(order.static_order())
