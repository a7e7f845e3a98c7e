"""Benchmarks of the controller and the commands."""

from fanwall_cli.commands.bench.options import (
    BenchSwitch,
    Json,
    Repeats,
    Sessions,
    bench,
    open_testbed,
)


@bench.command()
def opening(
    sessions: Sessions = 100_000,
    switch: BenchSwitch = "embedded",
    repeats: Repeats = 3,
    as_json: Json = False,
) -> None:
    """New sessions through the controller, against nftables: their delay, rate and memory."""
    from fanwall_bench.control.opening import measure

    with open_testbed(switch, None, 0) as testbed:
        report = measure(testbed.switch, sessions, repeats, testbed.progress)
    report.print(as_json)


@bench.command()
def listing(
    sessions: Sessions = 100_000,
    switch: BenchSwitch = "embedded",
    repeats: Repeats = 3,
    as_json: Json = False,
) -> None:
    """How long `fanwall sessions` takes, and what new sessions wait meanwhile."""
    from fanwall_bench.control.listing import measure

    with open_testbed(switch, None, 0) as testbed:
        report = measure(testbed.switch, sessions, repeats)
    report.print(as_json)


@bench.command()
def commands(repeats: Repeats = 3, as_json: Json = False) -> None:
    """Check, commit, block lists and replay, small and large, against nft and Suricata."""
    from fanwall_bench.control.commands import Sizes, measure

    with open_testbed("embedded", None, 0) as testbed:
        report = measure(Sizes(), repeats, testbed.progress)
    report.print(as_json)
