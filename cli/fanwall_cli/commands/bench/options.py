"""What the benchmarks' commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from fanwall_bench.testbed import Testbed

bench = typer.Typer(help="Measure, with the baseline in the same run.", no_args_is_help=True)

Signatures = Annotated[
    Path | None, typer.Option(help="Suricata rules. By default, the few of the demo.")
]
Servers = Annotated[int, typer.Option(min=2)]
ServerCpu = Annotated[float, typer.Option(help="Cores for all of a server; 0 for no cap.")]
BenchSwitch = Annotated[
    Literal["embedded", "bmv2"],
    typer.Option(help="BMv2 is slower than a few capped servers.", case_sensitive=False),
]
Tcp = Annotated[str, typer.Option(help="The hosts' congestion control, such as bbr.")]
Seconds = Annotated[int, typer.Option(min=1, max=3600, help="Of each run, after a warm-up.")]
Repeats = Annotated[int, typer.Option(min=1, max=100)]
Sessions = Annotated[int, typer.Option(min=1, max=1_000_000)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]


@contextmanager
def open_testbed(
    switch: str,
    signatures: Path | None,
    server_cpu: float,
    tcp: str = "cubic",
    mtu: int = 1500,
    round_trip: float = 0,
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
            congestion_control=tcp,
            mtu=mtu,
            round_trip=round_trip / 1000,
            progress=lambda text: status.update(Text(text)),
        )
