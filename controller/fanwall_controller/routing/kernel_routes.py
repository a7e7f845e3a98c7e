"""A copy of the routes that daemons such as FRR have given the stack."""

import asyncio
import errno
import logging
import socket
from collections import Counter
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from functools import cache
from itertools import chain, islice

from fanwall.errors import FanwallError
from fanwall.policy.routes import Key
from fanwall_controller.quantum import EqualShare
from fanwall_controller.routing import netlink
from fanwall_controller.routing.netlink import Way

log = logging.getLogger(__name__)

Ways = tuple[Way, ...]  # those to one prefix, each with another metric

_SO_RCVBUFFORCE = 33
_BUFFER_BYTES = 64 << 20  # about 100,000 messages. Without root, net.core.rmem_max is the limit
_LONGEST_READ = 1 << 16
_MOST_READINGS = 3
_PAUSE_SECONDS = 0.02
_RETRY_SECONDS = 1
_LINK_NEWS = (netlink.NEW_LINK, netlink.DELETE_LINK, netlink.NEW_ADDRESS, netlink.DELETE_ADDRESS)


def _with(ways: Ways, new: Way, *, replaces: bool) -> Ways:
    """Linux may report the hops of one IPv6 route one at a time."""
    for old in ways:
        if old.metric == new.metric and not replaces and old.hops and new.hops:
            new = new._replace(hops=tuple(sorted({*old.hops, *new.hops})))
    return (*(old for old in ways if old.metric != new.metric), new) if ways else (new,)


def _without(ways: Ways, gone: Way) -> Ways:
    left = []
    for way in ways:
        if way.metric != gone.metric or (way.nexthop, way.discards) != (
            gone.nexthop,
            gone.discards,
        ):
            left.append(way)
        elif not way.nexthop and (hops := tuple(hop for hop in way.hops if hop not in gone.hops)):
            left.append(way._replace(hops=hops))
    return tuple(left)


