"""Moves the neighbours to this member's MAC addresses, by gratuitous ARP and ND."""

import asyncio
from collections.abc import Iterator

from fanwall.headers import Kind
from fanwall.packets.discovery import announcement, gratuitous_arp
from fanwall_controller.controller import Controller

_PAUSES = (0.1, 0.4, 1, 3, 0)  # seconds after each round, since any one frame may be lost
_MOST_NAT_ADDRESSES = 65_536  # on one link
_BURST, _BURST_SECONDS = 128, 0.005


def _frames(controller: Controller) -> Iterator[tuple[int, bytes]]:
    for interface in controller.context.policy.interfaces.values():
        yield interface.id, announcement(interface.mac, interface.link_local)
        for own in interface.addresses:
            announce = gratuitous_arp if own.version == 4 else announcement
            yield interface.id, announce(interface.mac, int(own))
    for interface, address in controller.neighbours.answerer.nat_addresses(_MOST_NAT_ADDRESSES):
        yield interface.id, gratuitous_arp(interface.mac, address)


async def announce(controller: Controller) -> None:
    for pause in _PAUSES:
        for number, (interface_id, frame) in enumerate(_frames(controller), 1):
            controller.context.send(frame, Kind.EMIT, interface=interface_id)
            if number % _BURST == 0:
                await asyncio.sleep(_BURST_SECONDS)
        await asyncio.sleep(pause)
