"""Benchmarks of the embedded switch."""

from enum import StrEnum
from typing import Annotated

import typer

from fanwall_cli.commands.bench.options import Json, Repeats, Sessions, bench, open_testbed


class Part(StrEnum):
    SIZES = "sizes"
    DENIED = "denied"
    LARGE = "large"


@bench.command()
def pipeline(sessions: Sessions = 100_000, repeats: Repeats = 5, as_json: Json = False) -> None:
    """The firewall's program on one core of the embedded switch, fed from memory."""
    from fanwall_bench.forwarding.from_memory import measure

    with open_testbed("embedded", None, 0) as testbed:
        report = measure(sessions, repeats, testbed.progress)
    report.print(as_json)


@bench.command()
def express(
    part: Annotated[
        list[Part] | None, typer.Option(help="Run only this, and the plain 64-byte frames.")
    ] = None,
    sessions: Sessions = 100_000,
    seconds: Annotated[float, typer.Option(min=0.1, max=3600, help="Of each trial.")] = 0.3,
    repeats: Repeats = 3,
    as_json: Json = False,
) -> None:
    """The express path with NAT over veth, against nftables, and BMv2 if it is on PATH."""
    from fanwall_bench.forwarding.express import measure

    parts = part or list(Part)
    with open_testbed("embedded", None, 0) as testbed:
        report = measure(
            testbed.progress,
            seconds=seconds,
            repeats=repeats,
            every_size=Part.SIZES in parts,
            denied=Part.DENIED in parts,
            many_sessions=sessions if Part.LARGE in parts else 0,
        )
    report.print(as_json)
