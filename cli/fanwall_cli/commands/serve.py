"""`fanwall serve`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()

Config = Annotated[
    Path | None, typer.Option(help="Your suricata.yaml.", show_default="the installed one")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one of Suricata's settings."),
]


@app.command()
def serve(
    interface: Annotated[str, typer.Option(help="The interface that is cabled to the switch.")],
    signatures: Annotated[
        list[Path] | None,
        typer.Option(help="Suricata rules, for when the policy names none. May be repeated."),
    ] = None,
    config: Config = None,
    assignments: Assignments = None,
    log_dir: Annotated[
        Path | None,
        typer.Option(help="Where eve.json goes.", show_default="/var/log/fanwall-server/INTERFACE"),
    ] = None,
    mtu: Annotated[int, typer.Option(min=576, max=16000, help="The policy's MTU.")] = 1500,
    workers: Annotated[
        int, typer.Option(help="How many workers share the interface. Each needs two cores.")
    ] = 1,
    user: Annotated[
        str | None,
        typer.Option(help="The account that inspects.", show_default="suricata, or else nobody"),
    ] = None,
    cgroup: Annotated[
        Path | None, typer.Option(help="A control group for the whole server, once its rules load.")
    ] = None,
    memory: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="MIB", help="Size Suricata's memcaps for this.", show_default="all"
        ),
    ] = None,
) -> None:
    """Run an inspection server. SIGHUP reads its own rule files and variables again."""
    import logging

    from fanwall_inspect import server
    from fanwall_inspect.ruleset import Sources

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    server.serve(
        server.Options(
            interface=interface,
            sources=Sources(signatures or (), config, assignments or ()),
            log_dir=log_dir or Path("/var/log/fanwall-server") / interface,
            mtu=mtu,
            workers=workers,
            user=user,
            cgroup=cgroup,
            memory=memory and memory << 20,
        )
    )
