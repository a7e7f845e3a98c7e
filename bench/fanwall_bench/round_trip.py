"""The round trip through each path of an idle firewall, between two Linux hosts."""

import socket
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from fanwall.errors import FanwallError
from fanwall_bench import peers
from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.report import Report
from fanwall_bench.rounds import run_rounds
from fanwall_bench.testbed import EXPRESS_PORT, Testbed, connection
from fanwall_lab.lab import Lab
from fanwall_lab.network import Network
from fanwall_lab.streams import Tally
from fanwall_lab.waiting import wait_until

_INSPECTED_PORT = 5001
_MESSAGE = bytes(range(256)) * 2
_EXCHANGES = 300  # in each run: few enough that the session stays within its head
_PAST_THE_HEAD = 3_000_000  # bytes after which a session can spread
_PAUSE_SECONDS = 0.002

_Pair = tuple[socket.socket, socket.socket]


@dataclass(frozen=True)
class Row:
    path: str
    median_microseconds: Figure
    p99_microseconds: Figure


@dataclass(frozen=True)
class RoundTrip(Report):
    rows: list[Row]

    def title(self) -> str:
        return f"A {len(_MESSAGE)}-byte TCP message and its echo, or a handshake, when idle"

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "path": row.path,
                "median, µs": row.median_microseconds.show(0),
                "p99, µs": row.p99_microseconds.show(0),
            }
            for row in self.rows
        ]


@contextmanager
def _connected(network: Network, port: int) -> Iterator[_Pair]:
    with connection(network, port) as (client, server, _):
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield client, server


def _exchange(pair: _Pair, message: bytes = _MESSAGE) -> float:
    start = time.perf_counter()
    for sender, receiver in (pair, pair[::-1]):
        sender.sendall(message)
        missing = len(message)
        while missing:
            if not (received := receiver.recv(missing)):
                raise FanwallError("the connection ended early")
            missing -= len(received)
    return time.perf_counter() - start


def _paced(timed: Callable[[], float]) -> list[float]:
    times = []
    for _ in range(_EXCHANGES):
        time.sleep(_PAUSE_SECONDS)
        times.append(1e6 * timed())
    return times


def _handshakes(network: Network, port: int) -> list[float]:
    def connect() -> float:
        with connection(network, port) as (_, _, handshake):
            return handshake

    return _paced(connect)


def _echoes(network: Network, port: int) -> list[float]:
    with _connected(network, port) as pair:
        return _paced(partial(_exchange, pair))


def _spread_echoes(lab: Lab) -> list[float]:
    with _connected(lab.network, _INSPECTED_PORT) as pair:
        block, tally = _MESSAGE * 32, Tally(lab)
        for _ in range(_PAST_THE_HEAD // len(block)):
            _exchange(pair, block)
        wait_until(lambda: tally.total("spread"), what="the session to spread")
        return _paced(partial(_exchange, pair))


def _row(path: str, runs: list[list[float]]) -> Row:
    medians = Figure.of([statistics.median(run) for run in runs])
    return Row(path, medians, Figure.of([statistics.quantiles(run, n=100)[-1] for run in runs]))


def measure(testbed: Testbed, servers: int, *, repeats: int) -> RoundTrip:
    with (
        peers.nftables(testbed) as nftables,
        peers.queued_suricata(testbed) as queued_peer,
        peers.inline_suricata(testbed) as inline_peer,
        testbed.lab(servers, "always") as lab,
    ):
        queued, inline = queued_peer.ready(), inline_peer.ready()
        sides = {
            "fanwall: express": partial(_echoes, lab.network, EXPRESS_PORT),
            peers.NFTABLES: partial(_echoes, nftables, EXPRESS_PORT),
            "fanwall: inspected at home": partial(_echoes, lab.network, _INSPECTED_PORT),
            "fanwall: spread": partial(_spread_echoes, lab),
            peers.NFQUEUE: partial(_echoes, queued, _INSPECTED_PORT),
            peers.AF_PACKET: partial(_echoes, inline, _INSPECTED_PORT),
            "handshake, fanwall: express": partial(_handshakes, lab.network, EXPRESS_PORT),
            f"handshake, {peers.NFTABLES}": partial(_handshakes, nftables, EXPRESS_PORT),
            "handshake, fanwall: inspected": partial(_handshakes, lab.network, _INSPECTED_PORT),
            f"handshake, {peers.NFQUEUE}": partial(_handshakes, queued, _INSPECTED_PORT),
        }
        rows = [_row(*each) for each in run_rounds(sides, repeats, testbed.progress).items()]
        return RoundTrip(Circumstances.of(lab.network.settings), rows)
