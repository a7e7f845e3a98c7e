"""The parser and the deparser."""

from .actions import JUMPS, primitive
from .expressions import Expressions, Number, assign, bits_of, constant, unsigned
from .packing import Piece, load, store
from .program import Program
from .source import (
    Json,
    Names,
    Unsupported,
    block,
    checked_width,
    comment,
    function,
    literal,
    ones,
    stage,
)


class StateExpressions(Expressions):
    """Expressions in a parser state, which may look ahead. Records the bytes that they need."""

    bytes_needed = 0

    def number(self, node: Json) -> Number:
        if node.get("type") == "lookahead":
            return unsigned(*self.piece(node))
        return super().number(node)

    def piece(self, node: Json) -> Piece:
        if node["type"] != "lookahead":
            field = self.field(node)
            return bits_of(field), field.width
        offset, width = abs(int(node["value"][0])), checked_width(node["value"][1], "a lookahead")
        self.bytes_needed = max(self.bytes_needed, (offset + width + 7) // 8)
        return load("p->payload", offset, width), width

    def guarded(self, lines: list[str]) -> list[str]:
        if not self.bytes_needed:
            return lines
        return [f"if (p->payload_length < {self.bytes_needed}) goto too_short;", *lines]


def parser(program: Program) -> list[str]:
    (node,) = program.json["parsers"]
    names = Names()
    labels = {
        state["name"]: names.claim(f"state_{state['name']}") for state in node["parse_states"]
    }
    jumps = {None: "return;"} | {name: f"goto {label};" for name, label in labels.items()}
    body = [jumps[node["init_state"]]]
    for state in node["parse_states"]:
        body.append(f"{labels[state['name']]}:")
        for step in state["parser_ops"]:
            scope = StateExpressions(program)
            body += scope.guarded(_step(scope, step))
        scope = StateExpressions(program)
        body += scope.guarded(_transitions(scope, state, jumps))
    body += ["too_short:", _error(program, constant(program.errors["PacketTooShort"]))]
    return [comment(node, "the parser"), *stage("parse", body)]


def _error(program: Program, code: Number) -> str:
    return assign(program.field(["standard_metadata", "parser_error"]), code)


def _advance(size: object) -> list[str]:
    return [f"p->payload += {size};", f"p->payload_length -= {size};"]


def _step(scope: StateExpressions, step: Json) -> list[str]:
    program = scope.program
    match step["op"], *step["parameters"]:
        case "extract", {"type": "regular", "value": name}:
            header = program.headers[name]
            scope.bytes_needed = header.size
            lines: list[str] = []
            offset = 0
            for field in header.fields.values():
                lines.append(f"{field.code} = {load('p->payload', offset, field.width)};")
                offset += field.width
            return [*lines, f"{header.code}.is_valid = true;", *_advance(header.size)]
        case "extract", _:
            raise Unsupported("header stack operations")
        case "advance", amount:
            invalid = _error(program, constant(program.errors["ParserInvalidArgument"]))
            body = [
                f"u64 bits = {scope.number(amount).cut(32)};",
                *block("if (bits % 8)", [invalid, "return;"]),
                "if (p->payload_length < bits / 8) goto too_short;",
                *_advance("bits / 8"),
            ]
            return block("", body)
        case "verify", condition, code:
            failure = [_error(program, scope.number(code)), "return;"]
            return block(f"if (!{scope.number(condition).test()})", failure)
        case "primitive", inner if inner["op"] not in (*JUMPS, "exit"):
            return primitive(scope, inner)
        case "set", _, _:
            return primitive(scope, step)
        case _:
            raise Unsupported(f'the parser operation "{step["op"]}"')


def _transitions(scope: StateExpressions, state: Json, jumps: dict[str | None, str]) -> list[str]:
    key = [scope.piece(item) for item in state["transition_key"]]
    lines: list[str] = []
    for transition in state["transitions"]:
        jump = jumps[transition["next_state"]]
        if transition.get("type") == "default" or transition["value"] == "default":
            return [*lines, jump]
        value = int(transition["value"], 16)
        mask = int(transition["mask"], 16) if transition["mask"] else -1
        tests: list[str] = []
        for code, width in reversed(key):  # BMv2 pads each key field to whole bytes
            padded = (width + 7) // 8 * 8
            wanted, cared = value & mask & ones(padded), mask & ones(width)
            if cared or wanted:
                masked = code if cared == ones(width) else f"({code} & {literal(cared)})"
                tests.insert(0, f"{masked} == {literal(wanted)}")
            value, mask = value >> padded, mask >> padded
        lines.append(f"if ({' && '.join(tests) or 'true'}) {jump}")
    return [*lines, "return;"]


def deparser(program: Program) -> list[str]:
    (node,) = program.json["deparsers"]
    if node.get("primitives"):
        raise Unsupported("deparsers that do more than emit")
    headers = [program.headers[name] for name in node["order"]]
    sizes = [f"length += {header.valid} ? {header.size} : 0;" for header in headers]
    body = []
    for header in headers:
        pieces = [(field.code, field.width) for field in header.fields.values()]
        body += block(f"if ({header.valid})", [*store("out", pieces), f"out += {header.size};"])
    return [
        *function(
            "INLINE size_t deparsed_length(const struct packet *p)",
            ["size_t length = 0;", *sizes, "return length;"],
        ),
        *function("INLINE void deparse(const struct packet *p, u8 *out)", body),
    ]
