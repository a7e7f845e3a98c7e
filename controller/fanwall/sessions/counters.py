"""Brings sessions' counters, and with them their time of last activity, up to date."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import count, islice

from finsy.proto import p4r

from fanwall.entries import Entry
from fanwall.sessions.columns import cells_in
from fanwall.sessions.rows import EXIT_KEYS
from fanwall.sessions.session import Session
from fanwall.sessions.table import SessionTable
from fanwall.switch import Switch
from fanwall.turns import give_way

_KEYED_BATCH = 4096
_TURN = 1024


async def read_traffic(switch: Switch, sessions: Sequence[Session]) -> None:
    """The switch refuses the whole read if one of them has no entries."""
    for start in range(0, len(sessions), _KEYED_BATCH):
        batch = sessions[start : start + _KEYED_BATCH]
        keys = [(session.slot, session.epoch, reply) for session in batch for reply in (0, 1)]
        responses = switch.read_serialised(switch.pipeline.counter_reads(EXIT_KEYS, keys))
        await _take(switch, responses, {session.slot: session for session in batch}.get)


async def read_all_traffic(switch: Switch, table: SessionTable) -> None:
    """One read of the whole table, which costs the switch less for each session."""
    every = switch.pipeline.encode(Entry("exits", (), ""))
    every.counter_data.SetInParent()  # Stratum cannot read all direct counters by themselves
    await _take(switch, switch.read_encoded([p4r.Entity(table_entry=every)]), table.in_slot)


async def _take(
    switch: Switch, responses: AsyncIterator[bytes], in_slot: Callable[[int], Session | None]
) -> None:
    turns = count()
    async for response in responses:
        cells = cells_in(switch.pipeline, response)
        while turn := list(islice(cells, _TURN)):  # BMv2 answers in one message
            if next(turns):
                await give_way()
            now = time.monotonic()
            for slot, epoch, reply, counts in turn:
                session = in_slot(slot)
                if session and session.epoch == epoch:
                    session.count(reply, counts.packets, counts.bytes, now)
