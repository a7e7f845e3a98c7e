"""The CPU time that processes take, as the kernel counts it."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

_TICK_MICROSECONDS = 1e6 / os.sysconf("SC_CLK_TCK")


class Microseconds(NamedTuple):
    user: float
    total: float  # user and kernel time


class Stopwatch:
    def __init__(self, pids: Sequence[int]) -> None:
        self._pids = pids
        self._start = Microseconds(0, 0)
        self._start = self.read()

    def read(self) -> Microseconds:
        """The CPU time that the processes have used since this stopwatch was made."""
        stats = [Path(f"/proc/{pid}/stat").read_text() for pid in self._pids]
        user, kernel = (
            _TICK_MICROSECONDS * sum(int(stat.rpartition(")")[2].split()[field]) for stat in stats)
            for field in (11, 12)
        )
        return Microseconds(user - self._start.user, user + kernel - self._start.total)


def run_seconds(pids: Sequence[int]) -> float:
    """The user and kernel time of all the processes' threads. It is exact, where a Stopwatch
    counts only whole clock ticks."""
    return _seconds(file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))


def group_seconds(group: Path) -> float:
    """The same for the threads in a cgroup, of either version."""
    listing = next(file for file in (group / "cgroup.threads", group / "tasks") if file.exists())
    return _seconds(Path(f"/proc/{thread}/schedstat") for thread in listing.read_text().split())


def _seconds(schedstats: Iterable[Path]) -> float:
    return sum(int(file.read_text().split()[0]) for file in schedstats) / 1e9
