"""Table entries as plain values, by the names in the P4 program."""

from typing import NamedTuple

# Exact: the value. Ternary: (value, mask). LPM: (value, prefix length).
Match = int | tuple[int, int]


class Entry(NamedTuple):
    table: str
    match: tuple[tuple[str, Match], ...]  # a ternary or LPM key that is left out matches anything
    action: str
    params: tuple[tuple[str, int], ...] = ()
    priority: int = 0  # in a table with a ternary key: above 0, and the highest wins


def entry(
    table: str, match: dict[str, Match], action: str, priority: int = 0, /, **params: int
) -> Entry:
    return Entry(table, tuple(match.items()), action, tuple(params.items()), priority)
