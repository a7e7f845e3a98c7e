"""Decides which next hops are withdrawn: those whose link is down, or whose probe is unanswered."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from fanwall.flows import ip
from fanwall.headers import Kind
from fanwall.packets.making import icmp
from fanwall.packets.parsing import ETHER_TYPES
from fanwall.policy.routes import Route, Watched
from fanwall.policy.routing_table import Fault
from fanwall_controller.config.installer import Installer
from fanwall_controller.p4runtime.barrier import Barrier
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.routing.memory import Memory
from fanwall_controller.slow_path.neighbours import Neighbours

log = logging.getLogger(__name__)

# Time is counted in ticks, which stop while the controller or the switch stalls.
TICK_SECONDS = 0.25
_PING_TICKS = 2  # between pings that are answered; otherwise one goes every tick
_FAIL_TICKS = 8  # without an answer
_RESOLVING_TICKS = 2  # more for the first answer, as the router's MAC address must be found
_RETURN_TICKS = 8  # of answers, with no gap longer than _GAP_TICKS
_GAP_TICKS = 2
_LINK_TICKS = 6  # that a link must stay up
_ECHO_REQUEST = {4: (8, 0), 6: (128, 0)}
_TOKEN_BYTES = 8


def describe(route: Route) -> str:
    router = f"{ip(route.version, route.gateway)} on " if route.gateway else ""
    return f"{router}{route.interface.name}"


@dataclass
class _Probe:
    route: Route
    has_failed: bool
    token: bytes = field(default_factory=lambda: secrets.token_bytes(_TOKEN_BYTES))
    echo_id: int = 0
    sent: int = 0
    answers: int = 0
    silent_ticks: int = 0
    steady_ticks: int = 0
    shed: int | None = None  # its answers that the switch has counted, less those that we got


class Health:
    def __init__(
        self,
        context: Context,
        installer: Installer,
        neighbours: Neighbours,
        memory: Memory,
        on_change: Callable[[], None],
    ) -> None:
        self._context, self._installer, self._neighbours = context, installer, neighbours
        self._memory, self._on_change = memory, on_change
        self.faults: dict[Watched, Fault] = {}
        self.next_hops: dict[Watched, Route] = {}  # each with one of its routes
        self.since: dict[Watched, float] = {}  # Unix time of the last change
        self._probes: dict[Watched, _Probe] = {}
        self._by_token: dict[bytes, _Probe] = {}
        self._mark = secrets.token_bytes(_TOKEN_BYTES)  # in every ping, before the probe's token
        self._down_ports: Collection[int] = frozenset()
        self._resting: dict[int, int] = {}  # ticks until each port that was down is trusted

    def watch(self, routes: Collection[Route]) -> None:
        """A probe that goes on keeps its state."""
        if not self._context.options.timing.watches_next_hops:
            return
        self.next_hops = {route.watched: route for route in routes}
        known, self._probes = self._probes, {}
        for watched, route in self.next_hops.items():
            if route.probe:
                probe = known.get(watched) or _Probe(route, watched in self._memory.failed)
                probe.route, probe.shed = route, None
                self._probes[watched] = probe
        self._by_token = {probe.token: probe for probe in self._probes.values()}
        self._conclude()

    @property
    def failed(self) -> set[Watched]:
        return self._memory.failed

    def copy(self, failed: set[Watched]) -> None:
        """For a pair's standby, which sends no probes."""
        if failed != self.failed:
            for watched, probe in self._probes.items():
                probe.has_failed = watched in failed
            self._conclude()

    def follow_links(self, down_ports: Collection[int]) -> None:
        if down_ports != self._down_ports and self._context.options.timing.watches_next_hops:
            self._down_ports = down_ports
            self._resting |= dict.fromkeys(down_ports, _LINK_TICKS)
            self._conclude()

    def faults_of(self, routes: Collection[Route]) -> dict[Watched, Fault]:
        faults = {}
        for route in routes:
            if route.interface.port in self._resting:
                faults[route.watched] = Fault.LINK
            elif route.probe and route.watched in self._memory.failed:
                faults[route.watched] = Fault.PROBE
        return faults

    def takes(self, frame: bytes) -> bool:
        """Whether a frame for the firewall itself is the answer to a probe."""
        at = frame.rfind(self._mark) + _TOKEN_BYTES if self._by_token else 0
        probe = self._by_token.get(frame[at : at + _TOKEN_BYTES]) if at >= _TOKEN_BYTES else None
        if probe:
            probe.answers += 1
            probe.silent_ticks = 0
        return probe is not None

    async def keep_probing(self, barrier: Barrier) -> None:
        while True:
            for probe in self._probes.values():
                if self._context.stands_by:
                    probe.silent_ticks = probe.answers = probe.sent = 0
                    continue
                probe.silent_ticks += 1
                if probe.silent_ticks >= _PING_TICKS or probe.has_failed or not probe.sent:
                    self._ping(probe)
            await asyncio.sleep(TICK_SECONDS)
            if any(probe.silent_ticks >= _PING_TICKS for probe in self._probes.values()):
                await barrier.cross()
                await self._credit_shed_answers()
            if self._probes or self._resting:
                self._tick()

    def _ping(self, probe: _Probe) -> None:
        route = probe.route
        if probe.silent_ticks != _PING_TICKS:  # a translated ping's session may have taken the id
            probe.echo_id = secrets.randbits(16)
        probe.sent += 1
        if mac := self._neighbours.mac_of(route.hop):
            assert route.probe
            version, interface = route.version, route.interface
            body = (
                (probe.echo_id << 16 | probe.sent & 0xFFFF).to_bytes(4) + self._mark + probe.token
            )
            ping = icmp(version, route.probe_source, route.probe, _ECHO_REQUEST[version], body)
            link = mac.to_bytes(6) + interface.mac.to_bytes(6) + ETHER_TYPES[version].to_bytes(2)
            self._context.send(link + ping, Kind.EMIT, interface=interface.id)

    async def _credit_shed_answers(self) -> None:
        """A flood can crowd answers out on their way up, but not before the switch counts them."""
        probes = list(self._probes.values())
        if all(probe.has_failed or probe.silent_ticks < _PING_TICKS for probe in probes):
            return
        counted = await self._installer.probe_answers()
        for probe in probes:
            if (answer := probe.route.probe_answer) in counted:
                got = sum(other.answers for other in probes if other.route.probe_answer == answer)
                shed, probe.shed = probe.shed, counted[answer] - got
                is_fresh = probe.silent_ticks > _PING_TICKS  # `shed` is from the last tick
                if is_fresh and shed is not None and probe.shed > shed and not probe.has_failed:
                    probe.silent_ticks = _PING_TICKS

    def _tick(self) -> None:
        self._resting = {
            port: _LINK_TICKS if port in self._down_ports else ticks - 1
            for port, ticks in self._resting.items()
            if ticks > 1 or port in self._down_ports
        }
        for probe in self._probes.values():
            is_steady = probe.answers and probe.silent_ticks <= _GAP_TICKS
            probe.steady_ticks = probe.steady_ticks + 1 if is_steady else 0
            if probe.silent_ticks >= _FAIL_TICKS + (0 if probe.answers else _RESOLVING_TICKS):
                probe.has_failed = True
            elif probe.steady_ticks >= _RETURN_TICKS:
                probe.has_failed = False
        self._conclude()

    def _conclude(self) -> None:
        failed = {watched for watched, probe in self._probes.items() if probe.has_failed}
        if failed != self._memory.failed and self.next_hops:
            self._memory.failed = failed
            self._memory.save()
        before, self.faults = self.faults, self.faults_of(self.next_hops.values())
        for watched, route in self.next_hops.items():
            if (watched in before) == (watched in self.faults):
                continue
            self.since[watched] = time.time()
            if cause := self.cause(watched):
                self._context.events["next_hop_withdrawn"] += 1
                log.warning("next hop %s is withdrawn: %s", describe(route), cause)
            else:
                log.warning("next hop %s is back", describe(route))
        if self.faults != before:
            self._on_change()

    def cause(self, watched: Watched) -> str | None:
        (_, version, _), target = watched
        if self.faults.get(watched) is Fault.PROBE:
            return f"{ip(version, target or 0)} does not answer its probe"
        return "its link is down" if watched in self.faults else None
