"""How long `fanwall sessions` takes on a large table, and what new sessions wait meanwhile."""

import statistics
import time
from dataclasses import dataclass

from fanwall.errors import FanwallError
from fanwall_bench.control.site import Site, site
from fanwall_bench.figures import Figure, Machine
from fanwall_bench.report import Report
from fanwall_lab.switches import SwitchKind

_QUIET_SECONDS = 0.5


@dataclass(frozen=True)
class Row:
    command: str
    seconds: Figure | None  # from start to exit
    median_opening_ms: Figure  # a first packet's way through the firewall
    worst_opening_ms: Figure


@dataclass(frozen=True)
class Listing(Report):
    switch: str
    sessions: int
    rows: list[Row]

    def title(self) -> str:
        return f"Listing {self.sessions:,} sessions on the {self.switch} switch"

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "While running": row.command,
                "Seconds": row.seconds.show(2) if row.seconds else "",
                "A first packet's median delay, ms": row.median_opening_ms.show(1),
                "Worst": row.worst_opening_ms.show(0),
            }
            for row in self.rows
        ]


def _quietly(running: Site) -> list[float]:
    end = time.monotonic() + _QUIET_SECONDS
    return running.probe_until(lambda: time.monotonic() > end)


def _row(command: str, seconds: list[float], delays: list[list[float]]) -> Row:
    medians, worst = map(statistics.median, delays), map(max, delays)
    took = Figure.of(seconds) if seconds else None
    return Row(command, took, Figure.of([*medians]), Figure.of([*worst]))


def measure(switch: SwitchKind, sessions: int, repeats: int) -> Listing:
    with site(switch) as running:
        running.fill(sessions)
        running.wait_for_handshakes()
        rows = [_row("nothing", [], [_quietly(running) for _ in range(repeats)])]
        for words in (("sessions",), ("sessions", "--json")):
            runs = [running.run(*words) for _ in range(repeats)]
            if any(run.output.count("outbound") < sessions for run in runs):
                raise FanwallError("the listing is not whole")
            seconds, delays = [run.seconds for run in runs], [run.delays_ms for run in runs]
            rows.append(_row(" ".join(words), seconds, delays))
    return Listing(Machine(), switch, sessions, rows)
