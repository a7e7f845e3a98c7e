"""Each payload keyword as a step for chain.c, which matches wherever Suricata 7 or 8 would.

Only the plain spellings are read. Any other raises Unread, and its caller leaves the keyword out.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fanwall.signatures.syntax import Option
from fanwall_inspect.prefilter.layout import UNBOUNDED, Is, Op, Operator

LEAVE_CURSOR = ("isdataat", "byte_test", "entropy")

_ENTROPY = re.compile(r"([<>])=?\s*([0-9](?:\.[0-9]+)?)")
_QUOTED = re.compile(r'(!?)[ \t]*"(.+)"', re.DOTALL)
_PIECE = re.compile(rb'\|((?:[ ,]*[0-9a-fA-F]){2,})[ ,]*\||\\([:;\\"])|([^|\\"]+)|(.)', re.DOTALL)
_DECIMAL = re.compile(r"0|-?[1-9][0-9]*")
_HEXADECIMAL = re.compile(r"0[xX][0-9a-fA-F]+")
_BASES = {"oct": 8, "dec": 10, "hex": 16}
_TESTS = {
    "=": Operator.EQUAL,
    "<": Operator.LESS,
    ">": Operator.GREATER,
    "<=": Operator.AT_MOST,
    ">=": Operator.AT_LEAST,
    "&": Operator.AND,
    "^": Operator.XOR,
}
_ARITHMETIC = {
    "+": Operator.ADD,
    "-": Operator.SUBTRACT,
    "*": Operator.MULTIPLY,
    "/": Operator.DIVIDE,
    "<<": Operator.SHIFT_LEFT,
    ">>": Operator.SHIFT_RIGHT,
}
_WORDS = {
    "relative": Is.RELATIVE,
    "little": Is.LITTLE,
    "from_beginning": Is.FROM_BEGINNING,
    "from_end": Is.FROM_END,
}
# The options of pcre2.h that a pcre's flags stand for.
_PCRE_OPTIONS = {
    **{"A": 0x80000000, "E": 0x10, "G": 0x40000, "i": 0x8, "m": 0x400, "s": 0x20, "x": 0x80},
    **dict.fromkeys("BOR", 0),
}
_REGEX = re.compile(rb"/(.*)(?<!(?<!\\)\\)/([%b]*)" % "".join(_PCRE_OPTIONS).encode())
_LONGEST_WINDOW = 65535  # Suricata's sum of an offset and a depth wraps past this

Variables = Mapping[str, int]
T = TypeVar("T")


class Unread(ValueError):
    pass


@dataclass
class Step:
    """layout.Step describes the fields."""

    op: Op
    flags: int = 0
    offset: int = 0
    value: int = 0
    millibits: int = 0
    text: bytes = b""
    mask: int = 0
    multiplier: int = 1
    post_offset: int = 0
    operator: Operator = Operator.EQUAL
    offset_variable: int = 0
    value_variable: int = 0
    result_variable: int = 0
    width: int = 0
    base: int = 0
    align: int = 1

    def has(self, flag: Is) -> bool:
        return bool(self.flags & flag.value)

    @property
    def moves_cursor(self) -> bool:
        return self.op.name.lower() not in LEAVE_CURSOR and not self.has(Is.NEGATED)

    @property
    def uses_variables(self) -> bool:
        return bool(self.offset_variable or self.value_variable or self.result_variable)


def content(option: Option) -> Step:
    """The content anywhere in the payload, in this case."""
    negated, quoted = _unquoted(option)
    text = bytearray()
    for digits, escaped, plain, stray in _PIECE.findall(quoted):
        digits = digits.translate(None, b" ,")
        if stray or len(digits) % 2:
            raise Unread
        text += bytes.fromhex(digits.decode()) + escaped + plain
    return Step(Op.CONTENT, negated, value=UNBOUNDED, text=bytes(text))


def confine(step: Step, modifiers: Sequence[Option], variables: Variables) -> None:
    """Sets a content's window. If it raises, the content is as it was."""
    given = {name: value for name, value in modifiers if name in ("offset", "distance")}
    limits = {name: value for name, value in modifiers if name in ("depth", "within")}
    if any(name == "startswith" for name, _ in modifiers):
        limits["startswith"] = str(len(step.text))
    relative = {name in ("distance", "within") for name in (*given, *limits)}
    if len(relative) > 1 or len(limits) > 1:
        raise Unread
    offset, offset_variable = _operand(next(iter(given.values()), "0"), variables, hexadecimal=True)
    size = next(iter(limits.values()), str(UNBOUNDED))
    limit, limit_variable = _operand(size, variables, hexadecimal=True)
    # Beside most variables Suricata looks further than the rule says, and 7 and 8 differ.
    is_loose = bool(offset_variable or (limit_variable and "within" not in limits))
    is_loose |= bool(limits) and abs(offset) + limit > _LONGEST_WINDOW
    if limit < 0 or abs(offset) > UNBOUNDED or (step.has(Is.NEGATED) and is_loose):
        raise Unread
    step.offset, step.offset_variable = offset, offset_variable
    step.value, step.value_variable = (UNBOUNDED, 0) if is_loose else (limit, limit_variable)
    step.flags |= Is.RELATIVE if True in relative else 0


