"""`fanwall run`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


class SpreadMode(StrEnum):
    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


def _tls_file(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        help=text, exists=True, dir_okay=False, rich_help_panel="Mutual TLS"
    )
    return option


@app.command()
def run(
    policy: Annotated[Path, typer.Argument(help="The policy file.")],
    p4runtime: Annotated[str, typer.Option(metavar="HOST:PORT", help="The switch.")],
    profile: Annotated[str, typer.Option(help="Table sizes: standard or large.")] = "standard",
    device_id: Annotated[int, typer.Option(min=0, help="The switch's P4Runtime id.")] = 1,
    cpu_port: Annotated[int, typer.Option(min=0, max=511, help="Its CPU port.")] = 510,
    servers: Annotated[int | None, typer.Option(help="Overrides the policy's servers.")] = None,
    spread: Annotated[SpreadMode, typer.Option(help="When to spread tails.")] = SpreadMode.AUTO,
    session_rate: Annotated[
        int, typer.Option(min=1, help="New sessions a second to take on, over all zones.")
    ] = 2000,
    tls_ca: Annotated[Path | None, _tls_file("Signs the switch's certificate.")] = None,
    tls_cert: Annotated[Path | None, _tls_file("Our certificate.")] = None,
    tls_key: Annotated[Path | None, _tls_file("Its key.")] = None,
    clear_text: Annotated[
        bool, typer.Option("--clear-text", help="Reach another machine without TLS.")
    ] = False,
    replay: Annotated[bool, typer.Option("--replay", hidden=True)] = False,
) -> None:
    """Run the controller: program a switch with a policy, and open its sessions."""
    from fanwall.context import Options
    from fanwall.endpoint import make_endpoint
    from fanwall.pipeline import Pipeline
    from fanwall.service import serve
    from fanwall.wire import Spread

    endpoint = make_endpoint(p4runtime, device_id, (tls_ca, tls_cert, tls_key), clear_text)
    options = Options(
        cpu_port=cpu_port,
        session_rate=session_rate,
        servers=servers,
        spread=Spread[spread.name],
        replay=replay,
    )
    serve(policy, endpoint, Pipeline.load(profile), options)
