"""Sets of integers as sorted ranges, or "runs". Addresses, ports and services take this form."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from operator import itemgetter

Range = tuple[int, int]  # first and last, both included
Ranges = tuple[Range, ...]  # sorted, and no two overlap or touch
Prefix = tuple[int, int]  # value and length


def merge(ranges: Iterable[Range]) -> Ranges:
    return merge_sorted(sorted(ranges, key=itemgetter(0)))


def merge_sorted(ranges: Iterable[Range]) -> Ranges:
    merged: list[Range] = []
    end = -2
    for run in ranges:
        if run[0] > end + 1:
            merged.append(run)
            end = run[1]
        elif run[1] > end:
            end = run[1]
            merged[-1] = (merged[-1][0], end)
    return tuple(merged)


def subtract(ranges: Ranges, removed: Ranges) -> Ranges:
    left: list[Range] = []
    for first, last in ranges:
        for cut_first, cut_last in reaching(removed, first, last):
            if cut_first > first:
                left.append((first, cut_first - 1))
            first = cut_last + 1
        if first <= last:
            left.append((first, last))
    return tuple(left)


def intersect(ranges: Ranges, others: Ranges) -> Ranges:
    if len(ranges) > len(others):
        ranges, others = others, ranges
    common: list[Range] = []
    for first, last in ranges:
        for low, high in reaching(others, first, last):
            common.append((max(first, low), min(last, high)))
    return tuple(common)


def reaching(ranges: Ranges, first: int, last: int) -> Ranges:
    """The runs that overlap first..last."""
    start = bisect_right(ranges, (first,))
    if start and ranges[start - 1][1] >= first:
        start -= 1
    return ranges[start : bisect_right(ranges, (last + 1,), start)]


def contains(ranges: Ranges, value: int) -> bool:
    index = bisect_right(ranges, (value + 1,))
    return index > 0 and value <= ranges[index - 1][1]


def size(ranges: Ranges) -> int:
    return sum(last - first + 1 for first, last in ranges)


def prefixes(first: int, last: int, width: int) -> Iterator[Prefix]:
    """The fewest prefixes that cover a run of `width`-bit numbers."""
    while first <= last:
        alignment = (first & -first).bit_length() - 1 if first else width
        free_bits = min(alignment, (last - first + 1).bit_length() - 1)
        yield first, width - free_bits
        first += 1 << free_bits
