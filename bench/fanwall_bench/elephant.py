"""One TCP stream on several servers, beside the same stream through plain Suricata."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.payloads import CLEAR, TLS
from fanwall_bench.peers import AF_PACKET, inline_suricata
from fanwall_bench.report import Report, Target, counted, show_shares
from fanwall_bench.rounds import measure_rounds
from fanwall_bench.runs import Runs
from fanwall_bench.testbed import Testbed
from fanwall_bench.transfer import SPREADING_SECONDS, megabits
from fanwall_lab.lab import drain_all_but
from fanwall_lab.streams import shares

_LINK_SHARE = 1.5  # the target for the busiest server link, in even shares of the stream
_LONG_PATH = 9000, 50  # the MTU and the round trip in ms that have a target of their own


@dataclass(frozen=True)
class Row:
    payload: str
    servers: int
    megabits_per_second: Figure
    plain_megabits_per_second: Figure
    gain: Figure  # over plain Suricata
    link_share: Figure  # the bytes on the busiest server link, over those of the stream
    packets: int  # checked for order at the receiver's interface
    out_of_order: int
    shares: dict[str, float]  # each server's share of the packets inspected or held


def _span(values: Sequence[float], form: str) -> str:
    least, most = (form.format(value) for value in (min(values), max(values)))
    return least if least == most else f"{least} to {most}"


@dataclass(frozen=True)
class Elephant(Report):
    circumstances: Circumstances
    seconds: int
    download: bool
    plain_megabits_per_second: Figure  # with the first payload
    rows: list[Row]

    def title(self) -> str:
        way = "download" if self.download else "upload"
        return f"One {way} in Mb/s, in {self._runs()}, against {AF_PACKET}"

    def _runs(self) -> str:
        return f"{counted(len(self.rows[0].gain.runs), 'run')} of {self.seconds} s"

    def headline(self) -> str:
        def gains(servers: int) -> str:
            rows = (row for row in self.rows if row.servers == servers)
            listed = ", ".join(f"{row.gain.median:.1f}x for {row.payload}" for row in rows)
            return f"on {counted(servers, 'server')}, **{listed}**"

        counts = sorted({1, max(row.servers for row in self.rows)})
        return (
            f"One stream's rate over plain Suricata's is, {'; and '.join(map(gains, counts))}. "
            f"Of {sum(row.packets for row in self.rows):,} packets, "
            f"{sum(row.out_of_order for row in self.rows):,} arrived out of order. "
            f"Each figure is the median of {self._runs()}, with every whole server, and plain "
            f"Suricata, {self.circumstances.cap()}."
        )

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "payload": row.payload,
                "servers": str(row.servers),
                "fanwall": row.megabits_per_second.show(0),
                "plain Suricata": row.plain_megabits_per_second.show(0),
                "gain": row.gain.show(2),
                "busiest link": f"{row.link_share.median:.0%}",
                "out of order": f"{row.out_of_order} of {row.packets:,}",
                "shares, %": show_shares(row.shares),
            }
            for row in self.rows
        ]

    def targets(self) -> list[Target]:
        """A target is met only if every payload that it covers meets it."""
        path = self.circumstances.mtu, round(self.circumstances.added_round_trip_ms)
        if path == _LONG_PATH:
            work = "MTU 9000 and a 50 ms round trip, 4 servers against 2"
            return list(self._gain(work, 1.7, CLEAR, 4, against=2))
        others = [payload for payload in CLEAR if payload != "noise"]
        return [
            *self._gain("One stream of noise, 1 server against plain Suricata", 2, ["noise"], 1),
            *self._gain("Other clear streams, 1 server against plain Suricata", 1.2, others, 1),
            *self._gain("Noise, 10 servers against plain Suricata", 16, ["noise"], 10),
            *self._gain("Source code, 10 servers against plain Suricata", 10, ["source"], 10),
            *self._gain("One clear stream, 8 servers against plain Suricata", 3, CLEAR, 8),
            *self._gain("One clear stream, 8 servers against 2", 3.4, CLEAR, 8, against=2),
            *self._gain("One TLS stream, 8 servers against 1", 6.4, [TLS], 8, against=1),
            *self._link_target(),
        ]

    def _gain(
        self, work: str, aim: float, payloads: Collection[str], servers: int, against: int = 0
    ) -> Iterator[Target]:
        """Yields nothing if the runs that the target needs were not made."""
        baselines = {
            row.payload: row.megabits_per_second if against else row.plain_megabits_per_second
            for row in self.rows
            if row.servers == (against or servers) and row.payload in payloads
        }
        gains = {
            row.payload: row.megabits_per_second.over(baselines[row.payload]).median
            for row in self.rows
            if row.servers == servers and row.payload in baselines
        }
        if gains:
            measured = ", ".join(
                f"{gain:.2f}x" + (f" for {payload}" if len(payloads) > 1 else "")
                for payload, gain in gains.items()
            )
            work = f"{work}, {self.circumstances.cap()}"
            yield Target(work, f"{aim:g}x", measured, min(gains.values()) >= aim)

    def _link_target(self) -> Iterator[Target]:
        if loads := [row.link_share.median * row.servers for row in self.rows if row.servers > 1]:
            yield Target(
                "The busiest server link's share of the stream, on N servers",
                f"{_LINK_SHARE}/N",
                _span(loads, "{:.2f}/N"),
                max(loads) <= _LINK_SHARE,
            )


def _row(runs: Runs, servers: int, plain: Figure) -> Row:
    rate = Figure.of(runs.rates)
    return Row(
        runs.payload,
        servers,
        rate,
        plain,
        rate.over(plain),
        Figure.of(runs.link_shares),
        runs.packets,
        runs.out_of_order,
        shares(+runs.handled),
    )


def measure(
    testbed: Testbed,
    servers: Sequence[int],
    payloads: Sequence[str],
    *,
    seconds: int,
    repeats: int,
    download: bool = False,
    alone: Sequence[str] = (),
) -> Elephant:
    """All runs share one lab. A run with fewer servers drains the others.

    The payloads in `alone` run on one server only.
    """
    every_count = sorted({1, *servers}, reverse=True)
    plan = dict.fromkeys(payloads, every_count) | {
        payload: [1] for payload in alone if payload not in payloads
    }
    with inline_suricata(testbed) as peer, testbed.lab(every_count[0]) as lab:
        plain = peer.ready()

        def run(runs: Runs, count: int) -> float:
            drain_all_but(lab, count)
            return runs.add(seconds, SPREADING_SECONDS if count > 1 else 0)

        testbed.progress("warming up")
        for network in (plain, lab.network):
            megabits(network, 1, download=download)
        rows = []
        for payload, counts in plan.items():
            runs = {count: Runs(lab, payload, download) for count in counts}
            # The slowest labs run last, so that their backlog clears during the peer's next run.
            sides: dict[str, Callable[[], float]] = {
                f"{payload}, {AF_PACKET}": partial(megabits, plain, seconds, payload, download),
                **{f"{payload}, servers: {n}": partial(run, runs[n], n) for n in counts},
            }
            plain_rate, *_ = measure_rounds(sides, repeats, testbed.progress).values()
            rows += [_row(runs[n], n, plain_rate) for n in counts[::-1]]
        circumstances = Circumstances.of(lab.network.settings)
        return Elephant(circumstances, seconds, download, rows[0].plain_megabits_per_second, rows)
