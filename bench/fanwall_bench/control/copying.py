"""What copying sessions to a standby costs the rate of new ones, beside a lone firewall."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fanwall.errors import FanwallError
from fanwall.flows import TCP, UDP
from fanwall_bench.control.callers import NETWORK, Callers
from fanwall_bench.control.site import OUTBOUND, PORT, WINDOWS, cpu_seconds
from fanwall_bench.figures import Figure, Machine
from fanwall_bench.report import Report, Target
from fanwall_bench.rounds import Progress, run_rounds
from fanwall_lab.lab import Lab, running_lab
from fanwall_lab.nodes import HOST_INTERFACE, set_silent
from fanwall_lab.switches import SwitchKind
from fanwall_lab.topology import LabSettings
from fanwall_lab.waiting import wait_until

_BRIEF_PORT, _BRIEF_SECONDS = 8000, 1
_POLICY = f"""{NETWORK}
timeouts: {{services: {{tcp/{_BRIEF_PORT}: {_BRIEF_SECONDS}}}}}
rules:
{OUTBOUND}"""
_CHUNK = 4  # windows of calls, between looks at the clock
_MOST_A_SECOND = 40_000  # no controller is faster, so this many first packets are enough
_AIM, _MOST_BEHIND_SECONDS = 0.85, 1


class _Work(NamedTuple):
    protocol: int
    port: int
    warm_up: float  # seconds, until sessions are copied, and ended if they end, as fast as opened


_UNCAPPED = "TCP, left open"
_WORK = {
    "UDP, left open": _Work(UDP, PORT, 1),
    _UNCAPPED: _Work(TCP, PORT, 1),
    f"TCP, ended after {_BRIEF_SECONDS} s": _Work(TCP, _BRIEF_PORT, 2 * _BRIEF_SECONDS),
}


def _window(switch: SwitchKind) -> int:
    return min(WINDOWS[switch], 512)  # a lab's cable queues 1,000 frames


class _Run(NamedTuple):
    per_second: float
    cpu_us: float  # the active controller's, for each session
    behind_seconds: float  # at the end: the time in which the sessions not yet copied had opened


@dataclass(frozen=True)
class Row:
    sessions: str
    cap: float  # of a core, for each controller; 0 for none
    alone: Figure
    paired: Figure
    ratio: Figure
    alone_cpu_us: Figure
    paired_cpu_us: Figure
    behind_seconds: float

    @staticmethod
    def of(sessions: str, cap: float, alone: Sequence[_Run], paired: Sequence[_Run]) -> "Row":
        (rate, cpu, _), (paired_rate, paired_cpu, behind) = (
            map(Figure.of, zip(*runs, strict=True)) for runs in (alone, paired)
        )
        ratio = paired_rate.over(rate)
        return Row(sessions, cap, rate, paired_rate, ratio, cpu, paired_cpu, behind.most)


@dataclass(frozen=True)
class Copying(Report):
    switch: str
    rows: list[Row]

    def title(self) -> str:
        return (
            f"New sessions a second with NAT, through a lone firewall and through a pair, on the"
            f" {self.switch} switch. Every session lives long enough to be copied. The CPU time is"
            f' that of the lone controller and of the active one. "Behind" is the most that the'
            f" standby lagged at the end of a run, with the age that a session must reach"
        )

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "sessions": row.sessions,
                "each controller has": f"{row.cap:.0%} of a core" if row.cap else "no cap",
                "alone": row.alone.show(0),
                "in a pair": row.paired.show(0),
                "ratio": row.ratio.show(2),
                "CPU, µs": f"{row.alone_cpu_us.median:.0f}, {row.paired_cpu_us.median:.0f}",
                "behind, s": f"{row.behind_seconds:.2f}",
            }
            for row in self.rows
        ]

    def targets(self) -> list[Target]:
        capped = [row for row in self.rows if row.cap]
        worst = min(row.ratio.median for row in capped)
        keeps_up = all(row.behind_seconds < _MOST_BEHIND_SECONDS for row in capped)
        return [
            Target(
                "New sessions in a pair, over a lone firewall's, with capped controllers",
                f"over {_AIM}x",
                f"{worst:.2f}x at worst" + ("" if keeps_up else ", and the standby fell behind"),
                worst > _AIM and keeps_up,
            )
        ]


@dataclass(frozen=True)
class _Side:
    lab: Lab
    callers: Callers

    def cap(self, share: float) -> None:
        self.lab.caps.lift()
        for name, firewall in self.lab.firewalls.items() if share else ():
            assert firewall.controller
            self.lab.caps.set_process(name, firewall.controller.pid, share)

    def run(self, packets: Sequence[bytes], warm_up: float, seconds: float) -> _Run:
        """The warm-up leaves as much to copy in the measured time as that leaves for later."""
        controller, copied = self.lab.firewall.controller, self._copied()
        assert controller
        warmed = self._call_for(packets, 0, warm_up)
        began, cpu = time.perf_counter(), cpu_seconds(controller)
        total = self._call_for(packets, warmed, seconds)
        rate = (total - warmed) / (time.perf_counter() - began)
        cpu_us = 1e6 * (cpu_seconds(controller) - cpu) / (total - warmed)
        uncopied = total - (self._copied() - copied) if self.lab.pair else 0
        return _Run(rate, cpu_us, uncopied / rate)

    def _copied(self) -> int:
        *_, last = self.lab.firewalls.values()
        return int(last.status()["controller"].get("copies_taken", 0))

    def _call_for(self, packets: Sequence[bytes], start: int, seconds: float) -> int:
        chunk = _CHUNK * _window(self.lab.firewall.settings.switch)
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            if start + chunk > len(packets):
                raise FanwallError("the firewall outran the benchmark's stock of packets")
            self.callers.call(packets[start : start + chunk])
            start += chunk
        return start

    def end_sessions(self) -> None:
        self.cap(0)
        self.lab.firewall.call("sessions", kill=True, community_ids=False)
        firewalls = self.lab.firewalls.values()
        wait_until(lambda: not any(each.call("sync")["sessions"] for each in firewalls), 120)


@contextmanager
def _side(switch: SwitchKind, *, pair: bool) -> Iterator[_Side]:
    """The generator takes the place of the lab's hosts, whose own stacks hear nothing."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fanwall-")))
        (file := directory / "policy.yaml").write_text(_POLICY)
        settings = LabSettings(policy_file=file, switch=switch, pair=pair)
        lab, ports = stack.enter_context(running_lab(settings, directory)), {}
        for interface in settings.policy.interfaces.values():
            host = lab.hosts[interface.name]
            set_silent(host.pid, True, HOST_INTERFACE, sides=["ingress"])
            cable = host.namespace.packet_socket(HOST_INTERFACE)
            ports[interface.port] = stack.enter_context(cable)
        side = _Side(lab, Callers(settings.policy, ports, _window(switch)))
        side.callers.delay_ms(UDP, PORT)  # one call first, since few packets can wait for ARP
        side.end_sessions()
        yield side


