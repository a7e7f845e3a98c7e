"""Runs the copying of a pair's policy, blocks and leases."""

import asyncio

from fanwall_controller.api.copying_blocks import BlocksPart
from fanwall_controller.api.copying_leases import LeasesPart
from fanwall_controller.api.copying_policy import PolicyPart
from fanwall_controller.api.server import Operations
from fanwall_controller.config.unmerged import Unmerged
from fanwall_controller.daemon import Daemon
from fanwall_controller.telemetry.journal import Journal

_LOOK_SECONDS = 0.25


class Copying(Operations):
    def __init__(self, daemon: Daemon, journal: Journal) -> None:
        super().__init__(daemon, journal)
        self._unmerged = Unmerged(daemon.store.file.path.parent)
        daemon.copiers.add(PolicyPart(daemon, journal, self._unmerged))
        daemon.copiers.add(BlocksPart(daemon))
        daemon.copiers.add(LeasesPart(daemon))
        # Sessions can be copied only under the policy that permits them.
        daemon.roles.before_handover.insert(0, self._flush)

    async def _flush(self) -> None:
        async with self._daemon.changing:  # waits for a change that is under way
            pass
        await self._daemon.copiers.flush()

    async def keep_offering(self) -> None:
        await self._daemon.copiers.keep_offering()

    async def keep_telling_problems(self) -> None:
        copiers = self._daemon.copiers
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if pair := self._daemon.policy.pair:
                copiers.own_problems = self._unmerged.problems(pair.own.name)
                copiers.tell_problems()
