"""A local copy of a longest-prefix table, made for hundreds of thousands of entries."""

from collections.abc import Iterable, Iterator, Mapping

from finsy.proto import p4r

from fanwall.policy.ranges import Prefix
from fanwall.program.entries import Call, Entry, Match
from fanwall.program.pipeline import DELETE, INSERT, MODIFY, UpdateType
from fanwall.program.templates import Filler
from fanwall_controller.p4runtime.switch import Switch


class InstalledPrefixes:
    """The table's key is `address`, after `generation` if it has generations."""

    def __init__(self, switch: Switch, table: str, generation: int | None = None) -> None:
        self._switch, self._table = switch, table
        self._key = () if generation is None else (generation,)
        self._fillers: dict[tuple[UpdateType, int, str], Filler] = {}
        self.entries: dict[Prefix, Call] = {}

    async def put(self, changes: Iterable[tuple[Prefix, Call | None]]) -> None:
        """Writes those that differ, in no promised order. None removes a prefix."""
        await self._switch.write(self._updates(changes))

    def differences(self, wanted: Mapping[Prefix, Call]) -> dict[Prefix, Call | None]:
        present = self.entries.get
        changed = {prefix: call for prefix, call in wanted.items() if present(prefix) != call}
        return changed | dict.fromkeys(prefix for prefix in self.entries if prefix not in wanted)

    def _updates(self, changes: Iterable[tuple[Prefix, Call | None]]) -> Iterator[bytes]:
        entries, fillers, key = self.entries, self._fillers, self._key
        for prefix, call in changes:
            present = entries.get(prefix)
            if call == present:
                continue
            if call:
                kind, entries[prefix] = MODIFY if present else INSERT, call
            else:
                kind, call = DELETE, ("", ())
                del entries[prefix]
            network, length = prefix
            action, params = call
            fill = fillers.get((kind, length, action)) or self._make_filler(kind, prefix, call)
            values = [value for _, value in params]
            yield fill((*key, network, *values) if length else (*key, *values))

    def _make_filler(self, kind: UpdateType, prefix: Prefix, call: Call) -> Filler:
        match: list[tuple[str, Match]] = [("generation", each) for each in self._key]
        entry = Entry(self._table, (*match, ("address", prefix)), *call)
        fill = self._switch.pipeline.update_template(kind, entry)
        self._fillers[kind, prefix[1], call[0]] = fill
        return fill


async def load_prefixes(switch: Switch, table: str, *generations: InstalledPrefixes) -> None:
    """Reads a table into its one copy, or into the copy of each generation."""
    pipeline, calls = switch.pipeline, dict[bytes, Call]()
    for copy in generations:
        copy.entries.clear()
    every = p4r.Entity(table_entry=pipeline.encode(Entry(table, (), "")))
    async for entities in switch.read([every]):
        for entity in entities:
            found, generation, prefix = entity.table_entry, 0, (0, 0)
            for match in found.match:
                if length := (lpm := match.lpm).prefix_len:
                    prefix = int.from_bytes(lpm.value), length
                else:
                    generation = int.from_bytes(match.exact.value)
            encoded = found.action.SerializeToString()
            if encoded not in calls:  # few differ, and decoding is slow
                calls[encoded] = pipeline.decode(found).by_prefix()[1]
            generations[generation].entries[prefix] = calls[encoded]
