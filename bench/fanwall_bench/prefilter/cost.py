"""The same tail packets through the prefilter and through plain Suricata, by CPU time."""

import tempfile
from dataclasses import dataclass
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path

from fanwall import native
from fanwall.errors import FanwallError
from fanwall.flows import TCP, Flow
from fanwall.system import Account, run
from fanwall_bench import payloads
from fanwall_bench.figures import Figure, Machine
from fanwall_bench.prefilter.hostile import hostile_payloads
from fanwall_bench.prefilter.peer import Download, Peer, reading_suricata
from fanwall_bench.report import Report, Target
from fanwall_bench.rounds import Progress
from fanwall_inspect.agent.matcher import Matcher, Tuple, build
from fanwall_inspect.prefilter.compiler import compile_prefilter
from fanwall_inspect.ruleset import Sources, load_ruleset
from fanwall_inspect.suricata.site_settings import parse_size

_SEGMENT_BYTES = 1448
_SEGMENTS = 1448  # of each run: nearly all of a payload's 2 MiB
_PAST_THE_HEAD = 100  # segments; Suricata has by then inspected all that it reassembled
_SERVER, _CLIENT = int(IPv4Address("198.51.100.2")), int(IPv4Address("10.0.1.2"))
_FIRST_CLIENT_PORT = 40_000
_DIGEST = 1
_TIMER = Path(__file__).with_name("timer.c"), native.DIRECTORY / "clock.h"


@dataclass(frozen=True)
class Row:
    payload: str
    microseconds: Figure
    suspect: float  # the share of the packets that the prefilter does not clear
    suricata_microseconds: Figure
    ratio: Figure  # the prefilter's time over Suricata's


@dataclass(frozen=True)
class PrefilterCost(Report):
    signatures: str
    port: int
    rows: list[Row]

    def title(self) -> str:
        return (
            f"CPU time for a tail packet of {_SEGMENT_BYTES:,} bytes from port {self.port}, "
            f"with {self.signatures}"
        )

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "payload": row.payload,
                "prefilter, µs": row.microseconds.show(2),
                "suspects": f"{row.suspect:.1%}",
                "suricata -r, µs": row.suricata_microseconds.show(2),
                "ratio": f"{row.ratio.median:.2f}",
            }
            for row in self.rows
        ]

    def targets(self) -> list[Target]:
        worst = max(self.rows, key=lambda row: row.ratio.median)
        return [
            Target(
                "The prefilter's CPU time over Suricata's, on its worst payload",
                "at most 1x",
                f"{worst.ratio.median:.2f}x, on {worst.payload}",
                worst.ratio.median <= 1,
            )
        ]


def _segments(content: bytes, count: int) -> list[bytes]:
    size = count * _SEGMENT_BYTES
    stream = content * (size // len(content) + 1)
    return [stream[start : start + _SEGMENT_BYTES] for start in range(0, size, _SEGMENT_BYTES)]


@dataclass(frozen=True)
class _Comparison:
    program: Path
    peer: Peer
    head_segments: int
    repeats: int

    def row(self, payload: str, content: bytes, flow: Flow) -> Row:
        segments, download = _segments(content, _SEGMENTS), Download(flow)
        (file := self.program.with_name("input")).write_bytes(
            bytes(Tuple.of(flow)) + b"".join(segments)
        )
        # A hostile head could fail a parser, and Suricata would then drop the tail unread.
        head = download.carry(_segments(payloads.content("noise"), self.head_segments))
        self.peer.nanoseconds([*download.handshake(), *head])
        timer = build(_TIMER), self.program, _DIGEST, _SEGMENT_BYTES, file
        ours, theirs = [], []
        for _ in range(self.repeats):
            nanoseconds, suspects = map(int, run(*timer, timeout=300).split())
            ours.append(nanoseconds / 1000 / _SEGMENTS)
            theirs.append(self.peer.nanoseconds(download.carry(segments)) / 1000 / _SEGMENTS)
        cost, peers_cost = Figure.of(ours), Figure.of(theirs)
        return Row(payload, cost, suspects / _SEGMENTS, peers_cost, cost.over(peers_cost))


def _flow(port: int, number: int) -> Flow:
    return Flow(4, TCP, _SERVER, _CLIENT, port, _FIRST_CLIENT_PORT + number)


def measure(signatures: Path, port: int, repeats: int, progress: Progress) -> PrefilterCost:
    progress("compiling the prefilter")
    ruleset = load_ruleset(Sources([signatures]), Account.unprivileged())
    if not (depth := parse_size(ruleset.settings.get("stream.reassembly.depth", "0"))):
        raise FanwallError("stream.reassembly.depth is 0 or not set, so no session has a tail")
    program = compile_prefilter(ruleset.filters, [], [], ruleset.settings, _DIGEST)
    progress("looking for slow payloads")
    with Matcher(program) as matcher:
        suspects = partial(matcher.suspects, Tuple.of(_flow(port, 0)))
        contents = {name: payloads.content(name) for name in payloads.CLEAR}
        contents |= hostile_payloads(ruleset.filters, suspects, _SEGMENT_BYTES)
    progress("waiting for Suricata")
    with (
        tempfile.TemporaryDirectory(prefix="fanwall-") as directory,
        reading_suricata(signatures, Path(directory)) as peer,
    ):
        (file := Path(directory, "prefilter")).write_bytes(program)
        comparison = _Comparison(file, peer, depth // _SEGMENT_BYTES + _PAST_THE_HEAD, repeats)
        rows = []
        for number, (payload, content) in enumerate(contents.items()):
            progress(payload)
            rows.append(comparison.row(payload, content, _flow(port, number)))
    return PrefilterCost(Machine(), signatures.name, port, rows)
