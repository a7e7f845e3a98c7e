"""The switch's meters and counters."""

from collections.abc import Iterable

from finsy.proto import p4r

from fanwall.program.pipeline import MODIFY, Pipeline, serialise
from fanwall_controller.p4runtime.switch import Switch

_ZONE_BITS = 6
ZONE_IDS = range(1 << _ZONE_BITS)


def outcome_index(reason: int, zone_id: int) -> int:
    """The cell of the `outcomes` counter, of `overflows`, and of the `punts` meter."""
    return reason << _ZONE_BITS | zone_id


def set_meter(pipeline: Pipeline, meter: str, index: int, rate: int, burst: int) -> bytes:
    config = p4r.MeterConfig(cir=rate, cburst=burst, pir=rate, pburst=burst)
    cell = p4r.MeterEntry(
        meter_id=pipeline.meters[meter].preamble.id, index=p4r.Index(index=index), config=config
    )
    return serialise(MODIFY, p4r.Entity(meter_entry=cell))


async def read_counter(switch: Switch, counter: str, indexes: Iterable[int]) -> dict[int, int]:
    """The packet counts in those cells of an indexed counter."""
    counter_id = switch.pipeline.counters[counter].preamble.id
    wanted = set(indexes)
    places = [p4r.Index(index=n) for n in wanted] if switch.traits.reads_counter_cells else [None]
    cells = [
        p4r.Entity(counter_entry=p4r.CounterEntry(counter_id=counter_id, index=place))
        for place in places
    ]
    return {
        entity.counter_entry.index.index: entity.counter_entry.data.packet_count
        async for entities in switch.read(cells)
        for entity in entities
        if entity.counter_entry.index.index in wanted
    }


async def clear_counter(switch: Switch, counter: str, index: int) -> None:
    cell = p4r.CounterEntry(
        counter_id=switch.pipeline.counters[counter].preamble.id,
        index=p4r.Index(index=index),
        data=p4r.CounterData(),
    )
    await switch.write([serialise(MODIFY, p4r.Entity(counter_entry=cell))])
