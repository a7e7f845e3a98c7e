"""Operations that change the policy."""

import asyncio
import logging
import time
from dataclasses import replace
from difflib import unified_diff
from pathlib import Path
from typing import Any

from fanwall.daemon import Daemon
from fanwall.errors import FanwallError
from fanwall.policy.findings import warnings
from fanwall.revisions import Draft, draft, read_blocked
from fanwall.sessions.describing import describe
from fanwall.sessions.review import judge_again
from fanwall.sessions.table import in_turns
from fanwall.store import Revision

log = logging.getLogger(__name__)

_SESSIONS_SHOWN = 20


def _difference(old: Revision, new: Revision) -> str:
    before, after = old.text.splitlines(), new.text.splitlines()
    return "\n".join(
        unified_diff(before, after, f"revision {old.number}", str(new.path), lineterm="")
    )


class Committing:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon

    async def commit(
        self, path: str, text: str, dry_run: bool = False, confirm: float | None = None
    ) -> dict[str, Any]:
        """With `confirm`, it is undone after that many seconds unless confirmed."""
        async with self._daemon.changing:
            if confirm and self._daemon.current.revision.confirm_by:
                raise FanwallError(
                    "the last commit awaits `fanwall confirm`; confirm it or roll it back first"
                )
            return await self._change("commit", Path(path), text, dry_run, confirm)

    async def rollback(self, revision: int | None = None, dry_run: bool = False) -> dict[str, Any]:
        """To that revision, or to the one before the current."""
        async with self._daemon.changing:
            return await self._roll_back("rollback", revision, dry_run)

    async def confirm(self) -> dict[str, Any]:
        daemon = self._daemon
        async with daemon.changing:
            revision = daemon.current.revision
            if not revision.confirm_by:
                raise FanwallError("no commit is waiting to be confirmed; see `fanwall history`")
            daemon.store.confirm(revision.number)
            daemon.current = Draft(replace(revision, confirm_by=None), daemon.policy)
            return {"revision": revision.number}

    async def history(self, revision: int | None = None) -> list[dict[str, Any]]:
        """The latest first. One that is asked for by number comes with its text."""
        store = self._daemon.store
        return [
            {
                "revision": each.number,
                "time": each.time,
                "cause": each.cause,
                "path": str(each.path),
            }
            | ({} if revision is None else {"text": each.text})
            for each in (store.revisions() if revision is None else [store.revision(revision)])
        ]

    async def _roll_back(self, cause: str, number: int | None, dry_run: bool) -> dict[str, Any]:
        if number is None:
            number = self._daemon.current.revision.number - 1
            if number < 1:
                raise FanwallError("there is no earlier policy to roll back to")
        earlier = self._daemon.store.revision(number)
        return await self._change(cause, earlier.path, earlier.text, dry_run, None)

    async def _change(
        self, cause: str, path: Path, text: str, dry_run: bool, confirm: float | None
    ) -> dict[str, Any]:
        daemon = self._daemon
        controller, before = daemon.controller, daemon.current
        wanted = Revision(0, time.time(), cause, path, text, before.revision.ids)
        after = await asyncio.to_thread(draft, wanted, daemon.pipeline, daemon.options)
        listed = await asyncio.to_thread(read_blocked, after.policy)
        blocked = listed | daemon.store.blocks()
        controller.blocks.check_room(blocked)
        ending = [
            session
            async for session in in_turns(controller.table)
            if not judge_again(after.policy, session, wanted.time)
        ]
        report = {
            "difference": await asyncio.to_thread(_difference, before.revision, wanted),
            "warnings": list(map(str, await asyncio.to_thread(warnings, after.policy))),
            "sessions_ended": len(ending),
            "sessions": [describe(session, controller) for session in ending[:_SESSIONS_SHOWN]],
        }
        if dry_run:
            return report
        confirm_by = time.time() + confirm if confirm else None
        # Stored first, so that a full disk fails the commit before it has ended any session.
        after = Draft(replace(after.revision, confirm_by=confirm_by), after.policy)
        after = after.stored(daemon.store)
        try:
            await controller.apply(after.policy)
        except FanwallError:
            daemon.store.remove_revision(after.revision.number)
            raise
        daemon.current, daemon.listed = after, listed
        await controller.block(blocked)
        log.info("revision %d is in force (%s)", after.revision.number, cause)
        return report | {"revision": after.revision.number, "confirm_by": confirm_by}

    async def keep_deadline(self) -> None:
        """Undoes a commit that was not confirmed in time, also after a restart."""
        daemon = self._daemon
        while True:
            await asyncio.sleep(0.25)
            async with daemon.changing:
                deadline = daemon.current.revision.confirm_by
                if daemon.ready and deadline and deadline <= time.time():
                    try:
                        await self._roll_back("unconfirmed", None, dry_run=False)
                    except FanwallError as error:
                        log.error("cannot undo the unconfirmed commit: %s", error)
                        await asyncio.sleep(1)
