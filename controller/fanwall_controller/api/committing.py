"""Operations that change the policy."""

import asyncio
import logging
import time
from dataclasses import replace
from difflib import unified_diff
from pathlib import Path
from typing import Any

from fanwall.errors import FanwallError
from fanwall.policy.lint import warnings
from fanwall.policy.networks import Network
from fanwall.policy.placement import restricting
from fanwall.policy.problems import PolicyError, Problem, quote
from fanwall_controller.api.callers import caller_name
from fanwall_controller.api.enforcing import enforcing
from fanwall_controller.api.listing import refresh
from fanwall_controller.api.server import Operations
from fanwall_controller.api.signatures import (
    await_handover,
    check_signatures,
    describe_change,
    read_signatures,
)
from fanwall_controller.api.withdrawal import stop_if_withdrawn
from fanwall_controller.config.feeds import Feeds, LastGood, fit_feeds, read_feeds
from fanwall_controller.config.host_addresses import hosts_of
from fanwall_controller.config.in_force import NOTHING
from fanwall_controller.config.revisions import Draft, draft
from fanwall_controller.config.store import Revision
from fanwall_controller.controller import Controller
from fanwall_controller.daemon import Daemon
from fanwall_controller.dhcp.needs import check_commit
from fanwall_controller.sessions.review import judge_again
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.table import in_quanta
from fanwall_controller.telemetry.describing import describe
from fanwall_controller.telemetry.journal import Journal

log = logging.getLogger(__name__)

_SESSIONS_SHOWN = 20
_LONGEST_COMMENT = 1000
_OVERTAKEN = "the policy was rolled back meanwhile, so nothing more was changed; try again"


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


def _comment(text: str | None) -> str | None:
    if text and len(text) > _LONGEST_COMMENT:
        raise FanwallError(f"a comment has at most {_LONGEST_COMMENT:,} characters; shorten it")
    return (text or "").encode(errors="replace").decode().strip() or None


