"""One stream while each server in turn has a quarter of its cap."""

from dataclasses import dataclass

from fanwall.errors import FanwallError
from fanwall_bench.elephant import Runs
from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.report import Report, show_shares
from fanwall_bench.testbed import Testbed
from fanwall_lab.streams import Tally, shares

_SLOW = 0.25  # with much less, a capped server would have no time for its heartbeats


@dataclass(frozen=True)
class Row:
    slow: str
    is_home: bool
    megabits_per_second: float
    of_capacity: float
    out_of_order: int
    shares: dict[str, float]


@dataclass(frozen=True)
class SlowServer(Report):
    equal_megabits_per_second: Figure  # with no slow server
    capacity_megabits_per_second: float  # the sum over the servers, with one slow
    rows: list[Row]

    def title(self) -> str:
        return (
            f"With equal servers, one stream runs at {self.equal_megabits_per_second.show(0)} Mb/s."
            f" With one at a quarter, they add up to {self.capacity_megabits_per_second:.0f}."
        )

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "slow server": row.slow + (" (home)" if row.is_home else ""),
                "Mb/s": f"{row.megabits_per_second:.0f}",
                "of capacity": f"{row.of_capacity:.0%}",
                "out of order": str(row.out_of_order),
                "shares, %": show_shares(row.shares),
            }
            for row in self.rows
        ]


def measure(testbed: Testbed, servers: int, *, seconds: int) -> SlowServer:
    """Runs with equal servers alternate with the slow runs, and give each server's capacity."""
    cap = testbed.server_cpu
    if not cap:
        raise FanwallError("a slow server needs a cap to take a quarter of; set --server-cpu")
    with testbed.lab(servers) as lab:
        equal, uneven, homes = Runs(lab), {}, {}
        for name in lab.firewall.servers:
            testbed.progress(f"with {name} at full speed, and then slow")
            equal.add(seconds)
            lab.caps.set(name, cap * _SLOW)
            tally, uneven[name] = Tally(lab), Runs(lab)
            uneven[name].add(seconds)
            homes[name] = tally.home()
            lab.caps.set(name, cap)
        full = Figure.of(equal.rates)
        capacity = full.median / servers * (servers - 1 + _SLOW)
        rows = [
            Row(
                name,
                homes[name] == name,
                rate,
                rate / capacity,
                runs.out_of_order,
                shares(runs.judged),
            )
            for name, runs in uneven.items()
            for rate in runs.rates
        ]
        return SlowServer(Circumstances.of(lab.network.settings), full, capacity, rows)
