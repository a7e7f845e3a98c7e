"""Has each ARP or ND question answered once: by the stack where it can, and otherwise here."""

import time
from collections.abc import Callable, Iterator
from itertools import islice

from fanwall.headers import Kind
from fanwall.packets.discovery import (
    Discovery,
    answer,
    gratuitous_arp,
    is_about_routers,
)
from fanwall.packets.parsing import parse_frame
from fanwall.policy.decision import networks_of
from fanwall.policy.model import Interface
from fanwall.policy.ranges import intersect
from fanwall_controller.counting import TokenBucket
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.slow_path.crowding import Crowding
from fanwall_controller.stack.stack import Stack

# Questions a second that go to Linux, which keeps an entry for whoever asks; see crowding.py.
_LINUX_RATE, _LINUX_BURST = 25, 200
_MOST_ANNOUNCED = 1024  # NAT addresses on one link


class Answerer:
    def __init__(
        self,
        context: Context,
        stack: Stack | None,
        is_on_link: Callable[[tuple[int, int, int]], bool],
    ) -> None:
        self._context, self._stack, self._is_on_link = context, stack, is_on_link
        self._for_linux = TokenBucket(_LINUX_RATE, _LINUX_BURST, time.monotonic())
        self._crowding = Crowding(context, stack)
        self._announced: set[tuple[int, int, int]] = set()  # interface id, MAC address, address

    def nat_addresses(self, most: int) -> Iterator[tuple[Interface, int]]:
        """Those that we answer ARP for, and at most that many on each link."""
        policy = self._context.policy
        for interface in policy.interfaces.values():
            runs = intersect(policy.nat_addresses.v4, networks_of(interface))
            every = (address for first, last in runs for address in range(first, last + 1))
            for address in islice(every, most):
                if self._is_on_link((interface.id, 4, address)):
                    yield interface, address

    def announce_nat_addresses(self) -> None:
        """Linux announces only its own, so a router would go on using an earlier MAC address."""
        if self._context.stands_by:
            return
        before, every = self._announced, self.nat_addresses(_MOST_ANNOUNCED)
        self._announced = {(interface.id, interface.mac, address) for interface, address in every}
        for interface_id, mac, address in sorted(self._announced - before):
            self._context.send(gratuitous_arp(mac, address), Kind.EMIT, interface=interface_id)

    def passes_on(self, interface: Interface, frame: bytes) -> bool:
        """Gives the stack's daemons what is about routers. Returns whether the frame was that."""
        if self._stack and is_about_routers(frame):
            self._crowding.check_source(interface, parse_frame(frame))
            self._stack.deliver(interface, frame)
            return True
        return False

    def take(self, interface: Interface, frame: bytes, found: Discovery) -> bool:
        """Returns whether the frame asks for one of our addresses."""
        stack, version, sought = self._stack, found.version, found.sought
        # A host that announces our address is not asking for it, and answering would loop.
        if sought is None or sought == found.sender:
            is_held = is_ours = False
        else:
            is_held = stack is not None and stack.holds(interface, version, sought)
            is_ours = is_held or self._owns(interface, version, sought)
        if is_ours and not (is_held and self._linux_has_room(found)):
            self._context.send(answer(found, interface.mac), Kind.EMIT, interface=interface.id)
        elif stack:
            if is_held and version == 6 and found.sender:  # the question may not name its MAC
                stack.introduce(interface, version, found.sender, found.mac.to_bytes(6))
            stack.deliver(interface, frame)
        return is_ours

    def _linux_has_room(self, found: Discovery) -> bool:
        return not found.sender or self._for_linux.take(time.monotonic())  # a probe takes no entry

    def _owns(self, interface: Interface, version: int, address: int) -> bool:
        if version == 6 and address == interface.link_local:
            return True
        if any(own.version == version and int(own) == address for own in interface.addresses):
            return True
        is_nat = self._context.policy.nat_addresses.holds(version, address)
        return is_nat and self._is_on_link((interface.id, version, address))
