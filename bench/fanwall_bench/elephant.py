"""One TCP stream on one server, and on several."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.report import Report, show_shares
from fanwall_bench.testbed import CLIENT, SERVER, Testbed
from fanwall_lab.arrivals import checking_order
from fanwall_lab.lab import Lab
from fanwall_lab.streams import Tally, shares, stream

WARM_UP_SECONDS = 2


@dataclass(frozen=True)
class Row:
    servers: int
    megabits_per_second: Figure
    gain: Figure  # over one server
    packets: int  # checked for order at the receiver's interface
    out_of_order: int
    shares: dict[str, float]  # of the packets that Suricatas judged


@dataclass(frozen=True)
class Elephant(Report):
    seconds: int
    download: bool
    rows: list[Row]

    def title(self) -> str:
        repeats = len(self.rows[0].gain.runs)
        way = "download" if self.download else "upload"
        return f"One iperf3 {way}: the median and range of {repeats} runs of {self.seconds} s"

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "servers": str(row.servers),
                "Mb/s": row.megabits_per_second.show(0),
                "gain": row.gain.show(2),
                "out of order": f"{row.out_of_order} of {row.packets:,}",
                "shares, %": show_shares(row.shares),
            }
            for row in self.rows
        ]


@dataclass
class Runs:
    """Streams through one lab."""

    lab: Lab
    rates: list[float] = field(default_factory=list)  # Mb/s
    packets: int = 0
    out_of_order: int = 0
    judged: Counter[str] = field(default_factory=Counter)

    def add(self, seconds: int, download: bool = False) -> None:
        options = ["--reverse"] if download else []
        tally = Tally(self.lab)
        with checking_order(self.lab.hosts[CLIENT if download else SERVER]) as order:
            rate = stream(
                self.lab.hosts[CLIENT],
                self.lab.hosts[SERVER],
                seconds,
                warm_up=WARM_UP_SECONDS,
                options=options,
            )
        self.rates.append(rate / 1e6)
        self.packets += order.packets
        self.out_of_order += order.out_of_order
        self.judged.update(tally.judged())

    def row(self, servers: int, baseline: "Runs") -> Row:
        rate = Figure.of(self.rates)
        gain = rate.over(Figure.of(baseline.rates))
        return Row(servers, rate, gain, self.packets, self.out_of_order, shares(+self.judged))


def keep_at_work(lab: Lab, count: int) -> None:
    for index, (name, server) in enumerate(lab.firewall.status()["servers"].items()):
        if server["draining"] != (index >= count):
            lab.firewall.call("drain" if index >= count else "undrain", server=name)


def measure(
    testbed: Testbed,
    servers: Sequence[int],
    *,
    seconds: int,
    repeats: int,
    download: bool = False,
) -> Elephant:
    """One lab, in which the servers that a run does without are drained. The runs take turns, so
    a busy spell slows each count alike."""
    with testbed.lab(max(servers)) as lab:
        sides = {count: Runs(lab) for count in sorted({1, *servers})}
        for repeat in range(1, repeats + 1):
            for count, runs in sides.items():
                testbed.progress(f"run {repeat} of {repeats}, servers: {count}")
                keep_at_work(lab, count)
                runs.add(seconds, download)
        rows = [runs.row(count, sides[1]) for count, runs in sides.items()]
        return Elephant(Circumstances.of(lab.network.settings), seconds, download, rows)
