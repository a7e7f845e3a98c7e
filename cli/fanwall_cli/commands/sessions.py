"""`fanwall sessions`, `why`, `alerts` and `top`: the traffic of a running firewall."""

import gc
import json
import sys
import time
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from datetime import datetime
from itertools import chain, islice
from typing import Annotated, Any, Literal

import typer

from fanwall import api
from fanwall.errors import FanwallError
from fanwall.text import counted, print_json, print_lines, printable
from fanwall_cli.commands.policy import AsJson, FromZone
from fanwall_cli.interrupts import interruptible
from fanwall_cli.views.sessions import session_table
from fanwall_controller.telemetry.alert_view import alert_line

app = typer.Typer()

_LAST_ALERTS = 50


def _filter(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel="Filters")


Address = Annotated[str | None, _filter("Either end: ADDRESS, ADDRESS:PORT, a network or a range.")]
Port = Annotated[str | None, _filter("Either end's port, or a range.")]
Protocol = Annotated[str | None, _filter("tcp, udp, icmp, gre...", "--protocol", "-p")]
Zone = Annotated[str | None, _filter("From or to this zone.")]
Rule = Annotated[str | None, _filter("Permitted by this rule.")]
Profile = Annotated[str | None, _filter("Inspected under this profile.")]


@app.command()
def sessions(
    address: Address = None,
    source: Annotated[str | None, _filter("The client, likewise.", "--source", "-s")] = None,
    destination: Annotated[
        str | None, _filter("The server, likewise.", "--destination", "-d")
    ] = None,
    port: Port = None,
    protocol: Protocol = None,
    zone: Zone = None,
    rule: Rule = None,
    profile: Profile = None,
    application: Annotated[str | None, _filter("As Suricata found: tls, http, unknown...")] = None,
    domain: Annotated[str | None, _filter("The client named it, or a subdomain.")] = None,
    server: Annotated[str | None, _filter("With this server as their home.")] = None,
    state: Annotated[Literal["opening", "established", "closing"] | None, _filter("")] = None,
    path: Annotated[Literal["express", "inspected", "spread", "stack"] | None, _filter("")] = None,
    number: Annotated[int | None, _filter("As listed.", "--id")] = None,
    community_id: Annotated[
        str | None, _filter("As an alert gives it. Finds ended sessions too.")
    ] = None,
    ended: Annotated[bool, typer.Option("--ended", help="Also those that ended lately.")] = False,
    kill: Annotated[bool, typer.Option("--kill", help="End the sessions that match.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Let --kill go ahead with no filter.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List sessions. Addresses and ports match before or after translation."""
    from pydantic_core import from_json

    where = {
        **{"address": address, "source": source, "destination": destination, "port": port},
        **{"protocol": protocol, "zone": zone, "rule": rule, "server": server, "state": state},
        **{"path": path, "id": number, "community_id": community_id, "profile": profile},
        **{"application": application, "domain": domain},
    }
    if kill and not everything and set(where.values()) == {None}:
        raise FanwallError("--kill with no filter would end every session; add a filter, or --all")
    if kill and ended:
        raise FanwallError("--kill is for open sessions; leave out --ended")
    gc.disable()  # the collector would keep rescanning the rows, and none is garbage
    with_ended = ended or (community_id is not None and not kill)
    pages = api.stream("sessions", where=where, ended=with_ended, kill=kill, community_ids=as_json)
    with interruptible("No session was ended.", "fanwall sessions") if kill else nullcontext():
        pages = chain(list(islice(pages, 1)), pages)  # so that an error precedes any output
    if as_json:
        print_array(pages)
        return
    lines = list(session_table(chain.from_iterable(map(from_json, pages))))
    if found := len(lines) - 1:
        print_lines(lines)
    sys.stdout.flush()
    print(f"{counted(found, 'session')}{' ended' if kill else ''}", file=sys.stderr)
    if community_id and not found and not kill:
        print("If it ended long ago, search the log that `fanwall status` names.", file=sys.stderr)


def print_array(pages: Iterable[bytes]) -> None:
    write, lead = sys.stdout.buffer.write, b""
    write(b"[")
    for page in pages:
        if items := page[1:-1]:
            write(lead + items)
            lead = b",\n"
    write(b"]\n")


@app.command()
def why(
    protocol: Annotated[str, typer.Argument(help="tcp, udp, ping, icmp/TYPE, gre, proto/47...")],
    source: Annotated[str, typer.Argument(help="The client's address. Its port is optional.")],
    destination: Annotated[str, typer.Argument(help="ADDRESS:PORT, as the client dials it.")],
    place: FromZone = None,
    as_json: AsJson = False,
) -> None:
    """Find why a connection fails, from the policy in force and what became of its last tries."""
    report = api.call("why", protocol=protocol, source=source, destination=destination, place=place)
    if as_json:
        print_json(report)
        return
    print_lines(map(printable, report["explanation"]))
    for lines in (report["findings"], report["sessions"] and session_table(report["sessions"])):
        if lines:
            print_lines(["", *map(printable, lines)])


@app.command()
def alerts(
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    last: Annotated[
        int | None,
        typer.Option(
            "--last",
            "-n",
            min=0,
            help="Start with this many of the latest that match.",
            show_default=f"{_LAST_ALERTS}; with --since, all",
        ),
    ] = None,
    address: Address = None,
    port: Port = None,
    protocol: Protocol = None,
    zone: Zone = None,
    rule: Rule = None,
    profile: Profile = None,
    server: Annotated[str | None, _filter("Raised by this server.")] = None,
    community_id: Annotated[str | None, _filter("Of one session.")] = None,
    sid: Annotated[int | None, _filter("The signature's id.")] = None,
    signature: Annotated[str | None, _filter("A part of its message.", metavar="TEXT")] = None,
    severity: Annotated[int | None, _filter("This severe or more. 1 is the most severe.")] = None,
    action: Annotated[Literal["blocked", "allowed", "would-drop"] | None, _filter("")] = None,
    since: Annotated[str | None, _filter("10m, 2h, or 2030-01-31 08:00.", metavar="TIME")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print EVE: a record a line.")] = False,
) -> None:
    """Show the alerts of all servers. `sessions --community-id` finds an alert's session."""
    where = {
        **{"address": address, "port": port, "protocol": protocol, "zone": zone, "rule": rule},
        **{"profile": profile, "server": server, "community_id": community_id, "sid": sid},
        **{"signature": signature, "severity": severity, "action": action},
        "since": None if since is None else _read_since(since),
    }
    if last is None and since is None:
        last = _LAST_ALERTS
    shown = 0
    with suppress(KeyboardInterrupt):
        for page in api.stream("alerts", last=last, follow=follow, where=where):
            for record in json.loads(page):
                if "alert" in record:
                    print(json.dumps(record) if as_json else alert_line(record))
                    shown += 1
                else:
                    print(f"({record['missed']:,} came too fast; see the log)", file=sys.stderr)
            sys.stdout.flush()
    if last != 0 and not (shown or follow or as_json):
        if set(where.values()) == {None}:
            print("No alerts since the controller started.", file=sys.stderr)
        else:
            print("None of the controller's latest alerts matches; see its log.", file=sys.stderr)


def _read_since(text: str) -> float:
    from fanwall.policy import values

    if "-" not in text and ":" not in text:
        return time.time() - values.duration(text, most_days=3650)
    values.moment(text)  # for its error; its result is only to the minute
    return datetime.fromisoformat(text).timestamp()


@app.command()
def top(
    interval: Annotated[float, typer.Option(min=0.2, max=3600, help="In seconds.")] = 1,
    once: Annotated[bool, typer.Option("--once", help="Print one view as plain text.")] = False,
) -> None:
    """Watch the servers, the drops and the fastest sessions."""
    from fanwall_cli.views.top import samples, screen, watch

    if once or not sys.stdout.isatty():
        before, now = next(islice(samples(interval), 1, None))
        print_lines(screen(before, now, height=40))
        return
    with suppress(KeyboardInterrupt):
        watch(interval)
