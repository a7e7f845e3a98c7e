"""All the faults of a soak: those of each firewall, and those of the network around it."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from fanwall.errors import FanwallError
from fanwall_bench.soak.exchanges import HUNG_SECONDS, Results
from fanwall_bench.soak.members import CONTROLLER, SWITCH, Fault, Member
from fanwall_bench.soak.ways import Way
from fanwall_lab.lab import Lab
from fanwall_lab.nodes import Host
from fanwall_lab.pair import LINK, Pair
from fanwall_lab.waiting import wait_until


class Faults:
    def __init__(self, lab: Lab, ways: list[Way], results: Results) -> None:
        self._lab, self._ways, self._results = lab, ways, results
        self.members = [
            Member(name if lab.pair else "", firewall, results)
            for name, firewall in lab.firewalls.items()
        ]

    def all(self) -> Iterator[Fault]:
        lab = self._lab
        for member in self.members:
            yield from member.faults()
        routes = lab.network.settings.policy.routes
        for name in dict.fromkeys(route.interface.name for route in routes if route.length == 0):
            yield Fault("uplink silent", name, 1, partial(_silent, lab.hosts[name]))
        if lab.pair:
            yield Fault("failover", "", 6, partial(_failed_over, lab.pair))
            yield Fault("pair's link cut", "", 2, partial(_cut, lab.pair), admits_faults=False)

    def spared(self, half: int) -> list[str]:
        """The parts of which no process is ended in that half of the soak."""
        if self._lab.pair:
            member = self.members[half]
            names = list(member.parts())
        else:
            [member] = self.members
            names = [(CONTROLLER, SWITCH)[half], *list(member.firewall.server_namespaces)[half::2]]
        return [member.label(name) for name in names]

    def pids(self) -> dict[str, int]:
        return {
            member.label(name): process.pid
            for member in self.members
            for name, process in member.parts().items()
        }

    def programs(self) -> dict[str, dict[str, list[int]]]:
        return {
            member.label(server): member.programs(server)
            for member in self.members
            for server in member.firewall.servers
        }

    def await_recovery(self) -> None:
        def troubles() -> list[str]:
            return [trouble for member in self.members for trouble in member.troubles()]

        try:
            wait_until(lambda: not troubles(), HUNG_SECONDS)
        except FanwallError:
            if left := troubles():
                raise FanwallError(f"after {HUNG_SECONDS} s, {'; '.join(left)}") from None


@contextmanager
def _silent(host: Host, dice: random.Random) -> Iterator[None]:
    """It often lasts long enough for a probe to withdraw the route."""
    host.go_silent()
    time.sleep(dice.uniform(1, 4))
    yield
    host.come_back()


@contextmanager
def _failed_over(pair: Pair, dice: random.Random) -> Iterator[None]:
    pair[pair.active].call("failover")
    pair.wait_settled()
    yield


@contextmanager
def _cut(pair: Pair, dice: random.Random) -> Iterator[None]:
    pair.cut(LINK)
    time.sleep(dice.uniform(1, 4))
    yield
    pair.mend(LINK)
