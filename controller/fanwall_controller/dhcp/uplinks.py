"""Runs a DHCP client for each uplink that wants one, and puts its leases in force."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import inf

from fanwall.errors import FanwallError
from fanwall.policy.leases import Lease, awaits_lease, refusal
from fanwall.policy.model import Interface
from fanwall_controller.config.in_force import InForce
from fanwall_controller.controller import Controller
from fanwall_controller.dhcp import udhcpc
from fanwall_controller.dhcp.needs import PACKAGES
from fanwall_controller.stack.program import Program
from fanwall_controller.stack.stack import Stack

log = logging.getLogger(__name__)

_RETRY_SECONDS = 10  # after a refused lease, until the client starts again and asks for another


@dataclass
class _Client:
    link: tuple[int, int | None, int]  # port, VLAN and MAC address
    client_id: str | None
    program: Program | None = None
    report: str | None = None  # the latest that has not been acted on
    is_bound: bool = False
    restart_at: float = inf


def _link(interface: Interface) -> tuple[int, int | None, int]:
    return interface.port, interface.vlan, interface.mac


class Uplinks:
    def __init__(
        self,
        stack: Stack,
        events: Counter[str],
        in_force: InForce,
        wake: Callable[[], None],
        client_id: Callable[[], str | None],
    ) -> None:
        self._client_id = client_id
        self._stack, self._events, self._in_force, self._wake = stack, events, in_force, wake
        self._leases = in_force.leases
        self._clients: dict[str, _Client] = {}
        self._refused: dict[str, str] = {}

    async def stop(self) -> None:
        for name in list(self._clients):
            await self._stop(name)

    async def _stop(self, name: str) -> None:
        if program := self._clients.pop(name).program:
            await program.stop()

    async def follow(self, controller: Controller, tasks: asyncio.TaskGroup) -> None:
        """Nothing else may change the policy meanwhile."""
        interfaces = self._in_force.current.policy.interfaces
        wanted = {name: each for name, each in interfaces.items() if each.is_dhcp_client}
        for name, client in list(self._clients.items()):
            is_moved = name not in wanted or client.link != _link(wanted[name])
            is_renamed = client.client_id != self._client_id()
            if is_moved or is_renamed or client.restart_at < time.monotonic():
                await self._stop(name)
        for name, lease in list(self._leases.held.items()):
            if name not in wanted or lease.expires < time.time():
                await self._give_up(controller, name)
        self._refused = {name: why for name, why in self._refused.items() if name in wanted}
        for name, interface in wanted.items():
            if name not in self._clients:
                self._start(interface, tasks)
            await self._act_on_report(controller, name, self._clients[name])

    def _start(self, interface: Interface, tasks: asyncio.TaskGroup) -> None:
        client = self._clients[interface.name] = _Client(_link(interface), self._client_id())
        directory = self._leases.directory / "udhcpc"

        async def prepare() -> None:
            client.is_bound = False
            udhcpc.write_hooks(directory)

        client.program = Program(
            self._stack,
            self._events,
            name=f"the DHCP client of {interface.name}",
            package=PACKAGES["busybox"],
            restart_event="dhcp_restarts",
            command=lambda: udhcpc.command(
                self._stack.device(interface),
                self._leases.held.get(interface.name),
                self._client_id(),
            ),
            capabilities=udhcpc.CAPABILITIES,
            directory=directory,
            prepare=prepare,
            on_line=partial(self._hear, client),
        )
        client.program.start(tasks)

    def _hear(self, client: _Client, line: str) -> bool:
        is_leased = line.startswith(udhcpc.LEASED)
        # udhcpc also reports an end as it starts, when the lease from before is still good.
        if is_leased or (line == udhcpc.ENDED and client.is_bound):
            client.report, client.is_bound = line, is_leased
            self._wake()
        return is_leased or line == udhcpc.ENDED or line.endswith("discover")

    async def _act_on_report(self, controller: Controller, name: str, client: _Client) -> None:
        report, client.report = client.report, None
        if report == udhcpc.ENDED:
            await self._give_up(controller, name)
        elif report:
            what = "a lease"
            try:
                lease = udhcpc.parse_report(report, time.time())
                what = f"the lease of {lease.address}"
                await self._take(controller, name, lease)
                self._refused.pop(name, None)
            except FanwallError as error:
                problem = f"{name} refused {what}: {error}; check the DHCP server on that link"
                if problem != self._refused.get(name):
                    log.error("%s", problem)
                self._refused[name] = problem
                self._events["dhcp_lease_refused"] += 1
                client.restart_at = time.monotonic() + _RETRY_SECONDS

    async def _take(self, controller: Controller, name: str, lease: Lease) -> None:
        held = self._leases.held
        old = held.get(name)
        is_renewal = old and (old.address, old.router) == (lease.address, lease.router)
        if is_renewal and not awaits_lease(self._in_force.current.policy.interfaces[name]):
            self._leases.become(held | {name: lease})
            return
        # The newest goes last, so that it cannot displace another uplink's.
        await self._put_in_force(controller, _without(held, name) | {name: lease}, name)
        log.info("%s has leased %s, with the router %s", name, lease.address, lease.router)

    async def _give_up(self, controller: Controller, name: str) -> None:
        if lease := self._leases.held.get(name):
            await self._put_in_force(controller, _without(self._leases.held, name))
            log.info("%s no longer has the lease of %s", name, lease.address)

    async def _put_in_force(
        self, controller: Controller, held: dict[str, Lease], new: str | None = None
    ) -> None:
        wanted = await asyncio.to_thread(self._in_force.with_leases, held)
        if new and awaits_lease(interface := wanted.policy.interfaces[new]):
            raise FanwallError(refusal(wanted.policy, interface, held[new]))
        await controller.apply(wanted.policy, wanted.plan)
        self._in_force.current = wanted
        self._leases.become(held)

    def problems(self) -> Iterator[str]:
        for name, client in self._clients.items():
            interface, lease = (
                self._in_force.current.policy.interfaces.get(name),
                self._leases.held.get(name),
            )
            if client.program and client.program.problem:
                yield client.program.problem
            if name in self._refused:
                yield self._refused[name]
            elif interface and awaits_lease(interface):
                yield f"{name} has no DHCP lease yet; check its cable and the server on that link"
            elif lease and not lease.router:
                yield f"the lease of {name} names no router; add a route, or fix the DHCP server"
        if self._leases.problem:
            yield self._leases.problem


def _without(held: dict[str, Lease], name: str) -> dict[str, Lease]:
    return {each: lease for each, lease in held.items() if each != name}
