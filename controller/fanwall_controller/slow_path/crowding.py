"""Limits how many of a link's hosts may address the stack at once.

Linux needs a neighbour entry to answer a host, and keeps it for 8 s even when short of room. All
namespaces share one table of 1,024, so a flood from forged addresses could cut off other zones, and
the machine itself.
"""

import time
from collections import OrderedDict, defaultdict
from ipaddress import ip_interface

from fanwall.headers import MACS
from fanwall.packets.parsing import Drop, Packet
from fanwall.policy.model import Interface
from fanwall.policy.own_stack import LINK_GROUPS, is_ping
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.stack.stack import Stack

_MOST_IN_A_ZONE = 200
_SECONDS = 8
_LINK_LOCAL = ip_interface("fe80::/10")


class Crowding:
    def __init__(self, context: Context, stack: Stack | None) -> None:
        self._context, self._stack = context, stack
        self._heard: defaultdict[int, OrderedDict[int, float]] = defaultdict(OrderedDict)

    def check(self, interface: Interface, packet: Packet) -> None:
        """Raises Drop for a first packet whose answer would take one entry too many."""
        flow = packet.flow
        if is_ping(flow) or not LINK_GROUPS.holds(flow.version, flow.destination):
            self.check_source(interface, packet)

    def check_source(self, interface: Interface, packet: Packet) -> None:
        version, source = packet.flow.version, packet.flow.source
        is_router = (interface.id, version, source) in self._context.gateways
        if is_router or not _is_on_link(interface, version, source):
            return
        heard, now = self._heard[interface.zone.id], time.monotonic()
        while heard and next(iter(heard.values())) < now - _SECONDS:
            heard.popitem(last=False)
        if heard.pop(source, None) is None and len(heard) >= _MOST_IN_A_ZONE:
            raise Drop("stack_crowded")
        heard[source] = now
        if self._stack:
            self._stack.introduce(interface, version, source, packet.link[MACS // 2 : MACS])


def _is_on_link(interface: Interface, version: int, source: int) -> bool:
    return any(
        own.version == version and (int(own) ^ source) & int(own.netmask) == 0
        for own in (*interface.addresses, _LINK_LOCAL)
    )
