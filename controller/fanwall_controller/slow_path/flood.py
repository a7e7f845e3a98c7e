"""One flood: whether its sources are forged, when it is over, and its share of the zone's rate."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import TypeVar

from fanwall.flows import ADDRESS_BITS, TCP, Flow
from fanwall.headers import Reason
from fanwall.policy.model import Zone
from fanwall.program.entries import Entry, Match, entry
from fanwall_controller.sessions.session import Session
from fanwall_controller.slow_path.flood_targets import Target

SAMPLE = 256  # the latest first packets, from which a flood's target is found
CALM_SECONDS = 10
_HARMLESS = 1 / 16  # of the zone's rate, in forged SYNs

_K = TypeVar("_K")


@dataclass(eq=False)
class Flood:
    number: int  # its cell in the switch's meter and counters
    zone: Zone
    reason: Reason  # what its packets would be punted for: NEW_SESSION or NEW_LOCAL
    target: Target
    began: float
    forged_until: float = 0
    loud_until: float = 0
    challenges: bool = False
    is_capped: bool = False  # whether it must leave a part of the zone's sessions to others
    ration: int = 0  # first packets a second that may reach the controller
    demand: float = inf  # those that try to
    rate: float = 0  # all of its first packets a second, forged ones included
    counts: tuple[float, int, int] | None = None  # the last reading: time, challenged, rationed
    sample: deque[Flow] = field(default_factory=partial(deque, maxlen=SAMPLE))
    suspects: Sequence[Session] = ()  # sessions whose handshakes are checked at the next review

    def observe(self, now: float, challenged: int, rationed: int, zone_rate: int) -> None:
        """Takes a reading of the switch's counts of its SYNs to servers, and its punts."""
        before, self.counts = self.counts, (now, challenged, rationed)
        if before is None:
            return
        seconds = now - before[0]
        asked, self.demand = (challenged - before[1]) / seconds, (rationed - before[2]) / seconds
        self.rate = max(asked, self.demand)
        # A real client sends two SYNs to a server for each that is returned, or later just one.
        # Some repeat their SYN only after a second, so allow twice that.
        if asked > 4 * self.demand and asked > _HARMLESS * zone_rate:
            self.suspect(now)
        if self.demand > self.ration / 2:
            self.loud_until = now + CALM_SECONDS

    def suspect(self, now: float) -> None:
        self.forged_until = now + CALM_SECONDS

    def is_over(self, now: float) -> bool:
        return now >= max(self.forged_until, self.loud_until)

    def holds(self, session: Session) -> bool:
        return session.ingress.zone.id == self.zone.id and self.target.covers(
            session.client.arrives
        )

    @property
    def entry(self) -> Entry:
        version, protocol, address, port = target = self.target
        match: dict[str, Match] = {
            "zone": (self.zone.id, 0x3F),
            "local": (int(self.reason == Reason.NEW_LOCAL), 1),
            "protocol": (protocol, 0xFF),
        }
        if address is not None:
            match["address"] = address, (1 << ADDRESS_BITS[version]) - 1
        if port is not None:
            match["port"] = port, 0xFFFF
        params = {"flood": self.number, "needs_proof": int(self.challenges)}
        return entry(f"floods{version}", match, "ration", 1 + target.precision, **params)


def max_min(rate: float, demands: Mapping[_K, float]) -> dict[_K, float]:
    """The most that each may take, if the others keep their demands up to an equal share."""
    limits = {}
    for key in demands:
        left, others = rate, sorted(demand for other, demand in demands.items() if other != key)
        for served, demand in enumerate(others):
            left -= min(demand, left / (len(demands) - served))
        limits[key] = left
    return limits


def share_out(rate: int, rest: float, floods: Sequence[Flood]) -> tuple[int, dict[Flood, int]]:
    """The limit for a zone's other first packets, whose demand is `rest`, and each flood's.

    TCP's floods count as one and the others as one, so that many floods gain nothing.
    """
    groups = [
        {flood: flood.demand for flood in floods if (flood.target.protocol == TCP) == is_tcp}
        for is_tcp in (True, False)
    ]
    *shares, left = max_min(
        rate, dict(enumerate([*(sum(group.values()) for group in groups), rest]))
    ).values()
    return max(int(left), 1), {
        flood: max(int(limit), 1)
        for group, share in zip(groups, shares, strict=True)
        for flood, limit in max_min(share, group).items()
    }
