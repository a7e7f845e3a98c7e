"""The simulator's rate for one stream, beside a lab's.

Each round is one download, during which more and more servers are drained. So the runs that give
the simulator its inputs are seconds from those that it predicts, and the machine's drift cancels.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import NamedTuple

from fanwall.errors import FanwallError
from fanwall_bench.cpu import group_seconds
from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.report import Report, Target, counted
from fanwall_bench.rounds import run_rounds
from fanwall_bench.simulate.engine import simulate
from fanwall_bench.simulate.hardware import Hardware
from fanwall_bench.simulate.models import MODELS
from fanwall_bench.testbed import Testbed
from fanwall_bench.transfer import SPREADING_SECONDS, streaming
from fanwall_lab.lab import Lab, drain_all_but
from fanwall_lab.streams import Tally, shares

_PREDICTED = 2, 4, 8  # servers
_CALIBRATING = 6  # servers, besides the run on one
_AIM = 0.15
_IDLE_SECONDS = 3
_SETTLING_SECONDS = 0.6  # for the window that was in flight under the last set of servers

_Receive = Callable[[float], float]


class Run(NamedTuple):
    """A server's use is its CPU above idle, over all that its cap leaves it above idle."""

    megabits_per_second: float
    home_use: float
    helpers_use: float  # the sum over the other servers at work
    home_share: float  # of the stripes


Round = dict[int, Run]  # by the number of servers


def calibrated(runs: Round) -> Hardware:
    """Speeds come from CPU time, since the rate of a spread stream also includes its stalls."""
    server_speed, spread = 1e6 * runs[1].megabits_per_second, runs[_CALIBRATING]
    rate = 1e6 * spread.megabits_per_second
    directing = spread.home_use - rate * spread.home_share / server_speed  # suspects included
    use = (spread.home_use + spread.helpers_use) / _CALIBRATING
    return Hardware(
        server_speed=server_speed,
        efficiency=1,
        helper_speed=rate * (1 - spread.home_share) / spread.helpers_use,
        agent_speed=rate / directing if directing > 0 else math.inf,
        stall=max(1 / use - 1, 0) / (_CALIBRATING - 1),
        head=0,  # it passes during the warm-up
    )


@dataclass(frozen=True)
class Row:
    servers: int
    megabits_per_second: Figure
    simulated_megabits_per_second: Figure
    ratio: Figure  # simulated over measured, within each round


@dataclass(frozen=True)
class Comparison:
    payload: str
    rows: list[Row]
    rounds: list[Round]


@dataclass(frozen=True)
class SimulatorCheck(Report):
    seconds: int
    comparisons: list[Comparison]

    def title(self) -> str:
        rounds = counted(len(self.comparisons[0].rounds), "round")
        return f"One download in Mb/s, measured and simulated, in {rounds} of {self.seconds} s runs"

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "payload": each.payload,
                "inputs": "" if index else _show_inputs(each.rounds),
                "servers": str(row.servers),
                "lab": row.megabits_per_second.show(0),
                "simulated": row.simulated_megabits_per_second.show(0),
                "ratio": row.ratio.show(2),
            }
            for each in self.comparisons
            for index, row in enumerate(each.rows)
        ]

    def targets(self) -> list[Target]:
        errors = [row.ratio.median - 1 for each in self.comparisons for row in each.rows]
        close = sum(abs(error) <= _AIM for error in errors)
        counts = ", ".join(map(str, _PREDICTED))
        work = f"The simulator on {counts} servers, calibrated on other runs"
        measured = f"{min(errors):+.0%} to {max(errors):+.0%}; {close} of {len(errors)} within"
        return [Target(work, f"within {_AIM:.0%}", measured, close == len(errors))]


def _show_inputs(rounds: Sequence[Round]) -> str:
    server, helper, agent, stall = (
        median(getattr(calibrated(runs), name) for runs in rounds)
        for name in ("server_speed", "helper_speed", "agent_speed", "stall")
    )
    speeds = f"server {server / 1e6:.0f}, helper {helper / 1e6:.0f}, agent {agent / 1e6:.0f}"
    return f"{speeds}, stall {stall:.3f}"


