"""Short HTTP requests beside a transfer that saturates the inspection."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPConnection, HTTPException

from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.peers import AF_PACKET, inline_suricata
from fanwall_bench.report import Report
from fanwall_bench.rounds import run_rounds
from fanwall_bench.testbed import CLIENT, SERVER, Testbed
from fanwall_lab.network import Network
from fanwall_lab.nodes import Host
from fanwall_lab.streams import stream
from fanwall_lab.web import start_origin

_REQUESTS_A_SECOND = 10
_ANSWER_BYTES = 1000
_WARM_UP_SECONDS = 3
_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Row:
    through: str
    requests: int
    failed: int  # a failed request counts in the percentiles as taking the whole timeout
    median_ms: float
    p99_ms: float
    p99_ms_by_run: Figure
    transfer_megabits_per_second: Figure


@dataclass(frozen=True)
class Latency(Report):
    rows: list[Row]
    p99_ratio: float  # fanwall's 99th percentile over plain Suricata's

    def title(self) -> str:
        return (
            f"{_ANSWER_BYTES}-byte HTTP requests beside one iperf3 stream: "
            f"fanwall's 99th percentile is {self.p99_ratio:.2f} of plain Suricata's"
        )

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "through": row.through,
                "failed": f"{row.failed} of {row.requests}",
                "median, ms": f"{row.median_ms:.0f}",
                "p99, ms": f"{row.p99_ms:.0f}",
                "stream, Mb/s": row.transfer_megabits_per_second.show(0),
            }
            for row in self.rows
        ]


def _request(client: Host, address: str) -> float | None:
    """The seconds that a new connection takes to fetch a small page, or None if it fails."""
    start = time.monotonic()
    connection = HTTPConnection(address, timeout=_TIMEOUT_SECONDS)
    try:
        with client.namespace.entered():
            connection.request("GET", f"/?size={_ANSWER_BYTES}")
        connection.getresponse().read()
        return time.monotonic() - start
    except (OSError, HTTPException):
        return None
    finally:
        connection.close()


def _percentile_ms(times: list[float | None], share: float) -> float:
    ordered = sorted(seconds or _TIMEOUT_SECONDS for seconds in times)
    return 1000 * ordered[math.ceil(share * len(ordered)) - 1]


@dataclass
class _Side:
    name: str
    network: Network
    runs: list[list[float | None]] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)

    def add(self, seconds: int) -> None:
        """Requests start on a schedule, so that slow ones do not thin out the sample."""
        client, server = self.network.hosts[CLIENT], self.network.hosts[SERVER]
        with (
            start_origin(server),
            ThreadPoolExecutor(_REQUESTS_A_SECOND * _TIMEOUT_SECONDS) as pool,
        ):
            length = seconds + _WARM_UP_SECONDS + 1
            transfer = pool.submit(stream, client, server, length)
            time.sleep(_WARM_UP_SECONDS)
            requests = []
            for _ in range(seconds * _REQUESTS_A_SECOND):
                requests.append(pool.submit(_request, client, server.address()))
                time.sleep(1 / _REQUESTS_A_SECOND)
        self.runs.append([request.result() for request in requests])
        self.rates.append(transfer.result() / 1e6)

    def row(self) -> Row:
        times = [seconds for run in self.runs for seconds in run]
        return Row(
            self.name,
            len(times),
            times.count(None),
            _percentile_ms(times, 0.5),
            _percentile_ms(times, 0.99),
            Figure.of([_percentile_ms(run, 0.99) for run in self.runs]),
            Figure.of(self.rates),
        )


def measure(testbed: Testbed, servers: int, *, seconds: int, repeats: int) -> Latency:
    with inline_suricata(testbed, servers) as peer, testbed.lab(servers) as lab:
        sides = (
            _Side(f"fanwall, {servers} servers", lab.network),
            _Side(f"{AF_PACKET}, {servers} workers", peer.ready()),
        )
        trials = {side.name: partial(side.add, seconds) for side in sides}
        run_rounds(trials, repeats, testbed.progress)
        ours, theirs = (side.row() for side in sides)
        return Latency(
            Circumstances.of(lab.network.settings), [ours, theirs], ours.p99_ms / theirs.p99_ms
        )
