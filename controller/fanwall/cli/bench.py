"""`fanwall bench`: measurements in labs of their own."""

from collections.abc import Iterator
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
Servers = Annotated[int, typer.Option(min=2)]
ServerCpu = Annotated[float, typer.Option(help="Cores for each server's Suricatas; 0 for no cap.")]
BenchSwitch = Annotated[
    Literal["embedded", "bmv2"],
    typer.Option(help="BMv2 is slower than a few capped servers.", case_sensitive=False),
]
Seconds = Annotated[int, typer.Option(min=1, max=3600, help="Of each run, after a warm-up.")]
Repeats = Annotated[int, typer.Option(min=1, max=100)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]


@contextmanager
def _testbed(
    switch: str, signatures: Path | None, server_cpu: float, mtu: int = 1500, round_trip: float = 0
) -> Iterator["Testbed"]:
    from rich.console import Console
    from rich.text import Text

    from fanwall_bench.testbed import Testbed
    from fanwall_lab.firewall import LAB_RULES
    from fanwall_lab.interrupts import unwind_on_signals
    from fanwall_lab.switches import choose_switch

    unwind_on_signals()
    with Console(stderr=True).status("starting", refresh_per_second=2) as status:
        yield Testbed(
            switch=choose_switch(switch),
            signatures=signatures or LAB_RULES,
            server_cpu=server_cpu or None,
            mtu=mtu,
            round_trip=round_trip / 1000,
            progress=lambda text: status.update(Text(text)),
        )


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

    with _testbed(switch, signatures, server_cpu, mtu, round_trip) as testbed:
        result = measure(
            testbed, servers or [4], seconds=seconds, repeats=repeats, download=download
        )
    result.print(as_json)


@bench.command()
def latency(
    servers: Servers = 4,
    server_cpu: ServerCpu = 0.05,
    signatures: Signatures = None,
    switch: BenchSwitch = "embedded",
    seconds: Seconds = 10,
    repeats: Repeats = 3,
    as_json: Json = False,
) -> None:
    """Short HTTP requests beside a saturating stream, against one plain inline Suricata."""
    from fanwall_bench.latency import measure

    with _testbed(switch, signatures, server_cpu) as testbed:
        result = measure(testbed, servers, seconds=seconds, repeats=repeats)
    result.print(as_json)


@bench.command()
def slow_server(
    servers: Servers = 4,
    server_cpu: ServerCpu = 0.05,
    signatures: Signatures = None,
    switch: BenchSwitch = "embedded",
    seconds: Seconds = 5,
    as_json: Json = False,
) -> None:
    """One stream while each server in turn runs at a tenth of its speed."""
    from fanwall_bench.slow_server import measure

    with _testbed(switch, signatures, server_cpu) as testbed:
        result = measure(testbed, servers, seconds=seconds)
    result.print(as_json)


@bench.command()
def failover(
    servers: Servers = 4,
    server_cpu: ServerCpu = 0.05,
    signatures: Signatures = None,
    switch: BenchSwitch = "embedded",
    repeats: Repeats = 3,
    as_json: Json = False,
) -> None:
    """How long a download pauses when its home or a helper is killed or frozen."""
    from fanwall_bench.failover import measure

    with _testbed(switch, signatures, server_cpu) as testbed:
        result = measure(testbed, servers, repeats=repeats)
    result.print(as_json)
