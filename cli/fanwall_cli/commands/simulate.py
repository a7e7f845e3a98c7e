"""`fanwall simulate`: capacity planning."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

app = typer.Typer()


def _speed(meaning: str) -> Any:
    return typer.Option(metavar="SPEED", help=meaning)


def _ratio(meaning: str) -> Any:
    return typer.Option(min=0.01, max=1000, metavar="RATIO", help=meaning)


@app.command()
def simulate(
    traffic: Annotated[
        str, typer.Argument(help="A capture, a .csv list of flows, or the name of a model.")
    ] = "heavy-tailed",
    servers: Annotated[str | None, typer.Option(help="Such as 1,4,8 or 1-50.")] = None,
    preset: Annotated[
        Literal["mid-end", "high-end"] | None, typer.Option(help="The paper's hardware.")
    ] = None,
    server_speed: Annotated[str | None, _speed("Of plain Suricata; by default 1Gbit/s.")] = None,
    efficiency: Annotated[
        float | None, _ratio("One fanwall server's speed on tails, over that; by default 2.")
    ] = None,
    head_efficiency: Annotated[
        float | None, _ratio("Its speed on heads, over plain Suricata's; by default 0.5.")
    ] = None,
    helper_speed: Annotated[str | None, _speed("Of a server on other homes' stripes.")] = None,
    stall: Annotated[
        float | None,
        typer.Option(
            min=0, max=1000, metavar="RATIO", help="A helper's wait for each other, over its work."
        ),
    ] = None,
    head_speed: Annotated[str | None, _speed("Of plain Suricata on the heads of sessions.")] = None,
    agent_speed: Annotated[
        str | None, _speed("Of traffic whose records would fill a home.")
    ] = None,
    link_speed: Annotated[str | None, _speed("Of each server's link.")] = None,
    flow_limit: Annotated[str | None, _speed("The fastest that one flow is sent.")] = None,
    backplane: Annotated[str | None, _speed("Of all the links together.")] = None,
    demand: Annotated[str | None, _speed("Say how many servers carry this much.")] = None,
    head: Annotated[
        int | None, typer.Option(min=0, max=2**50, metavar="BYTES", help="The reassembly depth.")
    ] = None,
    delay: Annotated[
        int | None, typer.Option(min=1, max=10**7, metavar="µS", help="Until a verdict.")
    ] = None,
    hop: Annotated[
        float | None,
        typer.Option(min=0, max=10**7, metavar="µS", help="For a message between two servers."),
    ] = None,
    window: Annotated[
        int | None,
        typer.Option(min=1, max=2**50, metavar="BYTES", help="The most that a flow has in flight."),
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw a .png, .svg or .pdf.")] = None,
    paper: Annotated[
        bool, typer.Option("--paper", help="Only compare with the figures of the CCPA paper.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """How many servers does this traffic need, and what would spreading gain?"""
    from fanwall_bench.simulate import options, output
    from fanwall_bench.simulate.engine import study
    from fanwall_bench.simulate.paper import compare_with_paper
    from fanwall_bench.simulate.sources import load_traffic

    if paper:
        output.print_comparisons(list(compare_with_paper()), as_json)
        return
    speeds = {
        "server_speed": server_speed,
        "helper_speed": helper_speed,
        "head_speed": head_speed,
        "agent_speed": agent_speed,
        "link_speed": link_speed,
        "flow_limit": flow_limit,
        "backplane": backplane,
    }
    hardware = options.hardware(
        preset,
        speeds,
        efficiency=efficiency,
        head_efficiency=head_efficiency,
        stall=stall,
        head=head,
        delay=delay and delay / 1e6,
        hop=hop and hop / 1e6,
        window=window,
    )
    counts = options.server_counts(servers, preset)
    wanted = options.speed("demand", demand) if demand else None
    findings = study(load_traffic(traffic), hardware, counts, wanted)
    output.print_study(findings, as_json)
    if plot:
        output.plot(findings, plot)
