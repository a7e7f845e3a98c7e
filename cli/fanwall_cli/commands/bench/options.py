"""The options that benchmarks share, and the decorator that makes a command of a benchmark."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from fanwall_bench.report import Report

bench = typer.Typer(help="Measure, with the baseline in the same run.", no_args_is_help=True)

Servers = Annotated[int, typer.Option(min=2)]
Seconds = Annotated[int, typer.Option(min=1, max=3600, help="Of each run, after a warm-up.")]
Repeats = Annotated[int, typer.Option(min=1, max=100)]
Sessions = Annotated[int, typer.Option(min=1, max=1_000_000)]

_Benchmark = Callable[..., "Report"]
_COMMON_OPTIONS = {
    "server_cpu": Annotated[float, typer.Option(help="Cores for all of a server; 0 for no cap.")],
    "signatures": Annotated[
        Path | None, typer.Option(help="Suricata rules. By default, the few of the demo.")
    ],
    "switch": Annotated[
        Literal["embedded", "bmv2"],
        typer.Option(help="BMv2 is slower than a few capped servers.", case_sensitive=False),
    ],
    "tcp": Annotated[str, typer.Option(help="The hosts' congestion control, such as bbr.")],
    "mtu": Annotated[int, typer.Option(min=1280, max=9000)],
    "round_trip": Annotated[float, typer.Option(min=0, metavar="MS", help="Delay to add.")],
    "as_json": Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")],
}


def benchmark(**defaults: object) -> Callable[[_Benchmark], None]:
    """Makes a command of a function that takes a Testbed and its own options, and returns a Report.

    The command also gets --json, and those of the common options that `defaults` names.
    """

    def register(measure: _Benchmark) -> None:
        def command(**options: Any) -> None:
            _run(measure, **options)

        _testbed, *own = signature(measure).parameters.values()
        common = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=value, annotation=_COMMON_OPTIONS[name])
            for name, value in (defaults | {"as_json": False}).items()
        ]
        command.__signature__ = Signature([*own, *common])  # type: ignore[attr-defined]
        bench.command(measure.__name__.replace("_", "-"), help=measure.__doc__)(command)

    return register


def _run(
    measure: _Benchmark,
    *,
    as_json: bool,
    server_cpu: float = 0,
    signatures: Path | None = None,
    switch: str = "embedded",
    tcp: str = "cubic",
    mtu: int = 1500,
    round_trip: float = 0,
    **own: object,
) -> None:
    from rich.console import Console
    from rich.text import Text

    from fanwall_bench.testbed import Testbed
    from fanwall_lab.firewall import LAB_RULES
    from fanwall_lab.interrupts import unwind_on_signals
    from fanwall_lab.switches import choose_switch

    unwind_on_signals()
    with Console(stderr=True).status("starting", refresh_per_second=2) as status:
        testbed = Testbed(
            switch=choose_switch(switch),
            signatures=signatures or LAB_RULES,
            server_cpu=server_cpu or None,
            congestion_control=tcp,
            mtu=mtu,
            round_trip=round_trip / 1000,
            progress=lambda text: status.update(Text(text)),
        )
        report = measure(testbed, **own)
    report.print(as_json)
    if report.has_failed():
        raise typer.Exit(1)
