"""Keeps the address groups in step with their files and host names, with no commit."""

import asyncio
import logging
import time
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.policy.members import Source
from fanwall.policy.model import Policy
from fanwall.text import counted, printable
from fanwall_controller.api.server import Operations
from fanwall_controller.config.feeds import Feeds, Stamp, reread_groups, stamp
from fanwall_controller.config.host_addresses import hosts_of
from fanwall_controller.pair.role import Role

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_STILL_SECONDS = 2  # for which a changed file must stay as it is, in case it is being written
_RETRY_SECONDS, _LONGEST_PAUSE = 10, 60


def _changes(before: Policy, after: Policy) -> str:
    def change(source: Source) -> str:
        where = "" if source in after.in_switch else ", left to the controller"
        return f"{source} has {counted(after.contents[source].size, 'network')}{where}"

    changed = (each for each, its in after.contents.items() if its != before.contents.get(each))
    return printable("; ".join(map(change, changed)))


class Refreshing(Operations):
    async def _refresh(self, feeds: Feeds) -> int:
        """Puts these feeds' groups in force, and the hosts'. Returns the sessions that ended."""
        daemon, in_force, ended = self._daemon, self._daemon.in_force, 0
        before, controller = daemon.current, daemon.controller
        if in_force.group_contents(before.policy, feeds) != before.policy.contents:
            spare = controller.installer.spare
            after, feeds = await asyncio.to_thread(in_force.with_groups, before, feeds, spare)
            if changes := _changes(before.policy, after.policy):
                ended = len(await controller.apply(after.policy, after.plan))
                in_force.current = after
                log.info(
                    "address groups refreshed: %s; %s ended", changes, counted(ended, "session")
                )
        in_force.set_feeds(feeds)
        in_force.group_problem = None
        return ended

    async def keep_looking_up(self) -> None:
        daemon = self._daemon
        async with asyncio.TaskGroup() as tasks:
            while True:
                if not (daemon.roles.stands_by and daemon.roles.peer is Role.ACTIVE):
                    daemon.in_force.hosts.start_due(hosts_of(daemon.policy), tasks)
                await asyncio.sleep(_TICK_SECONDS)

    async def keep_refreshing(self) -> None:
        daemon, in_force = self._daemon, self._daemon.in_force
        seen: dict[Path, tuple[Stamp, float]] = {}
        pause = 0.0
        while True:
            await asyncio.sleep(max(pause, _TICK_SECONDS))
            if not (daemon.policy.sources or in_force.hosts.contents or in_force.group_problem):
                continue
            seen = await asyncio.to_thread(_look_at, list(in_force.feeds.groups), seen)
            async with daemon.changing:
                if not daemon.ready:
                    continue
                began = time.monotonic()
                settled = {
                    p: its for p, (its, since) in seen.items() if began - since >= _STILL_SECONDS
                }
                if daemon.roles.stands_by:  # it has the active member's copies
                    settled = {}
                try:
                    pause = min(10 * await self._follow(settled), _LONGEST_PAUSE)
                except FanwallError as error:
                    in_force.report_groups(error)
                    pause = _RETRY_SECONDS

    async def _follow(self, settled: dict[Path, Stamp]) -> float:
        """Returns the time spent on names, which can change all day and so get only a tenth."""
        policy, in_force = self._daemon.policy, self._daemon.in_force
        feeds = in_force.feeds
        if changed := [path for path, its in settled.items() if its != feeds.stamps.get(path, its)]:
            feeds = await asyncio.to_thread(reread_groups, policy, feeds, changed)
        began = time.monotonic()
        in_force.hosts.keep_only(hosts_of(policy))
        await self._refresh(feeds)
        await in_force.hosts.save()
        return 0 if changed else time.monotonic() - began


def _look_at(
    paths: list[Path], seen: dict[Path, tuple[Stamp, float]]
) -> dict[Path, tuple[Stamp, float]]:
    """Each file's stamp, and since when it has had that."""
    now = {path: (stamp(path), time.monotonic()) for path in paths}
    return {p: seen[p] if p in seen and seen[p][0] == its[0] else its for p, its in now.items()}
