"""Tells the switch which server challenges each source, and how many challenges it may send."""

import asyncio
import logging
import time
from collections.abc import Callable
from math import inf

from fanwall.headers import CONSTANTS
from fanwall.program.entries import entry
from fanwall_controller.inspection.homes_and_helpers import NOBODY, apportion
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.p4runtime.meters import set_meter
from fanwall_controller.p4runtime.port_states import PortStates
from fanwall_controller.p4runtime.switch import Switch
from fanwall_controller.slow_path.challenge_pace import STEP_SECONDS, Pace

log = logging.getLogger(__name__)

_TABLES = ("challengers4", "challengers6")
_RATE = 1_000_000  # packets to one server: about 1 Gb/s
_BURST_SECONDS = 0.02
_LEAST_RISE = 1.05  # setting a meter also refills it


class Challengers:
    def __init__(self, switch: Switch) -> None:
        self._switch = switch
        self._installed = Installed(switch, _TABLES)
        self._owners = [NOBODY] * (1 << CONSTANTS["CHALLENGER_BITS"])
        self._servers: frozenset[int] | None = None
        self._limit = inf  # as in the switch's meters
        self._writing = asyncio.Lock()

    @property
    def limit(self) -> int | None:
        """Challenges a second, while the switch has no time for more."""
        return round(self._limit) if self._limit < inf else None

    def __bool__(self) -> bool:
        return bool(self._servers)

    async def follow(self, servers: frozenset[int]) -> None:
        """Moves few buckets, since only its own server knows that a source is proven."""
        if servers == self._servers:
            return
        async with self._writing:
            if self._servers is None:
                await self._installed.load()
            await self._set_meters(servers, self._limit)
            self._owners = apportion(self._owners, dict.fromkeys(servers, 1))
            await self._installed.become(
                entry(table, {"bucket": bucket}, "challenge", server=server)
                for table in _TABLES
                for bucket, server in enumerate(self._owners)
                if server
            )
            self._servers = servers

    async def _set_meters(self, servers: frozenset[int], limit: float) -> None:
        rate = int(min(limit / max(len(servers), 1), _RATE))
        pipeline, burst = self._switch.pipeline, int(rate * _BURST_SECONDS)
        await self._switch.write(set_meter(pipeline, "challenges", n, rate, burst) for n in servers)
        self._limit = limit

    async def keep_pacing(self, ports: PortStates, asked: Callable[[], float]) -> None:
        """`asked` gives the SYNs a second that need a challenge."""
        pace, before, now = Pace(), None, 0.0
        while self._switch.traits.can_fall_behind:
            await asyncio.sleep(STEP_SECONDS)
            total = await ports.overflowed() if asked() else None
            then, now = now, time.monotonic()
            lost = 0 if total is None or before is None else total - before
            pace.step(asked(), lost / (now - then))
            before = total
            if not self._limit <= pace.limit <= _LEAST_RISE * self._limit:
                if self._limit == inf:
                    log.warning("the switch has no time to challenge every SYN, and drops some")
                async with self._writing:
                    await self._set_meters(self._servers or frozenset(), pace.limit)