def _at_once(sides: list[_Side], cap: float, run: Callable[[_Side], _Run]) -> list[_Run]:
    """So the standby's load, and the machine's changing speed, weigh on both sides alike."""
    for side in sides:
        side.cap(cap)
    with ThreadPoolExecutor(len(sides)) as threads:
        runs = list(threads.map(run, sides))
    for side in sides:
        side.end_sessions()
    return runs


def _in_turn(sides: list[_Side], run: Callable[[_Side], _Run]) -> list[_Run]:
    return [_at_once([side], 0, run)[0] for side in sides]


def measure(
    switch: SwitchKind, cap: float, seconds: int, repeats: int, progress: Progress
) -> Copying:
    with _side(switch, pair=False) as alone, _side(switch, pair=True) as paired:
        sides, rows = [alone, paired], []
        for name, share in [*((name, cap) for name in _WORK), (_UNCAPPED, 0)]:
            protocol, port, warm_up = _WORK[name]
            calls = int(_MOST_A_SECOND * (share or 1) * (warm_up + seconds + 1))
            packets = alone.callers.first_packets(calls, protocol, port)
            run = partial(_Side.run, packets=packets, warm_up=warm_up, seconds=seconds)
            trial = partial(_at_once, sides, share, run) if share else partial(_in_turn, sides, run)
            rounds = run_rounds({name: trial}, repeats, progress)[name]
            rows.append(Row.of(name, share, *zip(*rounds, strict=True)))
    return Copying(Machine(), switch, rows)
