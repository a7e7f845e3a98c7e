"""The CPU that a packet takes from its home's agent while another server holds the packet.

The home is drained in mid-stream. It then keeps the session but is given no stripes, so its agent
does only a home's work.
"""

import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from fanwall.errors import FanwallError
from fanwall_bench.cpu import run_seconds
from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.links import LinkMeter
from fanwall_bench.payloads import TLS
from fanwall_bench.report import Report, Target
from fanwall_bench.rounds import run_rounds
from fanwall_bench.testbed import SERVER, Testbed
from fanwall_bench.transfer import streaming
from fanwall_lab.lab import Lab
from fanwall_lab.streams import Tally

_AIM_MICROSECONDS = 0.3
_SETTLING_SECONDS = 0.5  # for the drained home to release the stripes that it still holds
_IDLE_SECONDS = 2


class HomeApart(NamedTuple):
    """One stream whose home held no stripes."""

    megabits_per_second: float
    packets_per_second: float  # data packets, without the ACKs
    agent_cores: float  # the share of a core that the home's agent used
    offloaded: float  # the share of all packets that another server held and sent

    def microseconds(self, idle_cores: float = 0) -> float:
        """The agent's CPU for each data packet and its share of the ACKs."""
        return 1e6 * (self.agent_cores - idle_cores) / self.packets_per_second


@dataclass(frozen=True)
class Row:
    payload: str
    megabits_per_second: Figure
    offloaded: Figure
    microseconds: Figure
    microseconds_above_idle: Figure


@dataclass(frozen=True)
class AgentCost(Report):
    helpers: int
    idle_cores: float
    rows: list[Row]

    def title(self) -> str:
        return (
            f"CPU of a home's agent with {self.helpers} helpers, kernel included, for each data "
            f"packet and its ACKs. An idle agent uses {self.idle_cores:.2%} of a core."
        )

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "payload": row.payload,
                "Mb/s": row.megabits_per_second.show(0),
                "held elsewhere": f"{row.offloaded.median:.1%}",
                "µs in all": row.microseconds.show(2),
                "µs above idle": row.microseconds_above_idle.show(2),
            }
            for row in self.rows
        ]

    def targets(self) -> list[Target]:
        costs = {row.payload: row.microseconds_above_idle.median for row in self.rows}
        return [
            Target(
                "The home's CPU for a packet that another server holds, I/O included",
                f"{_AIM_MICROSECONDS} µs",
                ", ".join(f"{cost:.2f} µs for {payload}" for payload, cost in costs.items()),
                max(costs.values()) <= _AIM_MICROSECONDS,
            )
        ]


def _agents(lab: Lab, server: str) -> list[int]:
    state = lab.firewall.server_directory(server) / "serve.json"
    return list(json.loads(state.read_text())["agents"])


def idle_cores(lab: Lab) -> float:
    """The share of a core that a server's agent uses with no traffic."""
    servers = lab.firewall.servers
    pids = [pid for server in servers for pid in _agents(lab, server)]
    before = run_seconds(pids)
    time.sleep(_IDLE_SECONDS)
    return (run_seconds(pids) - before) / _IDLE_SECONDS / len(servers)


def home_apart(lab: Lab, seconds: int, payload: str) -> HomeApart:
    tally = Tally(lab)
    with ThreadPoolExecutor(1) as thread, streaming(lab.network, payload) as receive:
        if not (home := tally.home()):
            raise FanwallError("no server has reported the stream")
        # The call returns only when `wait` is over, and then moves the session.
        drain = thread.submit(lab.firewall.call, "drain", server=home, wait=seconds + 1)
        receive(_SETTLING_SECONDS)
        pids, tally, links = _agents(lab, home), Tally(lab), LinkMeter(lab.network)
        start, used = time.monotonic(), run_seconds(pids)
        rate = receive(seconds)
        elapsed, used = time.monotonic() - start, run_seconds(pids) - used
        links.stop()
        packets = max(links.host(SERVER).sent_packets, 1)
        offloaded = tally.total("offloaded") / max(tally.total("released"), 1)
    drain.result()
    lab.firewall.call("undrain", server=home)
    return HomeApart(rate, packets / elapsed, used / elapsed, offloaded)


def _row(payload: str, runs: Sequence[HomeApart], idle: float) -> Row:
    if not all(run.offloaded for run in runs):
        raise FanwallError("nothing spread under these rules; see `fanwall signatures audit`")
    return Row(
        payload,
        Figure.of([run.megabits_per_second for run in runs]),
        Figure.of([run.offloaded for run in runs]),
        Figure.of([run.microseconds() for run in runs]),
        Figure.of([run.microseconds(idle) for run in runs]),
    )


def measure(testbed: Testbed, servers: int, *, seconds: int, repeats: int) -> AgentCost:
    with testbed.lab(servers, "always") as lab:
        idle = idle_cores(lab)
        trials = {each: partial(home_apart, lab, seconds, each) for each in ("noise", TLS)}
        samples = run_rounds(trials, repeats, testbed.progress)
        rows = [_row(payload, runs, idle) for payload, runs in samples.items()]
        return AgentCost(Circumstances.of(lab.network.settings), servers - 1, idle, rows)
