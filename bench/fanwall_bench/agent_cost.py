"""The CPU that a spread packet takes from its home's agent, and from Suricata."""

import json
from dataclasses import dataclass
from functools import partial

from fanwall.errors import FanwallError
from fanwall_bench.cpu import Microseconds, Stopwatch
from fanwall_bench.elephant import megabits
from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.report import Report, Target
from fanwall_bench.testbed import Testbed
from fanwall_lab.lab import Lab
from fanwall_lab.streams import Tally

_AIM = 0.1


@dataclass(frozen=True)
class Row:
    counted: str
    agent_microseconds: Figure
    suricata_microseconds: Figure
    ratio: Figure


@dataclass(frozen=True)
class AgentCost(Report):
    ceiling_megabits_per_second: float  # of one home, if its agent had a core to itself
    rows: list[Row]

    def title(self) -> str:
        return (
            "CPU for each spread packet. The agent's includes the ACKs, and its share as a helper. "
            f"At that cost, a core is full at {self.ceiling_megabits_per_second:,.0f} Mb/s."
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

    def targets(self) -> list[Target]:
        alone, with_io = (row.ratio.median for row in self.rows)
        work = "The home agent's CPU for a spread packet"
        measured = f"{alone:.3f}; with I/O, {with_io:.2f}"
        return [Target(work, f"{_AIM} of Suricata's", measured, alone <= _AIM)]


def _stopwatch(lab: Lab, server: str, program: str) -> Stopwatch:
    state = json.loads((lab.firewall.server_directory(server) / "serve.json").read_text())
    return Stopwatch(state[program])


def sample(lab: Lab, seconds: int) -> tuple[Microseconds, Microseconds]:
    """What a packet costs the home's agent and Suricata, in one run."""
    tally = Tally(lab)
    agents, suricatas = (
        {server: _stopwatch(lab, server, program) for server in lab.firewall.servers}
        for program in ("agents", "suricata")
    )
    megabits(lab.network, seconds)
    home, spread, judged = tally.home(), tally.total("spread"), sum(tally.judged().values())
    if not home or not spread:
        raise FanwallError("nothing spread under these rules; see `fanwall signatures audit`")
    inspecting = zip(*(each.read() for each in suricatas.values()), strict=True)
    return (
        Microseconds(*(used / spread for used in agents[home].read())),
        Microseconds(*(sum(used) / judged for used in inspecting)),
    )


def measure(testbed: Testbed, servers: int, *, seconds: int, repeats: int) -> AgentCost:
    with testbed.lab(servers, "always") as lab:
        (samples,) = testbed.take_turns({"spread": partial(sample, lab, seconds)}, repeats).values()
        rows = []
        for part, counted in enumerate(("without the kernel", "with the kernel's I/O")):
            agent, suricata = (Figure.of([each[i][part] for each in samples]) for i in (0, 1))
            rows.append(Row(counted, agent, suricata, agent.over(suricata)))
        ceiling = 8 * testbed.mtu / rows[-1].agent_microseconds.median
        return AgentCost(Circumstances.of(lab.network.settings), ceiling, rows)
