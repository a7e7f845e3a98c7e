"""Generates the prefetches for the memory that a paused packet will need."""

from collections.abc import Iterator
from contextlib import suppress

from . import tables
from .expressions import Expressions, Number
from .layout import Kind, Table
from .program import Program
from .source import Json, block, stage

CACHED_CELLS = 1 << 14  # an array up to this size is probably in cache, and is not prefetched


class _Prediction(Expressions):
    """Predicts an action's values before it runs. Raises LookupError where it cannot."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.temporaries: dict[str, Number] = {}

    def number(self, node: Json) -> Number:
        if node.get("type") == "field" and (field := self.field(node)).temporary:
            return self.temporaries[field.member]
        return super().number(node)


def _register_rows(program: Program, action: Json) -> Iterator[str]:
    scope = _Prediction(program)
    for step in action["primitives"]:
        with suppress(LookupError):
            match step["op"], *step["parameters"]:
                case "assign", target, value:
                    scope.temporaries[scope.field(target).member] = scope.number(value)
                case ("register_read", _, name, index) | ("register_write", name, index, _):
                    register = program.registers[name["value"]]
                    if register.size > CACHED_CELLS:
                        yield f"{register.rows} + {scope.number(index).cut(32)} % {register.size}"


def is_long_array(table: Table) -> bool:
    return table.kind is Kind.ARRAY and not table.fixed_entries and 2**table.key_bits > CACHED_CELLS


def slot(table: Table, position: int) -> list[str]:
    prefetch = f"prefetch_slot(&pipeline->tables[{position}], &{table.c_name}, key)"
    return [*tables.key(table), f"p->awaited = {prefetch};"]


def cells(program: Program, ingress: Json, every_table: list[Table]) -> list[str]:
    """Prefetches ingress's cells, by their indexes' present values. A wrong guess is harmless."""
    used = {number for table in ingress["tables"] for number in table["action_ids"]}
    actions = (action for action in program.json["actions"] if action["id"] in used)
    rows = {row for action in actions for row in _register_rows(program, action)}
    body = [f"prefetch_ends({row}, {row} + 1);" for row in sorted(rows)]
    names = {table["name"] for table in ingress["tables"]}
    for position, table in enumerate(every_table):
        if table.name in names and is_long_array(table):
            body += block(f"if (is_large(&pipeline->tables[{position}]))", slot(table, position))
    return stage("prefetch_cells", body)
