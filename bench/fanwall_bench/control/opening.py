"""New sessions through the controller: how soon, how many a second, and in how much memory."""

import signal
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from fanwall.errors import FanwallError
from fanwall.flows import TCP, UDP
from fanwall_bench.control.callers import CLIENTS, INSIDE_ROUTER, Callers
from fanwall_bench.control.site import PORT, WINDOWS, Site, cpu_seconds, resident_bytes, site
from fanwall_bench.figures import Figure, Machine
from fanwall_bench.forwarding import devices
from fanwall_bench.peers import NAT_RULESET, NFTABLES, OURS
from fanwall_bench.report import Report, Target
from fanwall_bench.rounds import Progress, measure_rounds
from fanwall_lab.switches import SwitchKind
from fanwall_lab.waiting import wait_until

_PROTOCOLS = {"UDP": UDP, "TCP": TCP}
_IDLE_CALLS, _IDLE_SECONDS = 40, 0.005
_MOST_CALLS = 10_000  # in one trial, so that all trials together fit conntrack's default table
_BRIEF_PORT = 53
_BRIEF_TIMEOUTS = f"timeouts: {{tcp_closing: 1, services: {{udp/{_BRIEF_PORT}: 1}}}}\n"
_MOST_RECHECKED = 20_000
_SUSTAINED_TRIALS = 3  # a sustained trial has this many times the calls of another


@dataclass(frozen=True)
class Restart:
    """The controller is killed and started again. Seconds count from the start of its process."""

    first_session_seconds: float
    adopted_seconds: float
    worst_delay_ms: float  # of a new session's first packet, between those two moments


@dataclass(frozen=True)
class Filling:
    """TCP sessions opened without a pause, and left open."""

    sessions: int
    per_second: Figure  # one run for each tenth of the sessions
    grown_bytes: dict[str, float]  # the growth in resident memory for each session, by process
    total_bytes: float  # all the resident memory of both processes, for each session
    restart: Restart


@dataclass(frozen=True)
class Opening(Report):
    switch: str
    first_packet_ms: dict[str, Figure]  # by device
    per_second: dict[str, dict[str, Figure]]  # by protocol and device
    sustained: dict[str, Figure]  # sessions a second, by protocol
    lifetime_cpu_us: dict[str, Figure]  # by protocol
    filling: Filling

    def title(self) -> str:
        return f"New sessions with NAT, through the controller and the {self.switch} switch"

    def table(self) -> list[dict[str, str]]:
        filling, restart = self.filling, self.filling.restart

        def row(work: str, ours: str, theirs: str = "") -> dict[str, str]:
            return {"Work": work, OURS: ours, NFTABLES: theirs}

        def compared(work: str, figures: dict[str, Figure], digits: int) -> dict[str, str]:
            return row(work, figures[OURS].show(digits), figures[NFTABLES].show(digits))

        return [
            compared("A first packet's delay when idle, ms", self.first_packet_ms, 2),
            *(
                compared(f"New {name} sessions a second", figures, 0)
                for name, figures in self.per_second.items()
            ),
            row(f"The same, on the way to {filling.sessions:,} open", filling.per_second.show(0)),
            *(
                row(f"{name} sessions a second, while as many end and are logged", rate.show(0))
                for name, rate in self.sustained.items()
            ),
            *(
                row(f"Controller's CPU to open, end and log a {name} session, µs", cpu.show(0))
                for name, cpu in self.lifetime_cpu_us.items()
            ),
            *(
                row(f"Bytes that a session adds to the {name}", f"{grown:,.0f}")
                for name, grown in filling.grown_bytes.items()
            ),
            row("All the memory of both, in bytes a session", f"{filling.total_bytes:,.0f}"),
            row(
                "After a restart, seconds to a new session", f"{restart.first_session_seconds:.2f}"
            ),
            row("Seconds until the old ones are all adopted", f"{restart.adopted_seconds:.1f}"),
            row("A first packet's worst delay meanwhile, ms", f"{restart.worst_delay_ms:,.0f}"),
        ]

    def targets(self) -> list[Target]:
        filling, delay = self.filling, self.first_packet_ms[OURS].median
        rates = [filling.per_second, *(each[OURS] for each in self.per_second.values())]
        rate = min(figure.median for figure in rates)
        sustained = min(figure.median for figure in self.sustained.values())
        outage = filling.restart.first_session_seconds
        return [
            Target(
                "New sessions through the Python controller",
                "10,000 a second",
                f"{rate:,.0f} a second",
                rate >= 10_000,
            ),
            Target(
                "The same, sustained while as many end",
                "12,000 a second",
                f"{sustained:,.0f} a second",
                sustained >= 12_000,
            ),
            Target(
                "New sessions after the controller's restart",
                "within 2 s, with 1,000,000 open",
                f"{outage:.2f} s, with {filling.sessions:,}",
                filling.sessions >= 1_000_000 and outage <= 2,
            ),
            Target("A first packet's delay when idle", "under 2 ms", f"{delay:.2f} ms", delay < 2),
            Target(
                "Open sessions on the embedded switch",
                "1,000,000, under 1 KB each in all",
                f"{filling.sessions:,}, at {filling.total_bytes:,.0f} bytes each",
                filling.sessions >= 1_000_000 and filling.total_bytes < 1000,
            ),
        ]


