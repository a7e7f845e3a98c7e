"""The controller's status as text."""

import time
from collections.abc import Iterator
from typing import Any

from fanwall.text import counted, printable, span, table
from fanwall_cli.views.groups import group_lines
from fanwall_cli.views.pair import pair_lines
from fanwall_controller.telemetry.drops import (
    LINK_MEANINGS,
    MEANINGS,
    SERVER_MEANINGS,
    drop_counts,
    server_losses,
    zone_drops,
)
from fanwall_controller.telemetry.server_report import home_nets, warnings

_RULES_SHOWN = 30
FORWARDED = {
    "express": "express",
    "released": "inspected",
    "monitored": "monitored",
    "bypassed": "UNINSPECTED for want of a server",
    "stateless": "stateless",
}
_SERVER_COUNTS = (
    *("sessions", "held", "received", "spread", "helped", "dropped", "shed"),
    *("offloaded", "carried", "carrying", "cleared", "suspect"),
)


def status_lines(status: dict[str, Any], all_rules: bool = False) -> Iterator[str]:
    yield from _summary(status)
    if not status["ready"]:
        return
    for section in (
        *(_ports(status), _servers(status), _zones(status), _drops(status)),
        *(_server_drops(status), _rules(status, all_rules)),
    ):
        if lines := list(section):
            yield ""
            yield from lines


def _summary(status: dict[str, Any]) -> Iterator[str]:
    yield printable(f"controller  {status['state']}; up {span(status['uptime'])}")
    yield f"switch      {status['switch']}"
    yield printable(f"policy      revision {status['revision']}, from {status['policy']}")
    if status["confirm_by"]:
        left = span(status["confirm_by"] - time.time())
        yield f"            rolls back in {left} unless you run `fanwall confirm`"
    if status.get("signatures"):
        servers = status.get("servers", {})
        done = sum(
            (each["report"] or {}).get("progress") == "in_force" and each["live"]
            for each in servers.values()
        )
        yield f"signatures  the policy's, in force on {done} of {counted(len(servers), 'server')}"
    if pair := status.get("pair"):
        yield from (printable(f"pair        {line}") for line in pair_lines(pair))
    for problem in status["problems"]:
        yield printable(f"PROBLEM     {problem['message']}")
    for port in status.get("ports", {}).values():
        yield from (printable(f"PROBLEM     {problem}") for problem in port["problems"])
    yield from flood_lines(status)
    if routes := status.get("routes"):
        yield from _routes(routes)
    if log := status.get("log"):
        yield printable(f"log         {log['path']}{_log_faults(log)}")
        if syslog := log.get("syslog"):
            yield printable(f"syslog      {syslog['collector']}{_log_faults(syslog)}")
    if status.get("metrics"):
        yield f"metrics     {status['metrics']}"
    if status["ready"]:
        left = f"; {n:,} still to be adopted" if (n := status.get("unadopted")) else ""
        yield f"sessions    {status['sessions']:,} of {status['capacity']:,}{left}"
        yield f"blocked     {status['blocked']:,} networks"
        yield from (f"group       {line}" for line in group_lines(status.get("groups", {})))
        packets = status["packets"]
        ways = [f"{packets[key]:,} {way}" for key, way in FORWARDED.items() if packets.get(key)]
        yield f"forwarded   {', '.join(ways) or 'nothing yet'}"


def flood_lines(status: dict[str, Any]) -> Iterator[str]:
    for flood in status.get("floods", ()):
        rate = f"{flood['rate']:,} a second, " if flood["rate"] else ""
        size = f"{rate}for {span(flood['seconds'])}; {flood['limit']:,} a second may open sessions"
        yield printable(f"FLOOD       {flood['message']} ({size})")


def _log_faults(log: dict[str, Any]) -> str:
    lost = f"; {log['lost']:,} records lost" if log["lost"] else ""
    failing = f"; FAILING: {log['error']}" if log["error"] else ""
    waiting = f"; {log['waiting']:,} waiting" if failing and "waiting" in log else ""
    return f"{lost}{failing}{waiting}"