class Committing(Operations):
    def __init__(self, daemon: Daemon, journal: Journal) -> None:
        super().__init__(daemon, journal)
        self._committing = asyncio.Lock()

    async def commit(
        self,
        path: str,
        text: str,
        dry_run: bool = False,
        confirm: float | None = None,
        comment: str | None = None,
        force: bool = False,
        wait: bool = False,
    ) -> dict[str, Any]:
        """With `confirm`, the commit is rolled back after that many seconds unless confirmed.

        `force` accepts doubtful signatures, and `wait` waits until the servers run new ones.
        """
        async with self._committing:
            report = await self._commit(Path(path), text, dry_run, confirm, comment, force)
        return await self._finish(report, wait)

    async def reload_signatures(
        self, comment: str | None = None, force: bool = False, wait: bool = False
    ) -> dict[str, Any]:
        """Commits the policy in force again, if its signature files have changed."""
        async with self._committing:
            self._daemon.refuse_on_standby()
            current = self._daemon.current
            revision, paths = current.revision, current.policy.signatures
            if not paths:
                raise FanwallError(
                    "the policy in force names no signatures; add inspection.signatures to it, or"
                    " send each server SIGHUP"
                )
            self._refuse_if_unconfirmed()
            if (await read_signatures(self._daemon, paths, force)).root == current.signatures.root:
                return {"revision": revision.number, "signatures": None}
            if self._daemon.current.revision.text != revision.text:
                raise FanwallError(_OVERTAKEN)
            report = await self._commit(revision.path, revision.text, False, None, comment, force)
        return await self._finish(report, wait)

    async def rollback(
        self,
        revision: int | None = None,
        dry_run: bool = False,
        comment: str | None = None,
        wait: bool = False,
    ) -> dict[str, Any]:
        """Goes back to the given revision, or by default to the one before the current."""
        async with self._daemon.changing:
            if not dry_run:
                self._daemon.refuse_on_standby()
            report = await self._roll_back("rollback", revision, dry_run, comment)
        return await self._finish(report, wait)

    async def _finish(self, report: dict[str, Any], wait: bool) -> dict[str, Any]:
        if "revision" in report:
            report["warnings"] += await self._daemon.copiers.share("policy")
        return await await_handover(self._daemon, report) if wait else report

    async def confirm(self) -> dict[str, Any]:
        daemon = self._daemon
        async with daemon.changing:
            daemon.refuse_on_standby()
            revision = daemon.current.revision
            if not revision.confirm_by:
                raise FanwallError("no commit is waiting to be confirmed; see `fanwall history`")
            stop_if_withdrawn(f"Revision {revision.number} is still unconfirmed.")
            daemon.in_force.confirm()
            log.info("revision %d is confirmed by %s", revision.number, await caller_name())
        warnings = await daemon.copiers.share("policy")
        return {"revision": revision.number} | ({"warnings": warnings} if warnings else {})

    async def history(self, revision: int | None = None) -> list[dict[str, Any]]:
        """Lists the revisions, latest first, or the given one together with its text."""
        store = self._daemon.store
        return [
            {"time": old.time, **old.summary()} | ({} if revision is None else {"text": old.text})
            for old in (store.revisions() if revision is None else [store.revision(revision)])
        ]

    def _refuse_if_unconfirmed(self) -> None:
        if self._daemon.current.deadline:
            raise FanwallError(
                "the last commit awaits `fanwall confirm`; confirm it or roll it back first"
            )

    async def _commit(
        self,
        path: Path,
        text: str,
        dry_run: bool,
        confirm: float | None,
        comment: str | None,
        force: bool,
    ) -> dict[str, Any]:
        daemon = self._daemon
        async with daemon.changing:
            if not dry_run:
                daemon.refuse_on_standby()
            if confirm:
                self._refuse_if_unconfirmed()
            before = daemon.current
            after = await self._draft(await self._next_revision("commit", path, text, comment))
            if confirm and after.policy.pair and not before.policy.pair:
                raise FanwallError(
                    "a commit that adds `pair` cannot roll back by itself, since both members would"
                    " then answer for its addresses; leave out --confirm"
                )
            signatures = await read_signatures(daemon, after.policy.signatures, force)
            if signatures.root in ("", before.signatures.root):
                return await self._change(
                    after.with_parcels(signatures=signatures), dry_run, confirm
                )

        # The check can take a minute, which blocks, rollbacks and reconnections must not wait for.
        async with daemon.controller.servers.site_sync.trying(signatures):
            signatures, findings = await check_signatures(daemon, after, signatures, force)
            async with daemon.changing:
                if daemon.current.revision.number != before.revision.number:
                    raise FanwallError(_OVERTAKEN)
                if not dry_run:
                    daemon.refuse_on_standby()
                after = await self._draft(replace(after.revision, time=time.time()))
                report = await self._change(
                    after.with_parcels(signatures=signatures), dry_run, confirm
                )
        return report | {"warnings": [*report["warnings"], *findings]}

    async def _roll_back(
        self, cause: str, number: int | None, dry_run: bool, comment: str | None = None
    ) -> dict[str, Any]:
        if number is None:
            number = self._daemon.current.revision.number - 1
            if number < 1:
                raise FanwallError("there is no earlier policy to roll back to")
        earlier = self._daemon.store.revision(number)
        wanted = await self._next_revision(cause, earlier.path, earlier.text, comment)
        parcels = await asyncio.to_thread(self._daemon.store.parcels, earlier)
        return await self._change(
            (await self._draft(wanted)).with_parcels(**parcels), dry_run, None
        )

    async def _next_revision(
        self, cause: str, path: Path, text: str, comment: str | None
    ) -> Revision:
        before = self._daemon.current.revision
        revision = Revision(before.number + 1, time.time(), cause, path, text, before.ids)
        return replace(revision, user=await caller_name(), comment=_comment(comment))

    async def _draft(self, wanted: Revision) -> Draft:
        daemon = self._daemon
        controller = daemon.controller
        spare, leases = controller.installer.spare, daemon.in_force.leases.held
        after = await asyncio.to_thread(
            draft, wanted, daemon.pipeline, daemon.options, spare, leases
        )
        if wanted.cause != "unconfirmed" and daemon.link.connected and not after.policy.pair:
            raise FanwallError(
                "that policy has no `pair`, so both members would answer for its addresses; stop"
                " the standby first"
            )
        if wanted.cause != "unconfirmed":
            daemon.check_pair(after.policy)
        if wanted.cause == "commit":
            daemon.check_stack(after.policy)
            await controller.ports.check(after.policy)
            check_commit(daemon.in_force, after.policy)
        return after

    async def _change(self, after: Draft, dry_run: bool, confirm: float | None) -> dict[str, Any]:
        daemon = self._daemon
        controller, before, wanted = daemon.controller, daemon.current, after.revision
        feeds, blocked = await asyncio.to_thread(self._read_blocks, after, controller)
        after, feeds = await self._with_groups(after, feeds)
        report: dict[str, Any] = {
            "difference": await asyncio.to_thread(_difference, before.revision, wanted),
            "warnings": [
                *map(str, await asyncio.to_thread(warnings, after.policy)),
                *feeds.warnings(),
                *daemon.in_force.hosts.warnings(after.policy),
            ],
            "signatures": await asyncio.to_thread(describe_change, before, after),
        }
        await controller.adoption.wait()
        stop_if_withdrawn(f"Nothing was changed: revision {before.revision.number} is in force.")
        if dry_run:
            ending = [
                session
                async for session in in_quanta(controller.table)
                if not judge_again(after.policy, session, wanted.time)
            ]
            await refresh(controller, ending[:_SESSIONS_SHOWN])
            return report | _describe_ending(ending, controller)
        if confirm:
            after = after.to_confirm_within(confirm)
        async with enforcing(controller, after.policy, feeds.profiles, report["warnings"]):
            report |= _describe_ending(await self._apply(after, feeds, controller), controller)
        number = daemon.current.revision.number
        self._journal.log_revision(daemon.current.revision)
        if after.policy.pair != before.policy.pair:  # the link is about to break
            await daemon.copiers.share("policy")
        daemon.follow_pair()
        try:
            await controller.block(blocked)
        except FanwallError as error:
            raise FanwallError(
                f"revision {number} is in force, but its block lists are not yet: {error}"
            ) from None
        await asyncio.to_thread(daemon.in_force.save)
        return report | {"revision": number, "confirm_by": daemon.current.confirm_by}

    async def _with_groups(self, wanted: Draft, feeds: Feeds) -> tuple[Draft, Feeds]:
        """As with a feed, a commit must not add a name whose silence would let traffic pass."""
        daemon, policy, cause = self._daemon, wanted.policy, wanted.revision.cause
        hosts, keeping_out = daemon.in_force.hosts, restricting(policy)
        new = [host for host in hosts_of(policy) if host not in daemon.policy.sources]
        await hosts.look_up_now(new)
        for host in new:
            if cause == "commit" and host in keeping_out and host not in hosts.contents:
                rule = keeping_out[host]
                text = (
                    f"cannot look up {host}: {hosts.failures[host]}. Rule {quote(rule.name)} would"
                    " not keep its addresses out; check the resolver, or name another"
                )
                raise PolicyError(Problem(policy.name, rule.line, text))
        spare, anyhow = daemon.controller.installer.spare, cause == "unconfirmed"
        return await asyncio.to_thread(
            daemon.in_force.with_groups, wanted, feeds, spare, anyhow=anyhow
        )

    def _read_blocks(self, wanted: Draft, controller: Controller) -> tuple[Feeds, set[Network]]:
        """A damaged feed stops a commit only if newly named, and never stops a timed rollback."""
        in_force = self._daemon.in_force
        by_cause: dict[str, LastGood] = {
            "commit": in_force.feeds.contents.get,
            "rollback": in_force.last_good,
            "unconfirmed": lambda path: in_force.last_good(path) or NOTHING,
        }
        last_good, by_hand = by_cause[wanted.revision.cause], self._daemon.store.blocks()
        feeds = read_feeds(wanted.policy, last_good, known=in_force.feeds)
        feeds = fit_feeds(wanted.policy, feeds, last_good, controller.blocks, by_hand)
        return feeds, feeds.networks | by_hand

    async def _apply(self, wanted: Draft, feeds: Feeds, controller: Controller) -> list[Session]:
        """Stores the revision first, so that a full disk fails a commit before any session ends."""
        in_force, is_saved = self._daemon.in_force, True
        try:
            wanted = await asyncio.to_thread(in_force.record, wanted)
        except FanwallError as error:
            # A timed rollback goes ahead unsaved: a locked-out operator cannot free disk space.
            if wanted.revision.cause != "unconfirmed":
                raise FanwallError(f"{error}. Nothing was changed.") from None
            is_saved = False
        try:
            with controller.servers.site_sync.changing_to(wanted.signatures):
                ended = await controller.apply(wanted.policy, wanted.plan)
        except FanwallError:
            if is_saved:
                in_force.forget(wanted)
            raise
        in_force.become(wanted, feeds, is_saved=is_saved)
        return ended

    async def keep_deadline(self) -> None:
        """Undoes a commit that was not confirmed in time, also after a restart."""
        daemon = self._daemon
        while True:
            await asyncio.sleep(0.25)
            async with daemon.changing:
                deadline = daemon.current.deadline
                is_due = deadline is not None and deadline <= time.monotonic()
                # A standby that has no link cannot know whether the commit was confirmed.
                if daemon.ready and is_due and not daemon.takes_no_changes:
                    try:
                        await self._roll_back("unconfirmed", None, dry_run=False)
                    except FanwallError as error:
                        log.error("cannot undo the unconfirmed commit: %s", error)
                        await asyncio.sleep(1)
