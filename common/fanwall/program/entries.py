"""Table entries as plain values, by the names in the P4 program."""

from typing import NamedTuple

# Exact: the value. Ternary: (value, mask). LPM: (value, prefix length).
Match = int | tuple[int, int]
Call = tuple[str, tuple[tuple[str, int], ...]]  # an action and its parameters


class Entry(NamedTuple):
    table: str
    match: tuple[tuple[str, Match], ...]  # a ternary or LPM key that is left out matches anything
    action: str
    params: tuple[tuple[str, int], ...] = ()
    priority: int = 0  # in a table with a ternary key: above 0, and the highest wins

    def by_prefix(self) -> tuple[tuple[int, int], Call]:
        """For an entry whose key `address` is a prefix: that prefix, and what the entry does."""
        prefix = dict(self.match).get("address", (0, 0))
        assert isinstance(prefix, tuple)
        return prefix, (self.action, self.params)


def entry(
    table: str, match: dict[str, Match], action: str, priority: int = 0, /, **params: int
) -> Entry:
    return Entry(table, tuple(match.items()), action, tuple(params.items()), priority)


class Shape:
    """A table, action and field names that many exact entries share, for the fastest writes."""

    def __init__(self, table: str, keys: str, action: str = "", params: str = "") -> None:
        """`keys` and `params` are names, with spaces between them."""
        self.table, self.action = table, action
        self.keys, self.params = keys.split(), params.split()

    def entry(self, values: tuple[int, ...]) -> Entry:
        """`values` has the keys' values first, and then the parameters'."""
        match = tuple(zip(self.keys, values, strict=False))
        params = tuple(zip(self.params, values[len(self.keys) :], strict=True))
        return Entry(self.table, match, self.action, params)


Row = tuple[Shape, tuple[int, ...]]
