"""One TCP stream on several servers, beside the same stream through plain Suricata."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.payloads import TLS
from fanwall_bench.peers import AF_PACKET, inline_suricata
from fanwall_bench.report import Report, Target, show_shares
from fanwall_bench.rounds import measure_rounds
from fanwall_bench.simulate.engine import simulate
from fanwall_bench.simulate.hardware import Hardware
from fanwall_bench.simulate.models import MODELS
from fanwall_bench.testbed import CLIENT, SERVER, Testbed
from fanwall_bench.transfer import megabits
from fanwall_lab.arrivals import checking_order
from fanwall_lab.lab import Lab, drain_all_but
from fanwall_lab.streams import Tally, shares

_GAINS = {4: 3.6, 8: 6.8, 10: 8.6}  # the target gain, by the number of servers
_SIMULATION_ERROR = 0.15


@dataclass(frozen=True)
class Row:
    payload: str
    servers: int
    megabits_per_second: Figure
    plain_megabits_per_second: Figure
    gain: Figure  # over plain Suricata
    packets: int  # checked for order at the receiver's interface
    out_of_order: int
    shares: dict[str, float]  # each server's share of the inspected packets
    # The simulator knows nothing of encryption, so it has no figures for TLS.
    simulated_megabits_per_second: float | None
    simulation_error: float | None  # 0.1 is a tenth too high


@dataclass(frozen=True)
class Elephant(Report):
    circumstances: Circumstances
    seconds: int
    download: bool
    plain_megabits_per_second: Figure  # with the first payload
    rows: list[Row]

    def title(self) -> str:
        repeats = len(self.rows[0].gain.runs)
        way = "download" if self.download else "upload"
        return f"One {way} in Mb/s, in {repeats} runs of {self.seconds} s, against {AF_PACKET}"

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "payload": row.payload,
                "servers": str(row.servers),
                "fanwall": row.megabits_per_second.show(0),
                "plain Suricata": row.plain_megabits_per_second.show(0),
                "gain": row.gain.show(2),
                "simulated": f"{rate:.0f}" if (rate := row.simulated_megabits_per_second) else "",
                "out of order": f"{row.out_of_order} of {row.packets:,}",
                "shares, %": "" if row.payload == TLS else show_shares(row.shares),
            }
            for row in self.rows
        ]

    def targets(self) -> list[Target]:
        """A target is met only if every unencrypted payload meets it."""
        clear = [row for row in self.rows if row.payload != TLS]
        targets = [
            Target(
                f"One stream on {servers} servers, {self.circumstances.cap()}",
                f"{aim:g}x plain Suricata",
                f"{min(gains):.2f}x to {max(gains):.2f}x, by payload",
                min(gains) >= aim,
            )
            for servers, aim in _GAINS.items()
            if (gains := [row.gain.median for row in clear if row.servers == servers])
        ]
        errors = [row.simulation_error for row in self.rows if row.simulation_error is not None]
        if not targets:
            return []
        simulation = Target(
            "The simulator on those streams, given only plain Suricata's rate",
            f"within {_SIMULATION_ERROR:.0%}",
            f"{min(errors):+.0%} to {max(errors):+.0%}",
            max(map(abs, errors)) <= _SIMULATION_ERROR,
        )
        return [*targets, simulation]


@dataclass
class Runs:
    """Runs streams of one payload through a lab, and collects their results."""

    lab: Lab
    payload: str = "noise"
    rates: list[float] = field(default_factory=list)  # Mb/s
    packets: int = 0
    out_of_order: int = 0
    judged: Counter[str] = field(default_factory=Counter)

    def add(self, seconds: int, download: bool = False) -> float:
        tally, receiver = Tally(self.lab), self.lab.hosts[CLIENT if download else SERVER]
        with checking_order(receiver, to_the_end=False) as order:
            self.rates.append(megabits(self.lab.network, seconds, self.payload, download))
        self.packets += order.packets
        self.out_of_order += order.out_of_order
        self.judged.update(tally.judged())
        return self.rates[-1]

    def row(self, servers: int, plain: Figure) -> Row:
        rate, simulated = Figure.of(self.rates), None
        if self.payload != TLS:
            hardware = Hardware(server_speed=1e6 * plain.median)
            simulated = (
                simulate(MODELS["elephant"](), hardware, "fanwall", servers).throughput / 1e6
            )
        return Row(
            self.payload,
            servers,
            rate,
            plain,
            rate.over(plain),
            self.packets,
            self.out_of_order,
            shares(+self.judged),
            simulated,
            simulated and simulated / rate.median - 1,
        )


def measure(
    testbed: Testbed,
    servers: Sequence[int],
    payloads: Sequence[str],
    *,
    seconds: int,
    repeats: int,
    download: bool = False,
) -> Elephant:
    """All runs share one lab. A run with fewer servers drains the others."""
    counts = sorted({1, *servers})
    with inline_suricata(testbed) as peer, testbed.lab(counts[-1]) as lab:
        plain = peer.ready()

        def run(runs: Runs, count: int) -> float:
            drain_all_but(lab, count)
            return runs.add(seconds, download)

        testbed.progress("warming up")
        for network in (plain, lab.network):
            megabits(network, 1, download=download)
        rows = []
        for payload in payloads:
            runs = {count: Runs(lab, payload) for count in counts}
            # The slowest lab runs last, so that its backlog clears during the peer's next run.
            sides = {
                f"{payload}, {AF_PACKET}": partial(megabits, plain, seconds, payload, download),
                **{f"{payload}, servers: {n}": partial(run, runs[n], n) for n in counts[::-1]},
            }
            plain_rate, *_ = measure_rounds(sides, repeats, testbed.progress).values()
            rows += [each.row(count, plain_rate) for count, each in runs.items()]
        circumstances = Circumstances.of(lab.network.settings)
        return Elephant(circumstances, seconds, download, rows[0].plain_megabits_per_second, rows)
