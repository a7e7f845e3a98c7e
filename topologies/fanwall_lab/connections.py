"""Many open TCP connections between two lab hosts, and a count of those that still work."""

import math
import selectors
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from fanwall_lab import echoers
from fanwall_lab.nodes import Host
from fanwall_lab.processes import Process
from fanwall_lab.waiting import wait_until

_BATCH, _BATCH_SECONDS = 100, 0.1  # a larger burst could overflow BMv2's queues
_OPENING_SECONDS = 120


@dataclass(frozen=True)
class Connection:
    end: socket.socket  # the server's
    seen_from: str
    opened_at: float  # monotonic


@dataclass(frozen=True)
class Connections:
    opened: list[Connection]  # grows as the clients connect
    clients: Process

    def wait_for(self, count: int) -> None:
        def are_open() -> bool:
            self.clients.check()
            return len(self.opened) >= count

        wait_until(are_open, _OPENING_SECONDS, f"{count:,} connections to open")


@contextmanager
def connecting(
    client: Host, server: Host, address: str, port: int, count: int, rate: float = math.inf
) -> Iterator[Connections]:
    """Opens `count` connections in the background, at most `rate` a second."""
    echoers.allow_many_files()
    with server.namespace.entered():
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family, backlog=4096)
    opened: list[Connection] = []

    def keep_accepting() -> None:
        with suppress(OSError):  # the listener was shut down
            while True:
                end, source = listener.accept()
                echoers.reset_on_close(end)
                opened.append(Connection(end, source[0], time.monotonic()))

    accepting = threading.Thread(target=keep_accepting)
    accepting.start()
    command = [sys.executable, "-m", echoers.__name__, address, port, count, rate]
    try:
        with client.spawn("echoers", [str(word) for word in command]) as clients:
            yield Connections(opened, clients)
    finally:
        listener.shutdown(socket.SHUT_RDWR)
        accepting.join()
        for each in (listener, *(connection.end for connection in opened)):
            each.close()


def echoing(connections: Sequence[Connection], text: bytes = b"?", patience: float = 15) -> int:
    """How many of the clients echo `text`. It gives up after `patience` seconds of silence.

    The server speaks first, so a firewall that has lost a session cannot take it for a new one.
    """
    echoed = 0
    with selectors.DefaultSelector() as waiting:

        def collect(seconds: float) -> None:
            nonlocal echoed
            while waiting.get_map() and (ready := waiting.select(seconds)):
                for key, _ in ready:
                    waiting.unregister(key.fd)
                    with suppress(OSError):
                        echoed += key.data.recv(4096) == text

        for start in range(0, len(connections), _BATCH):
            for connection in connections[start : start + _BATCH]:
                with suppress(OSError):
                    connection.end.sendall(text)
                    waiting.register(connection.end, selectors.EVENT_READ, connection.end)
            collect(_BATCH_SECONDS)
        collect(patience)
    return echoed
