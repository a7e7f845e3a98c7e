"""Many HTTP clients, each download from an address of its own and of a heavy-tailed size."""

import asyncio
import random
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from fanwall.errors import FanwallError
from fanwall_bench.testbed import CLIENT, CROWD, SERVER
from fanwall_lab.network import Network

_SHAPE = 1.1  # of the Pareto distributions
_SMALL, _LARGE = (5_000, 1_000_000), (20_000_000, 10_000_000_000)  # least and most bytes
_READ_BYTES = 1 << 18


@dataclass(frozen=True)
class Demand:
    large: int = 0  # large downloads that run at any time
    small: int = 0  # small downloads that run at any time
    small_per_second: float = 0  # further small downloads, which arrive at random


class Outcome(NamedTuple):
    megabits_per_second: float
    small_per_second: float  # small downloads completed


class _Crowd:
    def __init__(self, address: str, seed: int) -> None:
        self._address = address
        self._seed = seed
        self._buffer = bytearray(_READ_BYTES)
        self._received = self._completed = 0

    def _downloads(self, name: str, sizes: tuple[int, int]) -> Iterator[tuple[str, int]]:
        chance = random.Random(f"{self._seed} {name}")
        while True:
            source = CROWD[chance.randrange(1, CROWD.num_addresses - 1)]
            yield str(source), min(int(sizes[0] * chance.paretovariate(_SHAPE)), sizes[1])

    async def _fetch(self, source: str, size: int) -> None:
        loop = asyncio.get_running_loop()
        request = f"GET /?size={size} HTTP/1.1\r\nHost: {SERVER}\r\nConnection: close\r\n\r\n"
        with socket.socket() as client, suppress(ConnectionError, TimeoutError):
            client.setblocking(False)
            client.bind((source, 0))
            await loop.sock_connect(client, (self._address, 80))
            await loop.sock_sendall(client, request.encode())
            while count := await loop.sock_recv_into(client, self._buffer):
                self._received += count
                await asyncio.sleep(0)  # so that a fast download cannot starve the others
            self._completed += size < _LARGE[0]

    async def _keep_fetching(self, downloads: Iterator[tuple[str, int]]) -> None:
        for download in downloads:
            await self._fetch(*download)

    async def _keep_arriving(self, per_second: float, tasks: list[asyncio.Task[None]]) -> None:
        chance, loop = random.Random(self._seed), asyncio.get_running_loop()
        due = loop.time()
        for download in self._downloads("arriving", _SMALL):
            due += chance.expovariate(per_second)
            await asyncio.sleep(due - loop.time())
            tasks.append(asyncio.create_task(self._fetch(*download)))

    async def run(self, demand: Demand, warm_up: float, seconds: float) -> Outcome:
        large, small = self._downloads("large", _LARGE), self._downloads("small", _SMALL)
        tasks = [
            asyncio.create_task(self._keep_fetching(downloads))
            for downloads in [large] * demand.large + [small] * demand.small
        ]
        if demand.small_per_second:
            tasks.append(asyncio.create_task(self._keep_arriving(demand.small_per_second, tasks)))
        await asyncio.sleep(warm_up)
        self._received = self._completed = 0
        await asyncio.sleep(seconds)
        for task in tasks:
            if task.done():
                task.result()
        if not self._received:
            raise FanwallError("no download got through")
        return Outcome(8 * self._received / seconds / 1e6, self._completed / seconds)


def fetch(network: Network, demand: Demand, seed: int, warm_up: float, seconds: float) -> Outcome:
    """Call start_origin() on the server host first. `seed` fixes the sizes and addresses."""
    crowd = _Crowd(network.hosts[SERVER].address(), seed)
    with network.hosts[CLIENT].namespace.entered():
        return asyncio.run(crowd.run(demand, warm_up, seconds))
