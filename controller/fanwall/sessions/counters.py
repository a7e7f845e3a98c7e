"""Brings sessions' counters, and with them their time of last activity, up to date."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence

from finsy.proto import p4r

from fanwall.entries import Entry
from fanwall.sessions.session import Session, Traffic
from fanwall.switch import Switch

_KEYED_BATCH = 512
_TURN = 1000

_Cell = tuple[int, int, int, p4r.CounterData]  # slot, epoch, reply and the counts


async def read_traffic(switch: Switch, sessions: Sequence[Session]) -> None:
    """Hold the table's `writing` lock: one missing entry would fail the whole read."""
    for start in range(0, len(sessions), _KEYED_BATCH):
        by_slot = {session.slot: session for session in sessions[start : start + _KEYED_BATCH]}
        keys = [
            (("slot", slot), ("epoch", session.epoch), ("reply", reply))
            for slot, session in by_slot.items()
            for reply in (0, 1)
        ]
        await _read(switch, (Entry("exits", key, "") for key in keys), by_slot.get)


async def read_all_traffic(switch: Switch, sessions: Iterable[Session]) -> None:
    """One read of the whole table, which needs no lock, and costs far less for each session."""
    by_slot = {session.slot: session for session in sessions}
    await _read(switch, [Entry("exits", (), "")], by_slot.get)


async def _read(
    switch: Switch, wanted: Iterable[Entry], session_in: Callable[[int], Session | None]
) -> None:
    entities = [
        p4r.Entity(direct_counter_entry=p4r.DirectCounterEntry(table_entry=key))
        for key in map(switch.pipeline.encode, wanted)
    ]
    async for cells in _cells(switch, entities):
        now = time.monotonic()
        for slot, epoch, reply, data in cells:
            session = session_in(slot)
            if session is None or session.epoch != epoch:
                continue
            # Reads can overtake each other, and an older one must not look like activity.
            packets, old = data.packet_count, session.traffic
            if reply and packets > old.reply_packets:
                session.traffic = Traffic(old.packets, old.bytes, packets, data.byte_count)
            elif not reply and packets > old.packets:
                session.traffic = Traffic(
                    packets, data.byte_count, old.reply_packets, old.reply_bytes
                )
            else:
                continue
            session.last_active = now


async def _cells(switch: Switch, wanted: list[p4r.Entity]) -> AsyncIterator[list[_Cell]]:
    ids = {field.name: field.id for field in switch.pipeline.tables["exits"].match_fields}
    number = int.from_bytes
    async for entities in switch.read(wanted):
        for start in range(0, len(entities), _TURN):  # BMv2 answers in one message
            if start:
                await asyncio.sleep(0.001)
            cells = [entity.direct_counter_entry for entity in entities[start : start + _TURN]]
            # A switch may give the key's fields in any order, but keeps to one.
            order = [match.field_id for match in cells[0].table_entry.match]
            slot, epoch, reply = (order.index(ids[name]) for name in ("slot", "epoch", "reply"))
            yield [
                (
                    number((key := cell.table_entry.match)[slot].exact.value),
                    number(key[epoch].exact.value),
                    number(key[reply].exact.value),
                    cell.data,
                )
                for cell in cells
            ]
