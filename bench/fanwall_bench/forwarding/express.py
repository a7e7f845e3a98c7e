"""Packets a second through the express path, after RFC 2544, beside nftables and BMv2.

The sender has the first core. nftables and the embedded switch each have the last, where they
do all their work, from the kernel's receipt of a frame to its delivery at the far end.
"""

import os
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial

from fanwall.errors import FanwallError
from fanwall_bench.figures import Figure, Machine
from fanwall_bench.forwarding import devices, workload
from fanwall_bench.forwarding.devices import Device
from fanwall_bench.forwarding.tester import MOST_LOSS, Tester, Traffic, throughput
from fanwall_bench.report import Report, Target, counted
from fanwall_bench.rounds import Progress, run_rounds
from fanwall_lab.processes import threads
from fanwall_lab.switches import SwitchKind, has_bmv2

NFTABLES, EMBEDDED, BMV2 = "nftables", "embedded", "BMv2"
EMBEDDED_APART = "embedded, receiving apart"
PLAIN, DENIED, LARGE = "64", "64, 80% denied", "64, large"

_DENIED_FLOWS = 4800
_DENIED_PER_ALLOWED = 4
_WINDOW = 512  # sessions that open at a time


@dataclass(frozen=True)
class Row:
    traffic: str
    device: str
    kpps: Figure  # the most that the device handled without loss
    flooded_kpps: float  # what the device handled with the sender at full speed
    sender_kpps: float  # the sender's full speed, which bounds the other figures


@dataclass(frozen=True, kw_only=True)
class Cores(Machine):
    def lines(self) -> list[str]:
        return [
            "The sender has one core. nftables and the embedded switch do all their work on "
            "another, the kernel's receiving included (RPS).",
            "\"Receiving apart\" leaves that on the sender's core, as a NIC's interrupt might be "
            "elsewhere. BMv2 receives apart too, and its threads may use every core.",
            f"Every device takes its frames in batches, {devices.MODERATION_MICROSECONDS} µs "
            "apart, as from a NIC that moderates its interrupts.",
            *super().lines(),
        ]


@dataclass(frozen=True)
class Express(Report):
    seconds: float
    large: str  # the numbers of rules, objects and sessions in the large case
    rows: list[Row]

    def title(self) -> str:
        searches = counted(len(self.rows[0].kpps.runs), "search", "searches")
        return (
            f"UDP with NAT over veth, at under {MOST_LOSS:.3%} loss: the median and range of "
            f"{searches}, with trials of {self.seconds:g} s"
        )

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "frames": row.traffic,
                "device": row.device,
                "kpps": row.kpps.show(0 if row.kpps.median >= 100 else 1),
                "x nftables": f"{self._ratio(row.device, row.traffic, NFTABLES, row.traffic):.3f}",
                "x plain 64": f"{self._ratio(row.device, row.traffic, row.device, PLAIN):.2f}",
                "flooded kpps": f"{row.flooded_kpps:,.0f} of {row.sender_kpps:,.0f}",
            }
            for row in self.rows
        ]

    def targets(self) -> list[Target]:
        """A target against a peer is met only if every frame size meets it."""
        measured = {(row.device, row.traffic) for row in self.rows}
        targets = []
        for work, device, peer, aim in (
            ("Express path, receiving apart", EMBEDDED_APART, BMV2, 20.0),
            ("Express path, all on one core", EMBEDDED, NFTABLES, 1),
        ):
            if sizes := [size for size in workload.SIZES if (peer, size) in measured]:
                ratio = min(self._ratio(device, size, peer, size) for size in sizes)
                targets.append(Target.at_least(work, aim, ratio, f"x {peer}"))
            else:
                targets.append(Target(work, f"{aim:g}x {peer}", "not measured", False))
        for work, traffic, aim in (
            (f"Throughput with {self.large}", LARGE, 0.9),
            ("Packet rate while 80% of the packets are denied", DENIED, 0.93),
        ):
            if (EMBEDDED, traffic) in measured:
                ratio = self._ratio(EMBEDDED, traffic, EMBEDDED, PLAIN)
                targets.append(Target.at_least(work, aim, ratio, "x"))
        return targets

    def _ratio(self, device: str, traffic: str, peer: str, peers_traffic: str) -> float:
        return self._kpps(device, traffic).over(self._kpps(peer, peers_traffic)).median

    def _kpps(self, device: str, traffic: str) -> Figure:
        return next(row.kpps for row in self.rows if (row.device, row.traffic) == (device, traffic))


@dataclass(frozen=True)
class _Subject:
    """A device with its sessions open."""

    device: Device
    tester: Tester
    frames: list[bytes]  # one frame of each session


