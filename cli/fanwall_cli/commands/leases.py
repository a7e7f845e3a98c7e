"""`fanwall leases`."""

import time
from collections.abc import Iterator
from typing import Any

import typer

from fanwall.api import call
from fanwall.text import print_json, print_lines, span, table
from fanwall_cli.commands.policy import AsJson

app = typer.Typer()


@app.command()
def leases(as_json: AsJson = False) -> None:
    """List the addresses that DHCP has given to clients, and those that uplinks have taken."""
    report = call("leases")
    if as_json:
        print_json(report)
    else:
        print_lines(_lines(report))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    def left(lease: dict[str, Any]) -> str:
        return span(lease["expires"] - time.time()) if lease["expires"] else "-"

    clients = [
        [each["interface"], each["address"], each["mac"], left(each), each["hostname"] or "-"]
        for each in report["clients"]
    ]
    if clients:
        yield from table(("INTERFACE", "ADDRESS", "MAC", ">EXPIRES", "HOSTNAME"), clients)
    else:
        yield "No client has a lease."
    uplinks = [
        [
            *(each["interface"], each["address"] or "no lease", each["router"] or "-"),
            *(left(each), " ".join(each["dns"]) or "-"),
        ]
        for each in report["uplinks"]
    ]
    if uplinks:
        yield ""
        yield from table(("UPLINK", "ADDRESS", "ROUTER", ">EXPIRES", "DNS"), uplinks)
