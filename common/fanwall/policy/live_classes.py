"""Keeps the address classes true to routes that change while a policy is in force.

A source's entry names the zone that it is routed to, and a destination's class has that zone's code
in its upper bits. So a route that moves a prefix to another zone changes no rule's entry.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

from fanwall.flows import ADDRESS_BITS
from fanwall.policy.classes import ternaries
from fanwall.policy.prefix_map import PrefixMap
from fanwall.policy.ranges import Prefix
from fanwall.policy.routing_table import Change, RoutingTable
from fanwall.program.entries import Call, Entry

CLASS_TABLES = ("sources4", "sources6", "destinations4", "destinations6")
NAMED_BITS = 16  # of a destination's class, those that tell which address groups hold it

ZoneCodes = Mapping[int, int]  # by zone id, where 0 is none
_Params = tuple[tuple[str, int], ...]


class Stage(IntEnum):
    """Entries are written in this order, so that an address that stays never changes its class."""

    KEEP = 0  # a new entry that gives its addresses the class that they have
    MOVE = 1
    REMOVE = 2


class ForwardEntry(NamedTuple):
    entry: Entry  # its class lacks the zone
    shift: int  # from an outside address to the inside one


def _with_zone_code(params: _Params, code: int) -> _Params:
    (name, class_id), *others = params
    return (name, code << NAMED_BITS | class_id & (1 << NAMED_BITS) - 1), *others


def _rezoned(codes: ZoneCodes, call: Call, zone: int) -> Call:
    action, params = call
    if action == "source":
        return action, tuple((dict(params) | {"zone": zone}).items())
    return action, _with_zone_code(params, codes[zone])


class LiveClasses:
    """One table's entries. They start as planned, for the policy's own routes."""

    def __init__(self, table: str, planned: Iterable[Entry], codes: ZoneCodes) -> None:
        self.version = int(table[-1])
        bits = ADDRESS_BITS[self.version]
        calls = (each.by_prefix() for each in planned if each.table == table)
        self._planned = PrefixMap(bits, calls)
        self._rezoned: Callable[[Call, int], Call] = cache(partial(_rezoned, codes))
        self.entries = PrefixMap(bits, self._planned.items())

    def moved(self, changes: Iterable[Change], routes: RoutingTable) -> list[Prefix]:
        """The prefixes that have changed zone, or that have an entry for a route that is gone."""
        choices, found = routes.choices[self.version], []
        for key, old_zone, new_zone in changes:
            prefix = key[1:]
            if key[0] == self.version and (
                old_zone != new_zone
                or (
                    self.entries.get(prefix)
                    and not (choices.get(prefix) or self._planned.get(prefix))
                )
            ):
                found.append(prefix)
        return found

    def follow(
        self, moved: Iterable[Prefix], routes: RoutingTable
    ) -> Iterator[tuple[Stage, Prefix, Call | None] | None]:
        """Yields the writes for prefixes that have changed zone, and None where none is needed.

        `entries` has them once the last is yielded.
        """
        version, entries, planned = self.version, self.entries, self._planned
        enclosing: list[tuple[int, Call]] = []  # the ends and new values of the wider prefixes
        changes: dict[Prefix, Call | None] = {}
        for prefix in self._affected(moved, routes):
            network, length = prefix
            while enclosing and enclosing[-1][0] <= network:
                enclosing.pop()
            present, as_planned = entries.get(prefix), planned.around(network, length)
            assert as_planned  # a plan gives every address a class
            before = entries.around(network, length - 1)
            inherited = enclosing[-1][1] if enclosing else before
            wanted = self._rezoned(as_planned, routes.zone_of((version, network, length)))
            enclosing.append((network + (1 << entries.bits - length), wanted))
            yield None
            if wanted != inherited or planned.get(prefix):
                if wanted != present:
                    changes[prefix] = wanted
                    keeps = present is None and wanted == before
                    yield Stage.KEEP if keeps else Stage.MOVE, prefix, wanted
            elif present:
                changes[prefix] = None
                if wanted != present:
                    yield Stage.MOVE, prefix, wanted
                yield Stage.REMOVE, prefix, None
        for prefix, call in changes.items():
            entries.put(prefix, call)
            yield None

    def _affected(self, moved: Iterable[Prefix], routes: RoutingTable) -> list[Prefix]:
        found, end = sorted(moved), 0
        for network, length in tuple(found):
            if network >= end:
                end = network + (1 << self.entries.bits - length)
                found += routes.choices[self.version].inside((network, length))
                found += self._planned.inside((network, length))
        return sorted(dict.fromkeys(found))


def zoned_forwards(
    forwards: Iterable[ForwardEntry], routes: RoutingTable, codes: ZoneCodes
) -> Iterator[Entry]:
    """The entries of the forwards table, split wherever their inside addresses change zone."""
    for entry, shift in forwards:
        first, last = inside_range(ForwardEntry(entry, shift))
        starts: dict[int, int] = {}
        for start in routes.edges(4, first, last):
            code = codes[routes.zone_of((4, start, 32))]
            if code != next(reversed(starts.values()), None):
                starts[start] = code
        for start, end in pairwise([*starts, last + 1]):
            params = _with_zone_code(entry.params, starts[start])
            for address in ternaries(((start - shift, end - 1 - shift),), 32):
                match = tuple((dict(entry.match) | {"address": address}).items())
                yield entry._replace(match=match, params=params)


def inside_range(forward: ForwardEntry) -> tuple[int, int]:
    address = dict(forward.entry.match)["address"]
    assert isinstance(address, tuple)
    return address[0] + forward.shift, (address[0] | address[1] ^ 0xFFFFFFFF) + forward.shift
