"""One TCP stream of a chosen payload between a testbed's hosts."""

import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.system import run
from fanwall_bench import payloads
from fanwall_bench.testbed import SERVER, connection
from fanwall_lab.network import Network
from fanwall_lab.processes import require

# A capped home takes the usual warm-up to pass the head and start spreading. TCP's window and the
# helpers' shares settle only in these further seconds.
SPREADING_SECONDS = 2

_PORT = 5201  # iperf3's port, so that the same rules apply as to an iperf3 stream
_GREETING = b"fanwall bench: one stream, please\n"
_READ_BYTES = 1 << 18
_WARM_UP_SECONDS = 2
_WARM_UP_ROUND_TRIPS = 40  # more time on a long path, for TCP to open its window
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def make_certificate(directory: Path) -> tuple[Path, Path]:
    """The files of a self-signed certificate for the server host, and of its P-256 key."""
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    if not certificate.exists():
        require("openssl")
        request = "openssl", "req", "-x509", "-nodes", "-subj", f"/CN={SERVER}"
        new_key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"
        run(*request, *new_key, "-keyout", key, "-out", certificate, timeout=120)
    return certificate, key


def _secure(
    near: socket.socket, far: socket.socket, directory: Path
) -> tuple[socket.socket, socket.socket]:
    certificate, key = make_certificate(directory)
    client = ssl.create_default_context(cafile=certificate)
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server.load_cert_chain(certificate, key)
    with ThreadPoolExecutor(1) as thread:
        accepted = thread.submit(server.wrap_socket, far, server_side=True)
        return client.wrap_socket(near, server_hostname=SERVER), accepted.result()


def _keep_sending(sender: socket.socket, content: bytes) -> None:
    with suppress(OSError):  # the run has ended, or the receiver will report the failure
        while True:
            sender.sendall(content)


def _receive(receiver: socket.socket, seconds: float) -> float:
    buffer, received, start = bytearray(_READ_BYTES), 0, time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds:
        if not (count := receiver.recv_into(buffer)):
            raise FanwallError("the stream ended early")
        received += count
    return 8 * received / elapsed / 1e6


@contextmanager
def _sending(sender: socket.socket, receiver: socket.socket, content: bytes) -> Iterator[None]:
    with sender, receiver, ThreadPoolExecutor(1) as thread:
        for end in (sender, receiver):
            # A reset discards the sender's queue, which would otherwise disturb the next run.
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        receiver.sendall(_GREETING)
        sender.recv(len(_GREETING))
        thread.submit(_keep_sending, sender, content)
        try:
            yield
        finally:
            # This wakes the sending thread. It fails if the connection was already reset.
            with suppress(OSError):
                socket.socket.shutdown(sender, socket.SHUT_RDWR)


@contextmanager
def streaming(
    network: Network, payload: str = "noise", download: bool = False
) -> Iterator[Callable[[float], float]]:
    """Starts and warms up a stream. Yields a function that reads it for at least the given
    seconds, and returns the Mb/s."""
    content = payloads.content(payload)
    round_trip = 2 * sum(network.settings.delays.values())
    try:
        with connection(network, _PORT) as (client, server, _):
            if payload == payloads.TLS:
                client, server = _secure(client, server, network.directory)
            sender, receiver = (server, client) if download else (client, server)
            with _sending(sender, receiver, content):
                _receive(receiver, _WARM_UP_SECONDS + _WARM_UP_ROUND_TRIPS * round_trip)
                yield partial(_receive, receiver)
    except OSError as error:
        raise FanwallError(f"the stream of {payload} failed: {error}") from error


def megabits(
    network: Network, seconds: int, payload: str = "noise", download: bool = False
) -> float:
    """The Mb/s that the receiver of a new stream gets, after a warm-up."""
    with streaming(network, payload, download) as receive:
        return receive(seconds)
