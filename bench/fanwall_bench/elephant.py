"""One TCP stream on several servers, beside the same stream pinned to one."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.peers import AF_PACKET, inline_suricata
from fanwall_bench.report import Report, Target, show_shares
from fanwall_bench.simulate.engine import simulate
from fanwall_bench.simulate.hardware import Hardware
from fanwall_bench.simulate.models import MODELS
from fanwall_bench.testbed import CLIENT, SERVER, Testbed, keep_at_work
from fanwall_lab.arrivals import checking_order
from fanwall_lab.lab import Lab
from fanwall_lab.network import Network
from fanwall_lab.streams import Tally, shares, stream

WARM_UP_SECONDS = 2

_GAINS = {4: 3.6, 8: 6.8, 10: 8.6}  # aimed at, by the number of servers
_SIMULATED, _SIMULATION_ERROR = (1, 4, 8), 0.15


@dataclass(frozen=True)
class Row:
    servers: int
    megabits_per_second: Figure
    gain: Figure  # over the faster of one server and plain Suricata
    packets: int  # checked for order at the receiver's interface
    out_of_order: int
    shares: dict[str, float]  # of the packets that Suricatas judged
    simulated_megabits_per_second: float
    simulation_error: float  # the median over the rounds; 0.1 is a tenth too high


@dataclass(frozen=True)
class Elephant(Report):
    circumstances: Circumstances
    seconds: int
    download: bool
    plain_megabits_per_second: Figure
    rows: list[Row]

    def title(self) -> str:
        repeats = len(self.rows[0].gain.runs)
        way = "download" if self.download else "upload"
        return (
            f"One iperf3 {way}, in {repeats} runs of {self.seconds} s. "
            f"{AF_PACKET} carries {self.plain_megabits_per_second.show(0)} Mb/s."
        )

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "servers": str(row.servers),
                "Mb/s": row.megabits_per_second.show(0),
                "gain": row.gain.show(2),
                "simulated": f"{row.simulated_megabits_per_second:.0f}",
                "out of order": f"{row.out_of_order} of {row.packets:,}",
                "shares, %": show_shares(row.shares),
            }
            for row in self.rows
        ]

    def targets(self) -> list[Target]:
        gains = [
            Target.at_least(
                f"One stream on {row.servers} servers, {self.circumstances.cap()}",
                _GAINS[row.servers],
                row.gain.median,
                "x pinned",
            )
            for row in self.rows
            if row.servers in _GAINS
        ]
        errors = {r.servers: r.simulation_error for r in self.rows if r.servers in _SIMULATED}
        simulation = Target(
            f"The simulator on {', '.join(map(str, errors))} such servers, calibrated on 1 and 2",
            f"within {_SIMULATION_ERROR:.0%}",
            ", ".join(f"{error:+.1%}" for error in errors.values()),
            max(map(abs, errors.values())) <= _SIMULATION_ERROR,
        )
        return [*gains, simulation] if gains else []


def megabits(network: Network, seconds: int, download: bool = False) -> float:
    """The rate of one stream, after its warm-up."""
    options = ["--reverse"] if download else []
    client, server = network.hosts[CLIENT], network.hosts[SERVER]
    return stream(client, server, seconds, warm_up=WARM_UP_SECONDS, options=options) / 1e6


@dataclass
class Runs:
    """Streams through one lab."""

    lab: Lab
    rates: list[float] = field(default_factory=list)  # Mb/s
    packets: int = 0
    out_of_order: int = 0
    judged: Counter[str] = field(default_factory=Counter)

    def add(self, seconds: int, download: bool = False) -> float:
        tally = Tally(self.lab)
        with checking_order(self.lab.hosts[CLIENT if download else SERVER]) as order:
            self.rates.append(megabits(self.lab.network, seconds, download))
        self.packets += order.packets
        self.out_of_order += order.out_of_order
        self.judged.update(tally.judged())
        return self.rates[-1]

    def row(self, servers: int, baseline: Figure, hardware: Sequence[Hardware]) -> Row:
        """`hardware` is for the simulator, as calibrated in each round."""
        rate = Figure.of(self.rates)
        results = (simulate(MODELS["elephant"](), each, "fanwall", servers) for each in hardware)
        simulated = Figure.of([result.throughput / 1e6 for result in results])
        return Row(
            servers,
            rate,
            rate.over(baseline),
            self.packets,
            self.out_of_order,
            shares(+self.judged),
            simulated.median,
            simulated.over(rate).median - 1,
        )


def measure(
    testbed: Testbed,
    servers: Sequence[int],
    *,
    seconds: int,
    repeats: int,
    download: bool = False,
) -> Elephant:
    """One lab, in which the servers that a run does without are drained. The simulator knows
    only of two runs of its own in each round, on one server and on two."""
    with testbed.lab(max(2, *servers)) as lab, inline_suricata(testbed) as peer:

        def run(runs: Runs, count: int) -> float:
            keep_at_work(lab, count)
            return runs.add(seconds, download)

        def calibrate(count: int) -> float:
            keep_at_work(lab, count)
            return 1e6 * megabits(lab.network, seconds, download) / count

        testbed.progress("warming up")
        megabits(lab.network, 1, download)
        runs = {count: Runs(lab) for count in sorted({1, *servers})}
        sides: dict[str, Callable[[], float]] = {
            AF_PACKET: partial(megabits, peer.network, seconds, download),
            "a helper's speed": partial(calibrate, 2),
            "a server's speed": partial(calibrate, 1),
            **{f"servers: {count}": partial(run, each, count) for count, each in runs.items()},
        }
        plain_rates, helpers, homes, *_ = testbed.take_turns(sides, repeats).values()
        hardware = [
            Hardware(helper_speed=helper, server_speed=home)
            for helper, home in zip(helpers, homes, strict=True)
        ]
        plain = Figure.of(plain_rates)
        baseline = Figure.best([plain, Figure.of(runs[1].rates)])
        rows = [each.row(count, baseline, hardware) for count, each in runs.items()]
        return Elephant(Circumstances.of(lab.network.settings), seconds, download, plain, rows)
