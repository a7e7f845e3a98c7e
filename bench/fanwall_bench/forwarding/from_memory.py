"""The firewall's program on the embedded switch, fed from memory on one core."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from ipaddress import IPv4Address
from itertools import chain, cycle
from typing import NamedTuple

from finsy.proto import p4r

from fanwall.errors import FanwallError
from fanwall.flows import TCP, UDP, Flow
from fanwall.headers import Kind, message
from fanwall.packets.parsing import ACK, SYN
from fanwall.packets.rewriting import reverse
from fanwall.policy import Plan, Policy, make_plan, parse_policy
from fanwall.policy.model import Interface
from fanwall.program.entries import Match, entry
from fanwall.program.pipeline import INSERT, Pipeline
from fanwall_bench.figures import Figure, Machine
from fanwall_bench.forwarding import workload
from fanwall_bench.report import Report, Target, counted
from fanwall_bench.rounds import Progress, measure_rounds, run_rounds
from fanwall_controller.sessions.rows import rows_of
from fanwall_controller.sessions.session import Session, State, Views, keys_of
from fanwall_controller.sessions.table import EPOCH_HELD
from fanwall_lab.switches import CPU_PORT
from fanwall_softswitch.pipeline import CompiledPipeline, Frame

_TARGET_MPPS = 5
_PACKETS = 1_000_000  # in a run
_FEWEST_FRAMES = 4096
_BATCH = 64
_PROTOCOLS = {"UDP with NAT": UDP, "TCP with NAT": TCP}
_DENIED = "denied"


@dataclass(frozen=True)
class Row:
    packets: str
    rules: int
    sessions: int
    mpps: Figure
    share: Figure  # this rate over the rate with one rule and one session


@dataclass(frozen=True)
class FromMemory(Report):
    rows: list[Row]

    def title(self) -> str:
        return (
            "The pipeline alone, on 64-byte frames from memory, by one thread's CPU time: "
            f"the median and range of {counted(len(self.rows[0].mpps.runs), 'run')}"
        )

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "packets": row.packets,
                "rules": f"{row.rules:,}",
                "sessions": f"{row.sessions:,}",
                "Mpps": row.mpps.show(2),
                "ns each": f"{1000 / row.mpps.median:.0f}",
                "against one of each": row.share.show(2),
            }
            for row in self.rows
        ]

    def targets(self) -> list[Target]:
        """A target is met only if both UDP and TCP meet it."""
        sizes: dict[str, list[float]] = {}
        for row in self.rows:
            if row.packets != _DENIED:
                size = workload.show_size(row.rules, row.sessions)
                sizes.setdefault(size, []).append(row.mpps.median)
        return [
            Target(
                f"The pipeline alone, from memory, with {size}",
                f"{_TARGET_MPPS} Mpps on a core",
                f"{min(rates):.1f} Mpps",
                min(rates) >= _TARGET_MPPS,
            )
            for size, rates in sizes.items()
        ]


def _frames(interface: Interface, flows: list[Flow], tcp_flags: int = ACK) -> list[Frame]:
    """The flows' frames, shuffled so that the CPU cannot prefetch the next session."""
    frames = [(interface.port, workload.frame(interface, f, tcp_flags=tcp_flags)) for f in flows]
    frames *= -(-_FEWEST_FRAMES // len(frames))
    random.Random(interface.port).shuffle(frames)
    return frames


class _Firewall:
    """The compiled pipeline, with its tables filled as the controller would fill them."""

    def __init__(self, program: Pipeline, policy: Policy, plan: Plan) -> None:
        self._program = program
        self._policy = policy
        self._client = self._policy.interfaces[workload.CLIENT]
        self._server = self._policy.interfaces[workload.SERVER]
        self._switch = CompiledPipeline(program.device_config, program.p4info)
        (gateway,) = plan.gateways.values()
        neighbours = [entry("gateways", {"gateway": gateway}, "address_to", mac=2)]
        for flow in workload.flows(workload.HOSTS):
            host: dict[str, Match] = {"interface": self._client.id, "address": flow.source}
            neighbours.append(entry("neighbours4", host, "address_to", mac=2))
        from_controller: dict[str, Match] = {"port": CPU_PORT, "kind": Kind.END_HOLD}
        end_hold = entry("signals", from_controller, "signal", server=0, stores_flags=0)
        self._write(program.update(INSERT, each) for each in (*plan.entries, *neighbours, end_hold))

    def _write(self, updates: Iterable[bytes]) -> None:
        self._switch.write_request(p4r.WriteRequest.FromString(b"".join(updates)))

    def open(self, flows: list[Flow]) -> list[Frame]:
        """Installs the sessions. Returns their frames, in batches that alternate in direction."""
        outside = int(IPv4Address(workload.OUTSIDE_ADDRESS))
        rule, state = self._policy.rules[-1], State.ESTABLISHED
        epoch = 1 if flows[0].protocol == TCP else 1 | EPOCH_HELD
        updates: list[bytes] = []
        replies = []
        for slot, flow in enumerate(flows):
            views = Views(flow, flow, flow._replace(source=outside))
            keys = keys_of(self._client, self._server, 0, views)
            session = Session(keys, self._client, self._server, rule, 0, 0, state, slot, epoch)
            updates += self._program.row_updates(INSERT, chain(*rows_of(session)))
            replies.append(reverse(views.leaves))
        self._write(updates)
        if flows[0].protocol == TCP:
            self._switch.time(_frames(self._server, replies, SYN | ACK))
        else:
            ends = (message(kind=Kind.END_HOLD, slot=n, epoch=epoch) for n in range(len(flows)))
            self._switch.time([(CPU_PORT, end) for end in ends])
        ways = _frames(self._client, flows), _frames(self._server, replies)
        starts = range(0, len(ways[0]), _BATCH)
        return [frame for start in starts for way in ways for frame in way[start : start + _BATCH]]

    def mpps(self, frames: list[Frame], *, allowed: bool) -> float:
        run = self._switch.time(frames, max(1, _PACKETS // len(frames)))
        both_ways = dict.fromkeys((self._client.port, self._server.port), run.packets // 2)
        if run.sent != (both_ways if allowed else {}):
            raise FanwallError(f"the packets went the wrong way: {run}")
        return run.packets_per_second / 1e6


class _Case(NamedTuple):
    packets: str
    rules: int
    sessions: int
    run: Callable[[], float]


def _cases(program: Pipeline, sessions: int, *, many_rules: bool) -> list[_Case]:
    policy = parse_policy(workload.policy(many_rules=many_rules))
    plan = make_plan(policy)
    runs = {}
    for name, protocol in _PROTOCOLS.items():
        firewall = _Firewall(program, policy, plan)
        frames = firewall.open(workload.flows(sessions, protocol))
        runs[name] = partial(firewall.mpps, frames, allowed=True)
    denied = workload.flows(max(sessions, _FEWEST_FRAMES), UDP, workload.DENIED_PORT)
    frames = _frames(policy.interfaces[workload.CLIENT], denied)
    runs[_DENIED] = partial(firewall.mpps, frames, allowed=False)
    return [_Case(name, len(policy.rules), sessions, run) for name, run in runs.items()]


def measure(sessions: int, repeats: int, progress: Progress) -> FromMemory:
    progress("filling the tables")
    program = Pipeline.load("large")
    small = _cases(program, 1, many_rules=False)
    cases = [*small, *_cases(program, sessions, many_rules=True)]
    trials = {f"{case.packets}, rules: {case.rules}": case.run for case in cases}
    run_rounds(trials, 1, lambda _: progress("warming up"))
    rates = list(measure_rounds(trials, repeats, progress).values())
    rows = [
        Row(case.packets, case.rules, case.sessions, rate, rate.over(baseline))
        for case, rate, baseline in zip(cases, rates, cycle(rates[: len(small)]))
    ]
    return FromMemory(Machine(), rows)
