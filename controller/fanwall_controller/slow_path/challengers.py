"""Deals out the buckets by which the switch picks the server that challenges a source."""

from fanwall.headers import CONSTANTS
from fanwall.program.entries import entry
from fanwall_controller.inspection.homes_and_helpers import NOBODY, apportion
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.p4runtime.meters import set_meter
from fanwall_controller.p4runtime.switch import Switch

_TABLES = ("challengers4", "challengers6")
_RATE, _BURST = 1_000_000, 50_000  # packets to one server: about 1 Gb/s


class Challengers:
    def __init__(self, switch: Switch) -> None:
        self._switch = switch
        self._installed = Installed(switch, _TABLES)
        self._owners = [NOBODY] * (1 << CONSTANTS["CHALLENGER_BITS"])
        self._servers: frozenset[int] | None = None

    def __bool__(self) -> bool:
        return bool(self._servers)

    async def follow(self, servers: frozenset[int]) -> None:
        """Moves few buckets, since only its own server knows that a source is proven."""
        if servers == self._servers:
            return
        if self._servers is None:
            await self._installed.load()
        await self._switch.write(
            set_meter(self._switch.pipeline, "challenges", each, _RATE, _BURST) for each in servers
        )
        self._owners = apportion(self._owners, dict.fromkeys(servers, 1))
        await self._installed.become(
            entry(table, {"bucket": bucket}, "challenge", server=server)
            for table in _TABLES
            for bucket, server in enumerate(self._owners)
            if server
        )
        self._servers = servers
