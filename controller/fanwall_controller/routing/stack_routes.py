"""Keeps the policy's live routes in the stack, for Linux, dnsmasq and FRR to use."""

import asyncio
import json
import logging
import subprocess
from collections.abc import Iterator, Sequence
from ipaddress import ip_network
from itertools import takewhile

from fanwall.flows import ADDRESS_BITS, ip
from fanwall.policy.model import Policy
from fanwall.policy.routes import Blackhole, Key, Origin, Route, prefix_text
from fanwall.policy.routing_table import RoutingTable
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.routing.netlink import OUR_PROTOCOL
from fanwall_controller.stack.stack import Stack

log = logging.getLogger(__name__)

FRR_METRIC = 20  # of every route that FRR installs
# FRR reads the top byte of a metric as the route's distance. At 0 it installs no rival of its own.
_FIRM, _FLOATING, _LAST_RESORT = 100, 250 << 24, 254 << 24
_FIRST_TABLE = _FIRST_RULE = 1000
_OURS = f"protocol {OUR_PROTOCOL}"
_PAUSE_SECONDS, _RETRY_SECONDS = 0.1, 2
_IP_SECONDS = 60


def _place(prefix: object, metric: int, table: object = "main") -> str:
    """What tells one of our routes from the others."""
    return f"{prefix} metric {metric} table {table} {_OURS}"


class StackRoutes:
    def __init__(self, context: Context, stack: Stack) -> None:
        self._context, self._stack = context, stack
        self.problem: str | None = None
        self._written: dict[int, tuple[dict[str, str], list[str]]] = {}  # routes and rules
        self._is_in_doubt = False
        self._is_due = asyncio.Event()
        self._writing = asyncio.Lock()

    def renew(self) -> None:
        self._is_due.set()

    def doubt(self) -> None:
        """Linux drops a link's routes when the link goes down or loses an address."""
        self._is_in_doubt = True
        self._is_due.set()

    async def keep_writing(self) -> None:
        while True:
            await self.write()
            await asyncio.sleep(_RETRY_SECONDS if self.problem else _PAUSE_SECONDS)
            await self._is_due.wait()

    async def write(self) -> None:
        async with self._writing:
            self._is_due.clear()
            if self._is_in_doubt:
                self._written, self._is_in_doubt = {}, False
            try:
                await asyncio.to_thread(self._write, self._context.policy)
            except (OSError, subprocess.SubprocessError) as error:
                cause = (getattr(error, "stderr", "") or str(error)).splitlines()[0]
                problem = f"cannot give the stack the policy's routes: {cause}"
                if problem != self.problem:
                    log.warning("%s", problem)
                self.problem = problem
                self.doubt()
            else:
                self.problem = None

    def _write(self, policy: Policy) -> None:
        for version in ADDRESS_BITS:
            routes, rules = self._wanted(policy, version)
            if self._written.get(version) == (routes, rules):
                continue
            written = self._written.pop(version, None)
            old_routes, old_rules = written or self._read(version)
            commands = [
                f"route replace {route}"
                for place, route in routes.items()
                if old_routes.get(place) != route
            ]
            if rules != old_rules:
                commands += [f"rule flush {_OURS}", *(f"rule add {each} {_OURS}" for each in rules)]
            commands += [f"route delete {place}" for place in old_routes if place not in routes]
            self._ip(version, *commands)
            self._written[version] = routes, rules

    def _ip(self, version: int, *commands: str) -> str:
        return subprocess.run(
            self._stack.command("ip", f"-{version}", "-json", "-force", "-batch", "-"),
            input="".join(f"{command}\n" for command in commands),
            capture_output=True,
            text=True,
            timeout=_IP_SECONDS,
            check=True,
        ).stdout

    def _read(self, version: int) -> tuple[dict[str, str], list[str] | None]:
        default = prefix_text((version, 0, 0))
        places = (
            _place(
                ip_network(route["dst"].replace("default", default)),
                route.get("metric", 0),
                route.get("table", "main"),
            )
            for route in json.loads(self._ip(version, f"route show table all {_OURS}") or "[]")
        )
        return dict.fromkeys(places, ""), None

    def _wanted(self, policy: Policy, version: int) -> tuple[dict[str, str], list[str]]:
        table, routes, rules = policy.routing_table, {}, []
        for key in table.configured:
            for metric, equals in _in_use(table, key) if key[0] == version else ():
                place = _place(prefix_text(key), metric)
                routes[place] = self._route(place, equals)
        # What the stack sends from an uplink's address leaves by that uplink, withdrawn or not.
        defaults = table.configured.get((version, 0, 0), ())
        ways = [route for route in defaults if isinstance(route, Route)]
        ways.sort(key=lambda route: (bool(table.fault(route)), route.metric), reverse=True)
        for route in {route.interface.id: route for route in ways}.values():
            number = _FIRST_TABLE + route.interface.id
            place = _place(prefix_text(route.key), _FIRM, number)
            routes[place] = self._route(place, [route])
            rules += [
                f"priority {_FIRST_RULE + 1} from {own.ip} lookup {number}"
                for own in route.interface.addresses
                if own.version == version
            ]
        specific = f"priority {_FIRST_RULE} lookup main suppress_prefixlength 0"
        return routes, [specific, *sorted(rules)] if rules else []

    def _route(self, place: str, equals: Sequence[Route | Blackhole]) -> str:
        routes = [route for route in equals if isinstance(route, Route)]
        if not routes:
            return f"blackhole {place}"
        if len(routes) == 1 or not all(route.gateway for route in routes):
            return f"{place} {self._next_hop(routes[0])}"
        return " nexthop ".join((place, *map(self._next_hop, routes)))

    def _next_hop(self, route: Route) -> str:
        device = f"dev {self._stack.device(route.interface)}"
        if route.gateway is None:
            return device
        router = ip(route.version, route.gateway)
        is_near = router.version == 6 and router.is_link_local
        is_near |= any(router in own.network for own in route.interface.addresses)
        return f"via {router} {device}{'' if is_near else ' onlink'}"


def _in_use(table: RoutingTable, key: Key) -> Iterator[tuple[int, Sequence[Route | Blackhole]]]:
    """The best of the policy's routes to a prefix, with their metric for Linux."""
    own = sorted(table.configured[key], key=lambda route: route.metric)
    if own[0].origin is Origin.CONNECTED or key in table.holes:
        return
    if live := [route for route in own if not table.fault(route)]:
        metric = live[0].metric
        equals = list(takewhile(lambda route: route.metric == metric, live))
        yield (_FIRM if metric <= FRR_METRIC else _FLOATING) + metric, equals
    elif (choice := table.choices[key[0]].get(key[1:])) and choice.best:
        yield _LAST_RESORT, [min(own, key=lambda route: table.fault(route) or 0)]