class KernelRoutes:
    def __init__(
        self,
        open_socket: Callable[[int, int], socket.socket],
        on_routes: Callable[[], None],
        on_doubt: Callable[[], None],
        on_learned: Sequence[Callable[[Key], None]] = (),
    ) -> None:
        """`on_doubt` is called when the stack may have lost some of the policy's routes."""
        self._open_socket, self._on_routes, self._on_doubt = open_socket, on_routes, on_doubt
        self.routes: dict[Key, Ways] = {}
        self.borrowed: dict[Key, Ways] = {}  # from the peer of a pair; they rank below our own
        self._on_learned = on_learned
        self.changed: dict[Key, None] = {}  # the oldest first
        self._nexthops: Counter[int] = Counter()  # the routes that use each nexthop object
        self._is_stale = True
        self._news = open_socket(socket.AF_NETLINK, socket.SOCK_RAW)
        self._news.setblocking(False)
        self._news.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        with suppress(PermissionError):
            self._news.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        self._news.bind((0, netlink.GROUPS))

    def close(self) -> None:
        self._news.close()

    def ways_to(self, key: Key) -> Ways:
        return self.routes.get(key) or self.borrowed.get(key, ())

    def borrow(self, key: Key, ways: Ways) -> None:
        if self.borrowed.pop(key, ()) != ways:
            self._mark(key)
        if ways:
            self.borrowed[key] = ways

    def take_changed(self, most: int) -> dict[Key, Ways]:
        keys = list(islice(self.changed, most))
        for key in keys:
            del self.changed[key]
        return {key: self.ways_to(key) for key in keys}

    def touch(self, gateways: Set[int]) -> None:
        """Counts the routes by any of these routers as changed."""

        @cache
        def is_concerned(ways: Ways) -> bool:
            return any(gateway in gateways for way in ways for _, gateway in way.hops)

        every = chain(self.routes.items(), self.borrowed.items())
        self.changed |= {key: None for key, ways in every if is_concerned(ways)}

    async def keep_reading(self) -> None:
        loop, has_news = asyncio.get_running_loop(), asyncio.Event()
        while True:
            await self._read_news()
            if self._is_stale:
                await self.read_all()
                await asyncio.sleep(_PAUSE_SECONDS)
            else:
                has_news.clear()
                loop.add_reader(descriptor := self._news.fileno(), has_news.set)
                try:
                    await has_news.wait()
                finally:
                    loop.remove_reader(descriptor)

    async def _read_news(self) -> None:
        share = EqualShare()
        while True:
            try:
                data = self._news.recv(_LONGEST_READ)
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                self._is_stale = True
                self._on_doubt()
                continue
            for kind, flags, body in netlink.messages(data):
                self._hear(kind, flags, body)
            await share.yield_if_due()

    def _hear(self, kind: int, flags: int, body: bytes) -> None:
        if kind in (netlink.NEW_ROUTE, netlink.DELETE_ROUTE):
            if found := netlink.parse_route(body):
                key, way = found
                ways = self.routes.get(key, ())
                if kind == netlink.NEW_ROUTE:
                    self._set(key, _with(ways, way, replaces=bool(flags & netlink.REPLACES)))
                else:
                    self._set(key, _without(ways, way))
            elif kind == netlink.DELETE_ROUTE and netlink.is_ours(body):
                self._on_doubt()
        # Linux says nothing of the routes that go with their link, address or nexthop object.
        elif kind in (netlink.NEW_NEXTHOP, netlink.DELETE_NEXTHOP):
            self._is_stale |= netlink.parse_nexthop_id(body) in self._nexthops
        elif kind in _LINK_NEWS:
            self._is_stale |= kind != netlink.NEW_ADDRESS and bool(self.routes)
            self._on_doubt()

    def _set(self, key: Key, ways: Ways) -> None:
        before = self.routes.get(key, ())
        if ways == before:
            return
        for way in ways:
            self._nexthops[way.nexthop] += 1
        for way in before:
            self._nexthops[way.nexthop] -= 1
            if not self._nexthops[way.nexthop]:
                del self._nexthops[way.nexthop]
        if ways:
            self.routes[key] = ways
        else:
            del self.routes[key]
        for listener in self._on_learned:
            listener(key)
        self._mark(key)

    def _mark(self, key: Key) -> None:
        if not self.changed:
            self._on_routes()
        self.changed[key] = None

    async def read_all(self) -> None:
        """A listing made while routes change can skip some, so such a one is made again."""
        for last in (False,) * (_MOST_READINGS - 1) + (True,):
            self._is_stale = False
            try:
                listed, share = await self._list(), EqualShare()
            except (FanwallError, OSError) as error:  # as while the stack's keeper is replaced
                log.warning("cannot list the stack's routes, so trying again: %s", error)
                self._is_stale = True
                await asyncio.sleep(_RETRY_SECONDS)
                return
            is_final = last or not self._has_news()
            gone = [key for key in self.routes if key not in listed] if is_final else []
            for key in chain(listed, gone):
                self._set(key, listed.get(key, ()))
                await share.yield_if_due()
            if is_final:
                return
            await asyncio.sleep(_PAUSE_SECONDS)
            await self._read_news()

    def _has_news(self) -> bool:
        try:
            return bool(self._news.recv(1, socket.MSG_PEEK))
        except BlockingIOError:
            return False
        except OSError:
            self._is_stale = True
            return True

    async def _list(self) -> dict[Key, Ways]:
        listed: dict[Key, Ways] = {}
        loop, share = asyncio.get_running_loop(), EqualShare()
        with self._open_socket(socket.AF_NETLINK, socket.SOCK_RAW) as asking:
            asking.setblocking(False)
            asking.send(netlink.DUMP_REQUEST)
            while True:
                for kind, _, body in netlink.messages(await loop.sock_recv(asking, _LONGEST_READ)):
                    if kind == netlink.DONE:
                        return listed
                    if kind == netlink.FAILED:
                        raise FanwallError("Linux refused")
                    if found := netlink.parse_route(body):
                        key, way = found
                        listed[key] = _with(listed.get(key, ()), way, replaces=False)
                await share.yield_if_due()
