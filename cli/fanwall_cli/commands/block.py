"""`fanwall block`: addresses that a running firewall drops, whatever its rules say."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fanwall.api import call
from fanwall.errors import FanwallError
from fanwall.text import clock, counted, print_json, print_lines, printable, span
from fanwall_cli.commands.policy import AsJson
from fanwall_cli.interrupts import interruptible
from fanwall_cli.views.groups import group_lines

app = typer.Typer()
block = typer.Typer(help="Block addresses both ways, with no commit.", no_args_is_help=True)
app.add_typer(block, name="block")

_MOST_DAYS = 3650

Addresses = Annotated[
    list[str] | None,
    typer.Argument(help="ADDRESS, ADDRESS/LENGTH or FIRST-LAST.", show_default=False),
]
Files = Annotated[
    list[Path] | None,
    typer.Option("--file", readable=False, help="A list with one on each line. May be repeated."),
]


@block.command()
@interruptible("No block was changed.", "fanwall block list --all")
def add(
    addresses: Addresses = None,
    files: Files = None,
    period: Annotated[
        str | None,
        typer.Option("--for", metavar="TIME", help="Lift the block after, say, 90s, 1h or 7d."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Block addresses and end their sessions. They stay blocked after a restart."""
    from fanwall.policy.values import duration

    seconds = None if period is None else duration(period, _MOST_DAYS)
    if seconds is not None and seconds < 1:
        raise FanwallError("--for must leave time to block; give 1s or more, or leave it out")
    report = call("block_add", seconds=seconds, **_runs(addresses or [], files or []))
    _report(report, as_json)
    if seconds and not as_json and not report["warning"]:
        print(f"This block expires at {clock(report['expires'])}.")


@block.command()
@interruptible("No block was changed.", "fanwall block list --all")
def remove(addresses: Addresses = None, files: Files = None, as_json: AsJson = False) -> None:
    """Unblock addresses that `block add` blocked, or part of such a network."""
    _report(call("block_remove", **_runs(addresses or [], files or [])), as_json)


@block.command("list")
def list_(
    everything: Annotated[
        bool, typer.Option("--all", help="Also what the policy's list files block.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List what is blocked, in a form that --file reads."""
    report = call("block_list", files=everything)
    if as_json:
        print_json(report)
        return
    notes = {
        network: f"  # expires in {span(round(end - report['time']))}, at {clock(end)}"
        for network, end in report["expires"].items()
    }
    lines = [network + notes.get(network, "") for network in report["networks"]]
    print_lines(lines or ["# `fanwall block add` has blocked nothing"])
    if report["files"] and not everything:
        files = printable(", ".join(report["files"]))
        print(f"# and {counted(report['from_files'], 'network')} from {files}; see --all")


@block.command()
@interruptible("No block was changed.", "fanwall block list --all")
def reload(
    force: Annotated[
        bool, typer.Option("--force", help="Accept a list that is now empty or much shorter.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Read the policy's list files and host names again. A bad one keeps its last good contents."""
    _report(call("block_reload", force=force), as_json)


def _runs(addresses: list[str], files: list[Path]) -> dict[str, Any]:
    from fanwall.policy.block_list import parse_block, read_block_list
    from fanwall.policy.ranges import Range, merge

    if not addresses and not files:
        raise FanwallError("name an address, such as 192.0.2.7 or 192.0.2.0/24, or a --file")
    runs: dict[int, list[Range]] = {4: [], 6: []}
    for word in " ".join(addresses).replace(",", " ").replace(" - ", "-").split():
        version, run = parse_block(word)
        runs[version].append(run)
    for file in files:
        if not any(listed := read_block_list(file)):
            raise FanwallError(f"{file}: it lists no address; did its download fail?")
        for version, found in runs.items():
            found.extend(listed.of(version))
    return {f"v{version}": merge(found) for version, found in runs.items()}


def _report(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(report)
        return
    if report.get("warning"):
        print(printable(report["warning"]), file=sys.stderr)
    ended = report["sessions_ended"]
    print(
        f"{counted(report['blocked'], 'network')} blocked"
        + (f"; {counted(ended, 'session')} ended." if ended else ".")
    )
    for line in group_lines(report.get("groups", {})):
        print(f"Group {line}.")
    if "domains" in report:
        print(f"The profiles' files list {counted(report['domains'], 'domain')}.")