def _routes(routes: dict[str, Any]) -> Iterator[str]:
    yield from (printable(f"PROBLEM     {problem}") for problem in routes["problems"])
    if routes["learned"]:
        yield f"routes      {routes['learned']:,} learned; see `fanwall routes`"


def server_state(server: dict[str, int]) -> str:
    if not server["live"]:
        return "drained, down" if server["draining"] else "DOWN"
    if server["draining"]:
        return "draining" if server["sessions"] else "drained"
    return "FENCED" if server["fenced"] else "live"


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items() if count) or "-"


def _ports(status: dict[str, Any]) -> Iterator[str]:
    rows = [
        (
            *(number, port["name"] or "-", ", ".join(port["users"])),
            port["state"] if port["state"] in ("up", "unknown") else port["state"].upper(),
            str(port["mtu"] or "-"),
            "unknown" if port["losses"] is None else _listed(port["losses"]),
        )
        for number, port in status["ports"].items()
    ]
    if any(port["state"] != "unknown" for port in status["ports"].values()):
        yield from table(("PORT", "DEVICE", "FOR", "LINK", ">MTU", "LOST FRAMES"), rows)
    else:
        yield "This switch does not report its ports' links or losses."


def _servers(status: dict[str, Any]) -> Iterator[str]:
    servers = status["servers"]
    weights = sum(server["weight"] for server in servers.values()) or 1
    rows = [
        (
            name,
            server_state(server),
            f"{server['digest']:016x}"[:8] if server["live"] and server["digest"] else "-",
            f"{server['weight'] / weights:.0%}",
            *(f"{server[count]:,}" for count in _SERVER_COUNTS),
        )
        for name, server in servers.items()
    ]
    if rows:
        counts = (f">{count.upper()}" for count in _SERVER_COUNTS)
        yield from table(("SERVER", "STATE", "RULES", ">SHARE", *counts), rows)
    if len({server["digest"] for server in servers.values() if server["live"]} - {0}) > 1:
        yield "The servers' rules differ. Only those with the commonest rules share spread packets."
    fences = {name: server["fences"] for name, server in servers.items()}
    if any(fences.values()):
        yield f"Times fenced as a helper, for stalling or stopping: {_listed(fences)}."
    yield from home_nets(servers)
    yield from warnings(servers)


def _zones(status: dict[str, Any]) -> Iterator[str]:
    rows = [
        (name, f"{zone['sessions']:,}", f"{sum(zone_drops(zone).values()):,}")
        for name, zone in status["zones"].items()
    ]
    return table(("FROM ZONE", ">SESSIONS", ">DROPPED"), rows)


def _drops(status: dict[str, Any]) -> Iterator[str]:
    def by_zone(reason: str) -> str:
        counts = {name: zone_drops(zone)[reason] for name, zone in status["zones"].items()}
        return _listed(counts)

    rows = [
        (reason, f"{count:,}", by_zone(reason), MEANINGS[reason])
        for reason, count in drop_counts(status).most_common()
    ]
    if rows:
        yield from table(("DROPPED", ">PACKETS", "FROM ZONE", "WHY"), rows)


def _server_drops(status: dict[str, Any]) -> Iterator[str]:
    losses = {name: server_losses(server) for name, server in status["servers"].items()}
    rows = []
    for cause, meaning in (SERVER_MEANINGS | LINK_MEANINGS).items():
        counts = {name: lost[cause] for name, lost in losses.items()}
        if total := sum(counts.values()):
            rows.append((cause, f"{total:,}", _listed(counts), meaning))
    if rows:
        yield from table(("ON A SERVER", ">PACKETS", "SERVER", "WHY"), rows)


def _rules(status: dict[str, Any], all_rules: bool) -> Iterator[str]:
    hits = list(status["rules"].items())
    shown = hits
    if len(hits) > _RULES_SHOWN and not all_rules:
        shown = sorted(hits, key=lambda hit: -hit[1])[:_RULES_SHOWN]
    yield from table(("RULE", ">HITS"), [(name, f"{count:,}") for name, count in shown])
    if len(shown) < len(hits):
        yield f"These are the busiest of {len(hits):,} rules; --rules lists all."
