"""Drains a server for maintenance, and puts it back to work."""

import asyncio
import time
from typing import Any

from fanwall.errors import FanwallError
from fanwall_controller.api.server import Operations
from fanwall_controller.api.withdrawal import is_withdrawn, stop_if_withdrawn


class Draining(Operations):
    async def drain(self, server: str, wait: float = 0) -> dict[str, Any]:
        """The server's sessions get `wait` seconds to end. The rest move, losing Suricata state."""
        server_id = self._id_of(server)
        servers = self._daemon.controller.servers
        others = [each for name, each in servers.status().items() if name != server]
        if servers.health[server_id].live and not any(
            each["live"] and not each["draining"] for each in others
        ):
            raise FanwallError(f"{server} is the only server at work; start another first")
        before = self._daemon.drained.get(server)
        await self._set(server, emptied=False)
        deadline = time.monotonic() + wait
        while servers.sessions_at(server_id) and time.monotonic() < deadline and not is_withdrawn():
            await asyncio.sleep(0.1)
        if server not in self._daemon.drained:
            raise FanwallError(f"{server} was put back to work meanwhile")
        if is_withdrawn():
            await self._set(server, before)
            state = "takes work as before" if before is None else "still takes no new work"
            stop_if_withdrawn(f"{server} {state}, and no session was moved.")
        # The wait may have outlasted a connection to the switch, or a policy.
        servers, server_id = self._daemon.controller.servers, self._id_of(server)
        moved = servers.sessions_at(server_id)
        await self._set(server, emptied=True)
        # Wait two heartbeats, so that the server's counts of held packets are up to date.
        await asyncio.sleep(0.25)
        while (last := self._daemon.controller.servers.status().get(server)) and last["live"]:
            if not (last["held"] or last["carrying"]):
                break
            await asyncio.sleep(0.05)
        return {"server": server, "sessions_moved": moved}

    async def undrain(self, server: str) -> dict[str, Any]:
        self._id_of(server)
        await self._set(server, emptied=None)
        return {"server": server}

    def _id_of(self, name: str) -> int:
        ids = {server.name: server.id for server in self._daemon.policy.servers}
        if name not in ids:
            raise FanwallError(f'no server is named "{name}"; there are {", ".join(ids) or "none"}')
        return ids[name]

    async def _set(self, server: str, emptied: bool | None) -> None:
        daemon = self._daemon
        servers = daemon.controller.servers
        daemon.store.set_drained(server, emptied)
        daemon.drained.clear()
        daemon.drained.update(daemon.store.drained())
        await servers.placement.apply()
