"""Keeping some of the switch's tables equal to a wanted set of entries."""

from collections.abc import Iterable, Iterator

from fanwall.program.entries import Entry, Match
from fanwall.program.pipeline import DELETE, INSERT, MODIFY
from fanwall_controller.p4runtime.switch import Switch

_Key = tuple[str, frozenset[tuple[str, Match]], int]


def _key(entry: Entry) -> _Key:
    """An entry's identity. It omits wildcard fields, as the switch does when it reads one back."""
    match = frozenset(pair for pair in entry.match if isinstance(pair[1], int) or pair[1][1])
    return entry.table, match, entry.priority


def _same_action(one: Entry, other: Entry) -> bool:
    return one.action == other.action and dict(one.params) == dict(other.params)


class Installed:
    """A local copy of some tables' entries. After a refused write, load() reads them again."""

    def __init__(self, switch: Switch, tables: Iterable[str]) -> None:
        self._switch = switch
        self._tables = tuple(tables)
        self._entries: dict[_Key, Entry] = {}

    async def load(self) -> None:
        found = await self._switch.read_tables(self._tables)
        self._entries = {_key(entry): entry for entry in found}

    @property
    def entries(self) -> Iterable[Entry]:
        return self._entries.values()

    def holds(self, entry: Entry) -> bool:
        present = self._entries.get(_key(entry))
        return present is not None and _same_action(present, entry)

    def equals(self, entries: Iterable[Entry]) -> bool:
        wanted = list(entries)
        return len(wanted) == len(self._entries) and all(map(self.holds, wanted))

    async def become(self, entries: Iterable[Entry]) -> None:
        """Adds before it removes, so that traffic which both sets match is always matched."""
        wanted = {_key(entry): entry for entry in entries}
        await self.put(wanted.values())
        await self.remove([entry for key, entry in self._entries.items() if key not in wanted])

    async def put(self, entries: Iterable[Entry]) -> None:
        await self._switch.write(self._puts(entries))

    def _puts(self, entries: Iterable[Entry]) -> Iterator[bytes]:
        for entry in entries:
            key = _key(entry)
            present = self._entries.get(key)
            if present is None or not _same_action(present, entry):
                self._entries[key] = entry
                yield self._switch.pipeline.update(MODIFY if present else INSERT, entry)

    async def remove(self, entries: Iterable[Entry]) -> None:
        update = self._switch.pipeline.update
        await self._switch.write(
            update(DELETE, entry) for entry in entries if self._entries.pop(_key(entry), None)
        )
