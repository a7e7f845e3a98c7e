"""Actions, and the primitives that they are made of."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from .calculations import result_of
from .expressions import Expressions, assign, unsigned
from .program import Array, Program, Register
from .source import Json, Names, Unsupported, block, checked_width, comment, function, storage_type

JUMPS = ("_jump", "_jump_if_zero")
CLONE_FLAGS = {
    "clone_ingress_pkt_to_egress": "cloned",
    "clone_egress_pkt_to_egress": "cloned_in_egress",
}
FEATURES = {
    "assign_header_stack": "header stack operations",
    "pop": "header stack operations",
    "push": "header stack operations",
}


@dataclass(frozen=True)
class Action:
    name: str
    c_name: str
    widths: tuple[int, ...]
    exits: bool  # has an `exit`, so its C function returns whether that was reached
    source: tuple[str, ...]

    def call(self, arguments: Sequence[str]) -> list[str]:
        code = f"{self.c_name}({', '.join(['pipeline', 'p', *arguments])})"
        return block(f"if ({code})", ["return;"]) if self.exits else [f"{code};"]


def translate_action(program: Program, node: Json) -> Action:
    param_names = Names()
    params = {
        param_names.claim(f"arg_{param['name']}"): checked_width(param["bitwidth"], param["name"])
        for param in node["runtime_data"]
    }
    scope = Expressions(program, [unsigned(name, width) for name, width in params.items()])
    steps = node["primitives"]
    targets = {_jump_target(step) for step in steps if step["op"] in JUMPS}
    exits = any(step["op"] == "exit" for step in steps)

    body = []
    for position, step in enumerate(steps):
        if position in targets:
            body.append(f"step_{position}:")
        body += primitive(scope, step) or [";"]
    body += [f"step_{target}:" for target in sorted(targets) if target >= len(steps)]
    if targets or exits:
        body.append("return false;" if exits else "return;")
    if any(re.search(r"\bown\b", line) for line in body):
        body.insert(0, "struct temporaries *own = &(struct temporaries){0};")

    c_name = program.names.claim(f"action_{node['name']}")
    declared = [f"{storage_type(width)} {name}" for name, width in params.items()]
    arguments = ", ".join(["struct pipeline *pipeline", "struct packet *p", *declared])
    signature = f"INLINE {'bool' if exits else 'void'} {c_name}({arguments})"
    source = (comment(steps[0] if steps else node, node["name"]), *function(signature, body))
    return Action(node["name"], c_name, tuple(params.values()), exits, source)


def _jump_target(step: Json) -> int:
    return abs(int(step["parameters"][-1]["value"], 16))


def primitive(scope: Expressions, step: Json) -> list[str]:
    program = scope.program
    match step["op"], *step["parameters"]:
        case "assign" | "set", target, value:
            return [assign(scope.field(target), scope.number(value))]
        case "_jump", _:
            return [f"goto step_{_jump_target(step)};"]
        case "_jump_if_zero", value, _:
            return [f"if (!{scope.number(value).test()}) goto step_{_jump_target(step)};"]
        case ("exit",):
            return ["return true;"]
        case "add_header", target:
            header = scope.header(target)
            fresh = f"{header.code} = (struct {header.type_name}){{.is_valid = true}};"
            return block(f"if (!{header.valid})", [fresh, f"p->length += {header.size};"])
        case "remove_header", target:
            header = scope.header(target)
            removal = [f"{header.code}.is_valid = false;", f"p->length -= {header.size};"]
            return block(f"if ({header.valid})", removal)
        case "assign_header", target, value:
            to, source = scope.header(target), scope.header(value)
            pairs = zip(to.fields.values(), source.fields.values(), strict=True)
            copies = [assign(into, unsigned(field.code, field.width)) for into, field in pairs]
            return [f"{to.code}.is_valid = {source.valid};", *block(f"if ({to.valid})", copies)]
        case "mark_to_drop", target:
            fields = scope.header(target).fields
            return [
                f"{fields['egress_spec'].code} = DROP_PORT;",
                f"{fields['mcast_grp'].code} = 0;",
            ]
        case "truncate", length:
            return [f"p->truncated_length = {scope.number(length).cut(32)};"]
        case op, session, field_list if op in CLONE_FLAGS:
            return [
                f"p->{CLONE_FLAGS[op]} = true;",
                f"p->clone_session = {scope.number(session).cut(15)};",
                f"p->clone_field_list = {scope.number(field_list).cut(16)};",
            ]
        case "modify_field_with_hash_based_offset", target, base, calculation, size:
            hashed = result_of(program, calculation["value"]).whole()
            start, count = scope.number(base).cut(64), scope.number(size).cut(64)
            value = f"({start} + {hashed} % clamp_u64({count}, 1, UINT64_MAX))"
            return [assign(scope.field(target), unsigned(value, 64))]
        case "modify_field_rng_uniform", target, low, high:
            bounds = f"{scope.number(low).cut(64)}, {scope.number(high).cut(64)}"
            return [
                assign(scope.field(target), unsigned(f"pipeline_random(pipeline, {bounds})", 64))
            ]
        case "register_read", target, name, index:
            register = program.registers[name["value"]]
            cell = unsigned(register.cell("index"), register.width)
            return _at_index(scope, register, index, assign(scope.field(target), cell))
        case "register_write", name, index, value:
            register = program.registers[name["value"]]
            write = f"{register.cell('index')} = {scope.number(value).cut(register.width)};"
            return _at_index(scope, register, index, write)
        case "count", name, index:
            array = program.arrays["counter_array", name["value"]]
            count = f"count_packet({array.name} + index * {array.words}, p->received_length);"
            return _at_index(scope, array, index, count)
        case "execute_meter", name, index, target:
            array = program.arrays["meter_array", name["value"]]
            meter = f"{array.name} + index * {array.words}"
            return _at_index(scope, array, index, mark(scope, target, meter, array.counts_bytes))
        case op, *_:
            raise Unsupported(FEATURES.get(op, f'the primitive "{op}"'))
    raise AssertionError("every step has an op")


def mark(scope: Expressions, target: Json, meter: str, counts_bytes: bool) -> str:
    tokens = "p->received_length" if counts_bytes else "1"
    return assign(scope.field(target), unsigned(f"meter_mark(pipeline, {meter}, {tokens})", 2))


def _at_index(
    scope: Expressions, array: Array | Register, index: Json, statement: str
) -> list[str]:
    """Runs the statement with `index` set, or does nothing if the index is out of bounds."""
    position = f"u64 index = {scope.number(index).cut(32)};"
    return block("", [position, *block(f"if (index < {array.size})", [statement])])


def field_lists(program: Program) -> list[str]:
    """Generates the function that copies a field list's metadata from a packet to its clone."""
    body = []
    for node in program.json["field_lists"]:
        kept = [
            program.field(item["value"]) for item in node["elements"] if item["type"] == "field"
        ]
        copies = [f"{field.code} = original->{field.member};" for field in kept]
        body += block(f"if (original->clone_field_list == {int(node['id'])})", copies)
    return function(
        "INLINE void keep_field_list(struct packet *p, const struct packet *original)", body
    )
