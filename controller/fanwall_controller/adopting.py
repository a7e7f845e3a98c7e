"""Takes over the sessions of a switch that ran on while the controller was away."""

import asyncio
import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from itertools import chain

from fanwall.clock import steady
from fanwall.garbage import collector_paused
from fanwall.program.entries import Row
from fanwall.program.pipeline import DELETE, INSERT, MODIFY, UpdateType
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.mark import has_mark, renew_mark
from fanwall_controller.p4runtime.switch import Refused, SwitchLost
from fanwall_controller.sessions.ledger import FREE, WHOLE, Contents
from fanwall_controller.sessions.recovery import recover
from fanwall_controller.sessions.rows import rows_of
from fanwall_controller.sessions.session import Record, Session
from fanwall_controller.sessions.table import SessionTable

log = logging.getLogger(__name__)

_QUANTUM = 256  # sessions to adopt before other tasks run
_DELETED_LAST = ("destination_nat", "session_routes")


class Adoption:
    """With a valid ledger, start() only counts the sessions. New ones can open during finish()."""

    def __init__(
        self, context: Context, table: SessionTable, follow: Callable[[Session], None]
    ) -> None:
        """`follow` is given each session of a ledger, once it has been found to be permitted."""
        self._context, self._table, self._follow = context, table, follow
        self.finished_at = 0.0  # by steady(). A session that began no later may be far older
        self._is_over = asyncio.Event()  # finished, or abandoned with the connection

    async def start(self, *, is_open: bool, keep: bool) -> None:
        """`is_open` is whether the switch forwards. Without `keep`, its sessions are deleted."""
        context, ledger = self._context, self._table.ledger
        context.mark = ledger.reopen() if is_open else 0
        if context.mark and await has_mark(context.switch, context.mark):
            if await self._start_from(ledger.read()):
                return
            log.warning("the session ledger does not fit the switch, so reading the switch")
        ledger.start_empty()
        context.mark = await renew_mark(context.switch)
        await self._read_switch(keep=keep)
        ledger.seal(context.mark)

    async def _start_from(self, contents: Contents) -> bool:
        if not contents.states:
            return True
        from fanwall_controller.sessions.backlog import Backlog, Damaged  # numpy loads slowly

        try:
            backlog = Backlog(contents)
            await self._complete(backlog.half_removed, backlog.half_written)
        except (Damaged, Refused):
            return False
        self._table.adopt_later(backlog)
        log.info("adopting %d sessions from the ledger", backlog.count)
        return True

    async def _complete(self, removed: list[Record], written: list[Record]) -> None:
        """Completes the changes that the last controller began: some may have carried traffic."""
        reused = {key for record in written for key in (record.client_key, record.server_key)}
        old, new = list(map(rows_of, removed)), list(map(rows_of, written))
        matches = [
            row
            for record, rows in zip(removed, old, strict=True)
            for key, row in zip((record.server_key, record.client_key), rows.matches, strict=True)
            if key not in reused
        ]
        await self._write(DELETE, matches + [row for rows in old for row in rows.egress])
        await self._write(DELETE, [row for rows in old for row in rows.destinations])
        for stage in (
            [row for rows in new for row in rows.egress + rows.destinations],
            [row for rows in new for row in rows.matches],
        ):
            with suppress(Refused):  # those that are there already
                await self._write(INSERT, stage)
            await self._write(MODIFY, stage)
        self._table.ledger.set_state(removed, FREE)
        self._table.ledger.set_state(written, WHOLE)

    async def _write(self, kind: UpdateType, rows: list[Row]) -> None:
        switch = self._context.switch
        await switch.write(switch.pipeline.row_updates(kind, rows))

    async def _read_switch(self, *, keep: bool) -> None:
        with collector_paused():
            sessions, strays = await recover(self._context.switch, self._context.policy)
            if keep:
                self._table.adopt(sessions)
            else:
                strays += [row for s in sessions for row in chain.from_iterable(rows_of(s))]
                sessions = []
        if sessions:
            gc.collect()  # move the sessions to the oldest generation, which is seldom scanned
        for last in (False, True):  # delete translations only after the matches that use them
            rows = [row for row in strays if (row[0].table in _DELETED_LAST) == last]
            await self._write(DELETE, rows)
        if sessions or strays:
            log.info("adopted %d sessions; removed %d other entries", len(sessions), len(strays))
        await self._mark_handed_over(list(filter(_may_be_handed_over, sessions)))

    async def _mark_handed_over(self, sessions: list[Session]) -> None:
        await self._table.counters.read(sessions)
        for session in sessions:
            session.handed_over = True

    async def finish(self) -> None:
        unsure: list[Session] = []
        while (sessions := self._table.adopt_more(_QUANTUM)) is not None:
            for session in sessions:
                if _may_be_handed_over(session):
                    unsure.append(session)
                else:
                    self._follow(session)
            await _pause()
        await self._mark_handed_over(unsure)  # all at once, since some switches read whole tables
        for session in unsure:
            if not session.ended:
                self._follow(session)
        await self._table.flush()
        self.finished_at = steady()
        self._is_over.set()

    def abandon(self) -> None:
        self._is_over.set()

    async def wait(self) -> None:
        """Returns once the table holds every session. Whatever goes through them all waits so."""
        await self._is_over.wait()
        if not self.finished_at:
            raise SwitchLost("the switch was lost while its sessions were being adopted")


async def _pause() -> None:
    await asyncio.sleep(0.001)


def _may_be_handed_over(session: Session) -> bool:
    return session.home_bucket is None and bool(session.rule.express_after)
