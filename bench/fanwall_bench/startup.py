"""How long `fanwall lab up` and `lab down` take, beside starting one plain Suricata."""

import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fanwall.system import run
from fanwall_bench.figures import Figure, Machine
from fanwall_bench.peers import AF_PACKET, inline_suricata
from fanwall_bench.report import Report
from fanwall_bench.rounds import run_rounds
from fanwall_bench.testbed import Testbed
from fanwall_lab.firewall import FANWALL

_TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class Row:
    what: str
    up_seconds: Figure
    down_seconds: Figure


@dataclass(frozen=True)
class Startup(Report):
    signatures: str
    rows: list[Row]

    def title(self) -> str:
        return f"Seconds until traffic flows, and until all is gone, with {self.signatures}"

    def table(self) -> list[dict[str, str]]:
        return [
            {"lab": row.what, "up": row.up_seconds.show(1), "down": row.down_seconds.show(1)}
            for row in self.rows
        ]


def _lab(testbed: Testbed, servers: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory(prefix="fanwall-") as directory:
        lab = ("env", f"FANWALL_RUN_DIR={directory}/run", *FANWALL, "lab")
        policy = testbed.write_policy(Path(directory))
        options = "--servers", servers, "--switch", testbed.switch, "--signatures"
        start = time.monotonic()
        try:
            up = *lab, "up", "--policy", policy, *options, testbed.signatures
            run(*up, timeout=_TIMEOUT_SECONDS)
            ready = time.monotonic()
        finally:
            run(*lab, "down", timeout=120)
        return ready - start, time.monotonic() - ready


def _peer(testbed: Testbed) -> tuple[float, float]:
    start = time.monotonic()
    with inline_suricata(testbed) as peer:
        peer.ready()
        ready = time.monotonic()
    return ready - start, time.monotonic() - ready


def measure(testbed: Testbed, servers: int, *, repeats: int) -> Startup:
    sides = {
        "fanwall, 1 server": partial(_lab, testbed, 1),
        f"fanwall, {servers} servers": partial(_lab, testbed, servers),
        AF_PACKET: partial(_peer, testbed),
    }
    rows = [
        Row(what, *(Figure.of(times) for times in zip(*runs, strict=True)))
        for what, runs in run_rounds(sides, repeats, testbed.progress).items()
    ]
    return Startup(Machine(), testbed.signatures.name, rows)
