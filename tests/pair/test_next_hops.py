"""A batch of next hops that the standby cannot take harms neither member."""

import asyncio
from unittest.mock import MagicMock

from fanwall.errors import FanwallError
from fanwall_controller.pair import next_hops
from fanwall_controller.pair.next_hops import BEHIND, NextHops
from fanwall_controller.pair.role import Role, Roles

HOP, MAC = (1, 4, 7), 2


class Member:
    def __init__(self, own, peer):
        self.roles, self.handlers, self.controller = Roles(own), {}, MagicMock()
        self.roles.peer = peer
        self.link = MagicMock(listen=self.handlers.__setitem__, answer=self.handlers.__setitem__)
        self.controller.router.health.failed = set()
        self.controller.router.kernel.changed = ()
        self.copier = NextHops(self.link, self.roles)
        self.copier.attach(self.controller)


def test_the_standby_asks_again_for_what_it_failed_to_take(monkeypatch):
    monkeypatch.setattr(next_hops, "_RETRY_SECONDS", 0)
    active, standby = Member(Role.ACTIVE, Role.STANDBY), Member(Role.STANDBY, Role.ACTIVE)
    active.controller.neighbours.resolved.return_value = {HOP: MAC}
    active.controller.neighbours.mac_of.return_value = MAC
    copy = standby.controller.neighbours.copy
    copy.side_effect = [FanwallError("no room"), None]
    standby.link.send = lambda channel, payload: active.handlers[channel](payload)
    active.link.call = lambda channel, payload: standby.handlers[channel](payload)

    async def catch_up():
        async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
            copying = [tasks.create_task(each.copier.keep_copying()) for each in (active, standby)]
            while BEHIND in standby.roles.behind:
                await asyncio.sleep(0.01)
            for task in copying:
                task.cancel()

    asyncio.run(catch_up())
    assert [call.args for call in copy.call_args_list] == [(HOP, MAC)] * 2