def _cores_during(lab: Lab, wait: Callable[[], float | None]) -> tuple[float, dict[str, float]]:
    """What `wait` returns, and the share of a core that each server used meanwhile."""
    groups = lab.caps.groups
    start, before = time.monotonic(), {name: group_seconds(groups[name]) for name in groups}
    result = wait() or 0
    elapsed = time.monotonic() - start
    return result, {name: (group_seconds(groups[name]) - before[name]) / elapsed for name in groups}


@dataclass(frozen=True)
class _Download:
    lab: Lab
    receive: _Receive
    home: str
    idle_cores: float
    spare_cores: float  # the rest of the cap

    def run(self, helpers: Collection[str], seconds: int) -> Run:
        self._drain_all_but(helpers)
        self.receive(_SETTLING_SECONDS)
        tally = Tally(self.lab)
        rate, cores = _cores_during(self.lab, partial(self.receive, seconds))
        use = {name: (used - self.idle_cores) / self.spare_cores for name, used in cores.items()}
        home_share = shares(tally.by_server("carried"))[self.home]
        return Run(rate, use[self.home], sum(use[name] for name in helpers), home_share)

    def _drain_all_but(self, helpers: Collection[str]) -> None:
        """Keeps the home too. A drain waits for held packets, so the download is read meanwhile."""
        firewall = self.lab.firewall
        with ThreadPoolExecutor(len(firewall.servers)) as threads:
            drains = [
                threads.submit(firewall.call, "drain", server=name, wait=0)
                for name, server in firewall.status()["servers"].items()
                if name not in (self.home, *helpers) and not server["draining"]
            ]
            while not all(drain.done() for drain in drains):
                self.receive(0.05)
        for drain in drains:
            drain.result()


def _round(lab: Lab, payload: str, seconds: int, idle_cores: float, turn: Iterator[int]) -> Round:
    drain_all_but(lab, max(_PREDICTED))
    tally, spare_cores = Tally(lab), (lab.network.settings.server_cpu or 1) - idle_cores
    with streaming(lab.network, payload, download=True) as receive:
        receive(SPREADING_SECONDS)
        if not (home := tally.home()) or not tally.total("offloaded"):
            raise FanwallError("nothing spread under these rules; see `fanwall signatures audit`")
        download = _Download(lab, receive, home, idle_cores, spare_cores)
        # Servers differ in speed, so each round keeps others for its smaller runs.
        others = [name for name in lab.firewall.servers if name != home]
        first = next(turn) % len(others)
        others = others[first:] + others[:first]
        # Servers only leave, since one that joined would bring an outdated capacity.
        counts = sorted((1, _CALIBRATING, *_PREDICTED), reverse=True)
        return {count: download.run(others[: count - 1], seconds) for count in counts}


def compare(payload: str, rounds: list[Round]) -> Comparison:
    traffic, inputs, rows = MODELS["elephant"](), list(map(calibrated, rounds)), []
    for servers in _PREDICTED:
        measured = Figure.of([runs[servers].megabits_per_second for runs in rounds])
        simulated = Figure.of(
            [simulate(traffic, each, "fanwall", servers).throughput / 1e6 for each in inputs]
        )
        rows.append(Row(servers, measured, simulated, simulated.over(measured)))
    return Comparison(payload, rows, rounds)


def measure(
    testbed: Testbed, payloads: Sequence[str], *, seconds: int, repeats: int
) -> SimulatorCheck:
    if not testbed.server_cpu:
        raise FanwallError("this benchmark needs capped servers; set --server-cpu")
    with testbed.lab(max(_PREDICTED)) as lab:
        testbed.progress("measuring idle servers")
        idle_cores = median(_cores_during(lab, partial(time.sleep, _IDLE_SECONDS))[1].values())
        if idle_cores > testbed.server_cpu / 2:
            raise FanwallError(f"an idle server uses {idle_cores:.2g} cores; raise --server-cpu")
        comparisons = []
        for payload in payloads:
            trial = partial(_round, lab, payload, seconds, idle_cores, iter(range(repeats)))
            rounds = run_rounds({payload: trial}, repeats, testbed.progress)[payload]
            comparisons.append(compare(payload, rounds))
        return SimulatorCheck(Circumstances.of(lab.network.settings), seconds, comparisons)
