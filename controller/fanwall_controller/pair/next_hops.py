"""Copies what a silent standby cannot find out: neighbours, failed probes and learned routes."""

import asyncio
import json
import logging
import time
from itertools import islice
from math import inf
from typing import Any

from fanwall.errors import FanwallError
from fanwall.policy.routes import Hop, Key, Watched
from fanwall_controller.controller import Controller
from fanwall_controller.pair.connection import LinkDown
from fanwall_controller.pair.link import Link
from fanwall_controller.pair.role import Role, Roles
from fanwall_controller.routing.kernel_routes import Ways
from fanwall_controller.routing.netlink import Way

log = logging.getLogger(__name__)

BEHIND = "next hops"
_ASKING, _CHANNEL = "next hops?", "next hops"
_TICK_SECONDS, _ALONE_TICK_SECONDS = 0.1, 1
_BATCH = 256
_RETRY_SECONDS = 5
# After a takeover, the daemons have this long to learn a route. A BGP neighbour may refuse them
# for the old session's hold time of 180 s, and they then try again within 120 s.
_RELEARNING_SECONDS = 360


class NextHops:
    """The standby asks for everything, and the active then keeps it told of the changes."""

    def __init__(self, link: Link, roles: Roles) -> None:
        self._link, self._roles = link, roles
        self._controller: Controller | None = None
        self._role = roles.own
        self._sending = asyncio.Lock()
        self._keep_until = inf
        # On the active:
        self._round: int | None = None  # the standby's number for its latest request
        self._hops: set[Hop] = set()  # still to be sent
        self._keys: set[Key] = set()
        self._failed: set[Watched] | None = None
        self._owes_end = False
        # On the standby:
        self._asked_for: dict[int, int | None] | None = None  # each twin's index, by interface id
        self._asks = 0
        self._stale: tuple[set[Hop], set[Key]] | None = None  # to go, unless the copy has them
        link.listen(_ASKING, self._on_request)
        link.answer(_CHANNEL, self._on_changes)
        roles.on_change.append(self._on_roles)
        roles.before_handover.append(self._send)
        roles.behind.add(BEHIND)

    def attach(self, controller: Controller) -> None:
        self._controller = controller
        controller.neighbours.on_change.append(self._on_hop)
        controller.router.on_learned.append(self._on_route)

    def _on_roles(self) -> None:
        before, self._role = self._role, self._roles.own
        self._round = self._asked_for = self._stale = None
        self._asks += 1
        self._roles.behind.add(BEHIND)
        if before is self._role or not (self._controller and self._controller.router.kernel):
            return
        self._keep_until = inf
        if self._role is Role.STANDBY:  # the daemons are about to withdraw theirs
            kernel = self._controller.router.kernel
            kernel.borrowed |= kernel.routes
        else:
            self._keep_until = time.monotonic() + _RELEARNING_SECONDS

    def _on_hop(self, hop: Hop) -> None:
        if self._round is not None:
            self._hops.add(hop)

    def _on_route(self, key: Key) -> None:
        if not self._roles.stands_by and self._controller and self._controller.router.kernel:
            self._controller.router.kernel.borrowed.pop(key, None)
        if self._round is not None:
            self._keys.add(key)

    async def keep_copying(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS if self._link.pair else _ALONE_TICK_SECONDS)
            if not (controller := self._controller):
                continue
            if (self._roles.own, self._roles.peer) == (Role.STANDBY, Role.ACTIVE):
                if "policy" not in self._roles.behind:  # which gives the interfaces their ids
                    self._ask(controller)
            elif time.monotonic() > self._keep_until:
                self._drop_borrowed(controller)
            try:
                await self._send()
            except LinkDown:
                pass
            except FanwallError as error:
                log.error("the standby did not take the next hops, and will ask again: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    def _drop_borrowed(self, controller: Controller) -> None:
        self._keep_until = inf
        if (kernel := controller.router.kernel) and (keys := list(kernel.borrowed)):
            log.warning("%d of the peer's routes were not learned again, and are gone", len(keys))
            for key in keys:
                kernel.borrow(key, ())
                self._on_route(key)

    def _ask(self, controller: Controller) -> None:
        stack, kernel = controller.stack, controller.router.kernel
        assert stack and kernel
        links = {
            each.id: stack.index(each) for each in controller.context.policy.interfaces.values()
        }
        if links != self._asked_for:
            self._asked_for, self._asks = links, self._asks + 1
            self._stale = set(controller.neighbours.resolved()), set(kernel.borrowed)
            self._roles.behind.add(BEHIND)
            self._link.send(_ASKING, b"%d" % self._asks)
        elif self._stale is None and not kernel.changed:
            self._roles.behind.discard(BEHIND)

    def _on_request(self, number: bytes) -> None:
        if self._roles.sends and self._controller and (kernel := self._controller.router.kernel):
            self._round, self._failed, self._owes_end = int(number), None, True
            self._hops = set(self._controller.neighbours.resolved())
            self._keys = {*kernel.routes, *kernel.borrowed}

    async def _send(self) -> None:
        async with self._sending:
            while self._round is not None and self._controller:
                failed = self._controller.router.health.failed
                if not (self._hops or self._keys or self._owes_end or failed != self._failed):
                    return
                self._failed = set(failed)
                await self._link.call(_CHANNEL, json.dumps(self._batch(self._controller)).encode())

    def _batch(self, controller: Controller) -> dict[str, Any]:
        stack, kernel = controller.stack, controller.router.kernel
        assert stack and kernel
        hops, keys = list(islice(self._hops, _BATCH)), list(islice(self._keys, _BATCH))
        self._hops.difference_update(hops)
        self._keys.difference_update(keys)
        is_last = not (self._hops or self._keys)
        self._owes_end &= not is_last

        def by_interface(way: Way) -> Way:
            found = ((stack.interface_at(index), gateway) for index, gateway in way.hops)
            return way._replace(hops=tuple((it.id if it else 0, gateway) for it, gateway in found))

        return {
            "round": self._round,
            "neighbours": [(hop, controller.neighbours.mac_of(hop)) for hop in hops],
            "routes": [(key, list(map(by_interface, kernel.ways_to(key)))) for key in keys],
            "failed": list(controller.router.health.failed),
            "is_last": is_last,
        }

    async def _on_changes(self, packed: bytes) -> bytes:
        try:
            self._take(json.loads(packed))
        except Exception:
            self._asked_for = None  # so that it asks for everything again
            self._roles.behind.add(BEHIND)
            raise
        return b""

    def _take(self, batch: dict[str, Any]) -> None:
        controller = self._controller
        if (
            batch["round"] != self._asks
            or not controller
            or not (kernel := controller.router.kernel)
        ):
            return
        stale_hops, stale_keys = self._stale or (set(), set())
        for (interface, version, address), mac in batch["neighbours"]:
            stale_hops.discard((interface, version, address))
            controller.neighbours.copy((interface, version, address), mac)
        for (version, network, length), ways in batch["routes"]:
            stale_keys.discard((version, network, length))
            kernel.borrow((version, network, length), self._by_link(ways))
        controller.router.health.copy(
            {((a, b, c), target) for (a, b, c), target in batch["failed"]}
        )
        if batch["is_last"]:
            for hop in stale_hops:
                controller.neighbours.copy(hop, None)
            for key in stale_keys:
                kernel.borrow(key, ())
            self._stale = None

    def _by_link(self, ways: list[Any]) -> Ways:
        links = self._asked_for or {}
        return tuple(
            way._replace(hops=tuple((links.get(it) or 0, via) for it, via in way.hops), nexthop=0)
            for way in map(Way._make, ways)
        )
