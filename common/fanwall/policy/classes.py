"""Gives each value of a field a code, so that each set in the rules is a few ternary matches.

Values that belong to the same sets form an equivalence class. The classes are laid out as a tree,
widest sets first, and each subtree gets an aligned block of codes. So sets that nest or are
disjoint take one match each. A set that partly overlaps others is split over several blocks.
The sets that are split worst get a flag bit each, out of the bits that the tree leaves unused.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fanwall.policy.problems import Invalid
from fanwall.policy.ranges import Range, Ranges, intersect, merge, prefixes, subtract

Ternary = tuple[int, int]  # value and mask
_Class = frozenset[int]  # the numbers of the sets that a class's values belong to

MAX_MEMBERSHIPS = 5_000_000


class Term(NamedTuple):
    """The condition that a value is in a set, or that it is not."""

    set: int
    negated: bool


def ternaries(ranges: Ranges, width: int, used: Sequence[int] | None = None) -> list[Ternary]:
    """Ternary matches for the ranges, omitting any that match none of the sorted `used` values."""
    found = []
    for first, last in ranges:
        for value, length in prefixes(first, last, width):
            span = 1 << width - length
            if used is None or bisect_left(used, value) < bisect_left(used, value + span):
                found.append((value, (1 << width) - span))
    return found


class Sets:
    """The distinct sets of one field, and how many rules use each."""

    def __init__(self, everything: Ranges) -> None:
        self._everything = everything
        self._numbers: dict[Ranges, int] = {}
        self._terms: dict[int, tuple[Ranges, tuple[Term, ...]]] = {}  # keyed by id(ranges)
        self.uses: Counter[Term] = Counter()

    @property
    def ranges(self) -> list[Ranges]:
        return list(self._numbers)

    def require(self, ranges: Ranges, *, may_negate: bool = True) -> tuple[Term, ...]:
        """Registers a set that a rule uses, and returns the condition for being in it."""
        if id(ranges) not in self._terms:
            self._terms[id(ranges)] = ranges, self._condition(ranges, may_negate)
        terms = self._terms[id(ranges)][1]
        for term in terms:
            self.uses[term] += 1
        return terms

    def _condition(self, ranges: Ranges, may_negate: bool) -> tuple[Term, ...]:
        if ranges == self._everything:
            return ()
        # A set that reaches both ends of the field was written with `not`, and overlaps every other
        # such set. Its complement seldom overlaps others, so that takes fewer matches.
        ends = self._everything[0][0], self._everything[-1][1]
        negated = may_negate and bool(ranges) and (ranges[0][0], ranges[-1][1]) == ends
        if negated:
            ranges = subtract(self._everything, ranges)
        return (Term(self._numbers.setdefault(ranges, len(self._numbers)), negated),)


class Classes:
    def __init__(self, sets: Sets, width: int, what: str) -> None:
        self._width = width
        self._starts, pieces = _cut(sets.ranges, what)
        classes = list(dict.fromkeys(pieces))
        if len(classes) > 1 << width:
            raise Invalid(
                f"the rules tell {len(classes):,} kinds of {what} apart, and the switch at most "
                f"{1 << width:,}; let rules share groups"
            )
        self._layout = _Layout(classes, width)
        self._flags: dict[int, int] = {}
        self._spend_spare_bits(classes, sets.uses)
        self._covers: dict[tuple[Term, ...], list[Ternary]] = {}
        flagged = frozenset(self._flags)
        codes = {
            each: self._layout.codes[each - flagged] | sum(self._flags[s] for s in each & flagged)
            for each in classes
        }
        self._codes = [codes[piece] for piece in pieces]

    def code(self, value: int) -> int:
        return self._codes[bisect_right(self._starts, value) - 1]

    def split(self, first: int, last: int) -> Iterator[tuple[Range, int]]:
        """Splits a range of values into parts that each have one code."""
        piece = bisect_right(self._starts, first)
        while piece < len(self._starts) and self._starts[piece] <= last:
            yield (first, self._starts[piece] - 1), self._codes[piece - 1]
            first = self._starts[piece]
            piece += 1
        yield (first, last), self._codes[piece - 1]

    def cover(self, condition: tuple[Term, ...]) -> list[Ternary]:
        """Ternary matches for the codes of exactly those values that meet every term."""
        if condition not in self._covers:
            value = mask = 0
            for term in condition:
                flag = self._flags.get(term.set, 0)
                wanted = 0 if term.negated else flag
                if mask & flag and value & flag != wanted:
                    return []
                value, mask = value | wanted, mask | flag
            in_tree = self._layout.cover(t for t in condition if t.set not in self._flags)
            self._covers[condition] = [(value | low, mask | bits) for low, bits in in_tree]
        return self._covers[condition]

    def _spend_spare_bits(self, classes: list[_Class], uses: Counter[Term]) -> None:
        spare = self._width - self._layout.bits
        waste: Counter[int] = Counter()
        for term, rules in uses.items():
            waste[term.set] += rules * self._layout.extra_matches(term)
        costliest = [number for number, cost in waste.most_common(spare) if cost]
        if not costliest:
            return
        flagged = frozenset(costliest)
        rest = list(dict.fromkeys(each - flagged for each in classes))
        self._layout = _Layout(rest, self._width - len(costliest))
        self._flags = {s: 1 << self._width - 1 - place for place, s in enumerate(costliest)}


def _cut(sets: Sequence[Ranges], what: str) -> tuple[list[int], list[_Class]]:
    """Cuts the field wherever a set starts or ends. Returns each piece's start and class."""
    changes: defaultdict[int, set[int]] = defaultdict(set, {0: set()})
    for number, ranges in enumerate(sets):
        for first, last in ranges:
            changes[first].add(number)
            changes[last + 1].add(number)
    starts = sorted(changes)
    pieces = []
    current: _Class = frozenset()
    memberships = 0
    for start in starts:
        current ^= changes[start]
        pieces.append(current)
        memberships += len(current)
        if memberships > MAX_MEMBERSHIPS:
            raise Invalid(f"too many different sets of {what} overlap; let rules share groups")
    return starts, pieces


