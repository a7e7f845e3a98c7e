"""`fanwall status` and `drain`."""

from typing import Annotated

import typer

from fanwall.api import call
from fanwall.text import counted, print_json, print_lines
from fanwall_cli.commands.policy import AsJson
from fanwall_cli.interrupts import interruptible
from fanwall_cli.views.status import status_lines

app = typer.Typer()


@app.command()
def status(
    all_rules: Annotated[
        bool, typer.Option("--rules", help="List every rule, however many there are.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the servers, the drops by reason and zone, and each rule's hits."""
    report = call("status")
    if as_json:
        print_json(report)
    else:
        print_lines(status_lines(report, all_rules))


@app.command()
@interruptible("The server is as it was.", "fanwall status")
def drain(
    server: Annotated[str, typer.Argument(help="Its name in the policy.")],
    wait: Annotated[
        str, typer.Option(metavar="TIME", help="Let its sessions end for, say, 60 (s) or 5m first.")
    ] = "0",
    undo: Annotated[bool, typer.Option("--undo", help="Put it back to work.")] = False,
    as_json: AsJson = False,
) -> None:
    """Move a server's work to the others, so that it can be stopped with no loss."""
    from fanwall.policy.values import duration

    if undo:
        report = call("undrain", server=server)
        news = f"{server} takes work again."
    else:
        report = call("drain", server=server, wait=duration(wait))
        moved = counted(report["sessions_moved"], "session")
        news = f"{server} is drained and can be stopped; {moved} moved. --undo puts it back."
    if as_json:
        print_json(report)
    else:
        print(news)
