"""How long `fanwall sessions` takes on a large table, and how it delays new sessions."""

import statistics
import time
from dataclasses import dataclass
from functools import partial

from fanwall.errors import FanwallError
from fanwall_bench.control.site import Run, Site, site
from fanwall_bench.figures import Figure, Machine
from fanwall_bench.report import Report
from fanwall_bench.rounds import Progress, run_rounds
from fanwall_lab.switches import SwitchKind

_QUIET_SECONDS = 0.5
_IDLE, _COMMANDS = "nothing", ("sessions", "sessions --json")


@dataclass(frozen=True)
class Row:
    command: str
    seconds: Figure | None  # from start to exit
    median_opening_ms: Figure  # a first packet's delay through the firewall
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


def _idle(running: Site) -> Run:
    end = time.monotonic() + _QUIET_SECONDS
    return Run(0, "", running.probe_until(lambda: time.monotonic() > end))


def _list(running: Site, command: str, sessions: int) -> Run:
    run = running.run(*command.split())
    if run.output.count("outbound") < sessions:
        raise FanwallError("the listing is not whole")
    return run


def _row(command: str, runs: list[Run]) -> Row:
    seconds = None if command == _IDLE else Figure.of([run.seconds for run in runs])
    medians = Figure.of([statistics.median(run.delays_ms) for run in runs])
    return Row(command, seconds, medians, Figure.of([max(run.delays_ms) for run in runs]))


def measure(
    switch: SwitchKind, sessions: int, repeats: int, progress: Progress = lambda text: None
) -> Listing:
    with site(switch) as running:
        running.fill(sessions)
        running.wait_for_handshakes()
        trials = {_IDLE: partial(_idle, running)}
        trials |= {command: partial(_list, running, command, sessions) for command in _COMMANDS}
        rows = [_row(*each) for each in run_rounds(trials, repeats, progress).items()]
    return Listing(Machine(), switch, sessions, rows)
