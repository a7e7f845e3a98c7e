"""Reads sessions' packet and byte counters, which also show when a session was last active."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import islice

from finsy.proto import p4r

from fanwall.program.entries import Entry
from fanwall_controller.p4runtime.switch import Refused, Switch
from fanwall_controller.quantum import EqualShare
from fanwall_controller.sessions.columns import cells_in
from fanwall_controller.sessions.rows import EGRESS_KEYS
from fanwall_controller.sessions.session import Session

KEYED_BATCH = 256  # sessions in one read; few, since a switch may block writes while it answers
_QUANTUM = 1024  # counters to process before other tasks run

_InSlot = Callable[[int], Session | None]


class Counters:
    """Reads by key or reads the whole table, whichever suits the switch's P4Runtime server."""

    def __init__(
        self, switch: Switch, total: Callable[[], int], in_slot: _InSlot, writing: asyncio.Lock
    ) -> None:
        """`total` counts the open sessions. Their entries change only while `writing` is held."""
        self._switch, self._total, self._in_slot, self._writing = switch, total, in_slot, writing

    def reads_whole_table(self, wanted: int) -> bool:
        traits = self._switch.traits
        return wanted > max(traits.most_read_by_key, traits.share_read_by_key * self._total())

    async def read(self, sessions: Sequence[Session], at_once: int = KEYED_BATCH) -> None:
        """Skips sessions that have ended, or are not in the switch yet."""
        if self.reads_whole_table(len(sessions)):
            await self._read_all(self._in_slot)
            return
        for start in range(0, len(sessions), at_once):
            batch = sessions[start : start + at_once]
            try:
                await self._read_by_key(_present(batch))
            except Refused:  # a session was removed during the read, so retry with writes held off
                async with self._writing:
                    await self._read_by_key(_present(batch))

    async def read_locked(self, sessions: Sequence[Session]) -> None:
        """For a caller that holds `writing`. Also reads ended sessions that still have entries."""
        if self.reads_whole_table(len(sessions)):
            await self._read_all({session.slot: session for session in sessions}.get)
            return
        for start in range(0, len(sessions), KEYED_BATCH):
            await self._read_by_key(sessions[start : start + KEYED_BATCH])

    async def _read_by_key(self, sessions: Sequence[Session]) -> None:
        """The switch refuses the whole read if any of the sessions has no entries."""
        if keys := [(s.slot, s.epoch, reply) for s in sessions for reply in (0, 1)]:
            request = self._switch.pipeline.counter_reads(EGRESS_KEYS, keys)
            in_slot = {session.slot: session for session in sessions}.get
            await self._record(self._switch.read_serialised(request), in_slot)

    async def _read_all(self, in_slot: _InSlot) -> None:
        every = self._switch.pipeline.encode(Entry("egress_sessions", (), ""))
        every.counter_data.SetInParent()  # Stratum has no wildcard read of direct counters alone
        await self._record(self._switch.read_encoded([p4r.Entity(table_entry=every)]), in_slot)

    async def _record(self, responses: AsyncIterator[bytes], in_slot: _InSlot) -> None:
        share, is_first = EqualShare(), True
        async for response in responses:
            cells = cells_in(self._switch.pipeline, response)
            while chunk := list(islice(cells, _QUANTUM)):  # BMv2 sends a table as one message
                if not is_first:
                    await share.yield_if_due()
                is_first = False
                now = time.monotonic()
                for (slot, epoch, reply), packets, octets in chunk:
                    session = in_slot(slot)
                    if session and session.epoch == epoch:
                        session.count(reply, packets, octets, now)


def _present(sessions: Sequence[Session]) -> list[Session]:
    return [session for session in sessions if session.installed and not session.ended]
