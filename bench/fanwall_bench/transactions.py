"""HTTP and HTTPS transactions between wrk and nginx, each on a new connection, after RFC 9411."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from numpy.random import default_rng

from fanwall.errors import FanwallError
from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.peers import AF_PACKET, NFQUEUE, OURS, inline_suricata, queued_suricata
from fanwall_bench.report import Report, Target
from fanwall_bench.rounds import run_rounds
from fanwall_bench.simulate.output import with_unit
from fanwall_bench.testbed import CLIENT, SERVER, Testbed
from fanwall_bench.transfer import make_certificate
from fanwall_lab.network import Network
from fanwall_lab.processes import require
from fanwall_lab.waiting import wait_until

_LARGE, _HUGE = 1_000_000, 100_000_000  # bytes
_WARM_UP_SECONDS = 1
_AIM_SIZE, _AIM = 1000, 0.7  # of HTTP objects, and over the faster peer
_REPORT = """
function done(summary)
    local errors = summary.errors
    local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
    io.write(string.format("%d %d %d %d\\n",
        summary.duration, summary.requests, summary.bytes, failed))
end
"""
_NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events { worker_connections 4096; }
http {
    access_log off;
    client_body_temp_path .; fastcgi_temp_path .; proxy_temp_path .;
    scgi_temp_path .; uwsgi_temp_path .;
    sendfile on;
    default_type application/octet-stream;
    server {
        listen 80 backlog=4096;
        listen 443 ssl backlog=4096;
        ssl_protocols TLSv1.3;
        ssl_certificate certificate.pem;
        ssl_certificate_key key.pem;
        root .;
    }
}
"""


@dataclass(frozen=True)
class Row:
    protocol: str
    size: int
    rates: dict[str, Figure]  # by side: transactions a second, or Mb/s for large objects
    ratio: Figure  # fanwall's rate over the faster peer's
    failed: int  # transactions that failed through fanwall


@dataclass(frozen=True)
class Transactions(Report):
    circumstances: Circumstances
    rows: list[Row]

    def title(self) -> str:
        return "Transactions, each on a new connection"

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "object": f"{row.protocol.upper()}, {with_unit(row.size, 'B')}",
                "clients": str(_clients(row.size)),
                "unit": "a second" if row.size < _LARGE else "Mb/s",
                **{side: rate.show(0) for side, rate in row.rates.items()},
                "ratio": row.ratio.show(2),
                "failed": str(row.failed),
            }
            for row in self.rows
        ]

    def targets(self) -> list[Target]:
        work = f"1 kB HTTP transactions, {self.circumstances.cap()}, against the best peer"
        return [
            Target.at_least(work, _AIM, row.ratio.median, "x")
            for row in self.rows
            if (row.protocol, row.size) == ("http", _AIM_SIZE)
        ]


def _clients(size: int) -> int:
    return 64 if size < _LARGE else 4 if size < _HUGE else 1


def start_nginx(network: Network, sizes: Sequence[int]) -> None:
    site, host = network.directory / "site", network.hosts[SERVER]
    site.mkdir()
    for size in sizes:
        (site / str(size)).write_bytes(default_rng(size).bytes(size))
    (site / "nginx.conf").write_text(_NGINX)
    make_certificate(site)
    nginx = host.spawn("nginx", ["nginx", "-p", site, "-c", "nginx.conf", "-e", "stderr"])

    def listens() -> bool:
        nginx.check()
        return (site / "nginx.pid").exists()

    wait_until(listens, what="nginx to start")


def _wrk(network: Network, protocol: str, size: int, seconds: int) -> tuple[float, int]:
    """The rate, and how many transactions failed."""
    script = network.directory / "report.lua"
    script.write_text(_REPORT)
    for duration in (_WARM_UP_SECONDS, seconds):
        report = network.hosts[CLIENT].run(
            *("wrk", "--threads", 1, "--connections", _clients(size), "--script", script),
            *("--duration", duration, "--timeout", 60, "--header", "Connection: close"),
            f"{protocol}://{network.hosts[SERVER].address()}/{size}",
            timeout=duration + 60,
        )
    microseconds, completed, received, failed = map(int, report.split()[-4:])
    if not received:
        raise FanwallError(f"no transaction got through:\n{report}")
    return (1e6 * completed if size < _LARGE else 8 * received) / microseconds, failed


def measure(
    testbed: Testbed, servers: int, sizes: Sequence[int], *, seconds: int, repeats: int
) -> Transactions:
    require("nginx", "wrk")
    with (
        queued_suricata(testbed, servers) as queued,
        inline_suricata(testbed, servers) as inline,
        testbed.lab(servers) as lab,
    ):
        networks = {OURS: lab.network, NFQUEUE: queued.ready(), AF_PACKET: inline.ready()}
        for network in networks.values():
            start_nginx(network, sizes)
        rows = []
        for protocol in ("http", "https"):
            for size in sizes:
                sides = {
                    side: partial(_wrk, network, protocol, size, seconds)
                    for side, network in networks.items()
                }
                runs = run_rounds(sides, repeats, testbed.progress)
                rates = {side: Figure.of([rate for rate, _ in each]) for side, each in runs.items()}
                ratio = rates[OURS].over(Figure.best([rates[NFQUEUE], rates[AF_PACKET]]))
                rows.append(Row(protocol, size, rates, ratio, sum(n for _, n in runs[OURS])))
        return Transactions(Circumstances.of(lab.network.settings), rows)
