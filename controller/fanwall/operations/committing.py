"""Operations that change the policy."""

import asyncio
import logging
import time
from difflib import unified_diff
from pathlib import Path
from typing import Any

from fanwall.controller import Controller
from fanwall.daemon import Daemon
from fanwall.errors import FanwallError
from fanwall.policy.findings import warnings
from fanwall.revisions import draft, read_blocked
from fanwall.sessions.describing import describe
from fanwall.sessions.review import judge_again
from fanwall.sessions.session import Session
from fanwall.sessions.table import in_turns
from fanwall.store import Revision

log = logging.getLogger(__name__)

_SESSIONS_SHOWN = 20


def _difference(old: Revision, new: Revision) -> str:
    before, after = old.text.splitlines(), new.text.splitlines()
    return "\n".join(
        unified_diff(before, after, f"revision {old.number}", str(new.path), lineterm="")
    )


def _describe_ending(sessions: list[Session], controller: Controller) -> dict[str, Any]:
    return {
        "sessions_ended": len(sessions),
        "sessions": [describe(session, controller) for session in sessions[:_SESSIONS_SHOWN]],
    }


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
            daemon.current = daemon.current.to_confirm_by(None)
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
        spare = controller.installer.spare
        after = await asyncio.to_thread(draft, wanted, daemon.pipeline, daemon.options, spare)
        listed = await asyncio.to_thread(read_blocked, after.policy)
        blocked = listed | await asyncio.to_thread(daemon.store.blocks)
        controller.blocks.check_room(blocked)
        report: dict[str, Any] = {
            "difference": await asyncio.to_thread(_difference, before.revision, wanted),
            "warnings": list(map(str, await asyncio.to_thread(warnings, after.policy))),
        }
        if dry_run:
            ending = [
                session
                async for session in in_turns(controller.table)
                if not judge_again(after.policy, session, wanted.time)
            ]
            return report | _describe_ending(ending, controller)
        confirm_by = time.time() + confirm if confirm else None
        # Stored first, so that a full disk fails the commit before it has ended any session.
        after = after.to_confirm_by(confirm_by).stored(daemon.store)
        try:
            report |= _describe_ending(await controller.apply(after.policy, after.plan), controller)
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
