"""`fanwall signatures`."""

from pathlib import Path
from typing import Annotated

import typer

from fanwall_cli.commands.serve import Assignments, Config

app = typer.Typer()
signatures = typer.Typer(help="Work with Suricata rules.", no_args_is_help=True)
app.add_typer(signatures, name="signatures")


@signatures.command()
def audit(
    files: Annotated[list[Path], typer.Argument(help="Rule files, or directories of them.")],
    config: Config = None,
    assignments: Assignments = None,
    capture: Annotated[
        Path | None,
        typer.Option(help="Also count this capture's packets that would reach Suricata."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show where the rules run, and which of them stop spreading or defeat the prefilter."""
    import json
    from dataclasses import asdict

    from fanwall_inspect.audit import audit, render
    from fanwall_inspect.ruleset import Sources
    from fanwall_replay.capture import Capture
    from fanwall_replay.pcap import open_capture

    sources = Sources(files, config, assignments or ())
    if capture:
        with open_capture(capture) as file:
            report = audit(sources, file.path, (each.packet for each in Capture(file)))
    else:
        report = audit(sources)
    print(json.dumps(asdict(report), indent=2) if as_json else render(report))
