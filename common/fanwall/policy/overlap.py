"""Finds which selectors of an ordered list are the first match for some flow in a region.

A region is a list of boxes, and a box has one set of values for each field. The search finds the
first selector that matches a box's lowest corner, subtracts that selector from the box, and
repeats on what is left.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fanwall.flows import ADDRESS_BITS, Flow
from fanwall.policy.matcher import Matcher, lowest
from fanwall.policy.model import Selector
from fanwall.policy.ranges import Ranges, intersect, merge, subtract
from fanwall.policy.reach import Reach


class Box(NamedTuple):
    from_zone: str
    to_zone: str | None  # None: the firewall itself
    version: int
    sets: tuple[Ranges, ...]  # source, destination, service and source port


class OutOfBudget(Exception):
    """A search visited more ranges than its budget allows, and has no answer."""


def sets_of(selector: Selector, version: int) -> tuple[Ranges, ...]:
    return (
        selector.source.of(version),
        selector.destination.of(version),
        selector.services,
        selector.source_ports,
    )


def boxes(reach: Reach, selector: Selector, *, wires: bool = True) -> Iterator[Box]:
    """The flows that can reach a selector, given the routes, wires and reverse-path check."""
    policy, to_zones = reach.policy, selector.to_zones
    crossings: dict[tuple[str, str | None], None] = {}
    for interface in policy.interfaces.values():
        if selector.from_zones is None or interface.zone.name in selector.from_zones:
            far_end = policy.interfaces.get(interface.wire_to or "")
            crossings[interface.zone.name, far_end.zone.name if far_end else None] = None
    routed = {version: list(_routed(reach, selector, version)) for version in ADDRESS_BITS}
    for from_zone, wired_to in crossings:
        for version in ADDRESS_BITS:
            source, destination, *others = sets_of(selector, version)
            if wired_to:
                if wires and source and destination and (to_zones is None or wired_to in to_zones):
                    yield Box(from_zone, wired_to, version, (source, destination, *others))
                continue
            on_link = intersect(source, reach.link_sources(selector, version))
            if policy.zones[from_zone].check_source:
                source = intersect(source, reach.zone(from_zone, version))
            for to_zone, addresses in routed[version]:
                if senders := merge(source + on_link) if on_link and not to_zone else source:
                    yield Box(from_zone, to_zone, version, (senders, addresses, *others))


def _routed(reach: Reach, selector: Selector, version: int) -> Iterator[tuple[str | None, Ranges]]:
    destination, to_zones = selector.destination.of(version), selector.to_zones
    for zone in reach.policy.zones if to_zones is None else sorted(to_zones):
        if addresses := intersect(destination, reach.zone(zone, version)):
            yield zone, addresses
    own = reach.own(selector, version) if to_zones is None or selector.to_self else ()
    if addresses := intersect(destination, own):
        yield None, addresses


def first_matches(
    region: Iterable[Box],
    selectors: Sequence[Selector],
    matcher: Matcher,
    among: int,
    budget: int,
) -> Iterator[int | None]:
    """Yields the position of each selector in the bits `among` that matches some flow first.

    None stands for a flow that no selector matches. A selector whose flows a later one also covers
    may be left out. Raises OutOfBudget after visiting `budget` ranges.
    """
    for box in region:
        pending = [box.sets]
        while pending:
            sets = pending.pop()
            source, destination, service, source_port = (ranges[0][0] for ranges in sets)
            corner = Flow(
                box.version, service >> 16, source, destination, source_port, service & 0xFFFF
            )
            found = matcher.matching(box.from_zone, box.to_zone, corner) & among
            if not found:
                yield None
                break
            position = lowest(found)
            yield position
            budget -= sum(map(len, sets))
            if budget < 0:
                raise OutOfBudget
            pending += _remainder(sets, sets_of(selectors[position], box.version))


def _remainder(sets: tuple[Ranges, ...], taken: tuple[Ranges, ...]) -> Iterator[tuple[Ranges, ...]]:
    shared: list[Ranges] = []
    for place, (ranges, cut) in enumerate(zip(sets, taken, strict=True)):
        if left := subtract(ranges, cut):
            yield (*shared, left, *sets[place + 1 :])
        shared.append(intersect(ranges, cut) if left else ranges)


def common(box: Box, selector: Selector) -> Box | None:
    """The part of a box that a selector matches."""
    to_zones = None if selector.to_self and box.to_zone is None else selector.to_zones
    for zone, zones in ((box.from_zone, selector.from_zones), (box.to_zone, to_zones)):
        if zones is not None and zone not in zones:
            return None
    sets = tuple(map(intersect, box.sets, sets_of(selector, box.version)))
    return box._replace(sets=sets) if all(sets) else None
