"""Repeated measurements, and the circumstances that every result states."""

import os
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from fanwall.system import run
from fanwall_lab.topology import LabSettings


@dataclass(frozen=True)
class Figure:
    """One quantity, measured once in each round."""

    median: float
    least: float
    most: float
    runs: tuple[float, ...]

    @classmethod
    def of(cls, runs: Sequence[float]) -> Self:
        return cls(statistics.median(runs), min(runs), max(runs), tuple(runs))

    @staticmethod
    def best(figures: Iterable["Figure"]) -> "Figure":
        return max(figures, key=lambda figure: figure.median)

    def over(self, baseline: "Figure") -> "Figure":
        """The ratio of each run to the baseline's run in the same round."""
        return Figure.of([a / b for a, b in zip(self.runs, baseline.runs, strict=True)])

    def show(self, digits: int) -> str:
        median, least, most = (f"{n:,.{digits}f}" for n in (self.median, self.least, self.most))
        return f"{median} ({least} to {most})" if len(self.runs) > 1 else median


def _processor() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else platform.machine()


@dataclass(frozen=True, kw_only=True)
class Machine:
    processor: str = field(default_factory=_processor)
    cores: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    kernel: str = field(default_factory=platform.release)

    def hardware(self) -> str:
        return f"{self.cores} cores of {self.processor}, Linux {self.kernel}"

    def lines(self) -> list[str]:
        return [f"On {self.hardware()}."]


@dataclass(frozen=True, kw_only=True)
class Circumstances(Machine):
    """The machine, and the settings of a lab that runs Suricata."""

    switch: str
    signatures: str
    server_cpu: float | None  # cores for everything on a server
    mtu: int
    added_round_trip_ms: float
    congestion_control: str
    suricata: str

    @classmethod
    def of(cls, settings: LabSettings) -> Self:
        return cls(
            switch=settings.switch,
            signatures=str(settings.signatures),
            server_cpu=settings.server_cpu,
            mtu=settings.policy.mtu,
            added_round_trip_ms=2000 * sum(settings.delays.values()),
            congestion_control=settings.congestion_control or "default TCP",
            suricata=run("suricata", "-V", timeout=120).partition("version ")[2].split()[0],
        )

    def cap(self) -> str:
        return f"capped at {self.server_cpu * 100:g}% of a core" if self.server_cpu else "uncapped"

    def lines(self) -> list[str]:
        return [
            f"Each server is {self.cap()}, and runs {Path(self.signatures).name}.",
            f"Switch: {self.switch}. MTU {self.mtu}, {self.added_round_trip_ms:g} ms added to the "
            f"round trip, {self.congestion_control}.",
            f"Suricata {self.suricata} on {self.hardware()}.",
        ]