def pcre(option: Option, variables: Variables) -> Step:
    negated, quoted = _unquoted(option)
    if not (match := _REGEX.fullmatch(quoted)):
        raise Unread
    flags = match[2].decode()
    options = sum(_PCRE_OPTIONS[flag] for flag in set(flags))
    relative = Is.RELATIVE if "R" in flags else 0
    return Step(Op.PCRE, negated | relative, value=options, text=match[1])


def isdataat(option: Option, variables: Variables) -> Step:
    place, *words = option.arguments
    if words not in ([], ["relative"], ["relative", "rawbytes"]):
        raise Unread
    step = Step(Op.ISDATAAT, (Is.NEGATED if place[:1] == "!" else 0) | (Is.RELATIVE * bool(words)))
    step.value, step.value_variable = _operand(place.removeprefix("!"), variables)
    # Suricata can take a variable's number for the 1 of `!1,relative`.
    if not 0 <= step.value <= 65535 or (step.value_variable and step.has(Is.NEGATED) and words):
        raise Unread
    return step


def byte_test(option: Option, variables: Variables) -> Step:
    width, test, value, offset, *words = _at_least(4, option)
    step = _reading(Op.BYTE_TEST, width, offset, variables)
    step.flags |= Is.NEGATED if test[:1] == "!" else 0
    step.operator = _choice(_TESTS, test.removeprefix("!").strip() or "=")
    step.value, step.value_variable = _operand(value, variables, hexadecimal=True)
    named = _apply_words(step, words, "bitmask")
    step.mask = _number(named.get("bitmask", "0"), hexadecimal=True)
    if not 0 <= step.value < 1 << 64 or ("bitmask" in named and not 0 < step.mask < 1 << 32):
        raise Unread
    return step


def byte_jump(option: Option, variables: Variables) -> Step:
    width, offset, *words = _at_least(2, option)
    step = _reading(Op.BYTE_JUMP, width, offset, variables)
    named = _apply_words(step, words, "multiplier", "post_offset", "align")
    step.multiplier = _small(named.get("multiplier", "1"))
    step.post_offset = _small(named.get("post_offset", "0"), signed=True)
    step.align = 4 if "align" in named else 1
    return step


def byte_extract(option: Option, variables: Variables) -> Step:
    width, offset, _, *words = _at_least(3, option)
    step = _reading(Op.BYTE_EXTRACT, width, offset, {})
    named = _apply_words(step, words, "multiplier", "align")
    step.multiplier = _small(named.get("multiplier", "1"))
    step.align = _choice({"1": 1, "2": 2, "4": 4}, named.get("align", "1"))
    return step