@contextmanager
def _linux(window: int) -> Iterator[Callers]:
    """nftables runs within the generator's system calls, so the generator limits its figures."""
    with devices.nftables() as device:
        device.namespace.run("ip", "route", "add", CLIENTS, "via", INSIDE_ROUTER)
        device.namespace.run("nft", "-f", "-", stdin=f"flush ruleset{NAT_RULESET}")
        yield Callers(device.policy, device.ports, window)


def _idle_delay_ms(callers: Callers) -> float:
    delays = []
    for _ in range(_IDLE_CALLS):
        time.sleep(_IDLE_SECONDS)
        delays.append(callers.delay_ms(UDP, _BRIEF_PORT))
    return statistics.median(delays)


def _rate(callers: Callers, protocol: int, calls: int) -> float:
    return calls / callers.call(callers.first_packets(calls, protocol, PORT))


def _sustain(
    running: Site, protocol: int, calls: int, repeats: int, progress: Progress
) -> tuple[Figure, Figure]:
    """Sessions a second, and the controller's microseconds for each, while they open and end.

    Trials follow each other without a pause, after a first one that lasts until sessions end.
    A trial counts the sessions that opened or those that were logged as ended, whichever are fewer.
    """
    firewall, callers = running.firewall, running.callers
    assert firewall.controller
    progress("sessions that end as fast as they open")
    log = firewall.logs / "eve.json"
    trials = [callers.first_packets(calls, protocol, _BRIEF_PORT) for _ in range(repeats + 1)]
    log.write_bytes(b"")
    marks = []
    for trial in trials:
        callers.call(trial, reset=True)
        marks.append((time.perf_counter(), cpu_seconds(firewall.controller), log.stat().st_size))
    wait_until(lambda: not firewall.status()["sessions"], 120, "the sessions to end")
    total = calls * len(trials)
    wait_until(lambda: log.read_bytes().count(b"\n") >= total, 120, "the sessions to be logged")
    lines, rates, costs = log.read_bytes(), [], []
    for (began, cpu, start), (ended, later_cpu, end) in pairwise(marks):
        sessions = min(calls, lines.count(b"\n", start, end))
        rates.append(sessions / (ended - began))
        costs.append(1e6 * (later_cpu - cpu) / (sessions or calls))
    return Figure.of(rates), Figure.of(costs)


def _restart(running: Site, sessions: int) -> Restart:
    firewall, callers = running.firewall, running.callers
    assert firewall.controller
    firewall.controller.signal_all(signal.SIGKILL)
    firewall.controller.wait(60)
    began = time.perf_counter()
    firewall.start_controller()
    callers.knock()
    first = time.perf_counter() - began
    callers.finish_calls()
    delays = running.probe_until(lambda: not firewall.status()["unadopted"])
    adopted = time.perf_counter() - began
    status = firewall.status()
    if (kept := status["sessions"] - status["controller"]["opened"]) != sessions:
        raise FanwallError(f"the restart left {kept:,} of {sessions:,} sessions")
    return Restart(first, adopted, max(delays))


def _fill(switch: SwitchKind, sessions: int, progress: Progress) -> Filling:
    with site(switch) as running:
        firewall, callers = running.firewall, running.callers
        running.fill(1)
        syns = callers.first_packets(sessions, TCP, PORT)
        parts = dict(zip(("switch", "controller"), firewall.parts, strict=True))
        empty = {name: resident_bytes(part) for name, part in parts.items()}
        rates, tenth = [], -(-sessions // 10)
        for start in range(0, sessions, tenth):
            progress(f"{start:,} sessions are open")
            some = syns[start : start + tenth]
            rates.append(len(some) / callers.call(some))
        if (held := firewall.status()["sessions"] - 1) != sessions:
            raise FanwallError(f"only {held:,} of {sessions:,} sessions stayed open")
        full = {name: resident_bytes(part) for name, part in parts.items()}
        progress("restarting the controller")
        restart = _restart(running, sessions + 1)
        progress("checking the old sessions")
        callers.send_acks(syns[:: -(-sessions // _MOST_RECHECKED)])
    grown = {name: (full[name] - empty[name]) / sessions for name in parts}
    return Filling(sessions, Figure.of(rates), grown, sum(full.values()) / sessions, restart)


def measure(switch: SwitchKind, sessions: int, repeats: int, progress: Progress) -> Opening:
    calls = min(-(-sessions // 10), _MOST_CALLS)
    rounds = partial(measure_rounds, repeats=repeats, progress=progress)
    with site(switch, _BRIEF_TIMEOUTS) as running, _linux(WINDOWS[switch]) as linux:
        sides = {OURS: running.callers, NFTABLES: linux}
        for callers in sides.values():  # the warm-up
            callers.delay_ms(UDP, _BRIEF_PORT)
        delays = rounds({side: partial(_idle_delay_ms, each) for side, each in sides.items()})
        wait_until(lambda: not running.firewall.status()["sessions"], what="sessions to end")
        sustained, lifetimes = {}, {}
        for name, protocol in _PROTOCOLS.items():
            sustained[name], lifetimes[name] = _sustain(
                running, protocol, _SUSTAINED_TRIALS * calls, repeats, progress
            )
        rates = {
            name: rounds({side: partial(_rate, sides[side], protocol, calls) for side in sides})
            for name, protocol in _PROTOCOLS.items()
        }
    filling = _fill(switch, sessions, progress)
    return Opening(Machine(), switch, delays, rates, sustained, lifetimes, filling)
