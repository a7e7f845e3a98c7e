"""Downloads of heavy-tailed sizes: through fanwall, spread and pinned, and plain Suricata."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

from fanwall_bench.crowd import Demand, Outcome, fetch
from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.peers import AF_PACKET, OURS, inline_suricata
from fanwall_bench.report import Report, Target
from fanwall_bench.rounds import run_rounds
from fanwall_bench.testbed import SERVER, Testbed, set_spread
from fanwall_lab.web import start_origin

_WARM_UP_SECONDS = 2
_CLIENTS_PER_SERVER = 16
_SMALL, _MIXED = "small flows only", "two large flows, small ones at half load"
_CROWDED = "two large flows, small ones at full load"
_SMALL_AIM = 0.85  # over plain Suricata
_MIXED_AIM = 2.5  # over pinned sessions
_PINNED = "fanwall, pinned"
_SPREAD = {OURS: "auto", _PINNED: "never"}


@dataclass(frozen=True)
class Row:
    traffic: str
    megabits_per_second: dict[str, Figure]  # by side: fanwall, fanwall pinned, or the peer
    gain: Figure  # over plain Suricata
    gain_over_pinned: Figure


@dataclass(frozen=True)
class Mix(Report):
    circumstances: Circumstances
    servers: int
    rows: list[Row]

    def title(self) -> str:
        return f"Goodput of HTTP downloads in Mb/s, on {self.servers} servers or workers"

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "traffic": row.traffic,
                **{side: rate.show(0) for side, rate in row.megabits_per_second.items()},
                "against pinned": row.gain_over_pinned.show(2),
                "against plain Suricata": row.gain.show(2),
            }
            for row in self.rows
        ]

    def targets(self) -> list[Target]:
        servers = f"{self.servers} servers, {self.circumstances.cap()}"
        small, mixed, _ = self.rows
        return [
            Target.at_least(f"{row.traffic.capitalize()}; {servers}", aim, gain.median, unit)
            for row, aim, gain, unit in (
                (small, _SMALL_AIM, small.gain, "x plain Suricata"),
                (mixed, _MIXED_AIM, mixed.gain_over_pinned, "x pinned"),
            )
        ]

    def headline(self) -> str:
        gains = "; ".join(f"{row.gain.median:.2f}x for {row.traffic}" for row in self.rows)
        return (
            f"With many downloads on {self.servers} servers, {self.circumstances.cap()}, against "
            f"as many plain Suricatas: {gains}."
        )


def _row(traffic: str, outcomes: dict[str, list[Outcome]]) -> Row:
    rates = {
        side: Figure.of([run.megabits_per_second for run in runs])
        for side, runs in outcomes.items()
    }
    return Row(traffic, rates, rates[OURS].over(rates[AF_PACKET]), rates[OURS].over(rates[_PINNED]))


def measure(testbed: Testbed, servers: int, *, seconds: int, repeats: int) -> Mix:
    """At half load, small downloads arrive at half the slowest side's full-load rate."""
    with inline_suricata(testbed, servers) as peer, testbed.lab(servers) as lab:
        networks = {OURS: lab.network, AF_PACKET: peer.ready()}
        for network in networks.values():
            start_origin(network.hosts[SERVER])
            # Runs reuse source addresses, so the server must keep no connection in TIME_WAIT.
            network.hosts[SERVER].namespace.sysctl("ipv4/tcp_max_tw_buckets", 0)

        def run(side: str, demand: Demand, seeds: Iterator[int]) -> Outcome:
            if side in _SPREAD:
                set_spread(lab, _SPREAD[side])
            network = networks[OURS if side in _SPREAD else side]
            return fetch(network, demand, next(seeds), _WARM_UP_SECONDS, seconds)

        def compare(demand: Demand) -> dict[str, list[Outcome]]:
            sides = {side: partial(run, side, demand, count()) for side in (*_SPREAD, AF_PACKET)}
            return run_rounds(sides, repeats, testbed.progress)

        clients = _CLIENTS_PER_SERVER * servers
        small = compare(Demand(small=clients))
        most = min(
            statistics.median(run.small_per_second for run in runs) for runs in small.values()
        )
        rows = [
            _row(_SMALL, small),
            _row(_MIXED, compare(Demand(large=2, small_per_second=most / 2))),
            _row(_CROWDED, compare(Demand(large=2, small=clients))),
        ]
        return Mix(Circumstances.of(lab.network.settings), servers, rows)
