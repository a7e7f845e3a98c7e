"""Brings sessions' counters, and with them their time of last activity, up to date."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import count, islice
from typing import TYPE_CHECKING

from finsy.proto import p4r

from fanwall.program.entries import Entry
from fanwall.program.pipeline import STRATUM, SWITCHD
from fanwall_controller.p4runtime.switch import Refused, Switch
from fanwall_controller.quantum import give_way
from fanwall_controller.sessions.columns import cells_in
from fanwall_controller.sessions.rows import EGRESS_KEYS
from fanwall_controller.sessions.session import Session

if TYPE_CHECKING:
    from fanwall_controller.sessions.table import SessionTable

_KEYED_BATCH = 256  # a switch may write nothing while it answers a read
_KEYED_COST = 2  # for each entry, as a multiple of a whole table's
_STRATUM_SECONDS = 5
_TURN = 1024


def reads_whole_table(switch: Switch, table: "SessionTable", wanted: int) -> bool:
    """Whether the counters of that many sessions are read with all others, and not by key."""
    server = switch.pipeline.server
    if server == SWITCHD:  # it leaves the counts out of a whole table
        return False
    if server == STRATUM:  # it copies the whole table from the chip for each key
        return wanted > 1
    return wanted > max(len(table) // _KEYED_COST, _KEYED_BATCH)


def seconds_between_reads(switch: Switch) -> float:
    """For a caller that reads again and again. Stratum opens no session during a read."""
    return _STRATUM_SECONDS if switch.pipeline.server == STRATUM else 0


async def read_counters(
    switch: Switch, table: "SessionTable", sessions: Sequence[Session], at_once: int = _KEYED_BATCH
) -> None:
    """Passes over those that have ended, or are not in the switch yet."""
    if reads_whole_table(switch, table, len(sessions)):
        await _read_all(switch, table.in_slot)
        return
    for start in range(0, len(sessions), at_once):
        batch = sessions[start : start + at_once]
        try:
            await _read_by_key(switch, _present(batch))
        except Refused:  # one of them was removed meanwhile
            async with table.writing:
                await _read_by_key(switch, _present(batch))


async def read_counters_in_round(
    switch: Switch, table: "SessionTable", sessions: Sequence[Session]
) -> None:
    """For the holder of `table.writing`. They may have ended, but must still have their entries."""
    if reads_whole_table(switch, table, len(sessions)):
        await _read_all(switch, {session.slot: session for session in sessions}.get)
        return
    for start in range(0, len(sessions), _KEYED_BATCH):
        await _read_by_key(switch, sessions[start : start + _KEYED_BATCH])


def _present(sessions: Sequence[Session]) -> list[Session]:
    return [session for session in sessions if session.installed and not session.ended]


async def _read_by_key(switch: Switch, sessions: Sequence[Session]) -> None:
    """The switch refuses the whole read if one of them has no entries."""
    if keys := [(session.slot, session.epoch, reply) for session in sessions for reply in (0, 1)]:
        responses = switch.read_serialised(switch.pipeline.counter_reads(EGRESS_KEYS, keys))
        await _take(switch, responses, {session.slot: session for session in sessions}.get)


async def _read_all(switch: Switch, in_slot: Callable[[int], Session | None]) -> None:
    every = switch.pipeline.encode(Entry("egress_sessions", (), ""))
    every.counter_data.SetInParent()  # Stratum cannot read all direct counters by themselves
    await _take(switch, switch.read_encoded([p4r.Entity(table_entry=every)]), in_slot)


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
