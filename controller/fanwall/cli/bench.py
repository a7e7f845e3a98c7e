"""`fanwall bench`: measurements in labs of their own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from fanwall_bench.testbed import Testbed

app = typer.Typer()
bench = typer.Typer(help="Measure, with the baseline in the same run.", no_args_is_help=True)
app.add_typer(bench, name="bench")

Signatures = Annotated[
    Path | None, typer.Option(help="Suricata rules. By default, the few of the demo.")
]
ServerCpu = Annotated[float, typer.Option(help="Cores for each server's Suricatas; 0 for no cap.")]
BenchSwitch = Annotated[
    Literal["embedded", "bmv2"],
    typer.Option(help="BMv2 is slower than a few capped servers.", case_sensitive=False),
]
Seconds = Annotated[int, typer.Option(min=1, max=3600, help="Of each run, after a warm-up.")]
Repeats = Annotated[int, typer.Option(min=1, max=100)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]


def _testbed(
    switch: str | None, signatures: Path | None, server_cpu: float, mtu: int = 1500, ms: float = 0
) -> "Testbed":
    from fanwall_bench.testbed import Testbed
    from fanwall_lab.firewall import LAB_RULES
    from fanwall_lab.switches import choose_switch

    return Testbed(
        switch=choose_switch(switch),
        signatures=signatures or LAB_RULES,
        server_cpu=server_cpu or None,
        mtu=mtu,
        round_trip=ms / 1000,
    )


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    from rich.console import Console
    from rich.text import Text

    from fanwall_lab.interrupts import unwind_on_signals

    unwind_on_signals()
    with Console(stderr=True).status("starting", refresh_per_second=2) as status:
        yield lambda text: status.update(Text(text))


@bench.command()
def elephant(
    servers: Annotated[
        list[int] | None, typer.Option(min=1, help="To compare with one. Repeatable; 4 by default.")
    ] = None,
    server_cpu: ServerCpu = 0.05,
    signatures: Signatures = None,
    switch: BenchSwitch = "embedded",
    seconds: Seconds = 5,
    repeats: Repeats = 3,
    download: Annotated[bool, typer.Option("--download", help="Send from outside in.")] = False,
    mtu: Annotated[int, typer.Option(min=1280, max=9000)] = 1500,
    round_trip: Annotated[float, typer.Option(min=0, metavar="MS", help="Delay to add.")] = 0,
    as_json: Json = False,
) -> None:
    """One iperf3 stream on one capped server, and on several."""
    from fanwall_bench.elephant import measure

    testbed = _testbed(switch, signatures, server_cpu, mtu, round_trip)
    with _progress() as progress:
        result = measure(
            testbed,
            servers or [4],
            seconds=seconds,
            repeats=repeats,
            download=download,
            progress=progress,
        )
    result.print(as_json)
