"""Expressions. BMv2 computes with unbounded integers; here each value carries its bounds.

Sums, products, left shifts and bitwise operations stay correct modulo a power of two, so they may
wrap. Other operations need exact operands, and are refused if those may pass 128 bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .program import Field, Header, Program
from .source import Json, Unsupported, literal, ones

C_TYPES = {
    "u64": (0, ones(64)),
    "i64": (-(2**63), ones(63)),
    "u128": (0, ones(128)),
    "i128": (-(2**127), ones(127)),
}
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
LONGEST_SHIFT = 256  # longer shifts are clamped to this, which already overflows 128 bits


@dataclass(frozen=True)
class Number:
    low: int
    high: int
    render: Callable[[int], str]  # given 64 or 128, C for the value modulo 2 to that power
    truth: str | None = None  # C for the value as a condition, if simpler than `!= 0`

    def fits(self, width: int) -> bool:
        return self.low >= 0 and self.high <= ones(width)

    def wrapped(self, bits: int) -> str:
        if bits > 64 and self.fits(64):
            return f"(u128){self.render(64)}"
        return self.render(bits)

    def cut(self, width: int) -> str:
        """C for the value's low `width` bits."""
        if self.low == self.high:
            return literal(self.low & ones(width))
        code = self.wrapped(word_bits(width))
        return code if self.fits(width) else f"({code} & {literal(ones(width))})"

    def whole(self, c_type: str | None = None) -> str:
        c_type = c_type or type_for(self)
        code = self.wrapped(int(c_type[1:]))
        return code if c_type.startswith("u") else f"({c_type}){code}"

    def test(self) -> str:
        return self.truth or f"({self.whole()} != 0)"


def word_bits(width: int) -> int:
    return 64 if width <= 64 else 128


def type_for(*numbers: Number) -> str:
    for name, (low, high) in C_TYPES.items():
        if all(low <= number.low and number.high <= high for number in numbers):
            return name
    raise Unsupported("arithmetic on values of over 128 bits")


def constant(value: int) -> Number:
    return Number(value, value, lambda bits: f"(u{bits}){literal(value & ones(bits))}")


def computed(code: str, low: int, high: int) -> Number:
    return Number(low, high, lambda bits: f"(u{bits}){code}")


def unsigned(code: str, width: int) -> Number:
    return computed(code, 0, ones(width))


def boolean(code: str) -> Number:
    return Number(0, 1, unsigned(code, 1).render, code)


def sign_extended(number: Number, width: int) -> Number:
    def render(bits: int) -> str:
        if width >= bits:
            return number.wrapped(bits)
        return f"sign_extend_u{bits}({number.wrapped(bits)}, {width})"

    return Number(-(1 << width - 1), ones(width - 1), render)


def bits_of(field: Field) -> str:
    return f"read_field({field.code})" if field.width <= 64 else field.code


def read(field: Field) -> Number:
    number = unsigned(bits_of(field), field.width)
    return sign_extended(number, field.width) if field.signed else number


def assign(field: Field, number: Number) -> str:
    return f"{field.code} = {number.cut(field.width)};"


class Expressions:
    """Translates the expressions of one action or parser state, or of a control's conditions."""

    def __init__(self, program: Program, params: Sequence[Number] = ()) -> None:
        self.program = program
        self._params = params

    def number(self, node: Json) -> Number:
        if "op" in node:
            return self._operation(node)
        value = node["value"]
        match node["type"]:
            case "expression":
                return self.number(value)
            case "field":
                return read(self.program.field(value))
            case "hexstr":
                return constant(int(value, 16))
            case "bool":
                return constant(int(value))
            case "runtime_data" | "local":
                return self._params[value]
            case "header_stack" | "stack_field":
                raise Unsupported("header stack operations")
            case kind:
                raise Unsupported(f'"{kind}" operands here')

    def field(self, node: Json) -> Field:
        if node["type"] != "field":
            self.number(node)  # raises a more specific Unsupported, if there is one
            raise Unsupported(f'assignment to "{node["type"]}" operands')
        return self.program.field(node["value"])

    def header(self, node: Json) -> Header:
        if node["type"] != "header":
            raise Unsupported("header stack operations")
        return self.program.headers[node["value"]]

    def _operation(self, node: Json) -> Number:
        op = node["op"]
        if op == "access_field" or "stack" in op:
            raise Unsupported("header stack operations")
        if op == "valid":
            return boolean(self.header(node["right"]).valid)
        right = self.number(node["right"])
        if node.get("left") is None:
            return _unary(op, right)
        left = self.number(node["left"])
        if op == "?":
            return _choice(self.number(node["cond"]), left, right)
        return _binary(op, left, right)


