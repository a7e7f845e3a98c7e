"""What users wait for: whole commands from start to exit, each in turns with its peer."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fanwall.errors import FanwallError
from fanwall_bench.control import inputs
from fanwall_bench.control.callers import NETWORK
from fanwall_bench.control.capture import write_capture
from fanwall_bench.control.site import OUTBOUND, Run, Site, site
from fanwall_bench.figures import Figure, Machine
from fanwall_bench.report import Report
from fanwall_inspect.reference import reference_command
from fanwall_lab.firewall import LAB_RULES
from fanwall_lab.namespaces import Namespace
from fanwall_lab.processes import Command, require
from fanwall_lab.switches import SwitchKind

_WIRE = """
interfaces:
  near: {port: 1, zone: near, wire_to: far}
  far: {port: 2, zone: far}
rules: [{name: everything, action: inspect}]
inspection: {servers: {ids1: {port: 11}}}
"""


@dataclass(frozen=True)
class Sizes:
    policies: tuple[tuple[int, int], ...] = ((10, 25), (2502, 5000))  # rules and address objects
    sessions: int = 100_000
    short_list: int = 1000
    added_list: int = 100_000
    longest_list: int = 1_000_000  # it is loaded only once
    captures: tuple[int, ...] = (500, 25_000)  # packets


@dataclass(frozen=True)
class Row:
    command: str
    input: str
    seconds: Figure
    peer: str
    peer_seconds: Figure
    worst_delay_ms: Figure | None  # of a new session's first packet meanwhile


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


def _require(is_so: bool, work: str) -> None:
    if not is_so:
        raise FanwallError(f"{work} did not do its work")


class _Contest:
    """The peers run in a namespace of their own, which has no link."""

    def __init__(
        self, running: Site, nowhere: Namespace, repeats: int, progress: Callable[[str], None]
    ) -> None:
        self._site, self._nowhere = running, nowhere
        self._repeats, self._progress = repeats, progress
        self._directory = running.firewall.directory
        self._ours, self._theirs = self._directory / "input", self._directory / "input.nft"

    def _write(self, twins: inputs.Twins) -> None:
        self._ours.write_text(twins.fanwall)
        self._theirs.write_text(twins.nftables)

    def _time(self, command: Command) -> float:
        began = time.perf_counter()
        self._nowhere.run(*command)
        return time.perf_counter() - began

    def _row(
        self, names: tuple[str, str, str], turns: Iterator[tuple[Run, float]], *, live: bool = True
    ) -> Row:
        command, given, peer = names
        self._progress(f"{command}: {given}")
        runs, peers = zip(*turns, strict=True)
        seconds, worst = [run.seconds for run in runs], [max(run.delays_ms) for run in runs if live]
        delay = Figure.of(worst) if live else None
        return Row(command, given, Figure.of(seconds), peer, Figure.of(peers), delay)

    def check(self, rules: int, objects: int) -> Row:
        def turns() -> Iterator[tuple[Run, float]]:
            self._write(inputs.policy(rules, objects, 0))
            for _ in range(self._repeats):
                run = self._site.run("check", self._ours, probing=False)
                yield run, self._time(["nft", "-c", "-f", self._theirs])

        given = f"{rules:,} rules, {objects:,} objects"
        return self._row(("check", given, "nft -c -f"), turns(), live=False)

    def commit(self, rules: int, objects: int, sessions: int = 0) -> Row:
        """Each changes one rule of the policy in force. The first is the warm-up."""

        def turns() -> Iterator[tuple[Run, float]]:
            for edit in range(self._repeats + 1):
                self._write(inputs.policy(rules, objects, edit))
                turn = self._site.run("commit", self._ours), self._time(["nft", "-f", self._theirs])
                status = self._site.firewall.status()
                _require(len(status["rules"]) > rules and status["sessions"] > sessions, "commit")
                if edit:
                    yield turn

        beside = f"{sessions:,} sessions" if sessions else f"{objects:,} objects"
        return self._row(("commit", f"{rules:,} rules, {beside}", "nft -f"), turns())

    def block(self, entries: int, *, by_hand: bool, once: bool = False) -> Row:
        words = ("add", "--file", self._ours) if by_hand else ("reload",)
        firewall = self._site.firewall
        self._ours.write_text("")
        listed = "" if by_hand else f"block_lists: {self._ours}\n"
        firewall.call("commit", path="lists.yaml", text=f"{NETWORK}{listed}rules:\n{OUTBOUND}")

        def turns() -> Iterator[tuple[Run, float]]:
            twins = inputs.block_list(entries)
            for _ in range(1 if once else self._repeats):
                self._write(twins)
                self._nowhere.run("nft", "flush", "ruleset")
                yield self._site.run("block", *words), self._time(["nft", "-f", self._theirs])
                _require(firewall.status()["blocked"] == entries, "block")
                self._ours.write_text("")
                if by_hand:
                    firewall.call("block_remove", v4=[(0, 2**32 - 1)])
                elif not once:
                    firewall.call("block_reload", force=True)

        return self._row((f"block {words[0]}", f"{entries:,} networks", "nft -f"), turns())

    def replay(self, packets: int) -> Row:
        capture, out = self._directory / "input.pcap", self._directory / "replayed"
        self._ours.write_text(_WIRE)
        write_capture(capture, packets)

        def turns() -> Iterator[tuple[Run, float]]:
            for turn in range(self._repeats):
                logs = self._directory / f"suricata-{packets}-{turn}"
                peer = [*reference_command([LAB_RULES], logs), "-r", str(capture)]
                run = self._site.run("replay", self._ours, capture, "--out", out, probing=False)
                yield run, self._time(peer)
                alerts = (logs / "eve.json").read_text().count('"event_type":"alert"')
                summary = json.loads((out / "summary.json").read_text())
                _require((summary["packets"], summary["alerts"]) == (packets, alerts), "replay")

        return self._row(("replay", f"{packets:,} packets", "suricata -r"), turns(), live=False)


def measure(sizes: Sizes, repeats: int, progress: Callable[[str], None]) -> Commands:
    require("nft", "suricata")
    with Namespace.create() as nowhere:
        with site(SwitchKind.EMBEDDED) as running:
            contest = _Contest(running, nowhere, repeats, progress)
            rows = [contest.replay(packets) for packets in sizes.captures]
            rows += (contest.check(*size) for size in sizes.policies)
            rows += (contest.commit(*size) for size in sizes.policies)
            running.fill(sizes.sessions)
            running.wait_for_handshakes()
            rows.append(contest.commit(*sizes.policies[-1], sizes.sessions))
        with site(SwitchKind.EMBEDDED) as running:
            contest = _Contest(running, nowhere, repeats, progress)
            rows.append(contest.block(sizes.added_list, by_hand=True))
            rows.append(contest.block(sizes.short_list, by_hand=False))
            rows.append(contest.block(sizes.longest_list, by_hand=False, once=True))
    return Commands(Machine(), rows)
