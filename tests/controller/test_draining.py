"""A drain's last wait, for the packets that the server still holds, without a switch."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from fanwall_controller.api.draining import Draining

WORKING = {"live": True, "draining": False, "held": 0}


def servers_with(**status):
    health = {1: SimpleNamespace(live=True)}
    return SimpleNamespace(
        health=health, status=lambda: status, sessions_at=lambda _: 0, placement=AsyncMock()
    )


@pytest.mark.parametrize("later", [{"ids1": WORKING}, {}], ids=["reconnected", "server removed"])
def test_a_drain_ends_when_its_server_no_longer_holds_packets(later):
    daemon = SimpleNamespace(
        controller=SimpleNamespace(servers=servers_with(ids1=WORKING | {"held": 3}, ids2=WORKING)),
        policy=SimpleNamespace(servers=[SimpleNamespace(name="ids1", id=1)]),
        store=Mock(drained=lambda: {"ids1": True}),
        drained={},
    )

    async def drain():
        draining = asyncio.create_task(Draining(daemon, None).drain("ids1"))
        await asyncio.sleep(0)
        daemon.controller = SimpleNamespace(servers=servers_with(**later))
        return await asyncio.wait_for(draining, 2)

    assert asyncio.run(drain()) == {"server": "ids1", "sessions_moved": 0}
