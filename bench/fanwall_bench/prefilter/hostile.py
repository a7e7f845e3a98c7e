"""Payloads that are made from a rule set to be slow for its prefilter."""

import random
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from fanwall_inspect.prefilter import steps
from fanwall_inspect.rules.payload import is_literal
from fanwall_inspect.rules.placement import Match

_DISTINCT_SEGMENTS = 200
_TRIES = 400  # to add a content to a segment that must stay clear
_FINALISTS, _FINAL_TIMINGS = 50, 5

_Suspects = Callable[[bytes], object]  # the prefilter, which returns None for a cleared segment


def _contents(match: Match) -> list[bytes]:
    found = []
    for option in filter(is_literal, match.options):
        with suppress(steps.Unread):
            found.append(steps.content(option).text)
    return [text for text in found if text]


def _repeated(text: bytes, size: int) -> bytes:
    return (text * (size // len(text) + 1))[:size]


def _slowest(texts: Iterable[bytes], suspects: _Suspects, size: int) -> bytes:
    """Of the segments that each repeat one text, the one that takes the prefilter longest."""

    def nanoseconds(text: bytes, timings: int = 2) -> int:
        segment, times = _repeated(text, size), []
        for _ in range(timings):
            start = time.perf_counter_ns()
            suspects(segment)
            times.append(time.perf_counter_ns() - start)
        return min(times)

    finalists = sorted(texts, key=nanoseconds)[-_FINALISTS:]
    return _repeated(max(finalists, key=lambda text: nanoseconds(text, _FINAL_TIMINGS)), size)


def _cleared(texts: Sequence[bytes], suspects: _Suspects, size: int, seed: int) -> bytes:
    """A segment of as many texts as leave it clear, so that the prefilter cannot stop early."""
    segment = b""
    for text in random.Random(seed).choices(texts, k=_TRIES):
        if len(segment) < size and not suspects((segment + text).ljust(size)[:size]):
            segment += text
    return segment.ljust(size)[:size]


def hostile_payloads(filters: Sequence[Match], suspects: _Suspects, size: int) -> dict[str, bytes]:
    """Each payload is to be repeated, and cut into segments of `size` bytes."""
    one_byte = _slowest((bytes([value]) for value in range(256)), suspects, size)
    payloads = {"the slowest run of one byte": one_byte}
    rules = [contents for contents in map(_contents, filters) if contents]
    if not (texts := sorted({text for contents in rules for text in contents})):
        return payloads
    random.Random(0).shuffle(texts)
    wholes = sorted({b"".join(contents) for contents in rules})
    seeds = range(_DISTINCT_SEGMENTS)
    return payloads | {
        "the slowest content, repeated": _slowest(texts, suspects, size),
        "the slowest rule's contents, repeated": _slowest(wholes, suspects, size),
        "all contents, shuffled": b"".join(texts),
        "contents that make no suspect": b"".join(
            _cleared(texts, suspects, size, n) for n in seeds
        ),
    }
