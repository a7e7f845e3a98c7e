"""Benchmarks of the embedded switch."""

from fanwall.cli.bench.options import (
    Json,
    Repeats,
    Seconds,
    Sessions,
    bench,
    open_testbed,
    print_rows,
)


@bench.command()
def pipeline(sessions: Sessions = 100_000, repeats: Repeats = 5, as_json: Json = False) -> None:
    """The firewall's program on one core of the embedded switch, fed from memory."""
    from fanwall_bench.forwarding.from_memory import HEADINGS, measure

    with open_testbed("embedded", None, 0) as testbed:
        results = measure(sessions, repeats, testbed.progress)
    print_rows(HEADINGS, results, as_json)


@bench.command()
def express(
    sessions: Sessions = 100_000, seconds: Seconds = 1, repeats: Repeats = 3, as_json: Json = False
) -> None:
    """The express path with NAT over veth, against nftables, and BMv2 if it is on PATH."""
    from fanwall_bench.forwarding.express import HEADINGS, measure

    with open_testbed("embedded", None, 0) as testbed:
        results = measure(sessions, seconds, repeats, testbed.progress)
    print_rows(HEADINGS, results, as_json)
