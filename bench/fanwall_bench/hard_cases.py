"""The benchmarks `agent`, `suspects` and `slow-server` in one lab, which loads its rules once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from fanwall.errors import FanwallError
from fanwall_bench import agent_cost, slow_server, suspects
from fanwall_bench.figures import Circumstances
from fanwall_bench.report import Report, Target
from fanwall_bench.testbed import Testbed, set_spread
from fanwall_lab.lab import Lab


@dataclass(frozen=True)
class HardCases(Report):
    parts: dict[str, Report]  # by the name of the benchmark

    def title(self) -> str:
        return "A suspect in every stripe, the home's cost, and a slow server"

    def table(self) -> list[dict[str, str]]:
        return [
            {"benchmark": name, "result": "; ".join(f"{k}: {v}" for k, v in row.items() if v)}
            for name, part in self.parts.items()
            for row in part.table()
        ]

    def targets(self) -> list[Target]:
        return [target for part in self.parts.values() for target in part.targets()]


@dataclass(frozen=True, kw_only=True)
class _Lender(Testbed):
    """Hands out a running lab, under this testbed's cap, in place of a new one."""

    running: Lab

    @contextmanager
    def lab(self, servers: int, spread: str = "auto") -> Iterator[Lab]:
        assert self.server_cpu
        for name in self.running.firewall.servers:
            self.running.caps.set(name, self.server_cpu)
        set_spread(self.running, spread)
        yield self.running


def measure(
    testbed: Testbed, servers: int, *, seconds: int, repeats: int, slow_server_cpu: float
) -> HardCases:
    if not testbed.server_cpu:
        raise FanwallError("these benchmarks need capped servers; set --server-cpu")
    slow_server.check_cap(slow_server_cpu, "--slow-server-cpu")
    with suspects.with_marking_rule(testbed) as marking, marking.lab(servers, "always") as lab:
        lender = _Lender(**vars(marking), running=lab)
        # Each part leaves the helpers' shares uneven. `suspects` needs them even, so it is first.
        # `agent` drains the home, and `slow-server` waits until they have evened out.
        parts = {
            "suspects": suspects.compare(lender, servers, seconds=seconds, repeats=repeats),
            "agent": agent_cost.measure(lender, servers, seconds=seconds, repeats=repeats),
            # It runs each case only once, and so for longer.
            "slow-server": slow_server.measure(
                replace(lender, server_cpu=slow_server_cpu), servers, seconds=seconds * repeats
            ),
        }
        return HardCases(Circumstances.of(lab.network.settings), parts)
