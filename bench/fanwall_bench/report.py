"""A benchmark's result, as a table or as JSON."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from fanwall_bench.figures import Machine

_LEAST_WIDTH = 120  # a wrapped figure is harder to read than a long line


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def show_shares(shares: Mapping[str, float]) -> str:
    return " ".join(f"{share * 100:.0f}" for share in shares.values())


@dataclass(frozen=True)
class Target:
    """One of the project's performance goals, with the measured result."""

    work: str
    aim: str
    measured: str
    met: bool

    @staticmethod
    def at_least(work: str, aim: float, measured: float, unit: str) -> "Target":
        return Target(work, f"{aim:g}{unit}", f"{measured:.2f}{unit}", measured >= aim)


@dataclass(frozen=True)
class Report(ABC):
    circumstances: Machine

    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def table(self) -> list[dict[str, str]]:
        """The table's rows, each of which maps a column's heading to its cell."""

    def targets(self) -> list[Target]:
        return []

    def has_failed(self) -> bool:
        """Whether it found a fault. A missed aim of speed is none."""
        return False

    def headline(self) -> str:
        """The result in a sentence or two, for the README."""
        return ""

    def print(self, as_json: bool) -> None:
        rows = self.table()
        if as_json:
            shown = {"title": self.title(), "table": rows, "notes": self.circumstances.lines()}
            summary = {"targets": list(map(asdict, self.targets())), "headline": self.headline()}
            print(json.dumps(asdict(self) | shown | summary, indent=2))
            return
        table = Table(*rows[0], box=box.SIMPLE_HEAD, pad_edge=False)
        for row in rows:
            table.add_row(*row.values())
        console = Console(markup=False, highlight=False, emoji=False)
        console.print(self.title(), style="bold", soft_wrap=True)
        console.width = max(console.width, _LEAST_WIDTH)
        console.print(table)
        for target in self.targets():
            verdict = "met" if target.met else "MISSED"
            line = f"{target.work}: {target.measured}. Aim: {target.aim}, {verdict}."
            console.print(line, soft_wrap=True)
        console.print("\n".join(self.circumstances.lines()), soft_wrap=True)
