"""What one server takes to start, and the memory that it then holds."""

import re
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.report import Report
from fanwall_bench.rounds import run_rounds
from fanwall_bench.testbed import Testbed
from fanwall_bench.transfer import megabits
from fanwall_lab.processes import descendants


@dataclass(frozen=True)
class Footprint(Report):
    start_seconds: Figure
    idle_megabytes: Figure
    used_megabytes: Figure  # after one download, which makes a server unpack what it needs

    def title(self) -> str:
        return "One server's start, and the memory of all its processes (PSS)"

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "seconds until traffic flows": self.start_seconds.show(1),
                "MB when idle": self.idle_megabytes.show(0),
                "MB after a download": self.used_megabytes.show(0),
            }
        ]


def resident_megabytes(pid: int) -> float:
    """The proportional set size of a process and its descendants, which counts no page twice."""
    rollups = (Path(f"/proc/{each}/smaps_rollup").read_text() for each in (pid, *descendants(pid)))
    return 1024 * sum(map(int, re.findall(r"^Pss:\s*(\d+)", "".join(rollups), re.MULTILINE))) / 1e6


def _trial(testbed: Testbed) -> tuple[Circumstances, tuple[float, float, float]]:
    start = time.monotonic()
    with testbed.lab(1) as lab:
        seconds = time.monotonic() - start
        [server] = lab.firewall.servers.values()
        idle = resident_megabytes(server.pid)
        megabits(lab.network, 1, "programs", download=True)
        used = resident_megabytes(server.pid)
        return Circumstances.of(lab.network.settings), (seconds, idle, used)


def measure(testbed: Testbed, *, repeats: int) -> Footprint:
    [runs] = run_rounds({"a server": partial(_trial, testbed)}, repeats, testbed.progress).values()
    columns = zip(*(figures for _, figures in runs), strict=True)
    return Footprint(runs[0][0], *map(Figure.of, columns))
