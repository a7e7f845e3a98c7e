"""Carries frames to and from the twins, and keeps them as the policy says."""

import asyncio
import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.packets.discovery import announcement
from fanwall.policy.model import Interface, Policy
from fanwall_controller.stack.addresses import Addresses, read_addresses
from fanwall_controller.stack.introducing import Introducer
from fanwall_controller.stack.namespace import Namespace
from fanwall_controller.stack.twins import Twin, Twins, device_name

log = logging.getLogger(__name__)

_LONGEST_FRAME = 1 << 17
_FRAMES_A_TURN = 16  # then the event loop serves others
_LINK_AND_ADDRESS_GROUPS = 0x1 | 0x10 | 0x100
_LOOK_SECONDS = 1
_PAUSE_SECONDS = 0.1  # between readings, since one change makes many netlink messages
_RETRY_SECONDS = 10  # until what failed is tried again, such as an address that another host had


OnFrame = Callable[[Interface, bytes], None]


class Stack:
    def __init__(self, keeper_socket: Path, events: Counter[str]) -> None:
        """Raises FanwallError or OSError if this process can have no stack."""
        self._on_frame: OnFrame | None = None
        self.on_follow: list[Callable[[Policy], None]] = []  # called once the twins match it
        self.on_addresses: list[Callable[[], None]] = []  # called when `added_addresses` changes
        # The IP version and address of each that a daemon has added.
        self.added_addresses: frozenset[tuple[int, int]] = frozenset()
        self.problem: str | None = None
        self._events = events
        self._namespace = Namespace(keeper_socket)
        try:
            self._twins = Twins(self._namespace)
            self._changes = self.open_socket(socket.AF_NETLINK, socket.SOCK_RAW)
            self._introducer = Introducer(self.open_socket(socket.AF_NETLINK, socket.SOCK_RAW))
        except BaseException:
            self._namespace.close()
            raise
        self._changes.setblocking(False)
        self._changes.bind((0, _LINK_AND_ADDRESS_GROUPS))
        self._interfaces: dict[str, Interface] | None = None  # by device name
        self._by_id: dict[int, Twin] = {}
        self._by_index: dict[int, Interface] = {}
        self._addresses = Addresses()
        self._down_ports: Collection[int] = ()
        self._stands_by = False
        self._is_silent = False
        self._retry_at = 0.0
        self._changing = asyncio.Lock()

    @property
    def on_frame(self) -> OnFrame | None:
        """Takes what Linux sends. Without one, frames wait in the twins' queues."""
        return self._on_frame

    @on_frame.setter
    def on_frame(self, on_frame: OnFrame | None) -> None:
        self._on_frame = on_frame
        self._listen()

    def forget_frames(self) -> None:
        """Empties the queues, since what waited through an outage is out of date."""
        for twin in list(self._twins.by_name.values()):
            _drain(twin.tap)

    async def follow(self, policy: Policy) -> None:
        """Never fails, since the switch forwards without the twins. See `problem`."""
        routed = (each for each in policy.interfaces.values() if not each.wire_to)
        wanted = {device_name(interface.name): interface for interface in routed}
        async with self._changing:
            if wanted != self._interfaces or self._stands_by:
                self._interfaces, self._stands_by = wanted, False
                await self._reconcile(wanted)
        for listener in self.on_follow:
            listener(policy)

    async def keep_following(self) -> None:
        """Notices the addresses that daemons add, and repairs twins and the keeper."""
        while True:
            has_changed = await self._wait_for_change()
            async with self._changing:
                if self._interfaces is not None and (
                    has_changed or self._is_retry_due or self._namespace.keeper.has_ended
                ):
                    await self._reconcile(self._interfaces)
            await asyncio.sleep(_PAUSE_SECONDS)

    @property
    def _is_retry_due(self) -> bool:
        return self.problem is not None and time.monotonic() > self._retry_at

    async def _wait_for_change(self) -> bool:
        try:
            async with asyncio.timeout(_LOOK_SECONDS):
                await asyncio.get_running_loop().sock_recv(self._changes, 1)
        except OSError as error:  # or more messages came than the socket could hold
            return not isinstance(error, TimeoutError)
        return True

    async def _reconcile(self, wanted: dict[str, Interface]) -> None:
        retries, fault = self._is_retry_due, None
        _drain(self._changes.fileno())
        try:
            await asyncio.to_thread(self._read_links)
            for twin in self._twins.unfit(wanted):
                asyncio.get_running_loop().remove_reader(twin.tap)
                self._by_id = {key: kept for key, kept in self._by_id.items() if kept is not twin}
            await asyncio.to_thread(self._twins.become, wanted, retries_duplicates=retries)
        except (FanwallError, OSError) as error:
            fault = f"cannot set up the firewall's own stack: {error}"
        self._connect(wanted)
        before, self._addresses = self._addresses, read_addresses(self._twins, wanted)
        # Linux announces no optimistic address, so neighbours could keep an earlier MAC address.
        for name, address in before.checking & self._addresses.checked:
            if self._on_frame:
                self._on_frame(wanted[name], announcement(wanted[name].mac, address))
        if duplicates := ", ".join(self._addresses.duplicates):
            fault = fault or f"another host has our address {duplicates}; take it from that host"
        if retries or not self.problem:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        if fault and fault != self.problem:
            log.warning("%s", fault)
        self.problem = fault
        if self._addresses.added != self.added_addresses:
            self.added_addresses = frozenset(self._addresses.added)
            for listener in self.on_addresses:
                listener()

    def _read_links(self) -> None:
        if self._namespace.keeper.has_ended:
            log.warning("the keeper of the stack has died; starting another")
            self._namespace.start_keeper()
            for twin in self._twins.by_name.values():
                self._twins.hand_to_keeper(twin)
        self._twins.read()

    def _connect(self, wanted: dict[str, Interface]) -> None:
        self._by_id, self._by_index = {}, {}
        for name, interface in wanted.items():
            if (twin := self._twins.by_name.get(name)) and (index := self.index(interface)):
                self._by_id[interface.id], self._by_index[index] = twin, interface
        self._listen()
        self._set_carriers()

    def _connected(self) -> Iterator[tuple[Twin, Interface]]:
        for interface in self._by_index.values():
            if twin := self._by_id.get(interface.id):
                yield twin, interface

    def _listen(self) -> None:
        loop = asyncio.get_running_loop()
        for twin, interface in self._connected():
            if self._on_frame:
                loop.add_reader(twin.tap, self._read, twin, interface, self._on_frame)
            else:
                loop.remove_reader(twin.tap)

    def follow_links(self, down_ports: Collection[int]) -> None:
        """Takes the carrier from the twins on those ports, and gives it to all others."""
        if down_ports != self._down_ports:
            self._down_ports = frozenset(down_ports)
            self._set_carriers()

    def stand_by(self) -> None:
        """Takes every twin's carrier until the next `follow`, so that the daemons keep quiet."""
        self._stands_by = True
        for twin in list(self._twins.by_name.values()):
            with suppress(OSError):
                twin.set_carrier(False)

    def silence(self, is_silent: bool) -> None:
        """For a pair's standby. Once the carriers return, Linux and the daemons speak up."""
        self._is_silent = is_silent
        self._set_carriers()

    def _set_carriers(self) -> None:
        may_speak = not (self._stands_by or self._is_silent)
        for twin, interface in self._connected():
            with suppress(OSError):  # the twin has just been deleted
                twin.set_carrier(may_speak and interface.port not in self._down_ports)

    def deliver(self, interface: Interface, frame: bytes) -> None:
        """Hands Linux an untagged frame, as if it had arrived on the interface. Never waits."""
        try:
            os.write(self._by_id[interface.id].tap, frame)
        except (KeyError, OSError):
            self._events["stack_down"] += 1

    def introduce(self, interface: Interface, version: int, address: int, mac: bytes) -> None:
        """Spares Linux from asking for the MAC address of a host that it is about to answer."""
        if (index := self.index(interface)) and not mac[0] & 1:
            self._introducer.introduce(index, version, address, mac)

    def _read(self, twin: Twin, interface: Interface, on_frame: OnFrame) -> None:
        for _ in range(_FRAMES_A_TURN):
            try:
                frame = os.read(twin.tap, _LONGEST_FRAME)
            except BlockingIOError:
                return
            except OSError:  # somebody has deleted the twin, and `keep_following` makes another
                asyncio.get_running_loop().remove_reader(twin.tap)
                return
            on_frame(interface, frame)

    def device(self, interface: Interface) -> str:
        return device_name(interface.name)

    def index(self, interface: Interface) -> int | None:
        """The ifindex of the interface's twin, if it has one."""
        link = self._twins.links.get(device_name(interface.name))
        return link["ifindex"] if link else None

    def interface_at(self, index: int) -> Interface | None:
        return self._by_index.get(index)

    def holds(self, interface: Interface, version: int, address: int) -> bool:
        """Whether the twin has that address, so that Linux answers ARP or ND for it."""
        return (interface.id, version, address) in self._addresses.held

    async def open_tap(self, name: str, *commands: str) -> int:
        """Makes a device that lasts until its descriptor is closed, and sets it up with `ip`."""
        async with self._changing:
            tap = self._twins.open_tap(name)
        try:
            await asyncio.to_thread(self._namespace.ip, *commands)
        except BaseException:
            os.close(tap)
            raise
        return tap

    def open_socket(self, family: int, kind: int, protocol: int = 0) -> socket.socket:
        return self._namespace.keeper.open_socket(family, kind, protocol)

    def command(self, *words: str | Path) -> list[str]:
        """Wraps a command to run in the namespace, in the process that is started."""
        return self._namespace.command(*words)


def _drain(file: int) -> None:
    with suppress(OSError):
        while os.read(file, _LONGEST_FRAME):
            pass
