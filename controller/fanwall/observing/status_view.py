"""The controller's status as text."""

import time
from collections.abc import Iterator
from typing import Any

from fanwall.observing.drops import MEANINGS, drop_counts
from fanwall.observing.text import printable, span, table

_RULES_SHOWN = 30
FORWARDED = {
    "express": "express",
    "released": "inspected",
    "monitored": "monitored",
    "bypassed": "UNINSPECTED for want of a server",
    "stateless": "stateless",
}
_SERVER_COUNTS = ("sessions", "held", "received", "spread", "helped", "dropped", "shed")


def status_lines(status: dict[str, Any], all_rules: bool = False) -> Iterator[str]:
    yield from summary_lines(status)
    if not status["ready"]:
        return
    for section in (_servers(status), _zones(status), _drops(status), _rules(status, all_rules)):
        if lines := list(section):
            yield ""
            yield from lines


def summary_lines(status: dict[str, Any]) -> Iterator[str]:
    yield printable(f"controller  {status['state']}; up {span(status['uptime'])}")
    yield f"switch      {status['switch']}"
    yield printable(f"policy      revision {status['revision']}, from {status['policy']}")
    if status["confirm_by"]:
        left = span(status["confirm_by"] - time.time())
        yield f"            rolls back in {left} unless you run `fanwall confirm`"
    if log := status.get("log"):
        lost = f"; {log['lost']:,} records lost" if log["lost"] else ""
        failing = f"; FAILING: {log['error']}" if log["error"] else ""
        yield printable(f"log         {log['path']}{lost}{failing}")
    if status.get("metrics"):
        yield f"metrics     {status['metrics']}"
    if status["ready"]:
        yield f"sessions    {status['sessions']:,} of {status['capacity']:,}"
        yield f"blocked     {status['blocked']:,} networks"
        packets = status["packets"]
        ways = [f"{packets[key]:,} {way}" for key, way in FORWARDED.items() if packets.get(key)]
        yield f"forwarded   {', '.join(ways) or 'nothing yet'}"


def server_state(server: dict[str, int]) -> str:
    if not server["live"]:
        return "drained, down" if server["draining"] else "DOWN"
    if server["draining"]:
        return "draining" if server["sessions"] else "drained"
    return "live"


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


def _zones(status: dict[str, Any]) -> Iterator[str]:
    rows = [
        (
            name,
            f"{zone['sessions']:,}",
            f"{sum(zone['packets'].get(reason, 0) for reason in MEANINGS):,}",
        )
        for name, zone in status["zones"].items()
    ]
    return table(("FROM ZONE", ">SESSIONS", ">DROPPED"), rows)


def _drops(status: dict[str, Any]) -> Iterator[str]:
    def by_zone(reason: str) -> str:
        counts = {name: zone["packets"].get(reason) for name, zone in status["zones"].items()}
        return ", ".join(f"{name} {count:,}" for name, count in counts.items() if count) or "-"

    rows = [
        (reason, f"{count:,}", by_zone(reason), MEANINGS[reason])
        for reason, count in drop_counts(status).most_common()
    ]
    if rows:
        yield from table(("DROPPED", ">PACKETS", "FROM ZONE", "WHY"), rows)


def _rules(status: dict[str, Any], all_rules: bool) -> Iterator[str]:
    hits = list(status["rules"].items())
    shown = hits
    if len(hits) > _RULES_SHOWN and not all_rules:
        shown = sorted(hits, key=lambda hit: -hit[1])[:_RULES_SHOWN]
    yield from table(("RULE", ">HITS"), [(name, f"{count:,}") for name, count in shown])
    if len(shown) < len(hits):
        yield f"These are the busiest of {len(hits):,} rules; --rules lists all."
