"""Runs one replay: starts a firewall, plays the capture, and writes the results."""

import heapq
import json
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.garbage import collector_paused
from fanwall_controller.telemetry import server_report
from fanwall_controller.telemetry.alert_sessions import as_monitored
from fanwall_controller.telemetry.alert_view import is_blocked
from fanwall_lab.firewall import Firewall, Settings
from fanwall_lab.rig import rig
from fanwall_lab.switches import SwitchKind
from fanwall_replay.capture import Capture
from fanwall_replay.pcap import open_capture
from fanwall_replay.player import OUTPUTS, Player, Progress
from fanwall_replay.primers import PRIMER_MAC, Primers
from fanwall_replay.profiles import Profiles
from fanwall_replay.quiescence import Status, counted_drops, server_total

# The most packets in flight that cannot overflow a queue. A home server holds 512 packets.
# BMv2 queues only 64 frames for a port, and the servers' messages share those with the packets.
WIDEST_WINDOW = {SwitchKind.EMBEDDED: 128, SwitchKind.BMV2: 16}

_ARRIVAL_ORDER = "--arrival-order"
_IGNORE_PRIMERS = f"--ignore-packet-outs-from={PRIMER_MAC.hex(':')}"
_EVE, _SUMMARY, _LOGS = "eve.json", "summary.json", "logs"
_OVERLOAD_REASONS = ("punt_rate", "dead_server")


@dataclass(frozen=True)
class Summary:
    packets: int  # equals forwarded + dropped
    forwarded: int
    dropped: int
    spread: int
    cleared: int
    offloaded: int
    inspected: int
    generated: int
    reordered: int
    alerts: int
    drops: dict[str, int]  # by reason
    rules: dict[str, int]
    helped: dict[str, int]  # by server
    captured: int
    checksums_completed: int
    oversize_cut: int
    switch: str
    seconds: float
    home_net: list[str]
    warnings: list[str]  # such as the rules that Suricata rejected


def settings_for(
    policy: Path,
    signatures: Sequence[Path],
    *,
    switch: SwitchKind = SwitchKind.EMBEDDED,
    servers: int | None = None,
    spread: str = "auto",
    config: Path | None = None,
    suricata_settings: Sequence[str] = (),
) -> Settings:
    """Settings for a firewall without rate limits or idle timeouts, which would lose packets."""
    return Settings(
        policy_file=policy,
        switch=switch,
        servers=servers,
        signatures=signatures[0],
        spread=spread,
        switch_options=(_ARRIVAL_ORDER, _IGNORE_PRIMERS) if switch is SwitchKind.EMBEDDED else (),
        controller_options=("--replay",),
        server_options=(
            *(f"--signatures={more}" for more in signatures[1:]),
            *([f"--config={config}"] if config else []),
            *(f"--set={setting}" for setting in suricata_settings),
        ),
    )


def replay(
    settings: Settings,
    capture_path: Path,
    out: Path,
    *,
    window: int | None = None,
    progress: Progress = lambda stage, done, total: None,
) -> Summary:
    widest = WIDEST_WINDOW[settings.switch]
    if window is not None and not 1 <= window <= widest:
        raise FanwallError(f"the window must be 1 to {widest} on the {settings.switch} switch")
    ordered = _ARRIVAL_ORDER in settings.switch_options
    primers = Primers(settings.policy)  # a bad policy is refused before the capture is read
    survey = primers.survey if _IGNORE_PRIMERS in settings.switch_options else None

    with ExitStack() as stack:
        stack.enter_context(collector_paused())
        progress("reading the capture", 0, None)
        capture = Capture(stack.enter_context(open_capture(capture_path)), survey)
        _clear(out, capture_path)
        # Not under `out`, since the path of a Unix socket must be short.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fanwall-")))
        stack.callback(_keep_logs, directory, out / _LOGS)
        progress("starting the firewall", 0, None)
        try:
            with (
                rig(settings, directory) as running,
                Player(running, out, window=window or widest, ordered=ordered) as player,
            ):
                _deal_homes(running.firewall)
                start = time.monotonic()
                status = player.play(capture, primers.batches, progress)
                seconds = time.monotonic() - start
                monitored = _monitored(running.firewall)
                profiles = Profiles(running.firewall)
                progress("stopping the firewall", 0, None)
            # Suricata logs its last alerts as it stops, so read the logs only now.
            alerts = _merge_events(running.firewall, out / _EVE, monitored, profiles)
            _refuse_losses(status)
            summary = _summarise(settings, capture, player, status, alerts, seconds)
            (out / _SUMMARY).write_text(json.dumps(asdict(summary), indent=2) + "\n")
        except OSError as error:
            raise FanwallError(f"{error.filename or 'replay'}: {error.strerror}") from None
    return summary


