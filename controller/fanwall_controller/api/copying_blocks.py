"""Copies the blocks that were added by hand to a pair's standby."""

import asyncio
import hashlib
import logging
import time
from contextlib import suppress

from fanwall.policy.networks import Network, addresses_of, networks_of
from fanwall_controller.config.manual_blocks import ManualBlocks
from fanwall_controller.config.state_file import Unwritable
from fanwall_controller.daemon import Daemon
from fanwall_controller.pair.block_copies import BlockCopy, merged, with_known_ends, within

log = logging.getLogger(__name__)


def _digest(networks: set[Network]) -> bytes:
    return hashlib.sha256("".join(f"{each}" for each in sorted(networks)).encode()).digest()


class BlocksPart:
    name = "blocks"

    def __init__(self, daemon: Daemon) -> None:
        self._daemon, self._unshared = daemon, daemon.unshared_blocks
        self._offered = 0
        self._merged = _digest(set())

    def version(self) -> object:
        return self._unshared.changes

    async def offer(self) -> bytes:
        self._offered = self._unshared.changes

        def pack() -> bytes:
            blocks, is_first = (
                self._daemon.store.manual_blocks(),
                not self._unshared.has_ever_shared,
            )
            return BlockCopy(blocks, set(), is_first, self._merged).pack(time.monotonic())

        return await asyncio.to_thread(pack)

    async def take(self, offer: bytes) -> bytes:
        now = time.monotonic()
        async with self._daemon.changing:
            copy = await asyncio.to_thread(BlockCopy.unpack, offer, now)
            own = await asyncio.to_thread(self._daemon.store.manual_blocks)
            if news := await asyncio.to_thread(self._news, own, copy):
                return news
            await self._become(own, await asyncio.to_thread(with_known_ends, copy.blocks, own))
            await asyncio.to_thread(self._unshared.clear)
        return b""

    def _news(self, own: ManualBlocks, copy: BlockCopy) -> bytes:
        unshared = set(networks_of(self._unshared.addresses))
        if copy.is_first:
            unshared |= own.networks
        if not unshared or _digest(unshared) == copy.merged:
            return b""
        return BlockCopy(within(own, addresses_of(unshared)), unshared).pack(time.monotonic())

    async def merge(self, news: bytes) -> None:
        now, unshared = time.monotonic(), self._unshared
        if not news:
            self._merged = _digest(set())
        async with self._daemon.changing:
            if not news:
                if self._offered == unshared.changes:
                    with suppress(Unwritable):  # merging them once more would do no harm
                        await asyncio.to_thread(unshared.clear)
                return
            copy = await asyncio.to_thread(BlockCopy.unpack, news, now)
            own = await asyncio.to_thread(self._daemon.store.manual_blocks)
            await self._become(own, await asyncio.to_thread(merged, own, unshared.addresses, copy))
            self._merged = await asyncio.to_thread(_digest, copy.unshared)

    async def _become(self, before: ManualBlocks, after: ManualBlocks) -> None:
        daemon = self._daemon
        blocked = await asyncio.to_thread(lambda: daemon.listed | after.networks)
        daemon.controller.blocks.check_room(blocked)
        daemon.next_block_end = 0
        # A full disk must not keep a block out of the switch, so that comes first.
        await daemon.controller.block(blocked)
        if after != before:
            log.info("%d networks are blocked (copied from the peer)", len(blocked))
            await asyncio.to_thread(daemon.store.change_blocks, before, after)
