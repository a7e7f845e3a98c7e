"""`fanwall commit`, `confirm`, `rollback` and `history`: changing a running firewall's policy."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fanwall.api import call, on_note
from fanwall.errors import FanwallError
from fanwall.text import clock, counted, print_json, print_lines, printable, span, table
from fanwall_cli.commands.policy import AsJson
from fanwall_cli.interrupts import interruptible
from fanwall_cli.views.sessions import session_table

app = typer.Typer()

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show the difference and its effect, and change nothing.")
]
Comment = Annotated[
    str | None, typer.Option("--comment", "-m", help="Why; kept in the history and the log.")
]
Force = Annotated[
    bool,
    typer.Option(
        "--force", help="Take signatures that have halved, are partly rejected, or go unchecked."
    ),
]
Wait = Annotated[bool, typer.Option(help="Wait until the servers run the new signatures.")]

_FILES_SHOWN = 10
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_CAUSES = {"unconfirmed": "rollback (not confirmed)"}
_UNCHANGED = "The policy in force is unchanged."


@app.command()
@interruptible(_UNCHANGED, "fanwall history")
def commit(
    policy: Annotated[Path, typer.Argument(help="The new policy.", readable=False)],
    dry_run: DryRun = False,
    confirm: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Roll back unless confirmed within, say, 60 (s) or 5m."),
    ] = None,
    comment: Comment = None,
    force: Force = False,
    wait: Wait = True,
    as_json: AsJson = False,
) -> None:
    """Put a policy in force. Sessions that it still allows go on."""
    from fanwall.policy.loader import read_text
    from fanwall.policy.values import duration

    seconds = None if confirm is None else duration(confirm)
    if seconds is not None and seconds < 1:
        raise FanwallError("--confirm must leave time to confirm; give 1s or more")
    text = read_text(policy)
    report = change(
        "commit",
        as_json,
        path=str(policy.absolute()),
        text=text,
        dry_run=dry_run,
        confirm=seconds,
        comment=comment,
        force=force,
        wait=wait and not seconds,  # waiting would use up the time to confirm
    )
    if not as_json:
        _print_change(report)
        if seconds and not dry_run:
            print(f"It rolls back in {span(seconds)} unless you run `fanwall confirm`.")
    fail_with_servers(report)


@app.command("confirm")
@interruptible("Nothing was confirmed.", "fanwall status")
def confirm_commit(as_json: AsJson = False) -> None:
    """Keep a commit that was made with --confirm."""
    report = change("confirm", as_json)
    if not as_json:
        print(f"Revision {report['revision']} is confirmed.")


@app.command()
@interruptible(_UNCHANGED, "fanwall history")
def rollback(
    revision: Annotated[
        int | None,
        typer.Argument(
            min=1,
            max=2**62,
            help="Its number in `fanwall history`; not a count of steps back.",
            show_default="the one before the current",
        ),
    ] = None,
    dry_run: DryRun = False,
    comment: Comment = None,
    wait: Wait = True,
    as_json: AsJson = False,
) -> None:
    """Commit an earlier policy again. No file is changed."""
    report = change(
        "rollback", as_json, revision=revision, dry_run=dry_run, comment=comment, wait=wait
    )
    if not as_json:
        _print_change(report)
        if not dry_run:
            print(
                f"Your files are unchanged; `fanwall history {report['revision']}` prints its text."
            )
    fail_with_servers(report)


@app.command()
def history(
    revision: Annotated[
        int | None, typer.Argument(min=1, max=2**62, help="Print this revision's policy.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the policies that have been in force, the current one first."""
    revisions = call("history", revision=revision)
    if as_json:
        print_json(revisions)
    elif revision is not None:
        sys.stdout.write(revisions[0]["text"])
    else:
        rows = []
        for each in revisions:
            cause = _CAUSES.get(each["cause"], each["cause"])
            who_and_why = each["user"] or "-", each["comment"] or ""
            rows.append(
                (str(each["revision"]), clock(each["time"]), cause, each["path"], *who_and_why)
            )
        print_lines(table((">REVISION", "TIME", "BY", "FILE", "USER", "COMMENT"), rows))


def change(operation: str, as_json: bool, **arguments: Any) -> dict[str, Any]:
    """Runs a change, and prints either its steps and its warnings, or its report as JSON."""
    token = None if as_json else on_note.set(lambda note: print(printable(note), flush=True))
    try:
        report: dict[str, Any] = call(operation, **arguments)
    finally:
        if token:
            on_note.reset(token)
    if as_json:
        print_json(report)
    else:
        for warning in report.get("warnings", ()):
            print(printable(warning), file=sys.stderr)
    return report


def print_signatures(report: dict[str, Any]) -> None:
    if not (signatures := report.get("signatures")):
        return
    rules, before, files = signatures["rules"], signatures["rules_before"], signatures["changed"]
    if not rules:
        print("The policy names no signatures, so each server returns to its own.")
    else:
        was = f", and had {before:,}" if before else ""
        more = f" and {len(files) - _FILES_SHOWN} more" if len(files) > _FILES_SHOWN else ""
        changed = f" Changed: {', '.join(files[:_FILES_SHOWN])}{more}." if files else ""
        print(printable(f"The signatures have {counted(rules, 'rule')}{was}.{changed}"))
    servers = signatures.get("servers")
    late = [name for name, server in (servers or {}).items() if server["progress"] != "in_force"]
    if late:
        print(f"They are not in force yet on {', '.join(late)}; see `fanwall status`.")
    elif servers is None and "revision" in report:
        print("The servers take them in turn; `fanwall status` shows how far they are.")


def fail_with_servers(report: dict[str, Any]) -> None:
    for name, server in (report.get("signatures") or {}).get("servers", {}).items():
        if server["progress"] == "failed":
            raise FanwallError(
                printable(
                    f"revision {report['revision']} is in force, but {name} cannot load its"
                    f" signatures: {server['signatures_error']}"
                )
            )


def _print_change(report: dict[str, Any]) -> None:
    for line in report["difference"].splitlines() or ["The text is that of the policy in force."]:
        typer.secho(printable(line.expandtabs()), fg=_COLOURS.get(line[:1]))
    print_signatures(report)

    done, ended, shown = "revision" in report, report["sessions_ended"], report["sessions"]
    summary = f"{'It ended' if done else 'It would end'} {counted(ended, 'session')}"
    if ended:
        print(f"\n{summary}{', among them' if ended > len(shown) else ''}:")
        print_lines(session_table(shown))
    else:
        print(f"\n{summary}.")
    print(f"Revision {report['revision']} is in force." if done else "Nothing was changed.")
