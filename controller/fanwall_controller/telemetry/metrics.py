"""The controller's status as Prometheus metrics."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fanwall.errors import FanwallError
from fanwall_controller.p4runtime.endpoint import split_address
from fanwall_controller.telemetry.drops import MEANINGS, drop_counts, server_losses
from fanwall_controller.telemetry.server_report import PROGRESS

Status = dict[str, Any]
_Samples = Iterable[tuple[Any, ...]]  # the labels' values, and then the sample's

_SCRAPE_SECONDS = 5
_SERVER_GAUGES = {
    "live": "1 if the server is at work.",
    "draining": "1 if it gets no new sessions.",
    "fenced": "1 if the switch refuses what it sends as a helper.",
    "sessions": "Sessions whose home it is.",
    "weight": "Its share of spread packets, out of 256.",
    "held": "Packets whose home it is that now wait, in it or at a helper.",
    "carrying": "Packets that it now holds as a helper.",
    "capacity": "Packets a second that it could carry as a helper.",
}
_SERVER_COUNTS = (
    *("received", "released", "dropped", "shed", "inspected", "spread", "helped"),
    *("cleared", "suspect", "late", "offloaded", "carried"),
)
_CHALLENGE_OUTCOMES = "challenged", "proofs", "bad_proofs", "vouched", "unfit", "unanswered"


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    meaning: str,
    labels: tuple[str, ...],
    samples: _Samples,
) -> Metric:
    family = kind(f"fanwall_{name}", meaning, labels=labels)
    for *values, number in samples:
        family.add_metric(values, float(number))
    return family


_gauges, _counters = partial(_family, GaugeMetricFamily), partial(_family, CounterMetricFamily)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return _gauges(name, meaning, (), [(value,)])


def families(status: Status) -> Iterator[Metric]:
    yield _gauge("ready", "1 if this controller is in charge of its switch.", status["ready"])
    yield _gauge("policy_revision", "The revision in force.", status["revision"])
    yield _gauge("commit_unconfirmed", "1 if it awaits confirming.", bool(status["confirm_by"]))
    yield _counters(
        "controller_events", "What the controller did.", ("event",), status["controller"].items()
    )
    problems = Counter(problem["kind"] for problem in status["problems"])
    yield _gauges(
        "problems",
        "Faults to repair, which `fanwall status` names.",
        ("kind",),
        (
            (kind, problems[kind])
            for kind in (
                "policy",
                "block_list",
                "state",
                "stack",
                "dhcp",
                "part",
                "signatures",
                "pair",
            )
        ),
    )
    if file := status["log"]:
        yield _gauge("log_failing", "1 if the log cannot be written.", bool(file["error"]))
        yield _counters("log_lost_records", "Records never written.", (), [(file["lost"],)])
        syslog = file["syslog"] or {"error": None, "waiting": 0, "lost": 0}
        yield _gauge("syslog_failing", "1 if the collector takes nothing.", bool(syslog["error"]))
        yield _gauge("syslog_waiting_records", "Records not sent yet.", syslog["waiting"])
        yield _counters("syslog_lost_records", "Records never sent.", (), [(syslog["lost"],)])
    if pair := status["pair"]:
        roles = ((role, pair["role"] == role) for role in ("active", "standby", "fault"))
        yield _gauges("pair_role", "1 for this member's role.", ("role",), roles)
        yield _gauge("pair_linked", "1 if the link to the peer is up.", pair["linked"])
        yield _gauge("pair_caught_up", "1 if a standby has all of the state.", pair["caught_up"])
    yield from _usage_families(status)
    if status["ready"]:
        yield from _switch_families(status)
        yield from _route_families(status["routes"])
        yield from _port_families(status)
        yield from _server_families(status)


def _usage_families(status: Status) -> Iterator[Metric]:
    for label in ("application", "profile"):
        for count, what in (
            ("sessions", "Inspected sessions"),
            ("bytes", "Bytes of inspected sessions"),
        ):
            samples = ((name, totals[count]) for name, totals in status[f"{label}s"].items())
            yield _counters(f"{label}_{count}", f"{what} that have ended.", (label,), samples)
    yield _counters(
        "profile_refusals",
        "Sessions and DNS queries that a profile refused.",
        ("profile", "cause"),
        (
            (name, *count)
            for name, profile in status["profiles"].items()
            for count in profile["refusals"].items()
        ),
    )


def _switch_families(status: Status) -> Iterator[Metric]:
    zones, drops = status["zones"], drop_counts(status)
    yield _gauge("session_capacity", "Sessions that the switch has room for.", status["capacity"])
    yield _gauge("blocked_networks", "Networks in the block lists.", status["blocked"])
    yield _gauges(
        "sessions",
        "Open sessions, by the client's zone.",
        ("zone",),
        ((name, zone["sessions"]) for name, zone in zones.items()),
    )
    yield _counters(
        "switch_packets",
        "What the switch did with packets.",
        ("reason",),
        status["packets"].items(),
    )
    yield _counters(
        "dropped_packets",
        "Packets that the switch, the controller or a server dropped.",
        ("reason",),
        ((reason, drops[reason]) for reason in MEANINGS),
    )
    yield _counters(
        "zone_dropped_packets",
        "Packets that the switch dropped, by the zone that they came from.",
        ("zone", "reason"),
        (
            (name, reason, zone["packets"].get(reason, 0))
            for name, zone in zones.items()
            for reason in status["packets"]
            if reason in MEANINGS
        ),
    )
    rates = {
        zone: [flood["rate"] for flood in status["floods"] if flood["zone"] == zone]
        for zone in status["zones"]
    }
    for name, text, total in (
        ("floods", "Floods that are now being held off.", len),
        ("flood_packets_per_second", "First packets of those floods.", sum),
    ):
        yield _gauges(name, text, ("zone",), ((zone, total(each)) for zone, each in rates.items()))
    yield _counters("rule_hits", "First packets, by rule.", ("rule",), status["rules"].items())


def _route_families(routes: Status) -> Iterator[Metric]:
    yield _gauge("routes_learned", "Prefixes learned from the stack's daemons.", routes["learned"])
    yield _gauge("routes_refused", "Learned routes that are not in use.", routes["refused"])
    yield _gauges(
        "next_hop_up",
        "0 while the routes by this router are withdrawn.",
        ("interface", "via", "probe"),
        (
            (hop["interface"], hop["via"], hop["probe"] or "", not hop["withdrawn"])
            for hop in routes["next_hops"]
        ),
    )


def _port_families(status: Status) -> Iterator[Metric]:
    ports = status["ports"].items()
    yield _gauges(
        "port_up",
        "1 if its link is up. Absent if the switch does not tell.",
        ("port",),
        ((number, port["state"] == "up") for number, port in ports if port["state"] != "unknown"),
    )
    yield _counters(
        "port_lost_frames",
        "Frames lost at a port, outside the pipeline.",
        ("port", "cause"),
        ((number, *loss) for number, port in ports for loss in (port["losses"] or {}).items()),
    )


def _server_families(status: Status) -> Iterator[Metric]:
    servers = status["servers"].items()
    for field, meaning in _SERVER_GAUGES.items():
        samples = ((name, server[field]) for name, server in servers)
        yield _gauges(f"server_{field}", meaning, ("server",), samples)
    yield _counters(
        "server_fences",
        "Times that this controller has fenced it as a helper.",
        ("server",),
        ((name, server["fences"]) for name, server in servers),
    )
    yield _counters(
        "server_packets",
        "Packets since the server started. The stages overlap.",
        ("server", "stage"),
        ((name, stage, server[stage]) for name, server in servers for stage in _SERVER_COUNTS),
    )
    yield _counters(
        "server_dropped_packets",
        "Packets that a server dropped or shed since it started.",
        ("server", "cause"),
        ((name, *count) for name, server in servers for count in server_losses(server).items()),
    )
    yield _counters(
        "server_challenges",
        "SYNs and RSTs of floods that a server was sent, by what became of them.",
        ("server", "outcome"),
        ((name, each, server[each]) for name, server in servers for each in _CHALLENGE_OUTCOMES),
    )
    yield _counters(
        "server_lost_names",
        "Reports of an application, a domain or a refusal that it had no room for.",
        ("server",),
        ((name, server["names_lost"]) for name, server in servers),
    )
    reports = [(name, server["report"]) for name, server in servers if server["report"]]
    yield _gauges(
        "server_skipped_rules",
        "Rules that its Suricata rejects.",
        ("server",),
        ((name, report["skipped"]) for name, report in reports),
    )
    yield _gauges(
        "server_signatures",
        "1 for how far it has come with the signatures in force.",
        ("server", "progress"),
        ((name, step, report["progress"] == step) for name, report in reports for step in PROGRESS),
    )
    yield _counters(
        "server_lost_alerts",
        "Alerts that reached neither its log nor the controller.",
        ("server",),
        ((name, report["alerts_lost"]) for name, report in reports),
    )
    yield _counters(
        "alerts",
        "Alerts gathered from the servers.",
        ("server", "action"),
        (
            (name, action, status["alerts"].get(name, {}).get(action, 0))
            for name, _ in servers
            for action in ("allowed", "blocked")
        ),
    )


class _Scraper(Collector):
    """Runs in the web server's threads, and asks the controller's loop for the status."""

    def __init__(self, status: Callable[[], Coroutine[Any, Any, Status]]) -> None:
        self._status = status
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterable[Metric]:
        asking = asyncio.run_coroutine_threadsafe(self._status(), self._loop)
        try:
            return families(asking.result(_SCRAPE_SECONDS))
        except (FanwallError, TimeoutError):
            asking.cancel()
            return [_gauge("ready", "1 if this controller is in charge of its switch.", False)]


@contextmanager
def serving_metrics(
    address: str, status: Callable[[], Coroutine[Any, Any, Status]]
) -> Iterator[str]:
    """Yields the URL. Port 0 picks any free port."""
    host, port = split_address(address, "127.0.0.1:9464")
    registry = CollectorRegistry()
    registry.register(_Scraper(status))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise FanwallError(
            f"cannot serve metrics at {address}: {error.strerror};"
            " give --metrics another HOST:PORT, or `off`"
        ) from None
    try:
        yield f"http://{address.rpartition(':')[0]}:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()
