"""Keeps DHCP and router advertisements as the policy says, while this controller is in charge."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address

from fanwall.errors import FanwallError
from fanwall.policy.load_dhcp import MAX_SERVERS
from fanwall.policy.model import Policy
from fanwall_controller.config.in_force import InForce
from fanwall_controller.controller import Controller
from fanwall_controller.dhcp.dnsmasq import Dnsmasq
from fanwall_controller.dhcp.dnsmasq_config import configuration
from fanwall_controller.dhcp.uplinks import Uplinks
from fanwall_controller.dhcp.withdrawals import Withdrawals
from fanwall_controller.stack.stack import Stack

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25


class Dhcp:
    def __init__(
        self,
        stack: Stack,
        events: Counter[str],
        in_force: InForce,
        in_charge: Callable[[], Controller | None],
        client_id: Callable[[], str | None],
    ) -> None:
        self._in_force, self._in_charge = in_force, in_charge
        self._changed = asyncio.Event()
        directory = in_force.leases.directory
        self._withdrawals = Withdrawals(directory / "advertised.json")
        self._dnsmasq = Dnsmasq(stack, events, directory)
        self._uplinks = Uplinks(stack, events, in_force, self._changed.set, client_id)
        self._must_advertise = False
        self._configured: tuple[Policy, list[IPv4Address]] | None = None
        stack.on_follow.append(self._before_change)

    def _before_change(self, policy: Policy) -> None:
        """The old interfaces are still in the switch, so even one that goes can say so."""
        self._must_advertise |= self._withdrawals.follow(policy)
        if controller := self._in_charge():
            self._withdrawals.send_due(controller.context)
        self._changed.set()

    async def keep_running(self, changing: asyncio.Lock) -> None:
        """`changing` is held by whatever changes the policy."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_SECONDS):
                        await self._changed.wait()
                self._changed.clear()
                async with changing:
                    await self._follow(tasks)

    async def _follow(self, tasks: asyncio.TaskGroup) -> None:
        controller = self._in_charge()
        # Even if a failed commit has left its configuration the same, dnsmasq must speak up again.
        if controller is None or self._must_advertise:
            self._must_advertise, self._configured = False, None
            await self._dnsmasq.become(None, tasks)
        if controller is None:  # another may take over, and share our files
            await self._uplinks.stop()
            return
        self._withdrawals.send_due(controller.context)
        try:
            await self._uplinks.follow(controller, tasks)
        except FanwallError as error:
            log.error("cannot take an uplink's lease out of force yet: %s", error)
        policy, leases = self._in_force.current.policy, self._in_force.leases.held.values()
        dns = list(dict.fromkeys(each for lease in leases for each in lease.dns))[:MAX_SERVERS]
        last = self._configured
        if last is None or last[0] is not policy or last[1] != dns:
            self._configured = policy, dns
            await self._dnsmasq.become(await asyncio.to_thread(configuration, policy, dns), tasks)

    def problems(self) -> Iterator[dict[str, str]]:
        current = self._in_force.current
        file = str(current.revision.path)
        for message in (*self._dnsmasq.problems(current.policy), *self._uplinks.problems()):
            yield {"kind": "dhcp", "file": file, "message": message}
