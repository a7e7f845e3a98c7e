"""The demo's terminal output."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.padding import Padding
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from fanwall.errors import FanwallError
from fanwall_lab.streams import shares

_BAR_WIDTH = 40


class Screen:
    def __init__(self) -> None:
        self.console = Console(markup=False, highlight=False, soft_wrap=True)
        self._steps = 0

    def step(self, title: str) -> None:
        self._steps += 1
        self.console.print(f"\n{self._steps}. {title}", style="bold")

    def say(self, text: str) -> None:
        self.console.print(f"   {text}")

    def command(self, host: str, text: str) -> None:
        self.console.print(f"   {host}$ {text}", style="cyan")

    def expect(self, holds: object, claim: str) -> None:
        if not holds:
            self.console.print(Text.assemble("   ", ("FAILED", "bold red"), " ", claim))
            raise FanwallError(f"the demo failed at step {self._steps}; not so: {claim}")
        self.console.print(Text.assemble("   ", ("ok", "bold green"), " ", claim))

    @contextmanager
    def waiting(self, text: str) -> Iterator[Callable[[str], None]]:
        with self.console.status(Text(f" {text}")) as status:
            yield lambda text: status.update(Text(f" {text}"))

    @contextmanager
    def transfer(self, size: int) -> Iterator[Callable[[int], None]]:
        columns = TextColumn("  "), BarColumn(_BAR_WIDTH), DownloadColumn(), TransferSpeedColumn()
        with Progress(*columns, console=self.console) as progress:
            task = progress.add_task("", total=size)
            yield lambda done: progress.update(task, completed=done)

    @contextmanager
    def workload(self, judged: Callable[[], Mapping[str, int]]) -> Iterator[None]:
        """Shows a live bar chart of each server's share of the packets."""

        def table() -> Padding:
            counts = judged()
            grid = Table.grid(padding=(0, 2))
            for name, share in shares(counts).items():
                bar = ProgressBar(
                    1, share, _BAR_WIDTH, complete_style="blue", finished_style="blue"
                )
                grid.add_row(name, bar, f"{share:4.0%}", f"{counts[name]:>9,} packets")
            return Padding(grid, (0, 0, 0, 3), expand=False)

        with Live(console=self.console, get_renderable=table, refresh_per_second=3):
            yield
        if not self.console.is_terminal:
            self.console.line()
