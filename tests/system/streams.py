"""Sessions from the office's LAN to its website that run in the background while servers fail."""

import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from threading import Event

from fanwall.system import run
from fanwall_lab.arrivals import checking_order
from fanwall_lab.waiting import wait_until
from tests.support.labs import DROP_MARK, WEBSITE

PATIENCE = 60
PAYLOAD_BYTES = 1400
_SO_RCVBUFFORCE = 33
_REST = 0.02  # seconds between bursts, so that a stream leaves the servers some CPU


@contextmanager
def connected(lab, kind, port):
    """The client's and the server's socket. The server's is not connected if it is UDP."""
    with ExitStack() as stack:
        with lab.hosts["wan"].namespace.entered():
            server = stack.enter_context(socket.socket(type=kind))
        with lab.hosts["lan"].namespace.entered():
            client = stack.enter_context(socket.socket(type=kind))
        for end in (client, server):
            end.settimeout(PATIENCE)
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.bind((WEBSITE, port))
        if kind == socket.SOCK_STREAM:
            server.listen()
        client.connect((WEBSITE, port))
        if kind == socket.SOCK_STREAM:
            server = stack.enter_context(server.accept()[0])
            server.settimeout(PATIENCE)
        yield client, server


class Stream:
    def __init__(self):
        self.arrivals = []  # the time of each
        self._stop = Event()
        self._jobs = []

    @contextmanager
    def _running(self, *jobs):
        with ThreadPoolExecutor(len(jobs)) as threads:
            self._jobs = [threads.submit(job) for job in jobs]
            try:
                yield
            finally:
                self._stop.set()
            for job in self._jobs:
                job.result()

    def wait_for(self, condition):
        """Fails at once, and with the cause, if the stream breaks meanwhile."""

        def holds():
            for job in self._jobs:
                if job.done():
                    job.result()
            return condition()

        return wait_until(holds, PATIENCE)

    @property
    def longest_pause(self):
        return max(later - earlier for earlier, later in pairwise(self.arrivals))


class Datagrams(Stream):
    """Numbered datagrams, some marked to be dropped. Nothing is resent, so every loss shows."""

    MARK_EVERY = 101

    def __init__(self, burst):
        super().__init__()
        self._burst = burst
        self.sent = 0
        self.numbers = []  # as they arrived

    def is_marked(self, number):
        return number % self.MARK_EVERY == self.MARK_EVERY - 1

    @property
    def marked(self):
        return set(filter(self.is_marked, range(self.sent)))

    @property
    def missing(self):
        return set(range(self.sent)) - set(self.numbers)

    @contextmanager
    def flowing(self, lab, port):
        with connected(lab, socket.SOCK_DGRAM, port) as (self._client, self._server):
            self._server.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 24)
            self._server.settimeout(0.1)
            with self._running(self._run):
                yield
        assert [pair for pair in pairwise(self.numbers) if pair[0] >= pair[1]] == []

    def _run(self):
        """Sends a burst only once the last is through, and ends only then, so no queue grows."""
        caught_up = self._exchange(1)
        while not self._stop.wait(_REST):
            caught_up = self._exchange(self._burst if caught_up else 2)
        wait_until(lambda: self._exchange(2), PATIENCE)

    def _exchange(self, count):
        """Returns whether all has arrived that is going to, up to this burst's first datagram."""
        first = self.sent
        self.sent += count + self.is_marked(first + count - 1)
        for number in range(first, self.sent):
            mark = DROP_MARK if self.is_marked(number) else b""
            self._client.send((number.to_bytes(4) + mark).ljust(PAYLOAD_BYTES, b"."))
        with suppress(TimeoutError):
            while self.numbers[-1:] != [self.sent - 1]:
                data, sender = self._server.recvfrom(PAYLOAD_BYTES)
                self.numbers.append(int.from_bytes(data[:4]))
                self.arrivals.append(time.monotonic())
            # Suricata gives up on a flow's protocol, and so lets it spread, once both sides spoke.
            self._server.sendto(b"." * 100, sender)
            return True
        return False


class Download(Stream):
    """An endless download of numbered blocks, in the clear or, given a directory, inside TLS."""

    BLOCK_BYTES = 1 << 18

    def __init__(self, tls_directory=None):
        super().__init__()
        self._tls_directory = tls_directory
        self._blocks = 0

    @contextmanager
    def flowing(self, lab, port):
        with (
            checking_order(lab.hosts["lan"]) as self.order,
            connected(lab, socket.SOCK_STREAM, port) as ends,
        ):
            client, server = self._encrypt(*ends) if self._tls_directory else ends
            with (
                client,
                server,
                self._running(lambda: self._send(server), lambda: self._read(client)),
            ):
                yield
        assert self.order.packets > 0
        assert self.order.out_of_order == 0

    def _encrypt(self, client, server):
        key, certificate = self._tls_directory / "key", self._tls_directory / "certificate"
        curve = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes")
        files = ("-keyout", key, "-out", certificate)
        run("openssl", "req", "-x509", *curve, *files, "-subj", "/CN=wan", timeout=PATIENCE)
        serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        serving.load_cert_chain(certificate, key)
        trusting = ssl.create_default_context(cafile=certificate)
        with ThreadPoolExecutor(1) as thread:
            accepted = thread.submit(serving.wrap_socket, server, server_side=True)
            client = trusting.wrap_socket(client, server_hostname="wan")
            client.sendall(b"a request")
            server = accepted.result()
        server.recv(100)
        return client, server

    def _block(self, number):
        return number.to_bytes(4) * (self.BLOCK_BYTES // 4)

    def _send(self, server):
        with server:
            while not self._stop.wait(_REST):
                server.sendall(self._block(self._blocks))
                self._blocks += 1

    def _read(self, client):
        blocks, unread = 0, b""
        while data := client.recv(self.BLOCK_BYTES):
            self.arrivals.append(time.monotonic())
            unread += data
            if len(unread) >= self.BLOCK_BYTES:
                assert unread.startswith(self._block(blocks)), f"block {blocks} was changed"
                blocks, unread = blocks + 1, unread[self.BLOCK_BYTES :]
        assert (blocks, len(unread)) == (self._blocks, 0)