def _clear(out: Path, capture_path: Path) -> None:
    """Removes earlier results, so that a failed replay leaves none to be mistaken for its own."""
    results = [out / name for name in (*OUTPUTS, _EVE, _SUMMARY)]
    try:
        if any(result.exists() and result.samefile(capture_path) for result in results):
            raise FanwallError(f"{capture_path}: it would be overwritten; choose another --out")
        out.mkdir(parents=True, exist_ok=True)
        for result in results:
            result.unlink(missing_ok=True)
    except FileExistsError:
        raise FanwallError(f"{out}: not a directory") from None
    except OSError as error:
        raise FanwallError(f"{error.filename}: {error.strerror}") from None


def _deal_homes(firewall: Firewall) -> None:
    """Has the servers join again in a fixed order, so that each replay picks the same homes.

    The first to join is the home of all sessions under rules that need a single home. That is the
    last server here, because the first stripes of every session go to the first servers.
    """
    others = list(firewall.server_namespaces)[:-1]
    for name in others:
        firewall.call("drain", server=name)
    for name in others:
        firewall.call("undrain", server=name)
        firewall.wait_ready()


def _keep_logs(directory: Path, logs: Path) -> None:
    for log in directory.rglob("*.log"):
        copy = logs / log.relative_to(directory)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(log, copy)


def _monitored(firewall: Firewall) -> set[str]:
    """The Community IDs of the monitored sessions."""
    if not any(rule.action.monitors for rule in firewall.settings.policy.rules):
        return set()
    sessions = firewall.call("sessions", ended=True)
    return {session["community_id"] for session in sessions if session["monitored"]}


def _merge_events(
    firewall: Firewall, merged: Path, monitored: Collection[str], profiles: Profiles
) -> int:
    """Merges the servers' EVE logs, whose lines start with the time. Returns the alert count."""
    with ExitStack() as stack, merged.open("wb") as output:
        paths = (firewall.server_directory(name) / _EVE for name in firewall.server_namespaces)
        logs = [stack.enter_context(path.open("rb")) for path in paths if path.exists()]
        alerts = 0
        for line in heapq.merge(*logs, profiles.refusals):
            is_alert = b'"event_type":"alert"' in line
            line = profiles.with_real_action(line) if is_alert else line
            output.write(_with_real_action(line, monitored) if is_alert and monitored else line)
            alerts += is_alert
    return alerts


def _with_real_action(line: bytes, monitored: Collection[str]) -> bytes:
    """Suricata logs "blocked" for a monitored session too, though its packet was forwarded."""
    alert = json.loads(line.decode(errors="replace"))
    if not is_blocked(alert) or alert.get("community_id") not in monitored:
        return line
    return json.dumps(as_monitored(alert), separators=(",", ":")).encode() + b"\n"


def _refuse_losses(status: Status) -> None:
    losses = Counter({"shed by servers": server_total(status, "shed")})
    losses.update({reason: status["packets"].get(reason, 0) for reason in _OVERLOAD_REASONS})
    losses.update({name: n for name, n in status["controller"].items() if name.startswith("shed_")})
    if status["controller"].get("fault"):
        raise FanwallError(f"the controller failed on a packet; see {_LOGS}/controller.log")
    if +losses:
        causes = ", ".join(f"{count} {cause}" for cause, count in (+losses).items())
        raise FanwallError(f"packets were lost for lack of room ({causes}), so there is no result")


def _summarise(
    settings: Settings,
    capture: Capture,
    player: Player,
    status: Status,
    alerts: int,
    seconds: float,
) -> Summary:
    counts = player.counts
    drops = player.unsent + counted_drops(status)
    drops["controller"] = counts["dropped"] - drops.total()
    return Summary(
        packets=counts["packets"],
        forwarded=counts["forwarded"],
        dropped=counts["dropped"],
        spread=server_total(status, "spread"),
        cleared=server_total(status, "cleared"),
        offloaded=server_total(status, "offloaded"),
        inspected=server_total(status, "inspected"),
        generated=counts["generated"],
        reordered=counts["reordered"],
        alerts=alerts,
        drops=dict((+drops).most_common()),
        rules=status["rules"],
        helped={name: server.get("helped", 0) for name, server in status["servers"].items()},
        captured=capture.packets,
        checksums_completed=capture.completed,
        oversize_cut=counts["cut"],
        switch=settings.switch,
        seconds=round(seconds, 3),
        home_net=server_report.home_nets(status["servers"]),
        warnings=server_report.warnings(status["servers"]),
    )
