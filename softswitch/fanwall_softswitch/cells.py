"""Counters and meters, direct or indexed, between their words in C and their messages."""

import ctypes
from collections.abc import Iterator, Sequence

from finsy.proto import p4i, p4r, rpc_code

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

    def store_counter(self, address: int, update: int, data: p4r.CounterData) -> None:
        if update not in (p4r.Update.MODIFY, p4r.Update.DELETE):
            raise invalid("a counter can only be modified")
        words = CounterWords()
        if update == p4r.Update.MODIFY:
            words = CounterWords(data.packet_count, data.byte_count)
        self._library.pipeline_store(self._handle, address, words, ctypes.sizeof(words))

    def store_meter(
        self, address: int, update: int, entry: p4r.MeterEntry | p4r.DirectMeterEntry
    ) -> None:
        if update != p4r.Update.MODIFY:
            raise invalid("a meter can only be modified")
        words = MeterWords()
        if entry.HasField("config"):
            config = entry.config.SerializeToString()
            if problem := self._library.decode_meter(config, len(config), words):
                raise problem.contents.refusal()
        self._library.pipeline_store(self._handle, address, words, ctypes.sizeof(words))

    def write_counter(self, update: int, entry: p4r.CounterEntry) -> None:
        self.store_counter(self._one(self._counters, entry.counter_id, entry), update, entry.data)

    def write_meter(self, update: int, entry: p4r.MeterEntry) -> None:
        self.store_meter(self._one(self._meters, entry.meter_id, entry), update, entry)

    def read_counters(self, wanted: p4r.CounterEntry) -> Iterator[p4r.Entity]:
        for number, index, address in self._select(self._counters, wanted.counter_id, wanted):
            entity = p4r.Entity()
            entry = entity.counter_entry
            entry.counter_id, entry.index.index = number, index
            load_counter(address, entry.data)
            yield entity

    def read_meters(self, wanted: p4r.MeterEntry) -> Iterator[p4r.Entity]:
        for number, index, address in self._select(self._meters, wanted.meter_id, wanted):
            entity = p4r.Entity()
            entry = entity.meter_entry
            entry.meter_id, entry.index.index = number, index
            load_meter(address, entry.config)
            yield entity

    def _one(
        self, arrays: dict[int, Array], number: int, entry: p4r.CounterEntry | p4r.MeterEntry
    ) -> int:
        if number not in arrays:
            raise invalid("no indexed counter or meter of that kind has this id")
        if not entry.HasField("index"):
            raise unimplemented("a write needs an index")
        return next(self._select(arrays, number, entry))[2]

    def _select(
        self, arrays: dict[int, Array], number: int, entry: p4r.CounterEntry | p4r.MeterEntry
    ) -> Iterator[tuple[int, int, int]]:
        """Gives the id, index and address of each cell. No id or no index means all."""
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
            start = self._library.pipeline_array(self._handle, array.index)
            for index in indexes:
                yield each, index, start + 8 * array.words * index


def load_counter(address: int, data: p4r.CounterData) -> None:
    words = CounterWords.from_address(address)
    data.packet_count, data.byte_count = words[0], words[1]


def load_meter(address: int, config: p4r.MeterConfig) -> None:
    """Leaves the message absent for a meter that was never set."""
    configured, _, cir, cburst, _, pir, pburst, _ = MeterWords.from_address(address)
    if configured:
        config.cir, config.cburst, config.pir, config.pburst = cir, cburst, pir, pburst
