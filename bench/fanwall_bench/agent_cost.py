"""The CPU that a spread packet takes from its home's agent, and from Suricata."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from fanwall.errors import FanwallError
from fanwall_bench.cpu import Microseconds, Stopwatch
from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.report import Report, Target
from fanwall_bench.rounds import run_rounds
from fanwall_bench.testbed import Testbed, received_packets, set_spread
from fanwall_bench.transfer import megabits
from fanwall_lab.lab import Lab
from fanwall_lab.streams import Tally

_AIM = 0.1


@dataclass(frozen=True)
class Row:
    counted: str
    agent_microseconds: Figure
    suricata_microseconds: Figure  # of a helper's Suricata
    ratio: Figure
    pinned_microseconds: Figure  # of a home's Suricata that inspects the whole stream
    pinned_ratio: Figure


@dataclass(frozen=True)
class AgentCost(Report):
    ceiling_megabits_per_second: float  # the most that a home's agent could pass on a whole core
    rows: list[Row]

    def title(self) -> str:
        return (
            "Microseconds of CPU for each data packet and its share of the ACKs. "
            f"A home's agent would fill a core at {self.ceiling_megabits_per_second:,.0f} Mb/s."
        )

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "counted": row.counted,
                "home's agent": row.agent_microseconds.show(2),
                "Suricata, pinned": row.pinned_microseconds.show(1),
                "ratio": row.pinned_ratio.show(3),
                "a helper's Suricata": row.suricata_microseconds.show(1),
                "ratio to that": row.ratio.show(3),
            }
            for row in self.rows
        ]

    def targets(self) -> list[Target]:
        alone, with_io = (row.pinned_ratio.median for row in self.rows)
        work = "The home agent's CPU for a spread packet"
        measured = f"{alone:.3f}; with I/O, {with_io:.2f}"
        return [Target(work, f"{_AIM} of Suricata's", measured, alone <= _AIM)]


def _stopwatch(lab: Lab, servers: Iterable[str], program: str) -> Stopwatch:
    states = (lab.firewall.server_directory(name) / "serve.json" for name in servers)
    return Stopwatch([pid for state in states for pid in json.loads(state.read_text())[program]])


def _per_packet(used: Microseconds, packets: int) -> Microseconds:
    return Microseconds(used.user / packets, used.total / packets)


def _spread(lab: Lab, seconds: int) -> tuple[Microseconds, Microseconds]:
    """A spread packet's cost to its home's agent (a helper too) and to a helper's Suricata."""
    set_spread(lab, "always")
    servers = lab.firewall.servers
    tally, suricatas = Tally(lab), _stopwatch(lab, servers, "suricata")
    agents = {name: _stopwatch(lab, [name], "agents") for name in servers}
    megabits(lab.network, seconds)
    home, spread = tally.home(), tally.total("spread")
    if not home or not spread:
        raise FanwallError("nothing spread under these rules; see `fanwall signatures audit`")
    agent = _per_packet(agents[home].read(), spread)
    return agent, _per_packet(suricatas.read(), sum(tally.judged().values()))


def _pinned(lab: Lab, seconds: int) -> Microseconds:
    set_spread(lab, "never")
    suricatas = _stopwatch(lab, lab.firewall.servers, "suricata")
    before = received_packets(lab.network)
    megabits(lab.network, seconds)
    return _per_packet(suricatas.read(), received_packets(lab.network) - before)


def measure(testbed: Testbed, servers: int, *, seconds: int, repeats: int) -> AgentCost:
    with testbed.lab(servers, "always") as lab:
        trial = {"spread, then pinned": lambda: (*_spread(lab, seconds), _pinned(lab, seconds))}
        [samples] = run_rounds(trial, repeats, testbed.progress).values()
        rows = []
        for part, counted in enumerate(("without the kernel", "with the kernel's I/O")):
            agent, helper, pinned = (
                Figure.of([cost[part] for cost in costs]) for costs in zip(*samples, strict=True)
            )
            rows.append(Row(counted, agent, helper, agent.over(helper), pinned, agent.over(pinned)))
        ceiling = 8 * testbed.mtu / rows[-1].agent_microseconds.median
        return AgentCost(Circumstances.of(lab.network.settings), ceiling, rows)
