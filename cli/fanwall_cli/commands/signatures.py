"""`fanwall signatures`."""

from pathlib import Path
from typing import Annotated

import typer

from fanwall_cli.commands.changes import (
    Comment,
    Force,
    Wait,
    change,
    fail_with_servers,
    print_signatures,
)
from fanwall_cli.commands.policy import AsJson
from fanwall_cli.commands.serve import Assignments, Config
from fanwall_cli.interrupts import interruptible

app = typer.Typer()
signatures = typer.Typer(help="Work with Suricata rules.", no_args_is_help=True)
app.add_typer(signatures, name="signatures")


@signatures.command()
@interruptible("The signatures in force are unchanged.", "fanwall history")
def reload(
    comment: Comment = None, force: Force = False, wait: Wait = True, as_json: AsJson = False
) -> None:
    """Commit the policy in force again, if its signature files have changed."""
    report = change("reload_signatures", as_json, comment=comment, force=force, wait=wait)
    if not as_json:
        print_signatures(report)
        unchanged = "" if report["signatures"] else "The signatures have not changed. "
        print(f"{unchanged}Revision {report['revision']} is in force.")
    fail_with_servers(report)


def _rule_files(path: Path) -> tuple[Path, ...]:
    from fanwall.errors import FanwallError
    from fanwall.policy import load_policy

    if path.suffix not in (".yaml", ".yml"):
        return (path,)
    if named := load_policy(path).signatures:
        return named
    raise FanwallError(f"{path}: this policy has no inspection.signatures; name the rule files")


@signatures.command()
def audit(
    files: Annotated[
        list[Path], typer.Argument(help="Rule files, directories of them, or a policy.")
    ],
    config: Config = None,
    assignments: Assignments = None,
    capture: Annotated[
        Path | None,
        typer.Option(help="Also count this capture's packets that would reach Suricata."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show where the rules run, and which of them stop spreading or defeat the prefilter."""
    import json
    from dataclasses import asdict

    from fanwall_inspect.audit import audit, render
    from fanwall_inspect.ruleset import Sources
    from fanwall_replay.capture import Capture
    from fanwall_replay.pcap import open_capture

    sources = Sources(
        [each for file in files for each in _rule_files(file)], config, assignments or ()
    )
    if capture:
        with open_capture(capture) as file:
            report = audit(sources, file.path, (each.packet for each in Capture(file)))
    else:
        report = audit(sources)
    print(json.dumps(asdict(report), indent=2) if as_json else render(report))
