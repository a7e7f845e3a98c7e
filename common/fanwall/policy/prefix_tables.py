"""Longest-prefix tables with no needless entry."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from fanwall.policy.ranges import Prefix

T = TypeVar("T")


def prefix_table(
    candidates: Iterable[Prefix], width: int, value_at: Callable[[int], T]
) -> Iterator[tuple[Prefix, T]]:
    """The fewest candidates, with their values, that make a longest-prefix match give `value_at`.

    `value_at` must be constant over each candidate, apart from the longer candidates inside it.
    """
    ordered = sorted({(0, 0), *candidates})
    ends = [first + (1 << width - length) for first, length in ordered]
    parents: list[int] = []
    exposed = [first for first, _ in ordered]  # for each, its first number outside longer ones
    enclosing: list[int] = []
    for index, (first, _) in enumerate(ordered):
        while enclosing and ends[enclosing[-1]] <= first:
            enclosing.pop()
        parents.append(enclosing[-1] if enclosing else -1)
        if enclosing and exposed[enclosing[-1]] == first:
            exposed[enclosing[-1]] = ends[index]
        enclosing.append(index)

    values: list[T | None] = []
    for index, prefix in enumerate(ordered):
        inherited = values[parents[index]] if index else None
        value = value_at(exposed[index]) if exposed[index] < ends[index] else inherited
        values.append(value)
        if value is not None and value != inherited:
            yield prefix, value
