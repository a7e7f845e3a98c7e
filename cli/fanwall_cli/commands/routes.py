"""`fanwall routes`: the routes of a running firewall."""

import json
import sys
from collections import Counter
from itertools import chain, islice
from typing import Annotated, Any, Literal

import typer

from fanwall import api
from fanwall.text import counted, print_json, print_lines, table
from fanwall_cli.commands.policy import AsJson
from fanwall_cli.commands.sessions import print_array

app = typer.Typer()

State = Literal["active", "standby", "withdrawn", "last-resort", "waiting", "refused"]

_HEADINGS = ("TO", "VIA", "INTERFACE", ">METRIC", "SOURCE", "PROBE", "STATE")


def _cells(route: dict[str, Any]) -> tuple[str, ...]:
    return (
        route["to"],
        "blackhole" if route["blackhole"] else route["via"] or "-",
        route["interface"] or "-",
        str(route["metric"]),
        route["source"],
        route["probe"] or "-",
        f"{route['state']}: {route['cause']}" if route["cause"] else route["state"],
    )


@app.command()
def routes(
    to: Annotated[
        str | None, typer.Argument(help="An address or a network: the routes around and inside it.")
    ] = None,
    via: Annotated[str | None, typer.Option(help="By this router.")] = None,
    interface: Annotated[str | None, typer.Option(help="By this interface.")] = None,
    source: Annotated[
        str | None, typer.Option(help="connected, static, dhcp, bgp, ospf, kernel...")
    ] = None,
    state: Annotated[State | None, typer.Option(help="In this state.")] = None,
    summary: Annotated[
        bool, typer.Option("--summary", help="Only count them, by source and state.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the routes, configured and learned, each with its source and state."""
    pages = api.stream("routes", to=to, via=via, interface=interface, source=source, state=state)
    pages = chain(list(islice(pages, 1)), pages)  # so that an error precedes any output
    if as_json and not summary:
        print_array(pages)
        return
    found = chain.from_iterable(map(json.loads, pages))
    if summary:
        counts = sorted(Counter((route["source"], route["state"]) for route in found).items())
        if as_json:
            print_json([{"source": s, "state": its, "routes": n} for (s, its), n in counts])
        else:
            rows = [(*kind, f"{count:,}") for kind, count in counts]
            print_lines(table(("SOURCE", "STATE", ">ROUTES"), rows))
        return
    if lines := list(map(_cells, found)):
        print_lines(table(_HEADINGS, lines))
    sys.stdout.flush()
    print(counted(len(lines), "route"), file=sys.stderr)
