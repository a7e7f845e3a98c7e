"""One stream while its home, or one of its helpers, has a tenth of the others' cap."""

from dataclasses import dataclass, replace

from fanwall.errors import FanwallError
from fanwall_bench.figures import Circumstances, Figure
from fanwall_bench.report import Report, Target, show_shares
from fanwall_bench.runs import Runs
from fanwall_bench.testbed import Testbed
from fanwall_bench.transfer import streaming
from fanwall_lab.lab import Lab
from fanwall_lab.streams import Tally, shares

_SLOW = 0.1
_LEAST_CAP = 0.1  # an idle server needs about 0.5% of a core, which is half of a tenth of this
_AIM = 0.85
_IMPLAUSIBLE = 1.1  # of capacity: the machine, and not the caps, must have limited the equal runs
_ADAPTING_SECONDS = 2  # for a slow home to pass the head, and for the helpers' weights to follow
_RECOVERY_SECONDS = 20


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
    circumstances: Circumstances
    servers: int
    equal_megabits_per_second: Figure  # with no slow server
    capacity_megabits_per_second: float  # the sum over the servers, with one slow
    rows: list[Row]

    def title(self) -> str:
        return (
            f"With equal servers, one stream runs at {self.equal_megabits_per_second.show(0)} Mb/s."
            f" With one at a tenth, they add up to {self.capacity_megabits_per_second:.0f}."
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

    def targets(self) -> list[Target]:
        is_valid = all(row.of_capacity < _IMPLAUSIBLE for row in self.rows)
        return [
            Target(
                f"One of {self.servers} servers at a tenth of the speed, the others "
                f"{self.circumstances.cap()}",
                f"{_AIM:.0%} of capacity",
                ", ".join(
                    f"{row.of_capacity:.0%} as {'home' if row.is_home else 'helper'}"
                    for row in self.rows
                )
                + ("" if is_valid else "; void, as equal servers did not reach their caps"),
                is_valid and all(row.of_capacity >= _AIM for row in self.rows),
            )
        ]


def _equal(lab: Lab, seconds: int) -> tuple[float, str | None]:
    """A stream's rate and its home, once a server that was slow has regained its share."""
    with streaming(lab.network) as receive:
        for _ in range(_RECOVERY_SECONDS):
            weights = [server["weight"] for server in lab.firewall.status()["servers"].values()]
            if min(weights) >= max(weights) / 2:
                break
            receive(1)
        tally = Tally(lab)
        return receive(seconds), tally.home()


def check_cap(cap: float, option: str) -> None:
    if cap < _LEAST_CAP:
        raise FanwallError(
            f"a server must still run on a tenth of its cap; set {option} {_LEAST_CAP} or more"
        )


def measure(testbed: Testbed, servers: int, *, seconds: int) -> SlowServer:
    """Runs with equal servers alternate with the slow runs, and give each server's capacity."""
    check_cap(cap := testbed.server_cpu or 0, "--server-cpu")
    with testbed.lab(servers) as lab:
        equal, uneven = [], []
        for as_home in (True, False):
            testbed.progress(f"equal servers, and then a slow {'home' if as_home else 'helper'}")
            rate, home = _equal(lab, seconds)
            equal.append(rate)
            slow = next(name for name in lab.firewall.servers if (name == home) == as_home)
            lab.caps.set(slow, cap * _SLOW)
            uneven.append((slow, runs := Runs(lab)))
            runs.add(seconds, _ADAPTING_SECONDS)
            lab.caps.set(slow, cap)
        full = Figure.of(equal)
        capacity = full.median / servers * (servers - 1 + _SLOW)
        rows = [
            Row(
                name,
                runs.homes == [name],
                runs.rates[0],
                runs.rates[0] / capacity,
                runs.out_of_order,
                shares(runs.handled),
            )
            for name, runs in uneven
        ]
        circumstances = replace(Circumstances.of(lab.network.settings), server_cpu=cap)
        return SlowServer(circumstances, servers, full, capacity, rows)
