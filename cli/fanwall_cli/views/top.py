"""A live view of the servers, the fastest sessions and the drops."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from fanwall import api
from fanwall.errors import FanwallError
from fanwall.text import printable, scaled, span, table
from fanwall_cli.views.sessions import ends, names, path, protocol_name, table_with_names
from fanwall_cli.views.status import FORWARDED, flood_lines, server_state
from fanwall_controller.telemetry.drops import MEANINGS, drop_counts

_SESSIONS_ASKED = 100
_DROPS_SHOWN = 6
_SERVER_RATES = ("received", "inspected", "spread", "helped", "dropped", "shed", "carried")


@dataclass(frozen=True)
class Sample:
    status: dict[str, Any]
    sessions: list[dict[str, Any]]
    time: float = field(default_factory=time.monotonic)


def samples(interval: float) -> Iterator[tuple[Sample, Sample]]:
    """Yields (previous, current) samples. The first sample is paired with itself."""
    before = None
    for page in api.stream("busiest", count=_SESSIONS_ASKED, interval=interval):
        now = Sample(api.call("status"), json.loads(page))
        if not now.status["ready"]:
            raise FanwallError(f"the controller is not in charge: {now.status['state']}")
        yield before or now, now
        before = now


def watch(interval: float) -> None:
    """Redraws the screen until Ctrl-C, and reconnects if the controller restarts."""
    console = Console()
    api.call("status")
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            try:
                for before, now in samples(interval):
                    live.update(_styled(screen(before, now, console.height)), refresh=True)
            except FanwallError as error:
                live.update(Text(f"{printable(str(error))}\nTrying again."), refresh=True)
                time.sleep(1)


def _styled(lines: list[str]) -> Text:
    text = Text(no_wrap=True, overflow="crop")
    for above, line in zip(["-", *lines], lines, strict=False):
        text.append(line + "\n", style="reverse" if not above else "")
    text.highlight_words(["DOWN", "FENCED", "UNINSPECTED", "UNCONFIRMED", "FLOOD"], "bold red")
    text.rstrip()
    return text


def screen(before: Sample, now: Sample, height: int) -> list[str]:
    rates = _Rates(before, now)
    top = [*rates.summary(), "", *rates.servers()] if now.status["servers"] else [*rates.summary()]
    top += ["", *islice(rates.drops(), _DROPS_SHOWN + 1), ""]
    return top + list(_sessions(now.sessions[: max(height - len(top) - 1, 0)]))


class _Rates:
    def __init__(self, before: Sample, now: Sample) -> None:
        self._before, self._now = before.status, now.status
        self._seconds = now.time - before.time or 1

    def _rate(self, before: int, now: int) -> str:
        return scaled(max(now - before, 0) / self._seconds)  # a restart sets counters back

    def _of(self, group: str, key: str) -> str:
        return self._rate(self._before[group].get(key, 0), self._now[group].get(key, 0))

    def summary(self) -> Iterator[str]:
        status = self._now
        unconfirmed = " UNCONFIRMED" if status["confirm_by"] else ""
        yield (
            f"fanwall {time.strftime('%H:%M:%S')}  up {span(status['uptime'])}"
            f"  revision {status['revision']}{unconfirmed}  (Ctrl-C quits)"
        )
        yield (
            f"sessions:  {status['sessions']:,} of {status['capacity']:,};"
            f" {self._of('controller', 'opened')} new a second"
        )
        ways = [
            f"{self._of('packets', key)} {way}"
            for key, way in FORWARDED.items()
            if key in ("express", "released") or status["packets"].get(key)
        ]
        yield f"packets/s: {', '.join(ways)}"
        yield from flood_lines(status)

    def servers(self) -> Iterator[str]:
        rows = []
        for name, server in self._now["servers"].items():
            earlier = self._before["servers"].get(name, server)
            levels = (scaled(server["sessions"]), scaled(server["held"]))
            rates = (self._rate(earlier[key], server[key]) for key in _SERVER_RATES)
            rows.append((name, server_state(server), *levels, *rates, scaled(server["carrying"])))
        headings = (">IN/s", ">INSPECT/s", ">SPREAD/s", ">HELP/s", ">DROP/s", ">SHED/s")
        as_helper = (">CARRY/s", ">CARRYING")
        return table(("SERVER", "STATE", ">SESSIONS", ">HELD", *headings, *as_helper), rows)

    def drops(self) -> Iterator[str]:
        before, now = drop_counts(self._before), drop_counts(self._now)
        reasons = sorted(now, key=lambda reason: (before[reason] - now[reason], -now[reason]))
        rows = [
            (reason, self._rate(before[reason], now[reason]), scaled(now[reason]), MEANINGS[reason])
            for reason in reasons[:_DROPS_SHOWN]
        ]
        return table(("DROPPED", ">NOW/s", ">TOTAL", "WHY"), rows)


def _sessions(sessions: list[dict[str, Any]]) -> Iterator[str]:
    rows = [
        (
            scaled(session["bits_per_second"]),
            scaled(session["bytes"] + session["reply_bytes"]),
            path(session),
            protocol_name(session["protocol"]),
            *ends(session["protocol"], session),
            session["rule"],
            *names(session),
        )
        for session in sessions
    ]
    headings = (">BITS/s", ">BYTES", "PATH", "PROTO", "SOURCE", "DESTINATION", "RULE")
    return table_with_names(headings, rows)
