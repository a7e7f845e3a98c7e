"""Benchmarks of the controller and the commands."""

from typing import Annotated

import typer

from fanwall.cli.bench.options import (
    BenchSwitch,
    Json,
    Repeats,
    Sessions,
    bench,
    open_testbed,
    print_rows,
)


@bench.command()
def opening(
    sessions: Sessions = 100_000, switch: BenchSwitch = "embedded", as_json: Json = False
) -> None:
    """New sessions through the controller: their rate, delay and memory."""
    from fanwall_bench.forwarding.opening import HEADINGS, measure

    with open_testbed(switch, None, 0) as testbed:
        results = measure(testbed.switch, sessions, testbed.progress)
    print_rows(HEADINGS, results, as_json)


@bench.command()
def listing(
    sessions: Annotated[int, typer.Option(min=1, max=500_000)] = 100_000,
    switch: BenchSwitch = "embedded",
    repeats: Repeats = 5,
    as_json: Json = False,
) -> None:
    """How long `fanwall sessions` takes, and what new sessions wait meanwhile."""
    from fanwall_bench.listing import HEADINGS, measure

    with open_testbed(switch, None, 0) as testbed:
        results = measure(testbed.switch, sessions, repeats)
    print_rows(HEADINGS, results, as_json)
