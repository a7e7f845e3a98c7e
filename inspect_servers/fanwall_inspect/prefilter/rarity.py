"""Guesses how seldom bytes occur in ordinary data. A wrong guess costs only speed."""

import math
import string
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from fanwall_inspect.prefilter.clauses import Test
from fanwall_inspect.prefilter.layout import UNBOUNDED, Is, Op
from fanwall_inspect.prefilter.steps import Step

# Triggers near a payload's start are mostly short, so a scanner of their own spares the rest of it.
NEAR = 24
_TRIGGER_BYTES = 16
_TYPICAL_PAYLOAD = 1448
_REPEAT_BITS = 0.3
_COMMON = {
    b"\0": 1.5,
    b" etaoinsr": 2.5,
    b"\n\r\xff\x01bcdfghjklmpquvwxyz": 3.5,
    (string.ascii_uppercase + string.digits + string.punctuation).encode(): 5,
}
# How surprising each byte is, in bits, in whichever of text, programs and noise has most of it.
_BITS = [next((bits for some, bits in _COMMON.items() if byte in some), 7) for byte in range(256)]


class Trigger(NamedTuple):
    """Bytes that are in every payload that a rule matches."""

    text: bytes
    nocase: bool
    end: int  # they end by here
    bits: float  # they are in about one packet in 2 ** bits


def trigger_of(test: Test) -> Trigger | None:
    contents = (step for clause in test.clauses for step in clause if _is_literal(step))
    triggers = (_trigger(step, test.longest) for step in contents)
    # A run of one byte would make Hyperscan stop at every place in a longer run.
    usable = (each for each in triggers if len(set(each.text)) > 1 or each.end <= NEAR)
    return max(usable, key=lambda trigger: trigger.bits, default=None)


def rarest_places(text: bytes) -> tuple[int, int]:
    order = sorted(range(len(text)), key=lambda place: -_BITS[text[place]])
    other = next((place for place in order if text[place] != text[order[0]]), order[-1])
    return order[0], other


def quickest_order(test: Test) -> Iterator[Step]:
    """First the clauses that need no search, then those most likely to fail."""
    for clause in sorted(test.clauses, key=_cost):
        rarest = max(filter(_is_literal, clause), key=_bits, default=clause[0])
        if rarest is not clause[0] and clause[0].has(Is.RETRIED) and _searches(clause[0]):
            # One search for this is quicker than a try at every place of a commoner content.
            flags = rarest.flags & Is.NOCASE | Is.LAST
            yield Step(Op.CONTENT, flags, value=UNBOUNDED, text=rarest.text)
        yield from clause


def _cost(clause: list[Step]) -> tuple[bool, bool, float]:
    is_costly = any(step.op in (Op.PCRE, Op.ENTROPY) for step in clause)
    return is_costly, _searches(clause[0]), -sum(map(_bits, filter(_is_literal, clause)))


def _searches(step: Step) -> bool:
    return step.op is Op.CONTENT and step.value > 4 * _TRIGGER_BYTES


def _bits(step: Step) -> float:
    return sum(_BITS[byte] for byte in step.text[:32])


def _is_literal(step: Step) -> bool:
    return step.op is Op.CONTENT and step.moves_cursor


def _trigger(step: Step, longest: int) -> Trigger:
    # Hyperscan looks first at a literal's end, so one that ends in padding makes padding slow.
    text = step.text.rstrip(b"\0 ") or step.text
    repeats = zip(text, (None, *text), strict=False)
    sums = [0, *accumulate(_REPEAT_BITS if now == last else _BITS[now] for now, last in repeats)]
    size = min(len(text), _TRIGGER_BYTES)
    start = max(
        range(len(text) - size + 1),
        key=lambda at: sums[at + size] - sums[at] + 4 * _BITS[text[at + size - 1]],
    )
    is_anchored = not (step.has(Is.RELATIVE) or step.uses_variables)
    end = min(longest, max(step.offset, 0) + step.value if is_anchored else longest)
    places = max(min(end, _TYPICAL_PAYLOAD) - len(step.text) + 1, 1)
    bits = sums[start + size] - sums[start] - math.log2(places)
    return Trigger(text[start : start + size], step.has(Is.NOCASE), end, bits)
