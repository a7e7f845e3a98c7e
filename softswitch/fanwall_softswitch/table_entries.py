"""Reads table entries and their direct counters and meters. runtime/updates.c writes entries."""

import ctypes
from collections.abc import Iterator

from finsy.proto import p4r, rpc_code

from .cells import Cells, load_counter, load_meter
from .status import Refused, invalid, unimplemented
from .translate import Translation
from .translate.layout import Kind, Match, Table
from .translate.source import ones

DEFAULT_ENTRY = 0
HEAD_BYTES = 8  # of struct entry, before its words


def shortest_bytes(value: int) -> bytes:
    return value.to_bytes(max(1, (value.bit_length() + 7) // 8))


class StoredTable:
    def __init__(self, library: ctypes.CDLL, handle: int, position: int, layout: Table) -> None:
        self.layout = layout
        self._library = library
        self._head = library.pipeline_table(handle, position).contents
        self._pool: int = self._head.pool
        self._stride = HEAD_BYTES + 8 * layout.entry_words

    def find(self, entry: p4r.TableEntry) -> int | None:
        encoded = entry.SerializeToString()
        index = ctypes.c_uint32()
        if problem := self._library.pipeline_find(self._head, encoded, len(encoded), index):
            raise problem.contents.refusal()
        return index.value if index.value or entry.is_default_action else None

    def indexes(self) -> Iterator[int]:
        """Safe across writes: an entry that is there throughout is given once."""
        for index in range(DEFAULT_ENTRY + 1, self._head.used):
            if self._action(index):
                yield index

    def word_address(self, index: int, word: int) -> int:
        return self._pool + index * self._stride + HEAD_BYTES + 8 * word

    def load_match(self, index: int, entry: p4r.TableEntry) -> None:
        layout = self.layout
        entry.table_id = layout.info.preamble.id
        if index == DEFAULT_ENTRY:
            entry.is_default_action = True
            return
        words = self._words(index)
        if layout.kind is Kind.TERNARY:
            entry.priority = words >> 64 * layout.priority_at & ones(31)
        for key in layout.keys:
            wanted = layout.decode(key, words)
            value = shortest_bytes(wanted.value)
            if key.match is Match.EXACT:
                entry.match.add(field_id=key.slot.id).exact.value = value
            elif wanted.bounds and wanted.bounds != (0, ones(key.slot.width)):
                span = entry.match.add(field_id=key.slot.id).range
                span.low, span.high = map(shortest_bytes, wanted.bounds)
            elif wanted.mask:
                match = entry.match.add(field_id=key.slot.id)
                if key.match is Match.LPM:
                    match.lpm.value, match.lpm.prefix_len = value, wanted.mask.bit_count()
                elif key.match is Match.TERNARY:
                    match.ternary.value, match.ternary.mask = value, shortest_bytes(wanted.mask)
                else:
                    match.optional.value = value

    def load_action(self, index: int, entry: p4r.TableEntry) -> None:
        choice = self.layout.choices[self._action(index) - 1]
        params = self._words(index) >> 64 * self.layout.params_at
        action = entry.action.action
        action.action_id = choice.id
        for slot in choice.params:
            action.params.add(param_id=slot.id, value=shortest_bytes(slot.get(params)))
        if note := self._head.notes[index]:
            length = ctypes.c_size_t.from_address(note)
            entry.MergeFromString(ctypes.string_at(note + ctypes.sizeof(length), length.value))

    def _action(self, index: int) -> int:
        return ctypes.c_uint32.from_address(self.word_address(index, 0) - 4).value

    def _words(self, index: int) -> int:
        raw = ctypes.string_at(self.word_address(index, 0), 8 * self.layout.counter_at)
        return int.from_bytes(raw, "little")


class TableEntries:
    def __init__(
        self, library: ctypes.CDLL, handle: int, translation: Translation, cells: Cells
    ) -> None:
        self._cells = cells
        self._tables = {
            layout.info.preamble.id: StoredTable(library, handle, position, layout)
            for position, layout in enumerate(translation.tables)
            if layout.info.preamble.id
        }

    def read(self, wanted: p4r.TableEntry) -> Iterator[p4r.Entity]:
        if wanted.HasField("time_since_last_hit"):
            raise invalid("entries do not age here")
        for table in [self._table(wanted)] if wanted.table_id else self._tables.values():
            layout = table.layout
            for index in self._select(table, wanted):
                entity = p4r.Entity()
                entry = entity.table_entry
                table.load_match(index, entry)
                table.load_action(index, entry)
                if layout.counted and wanted.HasField("counter_data"):
                    load_counter(table.word_address(index, layout.counter_at), entry.counter_data)
                if layout.meter and wanted.HasField("meter_config"):
                    load_meter(table.word_address(index, layout.meter_at), entry.meter_config)
                yield entity

    def read_counters(self, wanted: p4r.DirectCounterEntry) -> Iterator[p4r.Entity]:
        for entry, address in self._read_direct(wanted):
            entity = p4r.Entity()
            entity.direct_counter_entry.table_entry.CopyFrom(entry)
            load_counter(address, entity.direct_counter_entry.data)
            yield entity

    def read_meters(self, wanted: p4r.DirectMeterEntry) -> Iterator[p4r.Entity]:
        for entry, address in self._read_direct(wanted):
            entity = p4r.Entity()
            entity.direct_meter_entry.table_entry.CopyFrom(entry)
            load_meter(address, entity.direct_meter_entry.config)
            yield entity

    def write_counter(self, update: int, entry: p4r.DirectCounterEntry) -> None:
        self._cells.store_counter(self._one_direct(entry), update, entry.data)

    def write_meter(self, update: int, entry: p4r.DirectMeterEntry) -> None:
        self._cells.store_meter(self._one_direct(entry), update, entry)

    def _table(self, entry: p4r.TableEntry) -> StoredTable:
        if entry.table_id not in self._tables:
            raise invalid("no table has this id")
        return self._tables[entry.table_id]

    def _select(self, table: StoredTable, wanted: p4r.TableEntry) -> Iterator[int]:
        if not wanted.match and not wanted.is_default_action:
            yield from table.indexes()
        elif (index := table.find(wanted)) is not None:
            yield index

    def _direct(
        self, entry: p4r.DirectCounterEntry | p4r.DirectMeterEntry
    ) -> tuple[StoredTable, int]:
        """The table, and the word at which its entries keep this kind of resource."""
        table = self._table(entry.table_entry)
        layout = table.layout
        if isinstance(entry, p4r.DirectCounterEntry):
            if layout.counted:
                return table, layout.counter_at
        elif layout.meter:
            return table, layout.meter_at
        raise invalid(f"{layout.name} has no direct counter or meter of that kind")

    def _one_direct(self, entry: p4r.DirectCounterEntry | p4r.DirectMeterEntry) -> int:
        table, word = self._direct(entry)
        index = table.find(entry.table_entry)
        if index is None:
            raise invalid("the entry does not exist")
        if index == DEFAULT_ENTRY:
            raise Refused(rpc_code.UNKNOWN, "a default entry has no counter or meter")
        return table.word_address(index, word)

    def _read_direct(
        self, wanted: p4r.DirectCounterEntry | p4r.DirectMeterEntry
    ) -> Iterator[tuple[p4r.TableEntry, int]]:
        named = wanted.table_entry
        if named.match or named.is_default_action:
            yield named, self._one_direct(wanted)
            return
        if wanted.HasField("table_entry") and not named.table_id:
            raise unimplemented("name the table whose counters or meters to read")
        table, word = self._direct(wanted)
        for index in table.indexes():
            entry = p4r.TableEntry()
            table.load_match(index, entry)
            yield entry, table.word_address(index, word)
