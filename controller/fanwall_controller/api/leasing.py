"""Runs DHCP, and lists its leases."""

import asyncio
import time
from typing import Any

from fanwall.policy.leases import awaits_lease
from fanwall_controller.api.server import Operations
from fanwall_controller.controller import Controller
from fanwall_controller.dhcp.dnsmasq_config import LEASE_FILE
from fanwall_controller.dhcp.lease_file import parse_leases, read_settled
from fanwall_controller.dhcp.supervisor import Dhcp


class Leasing(Operations):
    async def keep_dhcp(self) -> None:
        daemon = self._daemon

        def in_charge() -> Controller | None:
            return daemon.controller if daemon.ready and not daemon.roles.stands_by else None

        def client_id() -> str | None:
            """Both members of a pair give the same, so that an uplink's lease is the pair's."""
            return daemon.link.key.fingerprint if daemon.link.key else None

        if daemon.stack:  # else the daemon reports a policy that needs one
            dhcp = Dhcp(daemon.stack, daemon.events, daemon.in_force, in_charge, client_id)
            daemon.in_force.more_problems.append(dhcp.problems)
            await dhcp.keep_running(daemon.changing)

    async def leases(self) -> dict[str, Any]:
        """The leases that the firewall has given to clients, and those that its uplinks hold."""
        policy, leases = self._daemon.policy, self._daemon.in_force.leases
        uplinks = []
        for name, interface in policy.interfaces.items():
            lease = None if awaits_lease(interface) else leases.held.get(name)
            if interface.is_dhcp_client:
                uplinks.append(
                    {
                        "interface": name,
                        "address": lease and str(lease.address),
                        "router": str(lease.router) if lease and lease.router else None,
                        "dns": [str(each) for each in lease.dns] if lease else [],
                        "expires": lease and lease.expires,
                    }
                )

        def clients() -> list[dict[str, Any]]:
            text = read_settled(leases.directory / LEASE_FILE)
            return list(parse_leases(text, policy, time.time()))

        return {"clients": await asyncio.to_thread(clients), "uplinks": uplinks}
