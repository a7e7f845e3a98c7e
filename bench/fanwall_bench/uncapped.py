"""One TCP stream with no caps: fanwall, its peers and the two hosts share this machine's cores."""

import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fanwall_bench.cpu import Stopwatch
from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.peers import AF_PACKET, NFQUEUE, inline_suricata, queued_suricata
from fanwall_bench.report import Report, Target
from fanwall_bench.rounds import measure_rounds
from fanwall_bench.testbed import Testbed, received_packets
from fanwall_bench.transfer import megabits
from fanwall_lab.lab import drain_all_but

_COSTLY_RULES = 50
_FIRST_SID = 3_900_000_000
_AIM = 1.3  # over Suricata on NFQUEUE, with the given rules


@dataclass(frozen=True)
class Row:
    through: str
    megabits_per_second: Figure
    ratio: Figure  # this rate over the faster peer's
    over_nfqueue: Figure


@dataclass(frozen=True)
class Comparison:
    rules: str
    suricata_microseconds: float  # plain Suricata's user CPU time for each packet
    rows: list[Row]  # fanwall with all its servers comes first


@dataclass(frozen=True)
class Uncapped(Report):
    plain: Comparison
    costly: Comparison | None

    def title(self) -> str:
        return "One upload of noise, with no caps"

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "rules": f"{each.rules} ({each.suricata_microseconds:.0f} µs a packet)",
                "through": row.through,
                "Mb/s": row.megabits_per_second.show(0),
                "against NFQUEUE": row.over_nfqueue.show(2),
                "against the faster peer": row.ratio.show(2),
            }
            for each in (self.plain, self.costly)
            if each
            for row in each.rows
        ]

    def targets(self) -> list[Target]:
        ours = self.plain.rows[0]
        work = f"One stream, uncapped, through {ours.through}"
        return [Target.at_least(work, _AIM, ours.over_nfqueue.median, "x NFQUEUE")]

    def headline(self) -> str:
        ours, cores = self.plain.rows[0], self.circumstances.cores
        return (
            f"Uncapped on the same {cores} cores, one stream of noise runs at "
            f"{ours.megabits_per_second.median:,.0f} Mb/s, which is {ours.ratio.median:.2f}x the "
            "faster of Suricata on NFQUEUE and on AF_PACKET."
        )


def _costly_rules() -> str:
    """Rules that never match, but make Suricata run a regular expression on most packets."""
    return "".join(
        f'alert tcp any any -> any any (msg:"costly"; flow:established; content:"|{n % 256:02x}|"; '
        f'pcre:"/\\x{n % 256:02x}[a-z]{{12}}{n}/"; sid:{_FIRST_SID + n};)\n'
        for n in range(_COSTLY_RULES)
    )


def _compare(
    testbed: Testbed, rules: str, servers: int, seconds: int, repeats: int
) -> tuple[Circumstances, Comparison]:
    with (
        queued_suricata(testbed, servers) as queued_peer,
        inline_suricata(testbed, servers) as inline_peer,
        testbed.lab(servers) as lab,
    ):
        queued, inline = queued_peer.ready(), inline_peer.ready()

        def run(count: int) -> float:
            drain_all_but(lab, count)
            return megabits(lab.network, seconds)

        sides = {
            f"fanwall, {servers} servers": partial(run, servers),
            "fanwall, 1 server": partial(run, 1),
            NFQUEUE: partial(megabits, queued, seconds),
            AF_PACKET: partial(megabits, inline, seconds),
        }
        stopwatch = Stopwatch([queued_peer.process.pid])
        rates = measure_rounds(sides, repeats, testbed.progress)
        cost = stopwatch.read().user / received_packets(queued)
        best = Figure.best([rates[NFQUEUE], rates[AF_PACKET]])
        rows = [
            Row(side, rate, rate.over(best), rate.over(rates[NFQUEUE]))
            for side, rate in rates.items()
        ]
        return Circumstances.of(lab.network.settings), Comparison(rules, cost, rows)


def measure(
    testbed: Testbed, servers: int, *, seconds: int, repeats: int, costly: bool
) -> Uncapped:
    circumstances, plain = _compare(testbed, "as given", servers, seconds, repeats)
    if not costly:
        return Uncapped(circumstances, plain, None)
    with tempfile.TemporaryDirectory(prefix="fanwall-") as directory:
        file = Path(directory, "costly.rules")
        file.write_text(_costly_rules())
        label = f"{_COSTLY_RULES} made to be costly"
        _, slower = _compare(replace(testbed, signatures=file), label, servers, seconds, repeats)
    return Uncapped(circumstances, plain, slower)
