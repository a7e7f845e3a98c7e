"""Operations on the block lists. None needs a commit."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from fanwall.errors import FanwallError
from fanwall.policy.model import AddressSet
from fanwall.policy.networks import Network, addresses_of, networks_of
from fanwall.policy.ranges import Ranges, intersect, merge, subtract
from fanwall_controller.api.server import Operations
from fanwall_controller.api.withdrawal import stop_if_withdrawn
from fanwall_controller.config.feeds import fit_feeds, read_feeds
from fanwall_controller.config.store import network_text

log = logging.getLogger(__name__)

_UNCHANGED = "No block was changed."


def _combine(
    one: AddressSet, other: AddressSet, how: Callable[[Ranges, Ranges], Ranges]
) -> set[Network]:
    return set(networks_of(AddressSet(how(one.v4, other.v4), how(one.v6, other.v6))))


class Blocking(Operations):
    """`v4` and `v6` are ranges of addresses, each given as its first and last."""

    async def block_add(self, v4: Ranges = (), v6: Ranges = ()) -> dict[str, Any]:
        async with self._daemon.changing:
            before, after = await self._by_hand(AddressSet(v4, v6), lambda a, b: merge(a + b))
            return await self._change(before, after)

    async def block_remove(self, v4: Ranges = (), v6: Ranges = ()) -> dict[str, Any]:
        daemon, given = self._daemon, AddressSet(merge(v4), merge(v6))
        async with daemon.changing:
            listed = await asyncio.to_thread(addresses_of, daemon.listed)
            still_listed = None
            if in_files := _combine(given, listed, intersect):
                files = ", ".join(map(str, daemon.policy.block_lists))
                still_listed = (
                    f"{network_text(min(in_files))} is blocked by a list file ({files});"
                    " take it out there and run `fanwall block reload`"
                )
            before, after = await self._by_hand(given, subtract)
            if after == before:
                raise FanwallError(
                    still_listed or "none of those addresses is blocked; see `fanwall block list`"
                )
            return await self._change(before, after) | {"warning": still_listed}

    async def block_reload(self, force: bool = False) -> dict[str, Any]:
        """Reads the policy's list files again. A bad file is an error, but the rest load."""
        daemon, in_force = self._daemon, self._daemon.in_force
        async with daemon.changing:
            controller, last_good = daemon.controller, in_force.last_good
            by_hand = await asyncio.to_thread(daemon.store.blocks)
            feeds = await asyncio.to_thread(read_feeds, daemon.policy, last_good, force)
            feeds = await asyncio.to_thread(
                fit_feeds, daemon.policy, feeds, last_good, controller.blocks, by_hand
            )
            stop_if_withdrawn(_UNCHANGED)
            in_force.set_feeds(feeds)
            report = await self._block(feeds.networks | by_hand)
            await asyncio.to_thread(in_force.save)
            if problems := list(feeds.problems.values()):
                if len(problems) < len(feeds.contents):
                    problems.append("The other lists were reloaded.")
                raise FanwallError("\n".join(problems))
            return report

    async def block_list(self, files: bool = False) -> dict[str, Any]:
        """The networks that were added by hand, and on request those of the list files."""
        daemon = self._daemon
        shown = await asyncio.to_thread(daemon.store.blocks) | (daemon.listed if files else set())
        return {
            "networks": await asyncio.to_thread(lambda: list(map(network_text, sorted(shown)))),
            "from_files": len(daemon.listed),
            "files": list(map(str, daemon.policy.block_lists)),
        }

    async def _by_hand(
        self, given: AddressSet, how: Callable[[Ranges, Ranges], Ranges]
    ) -> tuple[set[Network], set[Network]]:
        """The networks blocked by hand, before and after `how` combines them with `given`."""
        before = await asyncio.to_thread(self._daemon.store.blocks)
        return before, await asyncio.to_thread(lambda: _combine(addresses_of(before), given, how))

    async def _change(self, before: set[Network], after: set[Network]) -> dict[str, Any]:
        daemon = self._daemon
        blocked = daemon.listed | after
        daemon.controller.blocks.check_room(blocked)
        stop_if_withdrawn(_UNCHANGED)
        await asyncio.to_thread(daemon.store.change_blocks, after - before, before - after)
        return await self._block(blocked)

    async def _block(self, blocked: set[Network]) -> dict[str, Any]:
        ended = await self._daemon.controller.block(blocked)
        log.info("%d networks are blocked", len(blocked))
        return {"blocked": len(blocked), "sessions_ended": ended}
