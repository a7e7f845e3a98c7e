"""`fanwall bench`: measurements in labs of their own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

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
Tcp = Annotated[str, typer.Option(help="The hosts' congestion control, such as bbr.")]
Seconds = Annotated[int, typer.Option(min=1, max=3600, help="Of each run, after a warm-up.")]
Repeats = Annotated[int, typer.Option(min=1, max=100)]
Sessions = Annotated[int, typer.Option(min=1, max=1_000_000)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]


@contextmanager
def _testbed(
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


def _print_rows(headings: Sequence[str], results: Sequence[Any], as_json: bool) -> None:
    """`results` are dataclasses that have a row()."""
    from dataclasses import asdict

    from fanwall.observing.text import print_json, print_lines, table

    if as_json:
        print_json(list(map(asdict, results)))
    else:
        print_lines(table(headings, (result.row() for result in results)))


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
    tcp: Tcp = "cubic",
    as_json: Json = False,
) -> None:
    """One iperf3 stream on one capped server, and on several."""
    from fanwall_bench.elephant import measure

    with _testbed(switch, signatures, server_cpu, tcp, mtu, round_trip) as testbed:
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
    tcp: Tcp = "cubic",
    as_json: Json = False,
) -> None:
    """Short HTTP requests beside a saturating stream, against one plain inline Suricata."""
    from fanwall_bench.latency import measure

    with _testbed(switch, signatures, server_cpu, tcp) as testbed:
        result = measure(testbed, servers, seconds=seconds, repeats=repeats)
    result.print(as_json)


@bench.command()
def slow_server(
    servers: Servers = 4,
    server_cpu: ServerCpu = 0.05,
    signatures: Signatures = None,
    switch: BenchSwitch = "embedded",
    seconds: Seconds = 5,
    tcp: Tcp = "cubic",
    as_json: Json = False,
) -> None:
    """One stream while each server in turn runs at a tenth of its speed."""
    from fanwall_bench.slow_server import measure

    with _testbed(switch, signatures, server_cpu, tcp) as testbed:
        result = measure(testbed, servers, seconds=seconds)
    result.print(as_json)


@bench.command()
def agent(
    servers: Servers = 4,
    server_cpu: ServerCpu = 0,
    signatures: Signatures = None,
    seconds: Seconds = 5,
    repeats: Repeats = 3,
    as_json: Json = False,
) -> None:
    """What a spread packet costs its home's agent, beside what it costs a Suricata."""
    from fanwall_bench.agent_cost import measure

    with _testbed("embedded", signatures, server_cpu) as testbed:
        result = measure(testbed, servers, seconds=seconds, repeats=repeats)
    result.print(as_json)


@bench.command()
def failover(
    servers: Servers = 4,
    server_cpu: ServerCpu = 0.05,
    signatures: Signatures = None,
    switch: BenchSwitch = "embedded",
    repeats: Repeats = 3,
    tcp: Tcp = "cubic",
    as_json: Json = False,
) -> None:
    """How long a download pauses when its home or a helper is killed or frozen."""
    from fanwall_bench.failover import measure

    with _testbed(switch, signatures, server_cpu, tcp) as testbed:
        result = measure(testbed, servers, repeats=repeats)
    result.print(as_json)


@bench.command()
def listing(
    sessions: Annotated[int, typer.Option(min=1, max=500_000)] = 100_000,
    switch: BenchSwitch = "embedded",
    repeats: Repeats = 5,
    as_json: Json = False,
) -> None:
    """How long `fanwall sessions` takes, and what new sessions wait meanwhile."""
    from fanwall_bench.listing import HEADINGS, measure

    with _testbed(switch, None, 0) as testbed:
        results = measure(testbed.switch, sessions, repeats)
    _print_rows(HEADINGS, results, as_json)


@bench.command()
def pipeline(sessions: Sessions = 100_000, repeats: Repeats = 5, as_json: Json = False) -> None:
    """The firewall's program on one core of the embedded switch, fed from memory."""
    from fanwall_bench.forwarding.from_memory import HEADINGS, measure

    with _testbed("embedded", None, 0) as testbed:
        results = measure(sessions, repeats, testbed.progress)
    _print_rows(HEADINGS, results, as_json)


@bench.command()
def express(
    sessions: Sessions = 100_000, seconds: Seconds = 1, repeats: Repeats = 3, as_json: Json = False
) -> None:
    """The express path with NAT over veth, against nftables, and BMv2 if it is on PATH."""
    from fanwall_bench.forwarding.express import HEADINGS, measure

    with _testbed("embedded", None, 0) as testbed:
        results = measure(sessions, seconds, repeats, testbed.progress)
    _print_rows(HEADINGS, results, as_json)


@bench.command()
def opening(
    sessions: Sessions = 100_000, switch: BenchSwitch = "embedded", as_json: Json = False
) -> None:
    """New sessions through the controller: their rate, delay and memory."""
    from fanwall_bench.forwarding.opening import HEADINGS, measure

    with _testbed(switch, None, 0) as testbed:
        results = measure(testbed.switch, sessions, testbed.progress)
    _print_rows(HEADINGS, results, as_json)
