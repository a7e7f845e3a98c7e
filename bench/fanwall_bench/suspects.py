"""One download with a suspect in every stripe, spread and pinned.

This is the worst case for the hand-over, because every suspect goes to the home, which then has to
take a turn of its own between the helpers' runs.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.payloads import MARK, MARKED
from fanwall_bench.report import Report, Target
from fanwall_bench.rounds import measure_rounds
from fanwall_bench.runs import Runs
from fanwall_bench.simulate.hardware import STRIPE_PACKETS
from fanwall_bench.testbed import Testbed, set_spread

_RULE = (
    f'alert tcp any any -> any any (msg:"marked"; flow:established; content:"{MARK}"; '
    "sid:3900000000;)\n"
)


@dataclass(frozen=True)
class Row:
    spread: str
    megabits_per_second: Figure
    gain: Figure  # over the pinned download
    suspects_per_stripe: float | None  # None if nothing spread
    offloaded: float  # the share of the packets that a server other than the home held and sent
    packets: int
    out_of_order: int


@dataclass(frozen=True)
class Suspects(Report):
    servers: int
    rows: list[Row]  # spread, and then pinned

    def title(self) -> str:
        return f"One download on {self.servers} servers, with a rule's match in every stripe"

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "--spread": row.spread,
                "Mb/s": row.megabits_per_second.show(0),
                "against pinned": row.gain.show(2),
                "suspects a stripe": f"{n:.1f}" if (n := row.suspects_per_stripe) else "",
                "held elsewhere": f"{row.offloaded:.0%}",
                "out of order": f"{row.out_of_order} of {row.packets:,}",
            }
            for row in self.rows
        ]

    def targets(self) -> list[Target]:
        work = f"A download with a suspect in every stripe, on {self.servers} servers"
        return [Target.at_least(work, 1, self.rows[0].gain.median, "x pinned")]


def _row(spread: str, runs: Runs, pinned: Figure) -> Row:
    rate, totals = Figure.of(runs.rates), runs.totals
    return Row(
        spread,
        rate,
        rate.over(pinned),
        totals["suspect"] * STRIPE_PACKETS / totals["carried"] if totals["carried"] else None,
        totals["offloaded"] / max(totals["released"], 1),
        runs.packets,
        runs.out_of_order,
    )


def _with_rule(signatures: Path, directory: Path) -> Path:
    """A copy of the rules in `directory`, with the rule that matches the payload's marks."""
    copy = directory / signatures.absolute().name
    try:
        if signatures.is_dir():
            shutil.copytree(signatures, copy)
            (copy / "fanwall-bench.rules").write_text(_RULE)
        else:
            copy.write_bytes(signatures.read_bytes() + b"\n" + _RULE.encode())
    except OSError as error:
        raise FanwallError(f"cannot copy {signatures}: {error.strerror or error}") from None
    return copy


@contextmanager
def with_marking_rule(testbed: Testbed) -> Iterator[Testbed]:
    with tempfile.TemporaryDirectory(prefix="fanwall-") as directory:
        yield replace(testbed, signatures=_with_rule(testbed.signatures, Path(directory)))


def compare(marking: Testbed, servers: int, *, seconds: int, repeats: int) -> Suspects:
    with marking.lab(servers, "always") as lab:
        runs = {spread: Runs(lab, MARKED, download=True) for spread in ("always", "never")}

        def run(spread: str) -> float:
            set_spread(lab, spread)
            return runs[spread].add(seconds)

        sides = {spread: partial(run, spread) for spread in runs}
        pinned = measure_rounds(sides, repeats, marking.progress)["never"]
        rows = [_row(spread, each, pinned) for spread, each in runs.items()]
        return Suspects(Circumstances.of(lab.network.settings), servers, rows)


def measure(testbed: Testbed, servers: int, *, seconds: int, repeats: int) -> Suspects:
    with with_marking_rule(testbed) as marking:
        return compare(marking, servers, seconds=seconds, repeats=repeats)
