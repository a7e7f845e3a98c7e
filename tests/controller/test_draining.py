"""A drain's last wait, for the packets that the server still holds, without a switch."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from fanwall_controller.api.draining import Draining

WORKING = {"live": True, "draining": False, "held": 0, "carrying": 0}


def servers_with(**status):
    health = {1: SimpleNamespace(live=True)}
    return SimpleNamespace(
        health=health, status=lambda: status, sessions_at=lambda _: 0, placement=AsyncMock()
    )


def daemon_with(servers):
    return SimpleNamespace(
        controller=SimpleNamespace(servers=servers),
        policy=SimpleNamespace(servers=[SimpleNamespace(name="ids1", id=1)]),
        store=Mock(drained=lambda: {"ids1": True}),
        drained={},
    )


@pytest.mark.parametrize("later", [{"ids1": WORKING}, {}], ids=["reconnected", "server removed"])
def test_a_drain_ends_when_its_server_no_longer_holds_packets(later):
    daemon = daemon_with(servers_with(ids1=WORKING | {"held": 3}, ids2=WORKING))

    async def drain():
        draining = asyncio.create_task(Draining(daemon, None).drain("ids1"))
        await asyncio.sleep(0)
        daemon.controller = SimpleNamespace(servers=servers_with(**later))
        return await asyncio.wait_for(draining, 2)

    assert asyncio.run(drain()) == {"server": "ids1", "sessions_moved": 0}


@pytest.mark.parametrize("role", ["held", "carrying"], ids=["as a home", "as a helper"])
def test_a_drain_waits_for_the_packets_that_its_server_holds(role):
    counts = iter([3, 3, 2, 1, 0])
    servers = servers_with()
    servers.status = lambda: {"ids1": WORKING | {role: next(counts)}, "ids2": WORKING}
    asyncio.run(Draining(daemon_with(servers), None).drain("ids1"))
    assert list(counts) == []
