"""What keeps a member from carrying all traffic, in words that both members compare."""

import asyncio
import time
from collections.abc import Collection
from itertools import islice

from fanwall.headers import Kind
from fanwall.packets.discovery import question
from fanwall_controller.controller import Controller

_TICK_SECONDS = 0.25
# Counted in ticks, which stop while the controller stalls.
_SWITCH_TICKS = 8
_DEAF_TICKS = 5
_ASKED_HOSTS = 4


class Fitness:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self.doubted: Collection[str] = ()  # interfaces on which the members do not hear each other
        self._switch_ticks = 0  # since the switch last answered
        self._deaf_ticks: dict[int, int] = {}  # by doubted port: since a neighbour was last heard

    def faults(self) -> list[str]:
        controller, policy = self._controller, self._controller.context.policy
        deaf = {port for port, ticks in self._deaf_ticks.items() if ticks >= _DEAF_TICKS}
        down = controller.ports.down | deaf
        found = [f"no link on {name}" for name, it in policy.interfaces.items() if it.port in down]
        servers = controller.servers.health.values()
        if servers and not any(server.live for server in servers):
            found.append("no live server")
        if self._switch_ticks >= _SWITCH_TICKS:
            found.append("a switch that does not answer")
        return found

    async def keep_testing(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_asking_switch())
            while True:
                began = time.monotonic()
                ticks = self._deaf_ticks
                asked = self._ask_neighbours()
                await asyncio.sleep(_TICK_SECONDS)
                heard_at = self._controller.neighbours.heard_at
                self._switch_ticks += 1
                self._deaf_ticks = {
                    port: 0 if heard_at.get(port, 0) > began else ticks.get(port, 0) + 1
                    for port in asked
                }

    async def _keep_asking_switch(self) -> None:
        while True:
            await self._controller.barrier.cross()
            self._switch_ticks = 0
            await asyncio.sleep(_TICK_SECONDS)

    def _ask_neighbours(self) -> set[int]:
        """Finds whose side a silent break is on, and returns the ports that were tested.

        An ARP probe names no sender (RFC 5227), so that a standby may send one too.
        """
        context, asked = self._controller.context, set()
        for interface in filter(None, map(context.policy.interfaces.get, self.doubted)):
            hops = self._controller.neighbours.resolved()
            near = (hop for hop in hops if hop[:2] == (interface.id, 4))
            # Routers come first, and the order is the same on both members.
            ranked = sorted(near, key=lambda hop: (hop not in context.gateways, hop))
            for hop in islice(ranked, _ASKED_HOSTS):
                probe = question(4, interface.mac, 0, hop[2], hops[hop])
                context.send(probe, Kind.EMIT, interface=interface.id)
                asked.add(interface.port)
        return asked
