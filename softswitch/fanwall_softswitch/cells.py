"""Indexed counters and meters, and writes to direct ones."""

import ctypes
from collections.abc import Iterator, Sequence

from finsy.proto import p4i, p4r, rpc_code

from .library import Writer, check
from .status import Refused, invalid, unimplemented
from .translate import Translation
from .translate.program import COUNTER_WORDS, METER_WORDS, Array

CounterWords = ctypes.c_int64 * COUNTER_WORDS
MeterWords = ctypes.c_int64 * METER_WORDS


class Cells:
    def __init__(
        self, library: ctypes.CDLL, handle: int, translation: Translation, p4info: p4i.P4Info
    ) -> None:
        self._library = library
        self._handle = handle

        def located(kind: str, listed: Sequence[p4i.Counter | p4i.Meter]) -> dict[int, Array]:
            return {a.preamble.id: translation.arrays[kind, a.preamble.name] for a in listed}

        self._counters = located("counter_array", p4info.counters)
        self._meters = located("meter_array", p4info.meters)

    def write_counter(self, update: int, entry: p4r.CounterEntry | p4r.DirectCounterEntry) -> None:
        if isinstance(entry, p4r.CounterEntry):
            address = self._indexed(self._counters, entry.counter_id, entry)
        else:
            address = self._direct(entry.table_entry, is_meter=False)
        if update not in (p4r.Update.MODIFY, p4r.Update.DELETE):
            raise invalid("a counter can only be modified")
        words = CounterWords()
        if update == p4r.Update.MODIFY:
            words = CounterWords(entry.data.packet_count, entry.data.byte_count)
        self._library.pipeline_store(self._handle, address, words, ctypes.sizeof(words))

    def write_meter(self, update: int, entry: p4r.MeterEntry | p4r.DirectMeterEntry) -> None:
        if isinstance(entry, p4r.MeterEntry):
            address = self._indexed(self._meters, entry.meter_id, entry)
        else:
            address = self._direct(entry.table_entry, is_meter=True)
        if update != p4r.Update.MODIFY:
            raise invalid("a meter can only be modified")
        words = MeterWords()
        if entry.HasField("config"):
            config = entry.config.SerializeToString()
            check(self._library.decode_meter(config, len(config), words))
        self._library.pipeline_store(self._handle, address, words, ctypes.sizeof(words))

    def read_counters(self, wanted: p4r.CounterEntry) -> Iterator[bytes]:
        """Yields encoded ReadResponses, as read_meters does."""
        for number, cells, indexes in self._select(self._counters, wanted.counter_id, wanted):
            start = indexes.start
            while start < indexes.stop:
                response = Writer()
                start = self._library.encode_counters(cells, number, start, indexes.stop, response)
                yield response.written()

    def read_meters(self, wanted: p4r.MeterEntry) -> Iterator[bytes]:
        for number, cells, indexes in self._select(self._meters, wanted.meter_id, wanted):
            for index in indexes:
                entry = p4r.MeterEntry(meter_id=number, index=p4r.Index(index=index))
                words = MeterWords.from_address(cells + index * ctypes.sizeof(MeterWords))
                configured, _, cir, cburst, _, pir, pburst, _ = words
                if configured:
                    entry.config.CopyFrom(
                        p4r.MeterConfig(cir=cir, cburst=cburst, pir=pir, pburst=pburst)
                    )
                yield p4r.ReadResponse(entities=[p4r.Entity(meter_entry=entry)]).SerializeToString()

    def _direct(self, entry: p4r.TableEntry, *, is_meter: bool) -> int:
        encoded = entry.SerializeToString()
        address = ctypes.c_size_t()
        check(self._library.pipeline_locate(self._handle, encoded, len(encoded), is_meter, address))
        return address.value

    def _indexed(
        self, arrays: dict[int, Array], number: int, entry: p4r.CounterEntry | p4r.MeterEntry
    ) -> int:
        if number == 0:
            raise invalid("a write needs an id")
        _, cells, indexes = next(self._select(arrays, number, entry))
        if not entry.HasField("index"):
            raise unimplemented("a write needs an index")
        return cells + 8 * arrays[number].words * indexes.start

    def _select(
        self, arrays: dict[int, Array], number: int, entry: p4r.CounterEntry | p4r.MeterEntry
    ) -> Iterator[tuple[int, int, range]]:
        """Gives each array's id and address, and the indexes meant. No id or no index means all."""
        if number and number not in arrays:
            raise invalid("no indexed counter or meter of that kind has this id")
        for each in [number] if number else arrays:
            array = arrays[each]
            indexes = range(array.size)
            if entry.HasField("index"):
                if entry.index.index < 0:
                    raise invalid("the index is negative")
                if entry.index.index >= array.size:
                    raise Refused(rpc_code.UNKNOWN, f"the index is not below {array.size}")
                indexes = range(entry.index.index, entry.index.index + 1)
            yield each, self._library.pipeline_array(self._handle, array.index), indexes
