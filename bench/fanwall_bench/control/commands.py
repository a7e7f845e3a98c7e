"""Times whole `fanwall` commands from start to exit, beside the same job in nft or Suricata."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from fanwall.errors import FanwallError
from fanwall_bench.control import inputs
from fanwall_bench.control.callers import NETWORK
from fanwall_bench.control.capture import write_capture
from fanwall_bench.control.site import OUTBOUND, Run, Site, site
from fanwall_bench.figures import Figure, Machine
from fanwall_bench.report import Report, Target
from fanwall_bench.rounds import Progress, run_rounds
from fanwall_inspect.reference import reference_command
from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.namespaces import Namespace
from fanwall_lab.processes import Command, require
from fanwall_lab.switches import SwitchKind

_TRANSPARENT = """
interfaces:
  near: {port: 1, zone: near, wire_to: far}
  far: {port: 2, zone: far}
rules: [{name: everything, action: inspect}]
inspection: {servers: {ids1: {port: 11}}}
"""

_LARGE_CAPTURE, _REPLAY_AIM = 250_000, 10  # packets, and the seconds that their replay may take

_Trial = Callable[[], tuple[Run, float]]  # returns fanwall's run, and the peer's seconds


@dataclass(frozen=True)
class Sizes:
    policies: tuple[tuple[int, int], ...] = ((10, 25), (2502, 5000))  # rules and address objects
    sessions: int = 100_000
    short_list: int = 1000
    added_list: int = 100_000
    longest_list: int = 1_000_000  # loaded only once, since that is slow
    captures: tuple[int, ...] = (500, _LARGE_CAPTURE)  # packets


@dataclass(frozen=True)
class Row:
    command: str
    input: str
    seconds: Figure
    peer: str
    peer_seconds: Figure
    worst_delay_ms: Figure | None  # of a new session's first packet, while the command runs


@dataclass(frozen=True)
class Commands(Report):
    rows: list[Row]

    def title(self) -> str:
        return "Commands from start to exit, on the embedded switch"

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "Command": row.command,
                "Input": row.input,
                "Seconds": row.seconds.show(2),
                "Peer": row.peer,
                "Its seconds": row.peer_seconds.show(2),
                "Worst delay, ms": (
                    f"{row.worst_delay_ms.median:,.0f}" if row.worst_delay_ms else ""
                ),
            }
            for row in self.rows
        ]

    def targets(self) -> list[Target]:
        return [
            Target(
                f"Replay of {row.input}",
                f"{_REPLAY_AIM} s",
                f"{row.seconds.median:.1f} s; `{row.peer}` takes {row.peer_seconds.median:.1f} s",
                row.seconds.median <= _REPLAY_AIM,
            )
            for row in self.rows
            if (row.command, row.input) == ("replay", f"{_LARGE_CAPTURE:,} packets")
        ]


def _require(is_so: bool, work: str) -> None:
    if not is_so:
        raise FanwallError(f"{work} did not do its work")


class _Comparisons:
    """Times each command and its peer. The peers run in an empty network namespace."""

    def __init__(
        self, running: Site, isolated: Namespace, repeats: int, progress: Progress
    ) -> None:
        self._site, self._isolated = running, isolated
        self._repeats, self._progress = repeats, progress
        self._directory = running.firewall.directory
        self._ours, self._theirs = self._directory / "input", self._directory / "input.nft"

    def _write(self, both: inputs.Equivalents) -> None:
        self._ours.write_text(both.fanwall)
        self._theirs.write_text(both.nftables)

    def _time(self, command: Command) -> float:
        began = time.perf_counter()
        self._isolated.run(*command)
        return time.perf_counter() - began

    def _row(
        self, names: tuple[str, str, str], trial: _Trial, *, live: bool = True, once: bool = False
    ) -> Row:
        """`live` says that the trial opens sessions meanwhile, whose delay is reported."""
        command, given, peer = names
        repeats = 1 if once else self._repeats
        [samples] = run_rounds({f"{command}, {given}": trial}, repeats, self._progress).values()
        runs, peers = zip(*samples, strict=True)
        seconds, worst = [run.seconds for run in runs], [max(run.delays_ms) for run in runs if live]
        delay = Figure.of(worst) if live else None
        return Row(command, given, Figure.of(seconds), peer, Figure.of(peers), delay)

    def check(self, rules: int, objects: int) -> Row:
        def trial() -> tuple[Run, float]:
            run = self._site.run("check", self._ours, probing=False)
            return run, self._time(["nft", "-c", "-f", self._theirs])

        self._write(inputs.policy(rules, objects, 0))
        given = f"{rules:,} rules, {objects:,} objects"
        return self._row(("check", given, "nft -c -f"), trial, live=False)

    def commit(self, rules: int, objects: int, sessions: int = 0) -> Row:
        """Each commit changes one rule of the policy in force."""
        edits = count()

        def trial() -> tuple[Run, float]:
            self._write(inputs.policy(rules, objects, next(edits)))
            times = self._site.run("commit", self._ours), self._time(["nft", "-f", self._theirs])
            status = self._site.firewall.status()
            _require(len(status["rules"]) > rules and status["sessions"] > sessions, "commit")
            return times

        trial()  # not counted, since it replaces the whole policy
        beside = f"{sessions:,} sessions" if sessions else f"{objects:,} objects"
        return self._row(("commit", f"{rules:,} rules, {beside}", "nft -f"), trial)

    def block(self, entries: int, *, by_hand: bool, once: bool = False) -> Row:
        words = ("add", "--file", self._ours) if by_hand else ("reload",)
        firewall = self._site.firewall
        self._ours.write_text("")
        listed = "" if by_hand else f"block_lists: {self._ours}\n"
        firewall.call("commit", path="lists.yaml", text=f"{NETWORK}{listed}rules:\n{OUTBOUND}")
        both = inputs.block_list(entries)

        def trial() -> tuple[Run, float]:
            self._write(both)
            self._isolated.run("nft", "flush", "ruleset")
            times = self._site.run("block", *words), self._time(["nft", "-f", self._theirs])
            _require(firewall.status()["blocked"] == entries, "block")
            self._ours.write_text("")
            if by_hand:
                firewall.call("block_remove", v4=[(0, 2**32 - 1)])
            elif not once:
                firewall.call("block_reload", force=True)
            return times

        return self._row((f"block {words[0]}", f"{entries:,} networks", "nft -f"), trial, once=once)

    def replay(self, packets: int) -> Row:
        capture, out = self._directory / "input.pcap", self._directory / "replayed"
        self._ours.write_text(_TRANSPARENT)
        write_capture(capture, packets)
        numbers = count()

        def trial() -> tuple[Run, float]:
            logs = self._directory / f"suricata-{packets}-{next(numbers)}"
            peer = [*reference_command([LAB_RULES], logs), "-r", str(capture)]
            run = self._site.run("replay", self._ours, capture, "--out", out, probing=False)
            peer_seconds = self._time(peer)
            alerts = (logs / "eve.json").read_text().count('"event_type":"alert"')
            summary = json.loads((out / "summary.json").read_text())
            _require((summary["packets"], summary["alerts"]) == (packets, alerts), "replay")
            return run, peer_seconds

        return self._row(("replay", f"{packets:,} packets", "suricata -r"), trial, live=False)


def measure(sizes: Sizes, repeats: int, progress: Progress) -> Commands:
    require("nft", "suricata")
    with Namespace.create() as isolated:
        with site(SwitchKind.EMBEDDED) as running:
            compare = _Comparisons(running, isolated, repeats, progress)
            rows = [compare.replay(packets) for packets in sizes.captures]
            rows += (compare.check(*size) for size in sizes.policies)
            rows += (compare.commit(*size) for size in sizes.policies)
            running.fill(sizes.sessions)
            running.wait_for_handshakes()
            rows.append(compare.commit(*sizes.policies[-1], sizes.sessions))
        with site(SwitchKind.EMBEDDED) as running:
            compare = _Comparisons(running, isolated, repeats, progress)
            rows.append(compare.block(sizes.added_list, by_hand=True))
            rows.append(compare.block(sizes.short_list, by_hand=False))
            rows.append(compare.block(sizes.longest_list, by_hand=False, once=True))
    return Commands(Machine(), rows)
