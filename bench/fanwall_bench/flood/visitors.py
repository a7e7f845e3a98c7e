"""Real clients of a web server: Linux's own TCP, each from an address that is new to all."""

import asyncio
import math
import socket
import time
from ipaddress import IPv4Network

from fanwall_lab import origin
from fanwall_lab.nodes import Host

REAL = IPv4Network("198.19.0.0/16")  # set aside for benchmarks

_PAGE_BYTES = 1000
_REQUEST = f"GET /?size={_PAGE_BYTES} HTTP/1.1\r\nHost: lab\r\nConnection: close\r\n\r\n".encode()
_PAGE = b"".join(origin.content(_PAGE_BYTES, {}))


class Visitors:
    def __init__(self, host: Host) -> None:
        host.run("ip", "route", "add", "local", str(REAL), "dev", "lo")
        self._host = host
        self._addresses = REAL.hosts()

    def visit(
        self, server: tuple[str, int], count: int, seconds: float, wait: float
    ) -> list[float]:
        """Starts `count` clients, evenly over `seconds`.

        Returns the seconds until each had the whole page, or infinity if it had not within `wait`.
        """

        async def run() -> list[float]:
            start, visits = time.monotonic(), []
            for number in range(count):
                await asyncio.sleep(start + seconds * (number + 0.5) / count - time.monotonic())
                visits.append(asyncio.create_task(self._fetch(server, wait)))
            return await asyncio.gather(*visits)

        with self._host.namespace.entered():
            return asyncio.run(run())

    async def _fetch(self, server: tuple[str, int], wait: float) -> float:
        loop, began, answer = asyncio.get_running_loop(), time.monotonic(), b""
        with socket.socket() as client:
            client.setblocking(False)
            client.bind((str(next(self._addresses)), 0))
            try:
                async with asyncio.timeout(wait):
                    await loop.sock_connect(client, server)
                    await loop.sock_sendall(client, _REQUEST)
                    while not answer.endswith(_PAGE):
                        if not (more := await loop.sock_recv(client, 4096)):
                            return math.inf
                        answer += more
            except (ConnectionError, TimeoutError):
                return math.inf
        return time.monotonic() - began