@dataclass
class _Load:
    traffic_name: str
    device_name: str
    subject: _Subject
    traffic: Traffic
    receiving_core: int | None
    rates: list[float] = field(default_factory=list)

    def search(self, seconds: float) -> None:
        """Searches for the lossless rate. The first search starts with a flood as its warm-up."""
        self.subject.device.receive_on(self.receiving_core)
        self.subject.tester.refresh_gateway()
        trial = partial(self.subject.tester.trial, self.traffic, seconds=seconds)
        if not self.rates:
            self._flood = trial(0)
        guess = self.rates[-1] if self.rates else self._flood.handled
        self.rates.append(throughput(trial, guess, self._flood.offered).handled)

    def row(self) -> Row:
        kpps = Figure.of([rate / 1000 for rate in self.rates])
        flood = self._flood.handled / 1000, self._flood.offered / 1000
        return Row(self.traffic_name, self.device_name, kpps, *flood)


class _Bench:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._sending_core, *others = sorted(os.sched_getaffinity(0))
        if not others:
            raise FanwallError("this benchmark needs two cores: one to send, and one to forward")
        self._forwarding_core = others[-1]  # others[0] may be the sender's hyperthread sibling

    def subject(self, name: str, sessions: int = 1, *, many_rules: bool = False) -> _Subject:
        if name == NFTABLES:
            device = self._stack.enter_context(devices.nftables(many_rules=many_rules))
        else:
            policy = workload.policy(many_rules=many_rules)
            options = ("--xdp",) if name == EMBEDDED else ()
            running = devices.fanwall(SwitchKind(name.lower()), policy, options)
            device, firewall = self._stack.enter_context(running)
        flows = workload.flows(sessions)
        device.open(flows, _WINDOW)
        if name == EMBEDDED:
            assert firewall.switch
            for thread in threads(firewall.switch.pid):
                os.sched_setaffinity(thread, {self._forwarding_core})
        for cable in device.ports.values():
            cable.close()  # an open packet socket would get a copy of every frame
        random.Random(0).shuffle(flows)
        tester = self._stack.enter_context(closing(Tester(device, self._sending_core)))
        return _Subject(device, tester, [device.frame(flow) for flow in flows])

    def loads(self, label: str, name: str, subject: _Subject, traffic: Traffic) -> Iterator[_Load]:
        yield _Load(label, name, subject, traffic, None if name == BMV2 else self._forwarding_core)
        if name == EMBEDDED:
            yield _Load(label, EMBEDDED_APART, subject, traffic, None)


def _of_sizes(device: Device, sizes: Sequence[int]) -> Traffic:
    (flow,) = workload.flows(1)
    return Traffic.of([device.frame(flow, size) for size in sizes])


def _mostly_denied(subject: _Subject) -> Traffic:
    frames: list[bytes] = []
    for number, flow in enumerate(workload.flows(_DENIED_FLOWS, port=workload.DENIED_PORT), 1):
        frames.append(subject.device.frame(flow))
        if number % _DENIED_PER_ALLOWED == 0:
            frames += subject.frames
    return Traffic.of(frames, _DENIED_PER_ALLOWED + 1)


def _place_in_round(load: _Load) -> int:
    """The machine's speed drifts, so loads that a target compares run one after another."""
    together = [(NFTABLES, PLAIN), (EMBEDDED, PLAIN), (EMBEDDED, LARGE), (EMBEDDED, DENIED)]
    key = load.device_name, load.traffic_name
    return together.index(key) if key in together else len(together)


def measure(
    progress: Progress,
    *,
    seconds: float,
    repeats: int,
    every_size: bool,
    denied: bool,
    many_sessions: int,
) -> Express:
    """A `many_sessions` of 0 leaves out the case with many rules and sessions."""
    with ExitStack() as stack:
        bench = _Bench(stack)
        names = [NFTABLES, EMBEDDED, *([BMV2] if every_size and has_bmv2() else [])]
        small = {name: bench.subject(name) for name in names}
        loads: list[_Load] = []
        for label in workload.SIZES if every_size else [PLAIN]:
            for name, subject in small.items():
                traffic = _of_sizes(subject.device, workload.SIZES[label])
                loads += bench.loads(label, name, subject, traffic)
        for name in (NFTABLES, EMBEDDED) if denied else ():
            loads += bench.loads(DENIED, name, small[name], _mostly_denied(small[name]))
        for name in (NFTABLES, EMBEDDED) if many_sessions else ():
            progress(f"opening {many_sessions:,} sessions through {name}")
            subject = bench.subject(name, many_sessions, many_rules=True)
            loads += bench.loads(LARGE, name, subject, Traffic.of(subject.frames))

        searches = {
            f"{load.device_name}, {load.traffic_name}": partial(load.search, seconds)
            for load in sorted(loads, key=_place_in_round)
        }
        run_rounds(searches, repeats, progress)
    large = workload.show_size(workload.MANY_RULES, many_sessions)
    return Express(Cores(), seconds, large, [load.row() for load in loads])
