"""Traffic as the simulator sees it: what each flow sends in each moment (time slice)."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Traffic:
    """Each array has an item for each direction of each flow in each moment, in order of time."""

    name: str
    moment: Integers  # from 0
    flow: Integers  # numbered from 0, in the order that flows start
    hosts: Integers  # equal for flows between the same two addresses
    size: Floats  # bytes
    packets: Floats
    before: Floats  # bytes that the direction has sent in earlier moments
    large: Flags  # the flow is among the largest, which carry half of the bytes
    copies: Floats  # how many small flows the item stands for; `size` is their sum
    moment_seconds: float | None = None  # None: a model, which has no rate of its own

    @cached_property
    def moments(self) -> int:
        return int(self.moment[-1]) + 1

    @cached_property
    def bits(self) -> float:
        return 8 * float(self.size.sum())

    @cached_property
    def mtu(self) -> int:
        """An estimate: the largest mean packet of any item."""
        sent = self.packets > 0
        return round(float((self.size[sent] / self.packets[sent]).max(initial=0)))

    def in_packets_of(self, size: float) -> "Traffic":
        return replace(self, packets=self.size / size)

    def per_moment(self, values: Floats) -> Floats:
        return np.bincount(self.moment, values, self.moments).astype(np.float64)

    def most_per_moment(self, values: Floats) -> Floats:
        most = np.zeros(self.moments)
        np.maximum.at(most, self.moment, values)
        return most

    def per_server(self, values: Floats, server: Integers, servers: int) -> Floats:
        """Sums `values` into a row for each moment and a column for each server."""
        cells = np.bincount(self.moment * servers + server, values, self.moments * servers)
        return cells.reshape(self.moments, servers).astype(np.float64)

    @cached_property
    def largest_item(self) -> Floats:
        """The most bytes that any one flow sends one way, in each moment."""
        return self.most_per_moment(self.size / self.copies)

    def within_head(self, head: float) -> Floats:
        """The bytes of each item that are among the first `head` of their direction."""
        return np.minimum(np.maximum(head - self.before, 0) * self.copies, self.size)


def largest_half(flow: Integers, size: Floats) -> Flags:
    totals = np.bincount(flow, size)
    order = np.argsort(-totals, kind="stable")
    ahead = np.cumsum(totals[order]) - totals[order]
    large = np.zeros(len(totals), np.bool_)
    large[order] = ahead < totals.sum() / 2
    return large[flow]
