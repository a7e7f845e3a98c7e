"""How long a download pauses when a server is killed or frozen."""

import signal
from dataclasses import dataclass
from functools import partial

from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.report import Report, Target
from fanwall_bench.rounds import run_rounds
from fanwall_bench.testbed import CLIENT, SERVER, Testbed
from fanwall_lab.lab import Lab
from fanwall_lab.streams import Tally
from fanwall_lab.waiting import wait_until
from fanwall_lab.web import Download, Page, download, once_past, start_origin

_AIM_MS = 1000
_SIZE = 40_000_000
_FAULT_AT = 10_000_000
_FAULTS = {  # which server gets which signal; signal 0 does nothing
    "none": ("home", 0),
    "helper killed": ("helper", signal.SIGKILL),
    "helper frozen": ("helper", signal.SIGSTOP),
    "home killed": ("home", signal.SIGKILL),
    "home frozen": ("home", signal.SIGSTOP),
}


@dataclass(frozen=True)
class Row:
    fault: str
    longest_pause_ms: Figure
    intact: int


@dataclass(frozen=True)
class Failover(Report):
    rows: list[Row]

    def title(self) -> str:
        return "The longest pause in a spread download, as curl sees it: median and range"

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "fault": row.fault,
                "pause, ms": row.longest_pause_ms.show(0),
                "intact": f"{row.intact} of {len(row.longest_pause_ms.runs)}",
            }
            for row in self.rows
        ]

    def targets(self) -> list[Target]:
        rows = [row for row in self.rows if row.fault.startswith("helper")]
        return [
            Target(
                "A download's longest pause when a helper dies",
                f"under {_AIM_MS:,} ms",
                "; ".join(f"{row.fault}: {row.longest_pause_ms.most:,.0f} ms" for row in rows),
                all(
                    row.longest_pause_ms.most < _AIM_MS
                    and row.intact == len(row.longest_pause_ms.runs)
                    for row in rows
                ),
            )
        ]


def _download_with_fault(lab: Lab, page: Page, role: str, signal_number: int) -> Download:
    firewall, tally = lab.firewall, Tally(lab)
    victims = []

    def inject_fault() -> None:
        home = wait_until(tally.home)
        victims.append(
            next(name for name in firewall.servers if (name == home) == (role == "home"))
        )
        firewall.servers[victims[0]].signal_all(signal_number)

    got = download(lab.hosts[CLIENT], page, progress=once_past(_FAULT_AT, inject_fault))
    if signal_number and victims:
        firewall.restart_server(victims[0])
    return got


def measure(testbed: Testbed, servers: int, *, repeats: int) -> Failover:
    with testbed.lab(servers, spread="always") as lab:
        start_origin(lab.hosts[SERVER])
        page = Page(lab.hosts[SERVER].address(), _SIZE)
        trials = {
            fault: partial(_download_with_fault, lab, page, *how) for fault, how in _FAULTS.items()
        }
        sha256, rows = page.sha256(), []
        for fault, runs in run_rounds(trials, repeats, testbed.progress).items():
            pauses = Figure.of([1000 * got.longest_pause for got in runs])
            rows.append(Row(fault, pauses, sum(got.sha256 == sha256 for got in runs)))
        return Failover(Circumstances.of(lab.network.settings), rows)
