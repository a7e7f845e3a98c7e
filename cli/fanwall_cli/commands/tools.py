"""`fanwall doctor`, `shell` and `dissector`."""

import os
import sys
from typing import Annotated

import typer

from fanwall.api import call
from fanwall.errors import FanwallError
from fanwall.text import print_json, print_lines, table
from fanwall_cli.commands.policy import AsJson
from fanwall_cli.commands.run import ClearText, DeviceId, TlsCa, TlsCert, TlsKey

app = typer.Typer()


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Name what this machine lacks, and how to get it. Fails if a lab or a server cannot run."""
    from fanwall_cli.doctor import examine

    results = list(examine())
    if as_json:
        print_json([result._asdict() for result in results])
    else:
        rows = [(each.state, each.name, each.needed_by, each.detail) for each in results]
        print_lines(table(("STATE", "WHAT", "FOR", "DETAIL"), rows))
    raise typer.Exit(int(any(each.required and not each.ok for each in results)))


@app.command()
def shell(
    write: Annotated[
        bool, typer.Option("--write", help="Take the controller's place until you leave.")
    ] = False,
    p4runtime: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="The switch.", show_default="the controller's"),
    ] = None,
    device_id: DeviceId = 1,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    clear_text: ClearText = False,
) -> None:
    """Open p4runtime-shell on the switch, read-only beside the controller."""
    from fanwall_cli.shell import beside, shell_command
    from fanwall_controller.p4runtime.endpoint import make_endpoint

    tls_files, entering, term = (tls_ca, tls_cert, tls_key), [], 0
    if p4runtime is None:
        status = call("status")
        p4runtime, device_id, term = status["switch"], status["device_id"], status["term"]
        if status["tls"] and not any(tls_files):
            raise FanwallError("this switch wants mutual TLS; give --tls-ca, --tls-cert, --tls-key")
        entering, clear_text = beside(status["pid"]), not status["tls"]
    make_endpoint(p4runtime, device_id, tls_files, clear_text)  # only to check the options
    command = entering + shell_command(p4runtime, device_id, tls_files, write, term)
    if write:
        print(
            "The controller stands by: open sessions go on, and no new one opens. When you leave,"
            " it takes over again and puts its own entries back.",
            file=sys.stderr,
        )
    os.execvp(command[0], command)


@app.command()
def dissector() -> None:
    """Print a Wireshark dissector, in Lua, for the frames between switch and servers."""
    from fanwall_cli.dissector import dissector

    sys.stdout.write(dissector())
