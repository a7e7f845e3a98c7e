"""TCP clients that echo what they get: `python -m fanwall_lab.echoers ADDRESS PORT COUNT RATE`.

It opens COUNT connections, at most RATE a second, and holds them until it is ended.
"""

import asyncio
import resource
import socket
import struct
import sys
from contextlib import suppress

_AT_ONCE = 64  # handshakes
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def allow_many_files() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def reset_on_close(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)


async def _echo(address: str, port: int, handshakes: asyncio.Semaphore) -> None:
    with suppress(ConnectionError, TimeoutError):
        try:
            reader, writer = await asyncio.open_connection(address, port)
        finally:
            handshakes.release()
        reset_on_close(writer.get_extra_info("socket"))
        while data := await reader.read(4096):
            writer.write(data)


async def _call(address: str, port: int, count: int, rate: float) -> None:
    loop, handshakes = asyncio.get_running_loop(), asyncio.Semaphore(_AT_ONCE)
    start = loop.time()
    async with asyncio.TaskGroup() as tasks:
        for number in range(count):
            await asyncio.sleep(start + number / rate - loop.time())
            await handshakes.acquire()
            tasks.create_task(_echo(address, port, handshakes))


if __name__ == "__main__":
    allow_many_files()
    asyncio.run(_call(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
