"""Carries frames to and from the twins, and keeps them as the policy says."""

import asyncio
import os
import socket
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

from fanwall.policy.model import Interface, Policy
from fanwall_controller.stack.namespace import Namespace
from fanwall_controller.stack.twins import Twin, Twins, device_name

_LONGEST_FRAME = 1 << 16
_FRAMES_A_TURN = 16  # then the event loop serves others


def discard(_interface: Interface, _frame: bytes) -> None:
    """Takes what Linux sends while no controller is in charge of the switch."""


class Stack:
    def __init__(self, keeper_socket: Path, events: Counter[str]) -> None:
        """Raises FanwallError or OSError if this process can have no stack."""
        self.on_frame: Callable[[Interface, bytes], None] = discard
        self.on_follow: list[Callable[[Policy], None]] = []  # called once the twins match it
        self._events = events
        self._namespace = Namespace(keeper_socket)
        try:
            self._twins = Twins(self._namespace)
        except BaseException:
            self._namespace.close()
            raise
        self._interfaces: dict[str, Interface] | None = None  # by device name
        self._by_id: dict[int, Twin] = {}
        self._by_index: dict[int, Interface] = {}
        self._down_ports: Collection[int] = ()
        self._changing = asyncio.Lock()

    def close(self) -> None:
        self._namespace.close()

    async def follow(self, policy: Policy) -> None:
        routed = (each for each in policy.interfaces.values() if not each.wire_to)
        wanted = {device_name(interface.name): interface for interface in routed}
        async with self._changing:
            if wanted != self._interfaces:
                await self._become(wanted)
        for listener in self.on_follow:
            listener(policy)

    async def _become(self, wanted: dict[str, Interface]) -> None:
        loop = asyncio.get_running_loop()
        for number, twin in list(self._by_id.items()):
            if twin.name not in wanted:
                loop.remove_reader(self._by_id.pop(number).tap)
        await asyncio.to_thread(self._twins.become, wanted)
        twins = [(self._twins.by_name[name], interface) for name, interface in wanted.items()]
        self._interfaces = wanted
        self._by_id = {interface.id: twin for twin, interface in twins}
        self._by_index = {twin.index: interface for twin, interface in twins}
        for twin, interface in twins:
            loop.add_reader(twin.tap, self._read, twin, interface)
        self._set_carriers()

    def follow_links(self, down_ports: Collection[int]) -> None:
        """Takes the carrier from the twins on those ports, and gives it to all others."""
        if down_ports != self._down_ports:
            self._down_ports = down_ports
            self._set_carriers()

    def _set_carriers(self) -> None:
        for interface in self._by_index.values():
            if twin := self._by_id.get(interface.id):
                twin.set_carrier(interface.port not in self._down_ports)

    def deliver(self, interface: Interface, frame: bytes) -> None:
        """Hands Linux an untagged frame, as if it had arrived on the interface. Never waits."""
        try:
            os.write(self._by_id[interface.id].tap, frame)
        except (KeyError, OSError):
            self._events["stack_down"] += 1

    def _read(self, twin: Twin, interface: Interface) -> None:
        for _ in range(_FRAMES_A_TURN):
            try:
                frame = os.read(twin.tap, _LONGEST_FRAME)
            except BlockingIOError:
                return
            self.on_frame(interface, frame)

    def device(self, interface: Interface) -> str:
        return device_name(interface.name)

    def index(self, interface: Interface) -> int | None:
        """The ifindex of the interface's twin, if it has one."""
        twin = self._by_id.get(interface.id)
        return twin.index if twin else None

    def interface_at(self, index: int) -> Interface | None:
        return self._by_index.get(index)

    def open_socket(self, family: int, kind: int, protocol: int = 0) -> socket.socket:
        return self._namespace.keeper.open_socket(family, kind, protocol)

    def command(self, *words: str | Path) -> list[str]:
        """Wraps a command to run in the namespace, in the process that is started."""
        return self._namespace.command(*words)
