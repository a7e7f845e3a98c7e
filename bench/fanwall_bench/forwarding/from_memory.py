"""The firewall's program on the embedded switch, fed from memory on one core."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address

from finsy.proto import p4r

from fanwall.entries import Entry, entry
from fanwall.errors import FanwallError
from fanwall.packets.parsing import ACK, SYN
from fanwall.packets.rewriting import reverse
from fanwall.pipeline import INSERT, Pipeline
from fanwall.policy import make_plan, parse_policy
from fanwall.policy.model import TCP, UDP, Flow
from fanwall.sessions.rows import entries_of
from fanwall.sessions.session import Session, State, Views
from fanwall_bench.figures import Figure
from fanwall_bench.forwarding import workload
from fanwall_softswitch.pipeline import CompiledPipeline

HEADINGS = ("PACKETS", ">RULES", ">SESSIONS", ">MPPS", ">NS EACH")

_PACKETS = 3_000_000  # in a run
_FEWEST_FRAMES = 4096


@dataclass(frozen=True)
class Result:
    packets: str
    rules: int
    sessions: int
    mpps: Figure

    def row(self) -> tuple[str, ...]:
        figures = self.mpps.show(2), f"{1000 / self.mpps.median:.0f}"
        return self.packets, f"{self.rules:,}", f"{self.sessions:,}", *figures


class _Firewall:
    """Its tables are as the controller would leave them."""

    def __init__(self, *, many_rules: bool) -> None:
        self._program = Pipeline.load("large")
        self.policy = parse_policy(workload.policy(many_rules=many_rules))
        self._client = self.policy.interfaces[workload.CLIENT]
        self._server = self.policy.interfaces[workload.SERVER]
        self._switch = CompiledPipeline(self._program.device_config, self._program.p4info)
        plan = make_plan(self.policy)
        (gateway,) = plan.gateways.values()
        self._write([*plan.entries, entry("gateways", {"gateway": gateway}, "address_to", mac=2)])

    def _write(self, entries: Iterable[Entry]) -> None:
        updates = b"".join(self._program.update(INSERT, each) for each in entries)
        self._switch.write_request(p4r.WriteRequest.FromString(updates))

    def open(self, flows: list[Flow]) -> None:
        outside = int(IPv4Address(workload.OUTSIDE_ADDRESS))
        entries: list[Entry] = []
        answers = []
        for slot, flow in enumerate(flows):
            views = Views(flow, flow, flow._replace(source=outside))
            rule, state = self.policy.rules[-1], State.ESTABLISHED
            session = Session(self._client, self._server, 0, views, rule, 0, 0, state, slot, 1)
            entries += entries_of(session)
            answer = workload.frame(self._server, reverse(views.leaves), tcp_flags=SYN | ACK)
            answers.append((self._server.port, answer))
        self._write(entries)
        self._switch.time(answers)

    def time(self, flows: list[Flow], repeats: int, *, allowed: bool) -> Figure:
        frames = [
            (self._client.port, workload.frame(self._client, f, tcp_flags=ACK)) for f in flows
        ]
        frames *= -(-_FEWEST_FRAMES // len(frames))
        random.Random(0).shuffle(frames)
        self._switch.time(frames)
        runs = [self._switch.time(frames, max(1, _PACKETS // len(frames))) for _ in range(repeats)]
        if any(run.sent != ({self._server.port: run.packets} if allowed else {}) for run in runs):
            raise FanwallError(f"the packets went the wrong way: {runs[0]}")
        return Figure.of([run.packets_per_second / 1e6 for run in runs])


def measure(sessions: int, repeats: int, progress: Callable[[str], None]) -> list[Result]:
    results = []
    for many_rules, count in ((False, 1), (True, sessions)):
        for name, protocol in (("UDP", UDP), ("TCP", TCP)):
            progress(f"{count:,} {name} sessions")
            firewall = _Firewall(many_rules=many_rules)
            flows = workload.flows(count, protocol)
            firewall.open(flows)
            rules = len(firewall.policy.rules)
            rate = firewall.time(flows, repeats, allowed=True)
            results.append(Result(f"{name} with NAT", rules, count, rate))
        denied = workload.flows(max(count, _FEWEST_FRAMES), UDP, workload.DENIED_PORT)
        results.append(
            Result("denied", rules, count, firewall.time(denied, repeats, allowed=False))
        )
    return results
