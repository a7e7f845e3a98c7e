"""A commit's signatures: reading them, having a server check them, and following the handover."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

from fanwall.errors import FanwallError
from fanwall.signatures.files import rule_files
from fanwall.signatures.index import Index, read_parcel, shrinkage
from fanwall.site import Verdict
from fanwall.text import counted, printable
from fanwall.transfer import Parcel
from fanwall_controller.api.notes import note
from fanwall_controller.api.withdrawal import is_withdrawn, stop_if_withdrawn
from fanwall_controller.config.feeds import stamp
from fanwall_controller.config.revisions import Draft
from fanwall_controller.config.store import Store
from fanwall_controller.daemon import Daemon
from fanwall_controller.telemetry.server_report import PROGRESS

_UNCHANGED = "Nothing was changed."
_LOOK_SECONDS = 0.1
_OWN_FILES = "replaced signatures"


def note_own_signatures(store: Store, copied: Draft) -> None:
    """This machine's files may be missing, or older than the peer's copy, until they change."""
    paths = {*copied.policy.signatures, *Index.of(copied.signatures).names}
    with suppress(FanwallError):
        paths.update(rule_files(copied.policy.signatures))
    store.set_note(_OWN_FILES, {str(path): stamp(path) for path in paths})


def _are_replaced(store: Store, paths: Sequence[Path]) -> bool:
    noted = store.note(_OWN_FILES) or {}
    return all(str(path) in noted for path in paths) and all(
        stamp(Path(path)) == tuple(its) for path, its in noted.items()
    )


async def read_signatures(daemon: Daemon, paths: Sequence[Path], force: bool) -> Parcel:
    before = daemon.current

    def read() -> Parcel:
        if not force and paths == before.policy.signatures and _are_replaced(daemon.store, paths):
            return before.signatures
        parcel = read_parcel(paths, before.signatures)
        if not force and (doubt := shrinkage(before.signatures, parcel, paths)):
            raise FanwallError(f"{doubt}. If that is meant, add --force")
        return parcel

    try:
        return await asyncio.to_thread(read)
    except FanwallError as error:
        raise FanwallError(f"{printable(str(error))}. {_UNCHANGED}") from None


async def check_signatures(
    daemon: Daemon, after: Draft, signatures: Parcel, force: bool
) -> tuple[Parcel, list[str]]:
    """Returns the signatures to put in force, and warnings. Raises if the commit must fail."""
    before = daemon.current
    if verdict := await _verdict(daemon):
        return signatures, _warnings(verdict, force)
    lack = "no server is there to check the signatures"
    # A site whose servers are all down must still be able to change its policy.
    is_edit = after.revision.text != before.revision.text
    if not force and is_edit and after.policy.signatures == before.policy.signatures:
        return before.signatures, [f"warning: {lack}, so those in force stay"]
    if force or not before.policy.servers:
        return signatures, [f"warning: {lack}; each will skip the rules that it rejects"]
    raise FanwallError(f"{lack}; start one, or add --force to do without. {_UNCHANGED}")


async def _verdict(daemon: Daemon) -> Verdict | None:
    controller, asked = daemon.controller, None
    async with aclosing(controller.servers.site_sync.verdict()) as steps:
        async for server, verdict in steps:
            stop_if_withdrawn(_UNCHANGED)
            if daemon.controller is not controller:
                raise FanwallError(f"the switch was lost during the check; try again. {_UNCHANGED}")
            if asked != (asked := server):
                note(f"Asking {server} to check the signatures.")
            if verdict:
                return verdict
    return None


def _warnings(verdict: Verdict, force: bool) -> list[str]:
    if verdict.error:
        raise FanwallError(f"{printable(verdict.error)}\n{_UNCHANGED}")
    broken = list(_listed(verdict.broken_rules, verdict.broken))
    if broken and not force:
        advice = (
            f"Suricata rejects {counted(verdict.broken, 'rule')}. Mend or disable each, or add"
            f" --force to run the other {verdict.rules:,}. {_UNCHANGED}"
        )
        raise FanwallError("\n".join([*broken, advice]))
    skipped = _listed(verdict.skipped_rules, verdict.skipped)
    return [f"warning: Suricata skips {line}" for line in (*broken, *skipped)]


def _listed(first: Sequence[str], count: int) -> Iterator[str]:
    yield from map(printable, first)
    if more := count - len(first):
        yield f"{counted(more, 'more rule')}, which `fanwall signatures audit` names"


def describe_change(before: Draft, after: Draft) -> dict[str, Any] | None:
    """None if the signatures stay the same."""
    if before.signatures.root == after.signatures.root:
        return None
    old, new = Index.of(before.signatures), Index.of(after.signatures)
    was, now = old.names, new.names
    return {
        "rules": sum(file.rules for file in new.rule_files),
        "rules_before": sum(file.rules for file in old.rule_files),
        "changed": sorted(str(path) for path in {*was, *now} if was.get(path) != now.get(path)),
    }


async def await_handover(daemon: Daemon, report: dict[str, Any]) -> dict[str, Any]:
    """Waits until each server that is up runs the new signatures, or has failed to."""
    if not report["signatures"] or "revision" not in report:
        return report
    note("The servers take the signatures in turn. Ctrl-C stops only the wait.")
    wanted, told = daemon.current.signatures.root, dict[str, str]()
    while daemon.ready and daemon.current.signatures.root == wanted and not is_withdrawn():
        is_over, site_sync = True, daemon.controller.servers.site_sync
        for server_id, health in daemon.controller.servers.health.items():
            name, progress = health.server.name, site_sync.progress(server_id)
            if progress and told.get(name) != progress:
                told[name] = progress
                note(f"{name} {PROGRESS[progress]}.")
            is_over &= progress in ("in_force", "failed") or not site_sync.is_there(server_id)
        if is_over:
            break
        await asyncio.sleep(_LOOK_SECONDS)
    servers = daemon.controller.servers.status() if daemon.ready else {}
    keys = "progress", "signatures_error"
    states = {
        name: {"live": server["live"], **{key: (server["report"] or {}).get(key) for key in keys}}
        for name, server in servers.items()
    }
    return report | {"signatures": report["signatures"] | {"servers": states}}
