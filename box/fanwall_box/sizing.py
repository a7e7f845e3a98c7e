"""How many local servers a machine can run."""

import os
from contextlib import suppress
from pathlib import Path

from fanwall_inspect.suricata.site_settings import machine_memory

_SHARED_CORES = 2  # the switch's and the controller's
_SERVER_CORES = 2  # its agent's and its Suricata's
_SHARED_BYTES = 2 << 30  # the system, and a million sessions in the switch and the controller
_SERVER_BYTES = 2 << 30  # 0.7 GB for Emerging Threats Open, twice that in a reload, and its flows


def machine_cores() -> float:
    """The cores that this process may run on, or the lowest quota of its control groups."""
    limits: list[float] = [len(os.sched_getaffinity(0))]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, place = line.split(":", 2)
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (Path(place), *Path(place).parents):
            with suppress(OSError, ValueError):
                files = (Path(f"/sys/fs/cgroup/{controllers}{group}/{name}") for name in names)
                quota, period = (int(word) for file in files for word in file.read_text().split())
                if quota > 0:
                    limits.append(quota / period)
    return min(limits)


def servers_that_fit(cores: float, memory: int) -> int:
    """At least one, since the parts can share cores."""
    by_cores = int(cores - _SHARED_CORES) // _SERVER_CORES
    return max(min(by_cores, (memory - _SHARED_BYTES) // _SERVER_BYTES), 1)


def default_servers() -> int:
    return servers_that_fit(machine_cores(), machine_memory())
