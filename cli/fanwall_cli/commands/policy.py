"""`fanwall check`, `explain`, `ports` and `schema`: a policy file on its own, with no switch."""

import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fanwall.errors import FanwallError
from fanwall.text import print_json, print_lines

if TYPE_CHECKING:
    from fanwall.policy.check import Report
    from fanwall.policy.members import Listed, Source
    from fanwall.policy.model import Policy

app = typer.Typer()

FromZone = Annotated[
    str | None,
    typer.Option(
        "--from",
        metavar="ZONE",
        help="The zone or interface where it arrives. By default, where the source routes.",
    ),
]

PolicyFile = Annotated[Path, typer.Argument(help="The policy.", readable=False)]
Chip = Literal["tofino1", "tofino2"]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def check(
    policy: PolicyFile,
    profile: Annotated[
        str | None, typer.Option(help="The table sizes that it must fit: standard or large.")
    ] = None,
    chip: Annotated[
        Chip | None, typer.Option(help="The Tofino whose tables and pipes it must fit.")
    ] = None,
    cpu_port: Annotated[int | None, typer.Option(min=0, max=511, help="As for `run`.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    tables: Annotated[bool, typer.Option("--tables", help="Show how full each table is.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find a policy's errors, its rules that cannot work, and what will not fit the switch."""
    from fanwall.policy.check import check

    if chip and (profile or cpu_port is None):
        raise FanwallError("--chip takes --cpu-port, as `run --tofino` does, and no --profile")
    report = check(policy, chip or profile, cpu_port)
    passed = not report.errors and not (strict and report.warnings)
    if as_json:
        print_json({"ok": passed, **_report_as_json(report)})
    else:
        _print_report(report, passed, tables)
    raise typer.Exit(0 if passed else 1)


def _report_as_json(report: "Report") -> dict[str, object]:
    return {
        "errors": [problem._asdict() for problem in report.errors],
        "warnings": [problem._asdict() for problem in report.warnings],
        "notes": [problem._asdict() for problem in report.notes],
        "profile": report.profile,
        "tables": {table: used._asdict() for table, used in report.tables.items()},
        "groups": report.groups,
    }


def _print_report(report: "Report", passed: bool, tables: bool) -> None:
    from fanwall.policy.problems import PolicyError
    from fanwall_cli.views.groups import group_lines

    for kind, problems in (("note", report.notes), ("warning", report.warnings)):
        for problem in problems:
            print(problem._replace(cause=f"{kind}: {problem.cause}"), file=sys.stderr)
    if report.errors:
        print(PolicyError(*report.errors), file=sys.stderr)
    if tables:
        for table, (needed, room) in report.tables.items():
            print(f"{table:<18}{needed:>10,} of {room:,}")
        for line in group_lines(report.groups):
            print(f"group {line}")
    if passed and (policy := report.policy):
        print(
            f"{policy.name}: ok (interfaces: {len(policy.interfaces)}, "
            f"rules: {len(policy.rules):,}, fits profile {report.profile})"
        )


@app.command()
def explain(
    policy: PolicyFile,
    protocol: Annotated[str, typer.Argument(help="tcp, udp, ping, icmp/TYPE, gre, proto/47...")],
    source: Annotated[
        str, typer.Argument(help="ADDRESS:PORT. Put IPv6 in brackets before a port.")
    ],
    destination: Annotated[str, typer.Argument(help="ADDRESS:PORT, as the client dials it.")],
    place: FromZone = None,
    at: Annotated[
        str | None, typer.Option(help="The time, for schedules, such as '2030-01-31 08:00'.")
    ] = None,
    resolve: Annotated[
        bool, typer.Option("--resolve", help="Look up the host names in address groups.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Say what a policy does with a new connection: the action, the rule and the translation."""
    from fanwall.policy import load_policy, values
    from fanwall.policy.explain import explain, find_ingress, parse_flow
    from fanwall.policy.leases import with_example_leases

    flow = parse_flow(protocol, source, destination)
    now = time.time() if at is None else values.moment(at)
    loaded = _with_contents(with_example_leases(load_policy(policy)), resolve)
    explanation = explain(loaded, find_ingress(loaded, place, flow), flow, now)
    if as_json:
        print_json(explanation.as_json())
    else:
        print_lines(explanation.as_lines())


def _with_contents(policy: "Policy", resolve: bool) -> "Policy":
    from fanwall.policy.filling import read_group_file

    contents: dict[Source, Listed] = {}
    for source in policy.sources:
        if isinstance(source, Path):
            contents[source] = read_group_file(source)
        elif resolve:
            from fanwall.policy.resolving import look_up_now

            contents[source] = look_up_now(source)
    return replace(policy, contents=contents)


@app.command()
def ports(
    policy: PolicyFile,
    server: Annotated[
        Literal["stratum", "switchd"], typer.Option("--for", help="What serves P4Runtime.")
    ],
    chip: Annotated[Chip, typer.Option(help="For Stratum's platform.")] = "tofino1",
    device_id: Annotated[int, typer.Option(min=1, help="Stratum's id for the node.")] = 1,
) -> None:
    """Print the configuration that brings a policy's ports up on a Tofino."""
    from fanwall.policy import load_policy
    from fanwall.policy.port_config import for_stratum, for_switchd

    loaded = load_policy(policy)
    print(for_stratum(loaded, chip, device_id) if server == "stratum" else for_switchd(loaded))


@app.command()
def schema() -> None:
    """Print the JSON Schema of policies, for an editor's completion and checks."""
    from fanwall.policy.schema import POLICY

    print_json(POLICY)
