"""Address lists that name files or hosts, and so change while a policy is in force.

Such a list stays an expression. Testing an address against it searches each file on its own, so a
file of a million networks is never merged into anything.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from fanwall.flows import ADDRESS_BITS
from fanwall.policy.address_sets import IPV6_START, AddressSet
from fanwall.policy.ranges import Ranges, contains, merge, prefixes, subtract

_EVERYTHING = AddressSet(((0, 2**32 - 1),), ((0, 2**128 - 1),)).line()


@dataclass(frozen=True)
class Host:
    name: str
    resolvers: tuple[tuple[str, int], ...] = ()  # address and port. None given: the machine's
    keep: float = 3600  # seconds for which an address stays after it has left the answers

    def __str__(self) -> str:
        return self.name


Source = Path | Host


class Listed:
    """A source's addresses. An IPv4 range takes 16 bytes, and nothing for the collector to scan."""

    def __init__(self, addresses: AddressSet, digest: int | None = None) -> None:
        self.digest = digest  # of the text that it was read from
        self.size = sum(  # in networks
            1 if first == last else sum(1 for _ in prefixes(first, last, bits))
            for version, bits in ADDRESS_BITS.items()
            for first, last in addresses.of(version)
        )
        self._edges: dict[int, Sequence[int]] = {
            4: array("Q", _edges(addresses.v4)),
            6: tuple(_edges(addresses.v6)),
        }

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Listed) and self._edges == other._edges)

    def __hash__(self) -> int:
        return self.size

    def holds(self, version: int, address: int) -> bool:
        return bool(bisect_right(self._edges[version], address) & 1)

    def line(self) -> Ranges:
        v4, v6 = (
            tuple((first, end - 1) for first, end in zip(edges[::2], edges[1::2], strict=True))
            for edges in self._edges.values()
        )
        return AddressSet(v4, v6).line()


def _edges(ranges: Ranges) -> Iterator[int]:
    for first, last in ranges:
        yield first
        yield last + 1


Contents = Mapping[Source, Listed]  # a source that is absent is not known, and counts as empty


@dataclass(frozen=True)
class Members:
    """Everything in `included`, less everything in `excluded`. Ranges are on AddressSet's line."""

    included: tuple["Part", ...]
    excluded: tuple["Part", ...]
    least: Ranges = field(compare=False)  # what it holds whatever its sources say
    most: Ranges = field(compare=False)  # what it can hold at all
    weight: int = field(compare=False)  # its parts, with nested groups written out

    def holds(self, contents: Contents, version: int, address: int) -> bool:
        return _any_holds(self.included, contents, version, address) and not _any_holds(
            self.excluded, contents, version, address
        )

    def flattened(self, contents: Contents) -> Ranges:
        included, excluded = (
            merge(chain(*(_flattened(part, contents) for part in parts)))
            for parts in (self.included, self.excluded)
        )
        return subtract(included, excluded)

    def signed_sources(self) -> Iterator[tuple[Source, bool]]:
        """Each source, and whether an address in it joins the list rather than leaves it."""
        for parts, adds in ((self.included, True), (self.excluded, False)):
            for part in parts:
                if isinstance(part, Members):
                    yield from ((each, sign == adds) for each, sign in part.signed_sources())
                elif not isinstance(part, tuple):
                    yield part, adds

    @property
    def sources(self) -> list[Source]:
        return list(dict.fromkeys(source for source, _ in self.signed_sources()))


Part = Ranges | Source | Members


def bounds(part: Part) -> tuple[Ranges, Ranges]:
    """The least and the most that it can hold."""
    if isinstance(part, Members):
        return part.least, part.most
    return (part, part) if isinstance(part, tuple) else ((), _EVERYTHING)


def combine(included: Sequence[Part], excluded: Sequence[Part]) -> Members:
    def united(parts: Sequence[Part], bound: int) -> Ranges:
        return merge(chain(*(bounds(part)[bound] for part in parts)))

    def gathered(parts: Sequence[Part]) -> tuple[Part, ...]:
        fixed = merge(chain(*(part for part in parts if isinstance(part, tuple))))
        others = tuple(part for part in parts if not isinstance(part, tuple))
        return (fixed, *others) if fixed else others

    included, excluded = gathered(included), gathered(excluded)
    return Members(
        included,
        excluded,
        least=subtract(united(included, 0), united(excluded, 1)),
        most=subtract(united(included, 1), united(excluded, 0)),
        weight=sum(p.weight if isinstance(p, Members) else 1 for p in (*included, *excluded)),
    )


def _any_holds(parts: Sequence[Part], contents: Contents, version: int, address: int) -> bool:
    for part in parts:
        if isinstance(part, tuple):
            is_held = contains(part, address + IPV6_START if version == 6 else address)
        elif isinstance(part, Members):
            is_held = part.holds(contents, version, address)
        else:
            listed = contents.get(part)
            is_held = listed is not None and listed.holds(version, address)
        if is_held:
            return True
    return False


def _flattened(part: Part, contents: Contents) -> Ranges:
    if isinstance(part, tuple):
        return part
    if isinstance(part, Members):
        return part.flattened(contents)
    return contents[part].line() if part in contents else ()