def _unary(op: str, operand: Number) -> Number:
    match op:
        case "b2d":
            return operand
        case "d2b":
            return boolean(operand.test())
        case "not":
            return boolean(f"(!{operand.test()})")
        case "-":
            return _binary("-", constant(0), operand)
        case "~":
            return Number(~operand.high, ~operand.low, lambda bits: f"~{operand.wrapped(bits)}")
        case _:
            raise Unsupported(f'the operator "{op}"')


def _choice(condition: Number, yes: Number, no: Number) -> Number:
    return Number(
        min(yes.low, no.low),
        max(yes.high, no.high),
        lambda bits: f"({condition.test()} ? {yes.wrapped(bits)} : {no.wrapped(bits)})",
    )


def _binary(op: str, left: Number, right: Number) -> Number:
    match op:
        case "and" | "or":
            return boolean(f"({left.test()} {'&&' if op == 'and' else '||'} {right.test()})")
        case "+" | "-" | "*" | "&" | "|" | "^":
            low, high = _bounds(op, left, right)
            return Number(
                low, high, lambda bits: f"({left.wrapped(bits)} {op} {right.wrapped(bits)})"
            )
        case "<<" | ">>":
            return _shift(op, left, right)
        case "/" | "%" if left.low >= 0 and right.low > 0:
            c_type = type_for(left, right)
            return computed(f"({left.whole(c_type)} {op} {right.whole(c_type)})", 0, left.high)
        case "two_comp_mod" if right.low == right.high:
            return sign_extended(left, right.low)
        case "sat_cast" if right.low == right.high:
            return _clamp(left, -(1 << right.low - 1), ones(right.low - 1))
        case "usat_cast" if right.low == right.high:
            return _clamp(left, 0, ones(right.low))
        case _ if op in COMPARISONS:
            c_type = type_for(left, right)
            return boolean(f"({left.whole(c_type)} {op} {right.whole(c_type)})")
        case _:
            raise Unsupported(f'the operator "{op}" on these operands')


def _bounds(op: str, left: Number, right: Number) -> tuple[int, int]:
    if op == "+":
        return left.low + right.low, left.high + right.high
    if op == "-":
        return left.low - right.high, left.high - right.low
    if op == "*":
        corners = [a * b for a in (left.low, left.high) for b in (right.low, right.high)]
        return min(corners), max(corners)
    natural = [number.high for number in (left, right) if number.low >= 0]
    if op == "&" and natural:
        return 0, min(natural)
    width = max(end.bit_length() for end in (left.low, left.high, right.low, right.high))
    return (0 if len(natural) == 2 else -(1 << width)), ones(width)


def _shift(op: str, value: Number, count: Number) -> Number:
    if count.low < 0:
        raise Unsupported("shifts by a signed amount")
    amount = count.whole() if count.fits(64) else _clamp(count, 0, LONGEST_SHIFT).cut(64)
    corners = [
        end << min(places, LONGEST_SHIFT) if op == "<<" else end >> places
        for end in (value.low, value.high)
        for places in (count.low, count.high)
    ]
    low, high = min(corners), max(corners)
    if op == "<<":
        return Number(
            low, high, lambda bits: f"shift_left_u{bits}({value.wrapped(bits)}, {amount})"
        )
    return computed(f"shift_right_{type_for(value)}({value.whole()}, {amount})", low, high)


def _clamp(value: Number, low: int, high: int) -> Number:
    operands = (value, constant(low), constant(high))
    c_type = type_for(*operands)
    arguments = ", ".join(operand.whole(c_type) for operand in operands)
    return computed(f"clamp_{c_type}({arguments})", low, high)
