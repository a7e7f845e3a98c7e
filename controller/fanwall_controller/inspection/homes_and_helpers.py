"""Picks each session's home, and deals out the buckets by which the switch picks helpers.

A spread session's stripes take the buckets in turn, and each goes to its bucket's helper (see
p4src/dispatch.p4). `placement` weights the helpers by the capacities that they report.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from fanwall.flows import Flow
from fanwall.headers import ENUMS
from fanwall.policy.model import OnFailure
from fanwall.program.entries import Entry, entry

GROUPS = 128
BUCKETS = 256
NOBODY = 0
_AFFINITY = ENUMS["affinity_t"]
_TOLERANCE = 2  # turns that a share may be off by, so that noise causes no writes
_LONGEST_PAIRED_MTU = 3000


def stripes_a_turn(mtu: float) -> int:
    """A hand-over costs a helper as much as dozens of packets, so it gets two stripes in a row.

    But a sender's window must hold a turn for each helper, and jumbo frames would overfill it.
    """
    return 2 if mtu <= _LONGEST_PAIRED_MTU else 1


def shares(places: int, weights: Mapping[int, float]) -> dict[int, int]:
    """Splits `places` in proportion, giving each at least one."""
    spare, total = places - len(weights), sum(weights.values())
    exact = {
        server: max(places * weight / total - 1, 0) for server, weight in sorted(weights.items())
    }
    scale = spare / (sum(exact.values()) or 1)
    given = {server: 1 + int(share * scale) for server, share in exact.items()}
    by_remainder = sorted(exact, key=lambda server: -(exact[server] * scale % 1))
    for server in by_remainder[: places - sum(given.values())]:
        given[server] += 1
    return given


def apportion(owners: Sequence[int], weights: Mapping[int, float]) -> list[int]:
    """Reassigns places in proportion to `weights`, moving few, and those nearest the end."""
    if not weights:
        return [NOBODY] * len(owners)
    wanting = Counter(shares(len(owners), weights))
    kept: list[int | None] = []
    for owner in owners:
        kept.append(owner if wanting[owner] > 0 else None)
        wanting[owner] -= 1
    takers = iter(sorted((n, server) for server in weights for n in range(wanting[server])))
    return [next(takers)[1] if owner is None else owner for owner in kept]


def interleave(counts: Mapping[int, int]) -> list[int]:
    """Each server as often as its count, evenly spaced.

    Packets leave in order, so a helper that got several turns in a row would set the pace.
    """
    turns = (
        ((turn + (rank + 0.5) / len(counts)) / count, server)
        for rank, (server, count) in enumerate(sorted(counts.items()))
        for turn in range(count)
    )
    return [server for _, server in sorted(turns)]


class Dispatch:
    """Sessions hash to groups. A group has two home buckets, so that its new sessions can go to
    another server while its old ones stay with the home that remembers them."""

    def __init__(self) -> None:
        self.affinity = _AFFINITY["PAIR"]
        self.homes = [NOBODY] * (2 * GROUPS)  # each home bucket's server id
        self.helpers = [NOBODY] * BUCKETS
        self._stripes = 0  # in a turn, when `helpers` was last dealt
        self._open_home_buckets = list(range(GROUPS))  # where each group's new sessions go

    def home_bucket(self, flow: Flow) -> int:
        """Sessions that a Suricata rule can correlate get the same home, which has their state."""
        if self.affinity == _AFFINITY["ALL"]:
            return self._open_home_buckets[0]
        if self.affinity == _AFFINITY["CLIENT"]:
            return self._open_home_buckets[hash((flow.source,)) % GROUPS]
        pair = min(flow.source, flow.destination), max(flow.source, flow.destination)
        return self._open_home_buckets[hash(pair) % GROUPS]

    def adopt(self, entries: Collection[Entry]) -> None:
        for found in entries:
            place = found.match[0][1]
            assert isinstance(place, int)
            owners = self.homes if found.table == "home_buckets" else self.helpers
            owners[place] = dict(found.params).get("server", NOBODY)

    def place_homes(
        self, accepting: Collection[int], keeping: Collection[int], load: Mapping[int, int]
    ) -> None:
        """`accepting` servers take new sessions, `keeping` ones keep theirs; `load` counts them."""
        wanted = apportion(
            [self.homes[home_bucket] for home_bucket in self._open_home_buckets],
            dict.fromkeys(accepting, 1),
        )
        for group, home in enumerate(wanted):
            home_bucket = self._open_home_buckets[group]
            other = home_bucket ^ GROUPS
            for each in (home_bucket, other):
                if not load.get(each) or self.homes[each] not in keeping:
                    self.homes[each] = home
            if self.homes[home_bucket] != home and self.homes[other] == home:
                self._open_home_buckets[group] = other

    def place_helpers(self, weights: Mapping[int, float], stripes: int = 1) -> None:
        """Each of a helper's turns is that many `stripes`."""
        turns = self.helpers[::stripes]
        present, wanted = Counter(turns), shares(len(turns), weights) if weights else {}
        if (stripes, present.keys()) != (self._stripes, wanted.keys()) or any(
            abs(present[server] - share) > min(_TOLERANCE // stripes, share // 8)
            for server, share in wanted.items()
        ):
            turns = interleave(wanted) or [NOBODY] * len(turns)
            self.helpers = [server for server in turns for _ in range(stripes)]
            self._stripes = stripes

    def home_bucket_entries(self, on_failure: OnFailure) -> list[Entry]:
        return [
            entry("home_buckets", {"home_bucket": home_bucket}, "home", server=home)
            if home
            else entry("home_buckets", {"home_bucket": home_bucket}, "bypass")
            for home_bucket, home in enumerate(self.homes)
            if home or on_failure is OnFailure.PASS
        ]

    def bucket_entries(self) -> list[Entry]:
        return [
            entry("helper_buckets", {"bucket": bucket}, "helper", server=helper)
            for bucket, helper in enumerate(self.helpers)
            if helper
        ]
