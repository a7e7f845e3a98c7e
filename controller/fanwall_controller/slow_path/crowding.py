"""Limits how many of a link's hosts may have the stack look for their MAC address at once.

Linux needs a neighbour entry to answer a host, and keeps it for 5 s even when short of room. All
namespaces share one table of 1,024, so a flood from forged addresses could cut off other zones, and
the machine itself.
"""

import time
from collections import OrderedDict, defaultdict
from ipaddress import ip_interface

from fanwall.flows import Flow
from fanwall.packets.parsing import Drop
from fanwall.policy.model import Interface
from fanwall.policy.own_stack import LINK_GROUPS, is_ping
from fanwall_controller.p4runtime.context import Context

_MOST_IN_A_ZONE = 200
_SECONDS = 5
_LINK_LOCAL = ip_interface("fe80::/10")


class Crowding:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._heard: defaultdict[int, OrderedDict[int, float]] = defaultdict(OrderedDict)

    def check(self, interface: Interface, flow: Flow) -> None:
        """Raises Drop for a first packet whose answer would take one entry too many."""
        if is_ping(flow) or not LINK_GROUPS.holds(flow.version, flow.destination):
            self.check_source(interface, flow.version, flow.source)

    def check_source(self, interface: Interface, version: int, source: int) -> None:
        is_router = (interface.id, version, source) in self._context.gateways
        if is_router or not _is_on_link(interface, version, source):
            return
        heard, now = self._heard[interface.zone.id], time.monotonic()
        while heard and next(iter(heard.values())) < now - _SECONDS:
            heard.popitem(last=False)
        if heard.pop(source, None) is None and len(heard) >= _MOST_IN_A_ZONE:
            raise Drop("stack_crowded")
        heard[source] = now


def _is_on_link(interface: Interface, version: int, source: int) -> bool:
    return any(
        own.version == version and (int(own) ^ source) & int(own.netmask) == 0
        for own in (*interface.addresses, _LINK_LOCAL)
    )
