"""Bit-vector packet classification: finds which of many selectors match a flow.

Looking up each field gives an integer with one bit for each selector. The answer is their AND.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fanwall.flows import ADDRESS_BITS, Flow
from fanwall.policy.members import Contents
from fanwall.policy.model import PORT_BITS, SERVICE_BITS, Selector
from fanwall.policy.problems import Invalid
from fanwall.policy.ranges import Ranges

MAX_AXIS_BYTES = 512 << 20


def positions(bits: int) -> Iterator[int]:
    """The positions of the set bits, lowest first."""
    while bits:
        position = lowest(bits)
        yield position
        bits ^= 1 << position


def lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


def bits_at(places: Iterable[int]) -> int:
    bits = 0
    for position in places:
        bits |= 1 << position
    return bits


class Axis:
    """One field, cut into pieces wherever any set starts or ends."""

    def __init__(self, sets: Iterable[Ranges]) -> None:
        # Keyed by id(): rules that name one group share its tuple, which may be slow to hash.
        users: dict[int, tuple[Ranges, list[int]]] = {}
        for position, ranges in enumerate(sets):
            users.setdefault(id(ranges), (ranges, []))[1].append(position)
        changes: defaultdict[int, list[int]] = defaultdict(list, {0: []})
        for ranges, places in users.values():
            bits = bits_at(places)
            for first, last in ranges:
                changes[first].append(bits)
                changes[last + 1].append(bits)

        self.starts = sorted(changes)
        self.bits: list[int] = []  # for each piece, a bit for each set that contains it
        self._touching: dict[Ranges, int] = {}
        # The bit vectors can be kilobytes long, so pieces share equal ones. Python's hashes of
        # sparse integers collide, so each XOR and its inverse are cached by id() instead.
        steps: dict[tuple[int, int], int] = {}
        current = kept = 0
        for start in self.starts:
            for bits in changes[start]:
                step = id(current), id(bits)
                if step not in steps:
                    following = steps[step] = current ^ bits
                    steps.setdefault((id(following), id(bits)), current)
                    kept += following.bit_length() // 8
                    if kept > MAX_AXIS_BYTES:
                        raise Invalid("too many different groups overlap; let rules share groups")
                current = steps[step]
            self.bits.append(current)

    def touching(self, ranges: Ranges) -> int:
        """A bit for each set that overlaps the ranges."""
        if ranges in self._touching:
            return self._touching[ranges]
        bits = 0
        for first, last in ranges:
            start = bisect_right(self.starts, first) - 1
            for piece in range(start, bisect_right(self.starts, last, start)):
                bits |= self.bits[piece]
        self._touching[ranges] = bits
        return bits


class Matcher:
    def __init__(
        self, selectors: Sequence[Selector], zones: Iterable[str], contents: Contents | None = None
    ) -> None:
        self._selectors, self._contents = selectors, contents or {}
        # For these, the axes have the most that their files and hosts could make them match.
        self.varying = bits_at(n for n, each in enumerate(selectors) if each.varies)
        self.sources = {v: Axis(each.source.of(v) for each in selectors) for v in ADDRESS_BITS}
        self.destinations = {
            v: Axis(each.destination.of(v) for each in selectors) for v in ADDRESS_BITS
        }
        self.services = Axis(each.services for each in selectors)
        self.source_ports = Axis(each.source_ports for each in selectors)
        names = [*zones, None]  # None is the firewall itself, or nowhere
        self.from_zones = _by_zone([each.from_zones for each in selectors], names)
        self.to_zones = _by_zone([each.to_zones for each in selectors], names)
        self.to_zones[None] |= bits_at(n for n, each in enumerate(selectors) if each.to_self)
        # A field that no selector divides has one bit vector, and needs no search.
        self._whole_axes = dict.fromkeys(ADDRESS_BITS, -1)
        self._cut_axes: dict[int, list[tuple[int, list[int], list[int]]]] = {4: [], 6: []}
        for version, width in ADDRESS_BITS.items():
            widths = width, width, SERVICE_BITS, PORT_BITS
            for field, axis in enumerate(self._axes(version)):
                if axis.starts[1:2] in ([], [1 << widths[field]]):
                    self._whole_axes[version] &= axis.bits[0]
                else:
                    self._cut_axes[version].append((field, axis.starts, axis.bits))

    def _axes(self, version: int) -> tuple[Axis, ...]:
        return self.sources[version], self.destinations[version], self.services, self.source_ports

    def matching(
        self, from_zone: str, to_zone: str | None, flow: Flow, *, untested: int = 0
    ) -> int:
        """The selectors in `untested` count as matching if any contents could make them."""
        bits = self.from_zones[from_zone] & self.to_zones[to_zone]
        if not bits:
            return 0
        version, protocol, source, destination, source_port, destination_port = flow
        values = source, destination, protocol << 16 | destination_port, source_port
        for field, starts, pieces in self._cut_axes[version]:
            bits &= pieces[bisect_right(starts, values[field]) - 1]
        bits &= self._whole_axes[version]
        if bits & self.varying:
            for position in positions(bits & self.varying & ~untested):
                if not self._holds(self._selectors[position], flow):
                    bits ^= 1 << position
        return bits

    def _holds(self, selector: Selector, flow: Flow) -> bool:
        source, destination = selector.source_members, selector.destination_members
        return (source is None or source.holds(self._contents, flow.version, flow.source)) and (
            destination is None or destination.holds(self._contents, flow.version, flow.destination)
        )

    def touching(
        self, from_zone: str, to_zone: str | None, version: int, sets: Sequence[Ranges]
    ) -> Iterator[int]:
        """The positions of the selectors that overlap `sets`, which has ranges for each field."""
        bits = self.from_zones[from_zone] & self.to_zones[to_zone]
        for axis, ranges in zip(self._axes(version), sets, strict=True):
            bits = bits and bits & axis.touching(ranges)
        return positions(bits)


def _by_zone(
    sets: Sequence[frozenset[str] | None], names: Sequence[str | None]
) -> dict[str | None, int]:
    users: defaultdict[frozenset[str] | None, int] = defaultdict(int)
    for position, zones in enumerate(sets):
        users[zones] |= 1 << position
    return {
        name: sum(bits for zones, bits in users.items() if zones is None or name in zones)
        for name in names
    }
