"""Operations on the block lists. None needs a commit."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field

from fanwall.errors import FanwallError
from fanwall.policy.model import AddressSet
from fanwall.policy.networks import Network, addresses_of
from fanwall.policy.placement import describe_groups
from fanwall.policy.ranges import Ranges, intersect, merge
from fanwall_controller.api.callers import caller_name
from fanwall_controller.api.enforcing import enforce
from fanwall_controller.api.refreshing import Refreshing
from fanwall_controller.api.withdrawal import stop_if_withdrawn
from fanwall_controller.config.deadlines import by_wall_clock
from fanwall_controller.config.feeds import fit_feeds, read_feeds
from fanwall_controller.config.host_addresses import hosts_of
from fanwall_controller.config.manual_blocks import ManualBlocks, combine
from fanwall_controller.config.state_file import Unwritable
from fanwall_controller.config.store import network_text

log = logging.getLogger(__name__)

_UNCHANGED = "No block was changed."
_TICK_SECONDS = 0.5
_CLOCK_STEP_SECONDS = 2

Seconds = Annotated[float, Field(gt=0, lt=10**9)]


class Blocking(Refreshing):
    """`v4` and `v6` are ranges of addresses, each given as its first and last."""

    async def block_add(
        self, v4: Ranges = (), v6: Ranges = (), seconds: Seconds | None = None
    ) -> dict[str, Any]:
        """With `seconds`, the block expires. It never shortens an earlier block."""
        given, warning = AddressSet(merge(v4), merge(v6)), None
        async with self._daemon.changing:
            self._daemon.refuse_on_standby()
            before = await asyncio.to_thread(self._daemon.store.manual_blocks)
            now = time.monotonic()
            end = now + seconds if seconds else None
            if end and (longer := await asyncio.to_thread(before.blocked_beyond, given, end)):
                warning = (
                    f"{network_text(min(longer))} is already blocked for longer, and stays so;"
                    " to shorten that, run `fanwall block remove` first"
                )
            after = await asyncio.to_thread(lambda: before.at(now).adding(given, end))
            report = await self._change(before, after, given)
        report |= {"expires": end and by_wall_clock(end), "warning": warning}
        return await self._shared("blocks", report)

    async def block_remove(self, v4: Ranges = (), v6: Ranges = ()) -> dict[str, Any]:
        daemon, given = self._daemon, AddressSet(merge(v4), merge(v6))
        async with daemon.changing:
            daemon.refuse_on_standby()
            listed = await asyncio.to_thread(addresses_of, daemon.listed)
            still_listed = None
            if in_files := combine(given, listed, intersect):
                files = ", ".join(map(str, daemon.policy.block_lists))
                still_listed = (
                    f"{network_text(min(in_files))} is blocked by a list file ({files});"
                    " take it out there and run `fanwall block reload`"
                )
            before = await asyncio.to_thread(daemon.store.manual_blocks)
            in_force = await asyncio.to_thread(before.at, time.monotonic())
            after = await asyncio.to_thread(in_force.removing, given)
            if after == in_force:
                raise FanwallError(
                    still_listed or "none of those addresses is blocked; see `fanwall block list`"
                )
            report = await self._change(before, after, given) | {"warning": still_listed}
        return await self._shared("blocks", report)

    async def _shared(self, part: str, report: dict[str, Any]) -> dict[str, Any]:
        for late in await self._daemon.copiers.share(part):
            warnings = report.get("warning"), late.removeprefix("warning: ")
            report["warning"] = "; ".join(filter(None, warnings))
        return report

    async def block_reload(self, force: bool = False) -> dict[str, Any]:
        """Reads the list files and host names again. A bad file is an error, but the rest load."""
        daemon, in_force = self._daemon, self._daemon.in_force
        async with daemon.changing:
            daemon.refuse_on_standby()
            controller, last_good = daemon.controller, in_force.last_good
            by_hand = await asyncio.to_thread(daemon.store.blocks)
            feeds = await asyncio.to_thread(
                read_feeds, daemon.policy, last_good, force, in_force.feeds
            )
            feeds = await asyncio.to_thread(
                fit_feeds, daemon.policy, feeds, last_good, controller.blocks, by_hand
            )
            await in_force.hosts.look_up_now(hosts_of(daemon.policy))
            stop_if_withdrawn(_UNCHANGED)
            ended, errors = 0, []
            try:
                ended = await self._refresh(feeds)
            except FanwallError as error:  # the other lists need not wait for the groups
                errors.append(in_force.report_groups(error))
                in_force.set_feeds(feeds)
            feeds = in_force.feeds
            report = await self._block(feeds.networks | by_hand)
            report["sessions_ended"] += ended
            if groups := describe_groups(daemon.policy):
                warning = " ".join(in_force.hosts.warnings(daemon.policy))
                report |= {"groups": groups, "warning": warning or None}
            late = await enforce(controller, feeds.profiles)
            await asyncio.to_thread(in_force.save)
            problems = list(feeds.problems.values())
            if 0 < len(problems) < len(feeds.contents):
                problems.append("The other lists were reloaded.")
            if problems or errors or late:
                raise FanwallError("\n".join([*problems, *errors, *late]))
            domains = sum(each.size for each in feeds.domains.values())
            report |= {"domains": domains} if feeds.domains else {}
        return await self._shared("policy", report)

    async def block_list(self, files: bool = False) -> dict[str, Any]:
        """The networks that were added by hand, and on request those of the list files."""
        daemon = self._daemon

        def report(listed: set[Network]) -> dict[str, Any]:
            by_hand = daemon.store.manual_blocks().at(time.monotonic())
            return {
                "networks": list(map(network_text, sorted(by_hand.networks | listed))),
                "expires": {
                    network_text(network): by_wall_clock(end)
                    for network, end in by_hand.timed.items()
                    if network not in listed
                },
            }

        return await asyncio.to_thread(report, daemon.listed if files else set()) | {
            "time": time.time(),
            "from_files": len(daemon.listed),
            "files": list(map(str, daemon.policy.block_lists)),
        }

    async def keep_expiring(self) -> None:
        """Lifts blocks whose time is up, and keeps the stored ends true to the wall clock."""
        daemon = self._daemon
        # A takeover installs what another controller may have stored meanwhile.
        daemon.on_start.append(lambda _: setattr(daemon, "next_block_end", 0.0))
        stamped = -math.inf  # how the wall clock was set when the ends were last written
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            setting = by_wall_clock(0)
            has_stepped = abs(setting - stamped) > _CLOCK_STEP_SECONDS
            if not daemon.ready or not (has_stepped or daemon.next_block_end <= time.monotonic()):
                continue
            try:
                async with daemon.changing:
                    await self._expire(restamp=has_stepped)
                stamped = setting
            except FanwallError as error:
                log.error("cannot lift the blocks that have expired: %s", error)
                await asyncio.sleep(1)

    async def _expire(self, restamp: bool) -> None:
        daemon = self._daemon
        if not await asyncio.to_thread(daemon.store.has_timed_blocks):
            daemon.next_block_end = math.inf
            return
        before = await asyncio.to_thread(daemon.store.manual_blocks)
        after = await asyncio.to_thread(before.at, time.monotonic())
        if len(after.timed) < len(before.timed):
            blocked = await asyncio.to_thread(lambda: daemon.listed | after.networks)
            await self._block(blocked, "expiry")
        daemon.next_block_end = min(after.timed.values(), default=math.inf)
        with suppress(Unwritable):  # a block that has expired means nothing, even if still stored
            await asyncio.to_thread(daemon.store.change_blocks, before, after, restamp=restamp)

    async def _change(
        self, before: ManualBlocks, after: ManualBlocks, given: AddressSet
    ) -> dict[str, Any]:
        daemon = self._daemon
        blocked = daemon.listed | after.networks
        daemon.controller.blocks.check_room(blocked)
        stop_if_withdrawn(_UNCHANGED)
        if daemon.policy.pair:
            await asyncio.to_thread(daemon.unshared_blocks.add, given)
        await asyncio.to_thread(daemon.store.change_blocks, before, after)
        daemon.unshared_blocks.changes += 1
        daemon.next_block_end = min(after.timed.values(), default=math.inf)
        return await self._block(blocked)

    async def _block(self, blocked: set[Network], by: str | None = None) -> dict[str, Any]:
        ended = await self._daemon.controller.block(blocked)
        log.info("%d networks are blocked (changed by %s)", len(blocked), by or await caller_name())
        return {"blocked": len(blocked), "sessions_ended": ended}
