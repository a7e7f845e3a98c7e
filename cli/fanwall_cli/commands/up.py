"""`fanwall up`."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fanwall_cli.commands.run import SpreadOption
from fanwall_cli.commands.serve import Assignments, Config

app = typer.Typer()


def _of_run(text: str, default: str | bool = True, **more: Any) -> Any:
    return typer.Option(help=text, show_default=default, rich_help_panel="As in `run`", **more)


@app.command()
def up(
    policy: Annotated[Path, typer.Argument(help="The policy file.")],
    devices: Annotated[
        list[str] | None,
        typer.Option(
            "--device",
            metavar="NAME=NIC",
            help="The NIC of an interface, a server or a port, as in lan=eth1. May be repeated.",
            show_default="the policy's",
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Take a NIC even if this machine is managed by it.")
    ] = False,
    servers: Annotated[
        int | None,
        typer.Option(min=0, help="How many local servers to run.", show_default="as many as fit"),
    ] = None,
    signatures: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True,
            help="Suricata rules, for when the policy names none. May be repeated.",
            show_default="suricata-update's",
        ),
    ] = None,
    config: Config = None,
    assignments: Assignments = None,
    spread: SpreadOption = "auto",
    session_rate: Annotated[
        int | None, _of_run("New sessions a second.", "what the machine can do", min=1)
    ] = None,
    member: Annotated[
        str | None,
        _of_run("Which member of the policy's pair this is.", "by its address", metavar="NAME"),
    ] = None,
    log_dir: Annotated[
        Path | None, _of_run("Where eve.json goes, and the servers' logs.", "/var/log/fanwall")
    ] = None,
    log_size: Annotated[
        int | None, _of_run("Rotate it at this size.", "256", min=1, metavar="MIB")
    ] = None,
    log_sessions: Annotated[
        Literal["all", "marked"], _of_run("`marked`: those of rules with `log: true`.")
    ] = "all",
    syslog: Annotated[
        str | None,
        _of_run("Also send the log to `local`, udp://HOST or tcp://HOST.", False, metavar="TARGET"),
    ] = None,
    metrics: Annotated[
        str | None, _of_run("For Prometheus, or `off`.", "127.0.0.1:9464", metavar="HOST:PORT")
    ] = None,
) -> None:
    """Make this machine the firewall: run the embedded switch, the controller and servers."""
    import logging

    from fanwall.paths import state_dir
    from fanwall_box import box

    def words(**options: object) -> list[str]:
        return [f"--{key.replace('_', '-')}={value}" for key, value in options.items() if value]

    # As in `run`, a firewall with a run directory of its own shares no file with another.
    own_logs = log_dir or (state_dir() if "FANWALL_RUN_DIR" in os.environ else None)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    box.up(
        box.Options(
            policy_file=policy.absolute(),
            server_logs=own_logs / "servers" if own_logs else Path("/var/log/fanwall-server"),
            devices=devices or (),
            force=force,
            servers=servers,
            signatures=signatures or (),
            controller_options=words(
                spread=spread,
                session_rate=session_rate,
                member=member,
                log_dir=log_dir,
                log_size=log_size,
                log_sessions=log_sessions,
                syslog=syslog,
                metrics=metrics,
            ),
            server_options=[*words(config=config), *(f"--set={a}" for a in assignments or ())],
        )
    )