def byte_math(option: Option, variables: Variables) -> Step:
    named = _named(option.arguments)
    try:
        step = _reading(Op.BYTE_MATH, named.pop("bytes"), named.pop("offset"), {})
        step.operator = _choice(_ARITHMETIC, named.pop("oper"))
        step.value, step.value_variable = _operand(named.pop("rvalue"), variables)
        del named["result"]
    except KeyError:
        raise Unread from None
    words = [named.pop("endian", "big")]
    words += ["string", named.pop("string")] if "string" in named else []
    _apply_words(step, [*words, *named])
    if not 0 <= step.value < 1 << 32:
        raise Unread
    return step


def entropy(option: Option, variables: Variables) -> Step:
    named = _named(option.arguments)
    test = _ENTROPY.fullmatch(named.pop("value", ""))
    offset, size = (_small(named.pop(name, "0")) for name in ("offset", "bytes"))
    if not test or named:
        raise Unread
    # The margin covers any difference in rounding.
    millibits = max(round(1000 * float(test[2])) + (2 if test[1] == "<" else -2), 0)
    operator = _TESTS[f"{test[1]}="]
    return Step(Op.ENTROPY, offset=offset, value=size, millibits=millibits, operator=operator)


def result_name(option: Option) -> str:
    """The variable that a keyword sets, if any."""
    if option.name == "byte_extract":
        return re.split(r"[\s:;]", "".join(option.arguments[2:3]))[0]  # as Suricata 8 cuts it
    words = (argument.split() for argument in option.arguments)
    return next((word[-1] for word in words if word[:1] == ["result"]), "")


READERS = {
    reader.__name__: reader
    for reader in (pcre, isdataat, byte_test, byte_jump, byte_extract, byte_math, entropy)
}


def _unquoted(option: Option) -> tuple[int, bytes]:
    if not (match := _QUOTED.fullmatch(option.value)) or "\0" in option.value:
        raise Unread
    return Is.NEGATED if match[1] else 0, match[2].encode(errors="surrogateescape")


def _reading(op: Op, width: str, offset: str, variables: Variables) -> Step:
    step = Step(op, width=_small(width))
    step.offset, step.offset_variable = _operand(offset, variables)
    if abs(step.offset) > 65535:
        raise Unread
    return step


def _apply_words(step: Step, words: Sequence[str], *names: str) -> dict[str, str]:
    """Applies the words that all byte keywords share. Returns those of `names`, with values."""
    named = _named(words)
    found = {name: named.pop(name) for name in names if name in named}
    bases = [_BASES[name] for name in named if name in _BASES]
    is_string = "string" in named
    if (
        any(named.values())
        or not named.keys() <= {*_WORDS, *_BASES, "string", "big"}
        or {"big", "little"} <= named.keys()
        or len(bases) != is_string
        or not is_string <= step.width <= (20 if is_string else 8)
    ):
        raise Unread
    step.flags |= sum(_WORDS.get(name, 0) for name in named)
    step.base = sum(bases)
    return found


def _named(words: Sequence[str]) -> dict[str, str]:
    named = {name: value.strip() for name, _, value in (word.partition(" ") for word in words)}
    if len(named) != len(words):
        raise Unread
    return named


def _at_least(count: int, option: Option) -> list[str]:
    if len(arguments := option.arguments) < count:
        raise Unread
    return arguments


def _operand(text: str, variables: Variables, *, hexadecimal: bool = False) -> tuple[int, int]:
    """A constant and a variable's number, of which one is 0."""
    return (0, variables[text]) if text in variables else (_number(text, hexadecimal), 0)


def _number(text: str, hexadecimal: bool = False) -> int:
    if len(text) > 24 or not (
        _DECIMAL.fullmatch(text) or (hexadecimal and _HEXADECIMAL.fullmatch(text))
    ):
        raise Unread
    return int(text, 0)


def _small(text: str, *, signed: bool = False) -> int:
    if not (-65535 if signed else 0) <= (number := _number(text)) <= 65535:
        raise Unread
    return number


def _choice(choices: Mapping[str, T], text: str) -> T:
    if text not in choices:
        raise Unread
    return choices[text]
