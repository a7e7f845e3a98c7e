"""Finds the MAC addresses of next hops, by ARP and ND."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

from fanwall.flows import Flow
from fanwall.headers import Kind
from fanwall.packets.discovery import parse_discovery, question
from fanwall.packets.parsing import Drop
from fanwall.policy.model import Interface
from fanwall.program.entries import Entry, entry
from fanwall_controller.counting import count_down
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.p4runtime.installed import Installed
from fanwall_controller.p4runtime.switch import Refused
from fanwall_controller.slow_path.answering import Answerer
from fanwall_controller.stack.stack import Stack

_ASK_SECONDS, _PATIENT_ASK_SECONDS = 1, 10
_ASKS = 3
_PATIENT_ASKS = 60
_MOST_SOUGHT = 512  # unresolved addresses on one interface, so a scan there spares the others
_SHARE_OVER_FREE = 15  # an interface may hold 15 times the free room, so 1/16 stays for others
_MOST_SILENT = 512
_MOST_TOLD = 3  # senders who learn that a neighbour did not answer, each time that it is given up
_MOST_HELD = 4096
_MOST_HELD_FOR_ONE = 256
_LINK_LOCAL = 0xFE80 >> 6

Hop = tuple[int, int, int]  # interface id, IP version, address


@dataclass(slots=True)
class _Neighbour:
    mac: int | None = None
    ask_at: float = 0
    asks: int = 0
    is_written: bool = False  # its MAC address has been written to the switch
    is_unneeded: bool = False  # a router that is sought before any packet needs it
    held: list[Callable[[], None]] = field(default_factory=list)
    waiting: list[Callable[[], None]] = field(default_factory=list)  # callbacks that hold no packet
    on_silent: list[Callable[[], None]] = field(default_factory=list)


class Neighbours:
    def __init__(self, context: Context, stack: Stack | None = None) -> None:
        self._context = context
        self.answerer = Answerer(context, stack, self._is_on_link)
        self.on_change: list[Callable[[Hop], None]] = []  # when `mac_of` gives another answer
        self.heard_at: dict[int, float] = {}  # the last ARP or ND from a neighbour, by port
        self._known: dict[Hop, _Neighbour] = {}
        self._sought: Counter[int] = Counter()  # unresolved neighbours, by interface
        self._by_interface: Counter[int] = Counter()  # neighbours, resolved or not
        self._held = 0
        self._silent: dict[Hop, None] = {}  # forgotten for want of an answer; the oldest first
        self._gateway_ids: Mapping[Hop, int] = {}
        self._hosts = Installed(context.switch, ("neighbours4", "neighbours6"))
        self._gateways = Installed(context.switch, ("gateways",))
        self._unwritten: set[Hop] = set()
        self._has_news = asyncio.Event()
        self._writing = asyncio.Lock()
        self._capacity = context.switch.pipeline.size("neighbours4")

    @property
    def settled(self) -> bool:
        return not self._held

    async def adopt(self) -> None:
        await self._hosts.load()
        await self._gateways.load()
        for found in self._hosts.entries:
            (_, interface), (_, address) = found.match
            assert isinstance(interface, int) and isinstance(address, int)
            hop = (interface, int(found.table[-1]), address)
            self._add(hop, _Neighbour(found.params[0][1], is_written=True))

    async def use_gateways(self, ids: Mapping[Hop, int]) -> None:
        """Writes the gateways' MAC addresses, under the ids that route entries use for them."""
        self._gateway_ids = ids
        async with self._writing:
            await self._write_gateways()

    def on_discovery(self, interface: Interface, frame: bytes) -> None:
        self.heard_at[interface.port] = time.monotonic()
        if self._context.stands_by or self.answerer.passes_on(interface, frame):
            return
        found = parse_discovery(frame)
        for_us = self.answerer.take(interface, frame, found)
        hop = (interface.id, found.version, found.sender)
        # A host that asks for us will soon get packets, so learn it, in up to half of the table.
        expected = for_us and len(self._known) < self._capacity // 2 and self._is_on_link(hop)
        if (hop in self._known or expected) and (
            found.overrides or self.mac_of(hop) in (None, found.mac)
        ):
            self._learn(hop, found.mac)

    def resolved(self) -> dict[Hop, int]:
        return {hop: neighbour.mac for hop, neighbour in self._known.items() if neighbour.mac}

    def copy(self, hop: Hop, mac: int | None) -> None:
        """For a pair's standby, which cannot ask. It asks them all again once it has taken over."""
        if mac:
            self._learn(hop, mac)
            self._known[hop].ask_at = 0
        elif hop in self._known:
            self._forget(hop)

    def _is_on_link(self, hop: Hop) -> bool:
        policy = self._context.policy
        route = policy.route(*hop[1:])
        connected = route is not None and route.gateway is None and route.interface.id == hop[0]
        return hop in self._gateway_ids or (
            connected and hop[2] not in policy.own_addresses[hop[1]]
        )

    def _learn(self, hop: Hop, mac: int) -> None:
        if hop in self._known and self._known[hop].mac is None:
            count_down(self._sought, hop[0])
        self._silent.pop(hop, None)
        neighbour = self._known.get(hop) or self._add(hop, _Neighbour())
        neighbour.ask_at = time.monotonic() + self._context.options.timing.neighbour_seconds
        neighbour.asks = 0
        neighbour.on_silent.clear()
        if neighbour.mac != mac:
            neighbour.mac = mac
            self._unwritten.add(hop)
            self._has_news.set()

    def when_resolved(
        self,
        flow: Flow,
        send: Callable[[], None],
        hop: Hop | None = None,
        on_silent: Callable[[], None] | None = None,
    ) -> None:
        """Holds a packet until the switch knows its next hop, or else may call `on_silent`."""
        hop = self._hop_to(flow.version, flow.destination, hop)
        if hop is None:
            raise Drop("no_route")
        neighbour = self._needed(hop)
        if on_silent and len(neighbour.on_silent) < _MOST_TOLD:
            neighbour.on_silent.append(on_silent)
        if len(neighbour.held) >= _MOST_HELD_FOR_ONE or self._held >= _MOST_HELD:
            raise Drop("shed_unresolved")
        neighbour.held.append(send)
        self._held += 1
        if neighbour.mac:  # the packet was punted just before the neighbour's entry went in
            self._unwritten.add(hop)
            self._has_news.set()

    def notify_if_unresolved(
        self, flow: Flow, on_resolved: Callable[[], None], hop: Hop | None = None
    ) -> bool:
        """Starts resolving the flow's next hop. Returns False if `on_resolved` will not run."""
        hop = self._hop_to(flow.version, flow.destination, hop)
        if hop is None:
            return False
        try:
            neighbour = self._needed(hop)
        except Drop:
            return False
        if neighbour.is_written or len(neighbour.waiting) >= _MOST_HELD_FOR_ONE:
            return False
        neighbour.waiting.append(on_resolved)
        return True

    def silent_hop(self, version: int, destination: int, hop: Hop | None = None) -> int | None:
        """The address of the next hop to that destination, if it has left us unanswered."""
        hop = self._hop_to(version, destination, hop)
        if hop is None:
            return None
        neighbour = self._known.get(hop)
        # The latest request may still be answered, and a known neighbour may miss a few.
        overdue = neighbour and neighbour.asks > (_ASKS if neighbour.mac else 1)
        return hop[2] if overdue or hop in self._silent else None

    def mac_of(self, hop: Hop) -> int | None:
        """The neighbour's last known MAC address. A router's is kept however long it is silent."""
        neighbour = self._known.get(hop)
        return neighbour.mac if neighbour else None

    def _hop_to(self, version: int, destination: int, pinned: Hop | None) -> Hop | None:
        """`pinned` is a `Route.hop` to use instead of the best route's."""
        if pinned:
            return pinned[0], version, pinned[2] or destination
        route = self._context.policy.route(version, destination)
        return (route.interface.id, version, route.gateway or destination) if route else None

    def _add(self, hop: Hop, neighbour: _Neighbour) -> _Neighbour:
        self._known[hop] = neighbour
        self._by_interface[hop[0]] += 1
        return neighbour

    def _needed(self, hop: Hop) -> _Neighbour:
        neighbour = self._known.get(hop) or self._seek(hop)
        if neighbour.is_unneeded and neighbour.mac is None:  # don't wait for the next question
            neighbour.is_unneeded, neighbour.asks = False, 0
            self._ask(hop, neighbour)
        return neighbour

    def _seek_gateways(self) -> None:
        """Keeps every router resolved, so that moving to a spare one waits for nothing."""
        if self._context.options.timing.neighbour_seconds < inf and not self._context.stands_by:
            for hop in self._gateway_ids.keys() - self._known.keys():
                self._seek(hop).is_unneeded = True

    def _seek(self, hop: Hop) -> _Neighbour:
        if self._context.stands_by:
            raise Drop("standby")
        most = _SHARE_OVER_FREE * (self._capacity - len(self._known))
        crowded = self._sought[hop[0]] >= _MOST_SOUGHT or self._by_interface[hop[0]] >= most
        if crowded and hop not in self._gateway_ids:
            raise Drop("shed_unresolved")
        self._sought[hop[0]] += 1
        neighbour = self._add(hop, _Neighbour())
        self._ask(hop, neighbour)
        return neighbour

    def _ask(self, hop: Hop, neighbour: _Neighbour) -> None:
        interface_id, version, address = hop
        neighbour.ask_at, neighbour.asks = time.monotonic() + _ASK_SECONDS, neighbour.asks + 1
        interface = self._context.policy.interfaces_by_id.get(interface_id)
        if interface and not interface.wire_to and not self._context.stands_by:
            own = interface.address_for(version, address) or 0
            if version == 6 and (not own or address >> 118 == _LINK_LOCAL):
                own = interface.link_local
            # A known neighbour is first asked alone, which spares the link's other hosts.
            mac = neighbour.mac if neighbour.asks == 1 else None
            frame = question(version, interface.mac, own, address, mac)
            self._context.send(frame, Kind.EMIT, interface=interface_id)

    async def keep_fresh(self) -> None:
        while True:
            self._seek_gateways()
            await asyncio.sleep(_ASK_SECONDS / 2)
            if self._context.stands_by:
                continue
            now = time.monotonic()
            for hop, neighbour in list(self._known.items()):
                if neighbour.ask_at > now:
                    continue
                if neighbour.asks < _ASKS:
                    self._ask(hop, neighbour)
                elif self._is_worth_keeping(hop, neighbour):
                    self._ask(hop, neighbour)
                    neighbour.ask_at = now + _PATIENT_ASK_SECONDS
                else:
                    self._forget(hop)

    def _is_worth_keeping(self, hop: Hop, neighbour: _Neighbour) -> bool:
        """Keeps a silent neighbour a while: an ARP flood can crowd out its replies."""
        has_room = len(self._known) < self._capacity // 2 and neighbour.asks < _PATIENT_ASKS
        return neighbour.mac is not None and (has_room or hop in self._gateway_ids)

    def _forget(self, hop: Hop) -> None:
        neighbour = self._known.pop(hop)
        count_down(self._by_interface, hop[0])
        self._silent[hop] = None
        if len(self._silent) > _MOST_SILENT:
            del self._silent[next(iter(self._silent))]
        self._held -= len(neighbour.held)
        if neighbour.held:
            self._context.events["neighbour_silent"] += len(neighbour.held)
        if neighbour.mac is None:
            count_down(self._sought, hop[0])
            for tell in neighbour.on_silent:
                with suppress(Drop):  # its packet is counted already
                    tell()
        else:
            self._unwritten.add(hop)
            self._has_news.set()

    async def keep_writing(self) -> None:
        while await self._has_news.wait():
            self._has_news.clear()
            hops, self._unwritten = self._unwritten, set()
            macs = {hop: self._known[hop].mac if hop in self._known else None for hop in hops}
            async with self._writing:
                await self._write_hosts(macs)
                await self._write_gateways()
            for hop, mac in macs.items():
                for listener in self.on_change:
                    listener(hop)
                if mac and (neighbour := self._known.get(hop)):
                    held, neighbour.held = neighbour.held, []
                    waiting, neighbour.waiting = neighbour.waiting, []
                    self._held -= len(held)
                    if self._hosts.holds(_host_entry(hop, mac)):
                        neighbour.is_written = True
                        for go_on in held + waiting:
                            go_on()

    async def _write_hosts(self, macs: Mapping[Hop, int | None]) -> None:
        await self._hosts.remove(_host_entry(hop, 0) for hop, mac in macs.items() if not mac)
        try:
            await self._hosts.put(_host_entry(hop, mac) for hop, mac in macs.items() if mac)
        except Refused:
            self._context.events["neighbour_table_full"] += 1
            await self._hosts.load()

    async def _write_gateways(self) -> None:
        await self._gateways.become(
            entry("gateways", {"gateway": gateway}, "address_to", mac=neighbour.mac)
            for hop, gateway in self._gateway_ids.items()
            if (neighbour := self._known.get(hop)) and neighbour.mac
        )


def _host_entry(hop: Hop, mac: int) -> Entry:
    match = {"interface": hop[0], "address": hop[2]}
    return entry(f"neighbours{hop[1]}", dict(match), "address_to", mac=mac)
