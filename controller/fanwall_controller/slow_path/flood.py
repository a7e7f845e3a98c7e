"""One flood: whether its sources are forged, when it is over, and its share of the zone's rate."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Self, TypeVar

from fanwall.flows import ADDRESS_BITS, TCP, Flow
from fanwall.headers import Reason
from fanwall.policy.model import Policy, Zone
from fanwall.program.entries import Entry, Match, entry
from fanwall_controller.sessions.session import Session
from fanwall_controller.slow_path.flood_targets import Target

SAMPLE = 256  # the latest first packets, from which a flood's target is found
CALM_SECONDS = 10
_TRIAL_SECONDS = 0.5  # the least time over which a flood is judged
_HARMLESS = 1 / 16  # of the zone's rate, in forged SYNs

_K = TypeVar("_K")


@dataclass(eq=False)
class Flood:
    number: int  # its cell in the switch's meter and counters
    zone: Zone
    reason: Reason  # what its packets would be punted for: NEW_SESSION or NEW_LOCAL
    target: Target
    began: float
    is_wired: bool = False
    forged_until: float = 0
    loud_until: float = 0
    challenges: bool = False
    is_hog: bool = False  # whether its real sessions have kept others out of the zone
    ration: int = 0  # first packets a second that may reach the controller
    demand: float = inf  # those that try to
    rate: float = 0  # all of its first packets a second, forged ones included
    unproven: int = 0  # its SYNs that the controller has refused, since no server saw them
    counts: tuple[float, int, int] | None = None  # the last reading: time, challenged, rationed
    sample: deque[Flow] = field(default_factory=partial(deque, maxlen=SAMPLE))
    suspects: Sequence[Session] = ()  # sessions whose handshakes are checked at the next review

    @classmethod
    def beginning(
        cls, number: int, zone: Zone, reason: Reason, target: Target, policy: Policy, now: float
    ) -> Self:
        is_wired = any(i.wire_to for i in policy.interfaces.values() if i.zone.id == zone.id)
        return cls(number, zone, reason, target, now, is_wired, loud_until=now + CALM_SECONDS)

    @classmethod
    def from_entry(cls, found: Entry, policy: Policy, now: float) -> Self | None:
        """The reverse of `entry`, or None if its zone is gone."""
        key = {name: m[0] for name, m in found.match if isinstance(m, tuple) and m[1]}
        params = dict(found.params)
        zone = next((each for each in policy.zones.values() if each.id == key["zone"]), None)
        if zone is None:
            return None
        reason = Reason.NEW_LOCAL if key.get("local") else Reason.NEW_SESSION
        target = Target(int(found.table[-1]), key["protocol"], key.get("address"), key.get("port"))
        flood = cls.beginning(params["flood"], zone, reason, target, policy, now)
        if params["needs_proof"]:
            flood.try_challenging(now)
        return flood

    def try_challenging(self, now: float) -> None:
        """The answers then show whether it is only a crowd of real clients."""
        if self.target.protocol == TCP:
            self.challenges, self.demand, self.counts = True, 0, None
            self.forged_until = max(self.forged_until, now + _TRIAL_SECONDS)

    def is_ripe(self, now: float) -> bool:
        return self.counts is not None and now >= self.counts[0] + _TRIAL_SECONDS

    def observe(self, now: float, challenged: int, rationed: int, zone_rate: int) -> None:
        """Takes a reading of the switch's counts of its SYNs to servers, and its punts."""
        challenged += self.unproven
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
        if self._is_loud:
            self.loud_until = now + CALM_SECONDS

    @property
    def _is_loud(self) -> bool:
        return self.demand > self.ration / 2

    @property
    def is_capped(self) -> bool:
        """Whether it must now leave a part of the zone's sessions to others."""
        lacks_proof = self.target.protocol != TCP and self.reason == Reason.NEW_SESSION
        return self.is_hog or (lacks_proof and self._is_loud)

    def suspect(self, now: float) -> None:
        self.forged_until = now + CALM_SECONDS

    def is_over(self, now: float) -> bool:
        return now >= max(self.forged_until, self.loud_until)

    def covers(self, zone: Zone, flow: Flow) -> bool:
        return zone.id == self.zone.id and self.target.covers(flow)

    def holds(self, session: Session) -> bool:
        return self.covers(session.ingress.zone, session.client.arrives)

    @property
    def entry(self) -> Entry:
        version, protocol, address, port = target = self.target
        match: dict[str, Match] = {"zone": (self.zone.id, 0x3F), "protocol": (protocol, 0xFF)}
        if not self.is_wired:  # a wire carries packets for the firewall's addresses like any others
            match["local"] = int(self.reason == Reason.NEW_LOCAL), 1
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