@dataclass(slots=True)
class _Block:
    set: int
    children: "dict[int, _Block]" = field(default_factory=dict)
    own: _Class | None = None  # the class that is in this set and in none of the children
    start: int = 0
    size: int = 0


class _Layout:
    def __init__(self, classes: list[_Class], width: int) -> None:
        self._blocks = _grow_tree(classes)
        # Blocks sized in powers of two take the fewest matches, but deep nesting then runs out of
        # codes. So round the sizes ever more finely until the tree fits.
        for precision in range(1, width + 2):
            self._measure(precision)
            if self._blocks[0].size <= 1 << width:
                break
        self.bits = (self._blocks[0].size - 1).bit_length()
        self.codes: dict[_Class, int] = {}
        self._runs: defaultdict[int, list[Range]] = defaultdict(list)
        self._merged: dict[int, Ranges] = {}
        self._place()
        self._used = sorted(self.codes.values())

    def cover(self, terms: Iterable[Term]) -> list[Ternary]:
        codes: Ranges = ((0, (1 << self.bits) - 1),)
        for term in terms:
            codes = (subtract if term.negated else intersect)(codes, self._codes_of(term.set))
        return ternaries(codes, self.bits, self._used)

    def _codes_of(self, number: int) -> Ranges:
        if number not in self._merged:
            self._merged[number] = merge(self._runs[number])
        return self._merged[number]

    def extra_matches(self, term: Term) -> int:
        if not term.negated and len(self._runs[term.set]) == 1:
            return 0
        return max(len(self.cover((term,))) - 1, 0)

    def _measure(self, precision: int) -> None:
        """Sizes each block, to `precision` significant bits, and places it within its parent."""
        for block in reversed(self._blocks):
            # Placing the largest child first keeps every child aligned to its own granule.
            size = 0
            for child in sorted(block.children.values(), key=lambda child: -child.size):
                child.start = size
                size += child.size
            size += block.own is not None
            granule = 1 << max((size - 1).bit_length() - precision + 1, 0)
            block.size = -(-size // granule) * granule

    def _place(self) -> None:
        for block in self._blocks:
            last = block.start + block.size - 1
            self._runs[block.set].append((block.start, last))
            if block.own is not None:
                self.codes[block.own] = last
            for child in block.children.values():
                child.start += block.start


def _grow_tree(classes: list[_Class]) -> list[_Block]:
    """Every block, with parents before their children."""
    breadth = Counter(number for each in classes for number in each)
    rank = {number: place for place, (number, _) in enumerate(breadth.most_common())}
    blocks = [_Block(-1)]
    for each in classes:
        block = blocks[0]
        for number in sorted(each, key=rank.__getitem__):
            if number not in block.children:
                block.children[number] = _Block(number)
                blocks.append(block.children[number])
            block = block.children[number]
        block.own = each
    return blocks
