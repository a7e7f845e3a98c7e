"""`fanwall replay`: what a policy and a rule set would do to a capture."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fanwall_cli.commands.run import SpreadOption

if TYPE_CHECKING:
    from fanwall_replay.run import Summary

app = typer.Typer()


@app.command()
def replay(
    policy: Annotated[Path, typer.Argument(help="The policy.")],
    capture: Annotated[Path, typer.Argument(help="pcap or pcapng, gzipped or not.")],
    out: Annotated[Path, typer.Option(help="A directory for the results.")],
    servers: Annotated[int | None, typer.Option(help="Overrides the policy's list.")] = None,
    signatures: Annotated[
        list[Path] | None,
        typer.Option(
            help="Suricata rules; may be repeated. By default the policy's, or the demo's."
        ),
    ] = None,
    spread: SpreadOption = "auto",
    switch: Annotated[
        Literal["embedded", "bmv2"], typer.Option(help="The P4 switch.", case_sensitive=False)
    ] = "embedded",
    config: Annotated[Path | None, typer.Option(help="Your own suricata.yaml.")] = None,
    suricata_settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="A Suricata setting; may be repeated."),
    ] = None,
    window: Annotated[
        int | None, typer.Option(help="Packets in the firewall at once. By default, the most.")
    ] = None,
) -> None:
    """Run a capture through the real switch, controller and servers."""
    from rich.console import Console
    from rich.progress import Progress

    from fanwall_lab.firewall import LAB_RULES
    from fanwall_lab.interrupts import unwind_on_signals
    from fanwall_lab.switches import choose_switch
    from fanwall_replay import run

    settings = run.settings_for(
        policy,
        signatures or [LAB_RULES],
        switch=choose_switch(switch),
        servers=servers,
        spread=spread,
        config=config,
        suricata_settings=suricata_settings or (),
    )
    settings.refuse_overridden(signatures)
    unwind_on_signals()
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not sys.stderr.isatty()) as bar:

        def show(stage: str, done: int, total: int | None) -> None:
            if [task.description for task in bar.tasks] != [stage]:
                for earlier in bar.task_ids:
                    bar.remove_task(earlier)
                bar.add_task(stage, total=total)
            bar.update(bar.task_ids[0], completed=done)

        summary = run.replay(settings, capture, out, window=window, progress=show)
    _describe(summary, out)


def _describe(summary: "Summary", out: Path) -> None:
    reasons = ", ".join(f"{reason} {count}" for reason, count in summary.drops.items())
    print(f"packets:   {summary.packets} in {summary.seconds:.1f} s")
    print(f"forwarded: {summary.forwarded}")
    print(f"dropped:   {summary.dropped}" + (f" ({reasons})" if reasons else ""))
    print(f"spread:    {summary.spread}")
    print(f"alerts:    {summary.alerts}")
    for line in (*summary.home_net, *summary.warnings):
        print(line)
    if summary.drops.get("no_session"):
        print("TCP connections whose SYN is not in the capture have no session, and are dropped.")
    print(f"Results are in {out}")
