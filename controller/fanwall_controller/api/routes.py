"""The operation that lists routes. It works a page at a time, to delay no new session."""

from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal

from pydantic_core import to_json

from fanwall.errors import FanwallError
from fanwall.flows import ADDRESS_BITS, ip
from fanwall.policy import values
from fanwall.policy.problems import Invalid, one_named
from fanwall.policy.routes import Blackhole, Key, Route, prefix_text, range_of
from fanwall_controller.api.server import Operations
from fanwall_controller.routing.router import Router

State = Literal["active", "standby", "withdrawn", "last-resort", "waiting", "refused"]
Row = dict[str, Any]

_PAGE = 500


def _row(route: Route | Blackhole, state: State, cause: str | None = None) -> Row:
    row = {"to": prefix_text(route.key), "via": None, "interface": None, "zone": None}
    if isinstance(route, Route):
        row["via"] = str(ip(route.version, route.gateway)) if route.gateway else None
        row["interface"], row["zone"] = route.interface.name, route.interface.zone.name
    probe = route.probe if isinstance(route, Route) else None
    return row | {
        "blackhole": isinstance(route, Blackhole),
        "metric": route.metric,
        "source": route.origin,
        "probe": str(ip(route.version, probe)) if probe else None,
        "state": state,
        "cause": cause,
    }


def _rows(router: Router, key: Key, waiting: dict[Key, list[Route]]) -> Iterator[Row]:
    rib, table = router.rib, router.rib.table
    choice = table.choices[key[0]].get(key[1:])
    best = choice.best if choice else ()
    is_decided = bool(best)
    for route in table.candidates(key):
        if isinstance(route, Blackhole):
            yield _row(route, "standby" if is_decided else "active")
            is_decided = True
        elif table.fault(route):
            state: State = "last-resort" if route in best else "withdrawn"
            yield _row(route, state, router.health.cause(route.watched))
        else:  # the network of a /32 is only our own address, which needs no route
            yield _row(route, "active" if route in best or key in table.holes else "standby")
    for route in rib.withheld.get(key, ()):
        yield _row(route, "withdrawn", "the default route by its router has failed its probe")
    for route in waiting.get(key, ()):
        yield _row(route, "waiting", "its interface has no DHCP lease")
    if key in rib.refused and router.kernel:
        for way in router.kernel.ways_to(key):
            row = _row(Blackhole(*key, way.metric, way.protocol), "refused", rib.refused[key])
            gateway = next((gateway for _, gateway in way.hops), 0)
            yield row | {
                "blackhole": way.discards,
                "via": str(ip(key[0], gateway)) if gateway else None,
            }


def _overlapping(keys: set[Key], target: Key) -> Iterator[Key]:
    version, network, length = target
    bits, (first, last) = ADDRESS_BITS[version], range_of(target)
    around = ((version, network >> bits - n << bits - n, n) for n in range(length))
    yield from (key for key in around if key in keys)
    yield from (k for k in keys if k[0] == version and k[2] >= length and first <= k[1] <= last)


class Routes(Operations):
    async def routes(
        self,
        to: str | None = None,
        via: str | None = None,
        interface: str | None = None,
        source: str | None = None,
        state: State | None = None,
    ) -> AsyncIterator[bytes]:
        """`to` picks the routes around and inside an address or a network."""
        router = self._daemon.controller.router
        rib, policy = router.rib, router.rib.policy
        waiting: dict[Key, list[Route]] = {}
        for route in policy.dhcp_routes:
            if policy.interfaces[route.interface.name].address_for(4, 0) is None:
                waiting.setdefault(route.key, []).append(route)
        keys = {*rib.table.configured, *rib.table.learned, *rib.withheld, *rib.refused, *waiting}
        try:
            found = sorted(_overlapping(keys, values.network(to)) if to else keys)
            via = via and str(ip(*values.address(via)))
            if interface:
                one_named("interface", policy.interfaces, "see the policy")(interface)
        except Invalid as error:
            raise FanwallError(str(error)) from None
        asked = {"via": via, "interface": interface, "source": source, "state": state}
        wanted = {name: value for name, value in asked.items() if value}.items()
        for start in range(0, len(found), _PAGE):
            rows = (
                row for key in found[start : start + _PAGE] for row in _rows(router, key, waiting)
            )
            yield to_json([row for row in rows if wanted <= row.items()])
