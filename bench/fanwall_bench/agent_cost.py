"""The CPU that a spread packet takes from its home's agent, and from Suricata."""

import json
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall_bench.elephant import Runs
from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.report import Report
from fanwall_bench.testbed import Testbed
from fanwall_lab.lab import Lab
from fanwall_lab.streams import Tally

_TICK_MICROSECONDS = 1e6 / os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Row:
    counted: str
    agent_microseconds: Figure
    suricata_microseconds: Figure
    ratio: Figure


@dataclass(frozen=True)
class AgentCost(Report):
    rows: list[Row]

    def title(self) -> str:
        return (
            "CPU for each spread packet. The agent's includes the ACKs, and its share as a helper"
        )

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "counted": row.counted,
                "home's agent, µs": row.agent_microseconds.show(2),
                "Suricata, µs": row.suricata_microseconds.show(2),
                "ratio": row.ratio.show(3),
            }
            for row in self.rows
        ]


def _cpu(lab: Lab) -> Counter[tuple[str, str, bool]]:
    """Microseconds so far, by server, by program, and by whether the kernel's are included."""
    used: Counter[tuple[str, str, bool]] = Counter()
    for name in lab.firewall.servers:
        state = json.loads((lab.firewall.server_directory(name) / "serve.json").read_text())
        for program in ("agents", "suricata"):
            for pid in state[program]:
                fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
                user, kernel = (round(int(ticks) * _TICK_MICROSECONDS) for ticks in fields[11:13])
                used[name, program, False] += user
                used[name, program, True] += user + kernel
    return used


def sample(lab: Lab, seconds: int) -> dict[bool, tuple[float, float]]:
    """The agent's and Suricata's cost in one run, without the kernel's time and with it."""
    tally, before = Tally(lab), _cpu(lab)
    Runs(lab).add(seconds)
    used, home, spread = _cpu(lab) - before, tally.home(), tally.total("spread")
    if not home or not spread:
        raise FanwallError("nothing spread under these rules; see `fanwall signatures audit`")
    judged = tally.judged()
    return {
        kernel: (
            used[home, "agents", kernel] / spread,
            sum(used[name, "suricata", kernel] for name in judged) / sum(judged.values()),
        )
        for kernel in (False, True)
    }


def measure(testbed: Testbed, servers: int, *, seconds: int, repeats: int) -> AgentCost:
    with testbed.lab(servers, "always") as lab:
        samples = []
        for repeat in range(1, repeats + 1):
            testbed.progress(f"run {repeat} of {repeats}")
            samples.append(sample(lab, seconds))
        rows = []
        for kernel, counted in ((False, "without the kernel"), (True, "with the kernel's I/O")):
            agent, suricata = (Figure.of([each[kernel][i] for each in samples]) for i in (0, 1))
            rows.append(Row(counted, agent, suricata, agent.over(suricata)))
        return AgentCost(Circumstances.of(lab.network.settings), rows)
