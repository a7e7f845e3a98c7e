"""A longest-prefix map in which one entry changes in constant time."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from fanwall.policy.ranges import Prefix

T = TypeVar("T")


class PrefixMap(Generic[T]):
    """A hash table for each prefix length. No value may be None."""

    def __init__(self, bits: int, items: Iterable[tuple[Prefix, T]] = ()) -> None:
        self.bits = bits
        # For each length in use, the longest first: its host bits, and its values by network.
        self.search: list[tuple[int, dict[int, T]]] = []
        self._by_length: list[dict[int, T]] = [{} for _ in range(bits + 1)]
        self._order: list[int] = []  # each network and length as one number; some are removed
        self._is_sorted = True
        self._count = 0
        for prefix, value in items:
            self.put(prefix, value)

    def __len__(self) -> int:
        return self._count

    def get(self, prefix: Prefix) -> T | None:
        network, length = prefix
        return self._by_length[length].get(network >> self.bits - length)

    def put(self, prefix: Prefix, value: T | None) -> None:
        """None removes the prefix."""
        network, length = prefix
        values = self._by_length[length]
        before = len(values)
        if value is None:
            values.pop(network >> self.bits - length, None)
        else:
            values[network >> self.bits - length] = value
        self._count += len(values) - before
        if len(values) > before:
            self._order.append(network << 8 | length)
            self._is_sorted = False
            if len(self._order) > 2 * self._count + 1024:
                self._order = [network << 8 | length for (network, length), _ in self.items()]
        if bool(values) != bool(before):
            self.search = [pair for pair in enumerate(reversed(self._by_length)) if pair[1]]

    def items(self) -> Iterator[tuple[Prefix, T]]:
        for host_bits, values in self.search:
            for network, value in values.items():
                yield (network << host_bits, self.bits - host_bits), value

    def around(self, network: int, length: int) -> T | None:
        """The value of the longest prefix that holds the network, and is at most that long."""
        least = self.bits - length
        for host_bits, values in self.search:
            if host_bits >= least and (value := values.get(network >> host_bits)) is not None:
                return value
        return None

    def inside(self, prefix: Prefix) -> list[Prefix]:
        """The longer prefixes within one. Some may be given twice."""
        if not self._is_sorted:
            self._order.sort()
            self._is_sorted = True
        network, length = prefix
        start = bisect_left(self._order, (network << 8 | length) + 1)
        end = bisect_left(self._order, network + (1 << self.bits - length) << 8, start)
        found = ((number >> 8, number & 0xFF) for number in self._order[start:end])
        return [each for each in found if self.get(each) is not None] if end > start else []
