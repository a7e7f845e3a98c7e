"""The addresses and ports that a rule's header stands for, as Suricata reads them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from fanwall.signatures.syntax import Header
from fanwall_inspect.suricata.settings import Settings

Range = tuple[int, int]  # from the first to before the second
Set = tuple[int, ...]  # where membership starts and ends, by turns

_PORT_RANGE = re.compile(r"([0-9]*)(:?)([0-9]*)")
_NEGATED_TWICE = re.compile(r"!\s*!")  # Suricata reads one negation
_PUNCTUATION = re.compile(r"[\[\],]")


class Ends(NamedTuple):
    """Each pair is for the sender and the receiver."""

    ports: tuple[Set, Set]
    addresses: tuple[Set, Set]


class HeaderReader:
    def __init__(self, settings: Settings) -> None:
        families = [(version << 128, version + 1 << 128) for version in (4, 6)]
        addresses = cache(_addresses)  # a long variable may be in many different lists
        self._addresses = _Lists(settings.under("vars.address-groups"), families, addresses)
        self._ports = _Lists(settings.under("vars.port-groups"), [(0, 1 << 16)], _ports)

    def directions(self, header: Header) -> set[Ends]:
        return {
            Ends(
                (self._ports.read(way.source_port), self._ports.read(way.destination_port)),
                (self._addresses.read(way.source), self._addresses.read(way.destination)),
            )
            for way in ((header, header.reversed()) if header.arrow == "<>" else (header,))
        }


def ranges(members: Set) -> Iterator[Range]:
    return zip(members[::2], members[1::2], strict=True)


@dataclass
class _Lists:
    variables: Mapping[str, str]
    families: list[Range]
    parse: Callable[[str], Range]
    known: dict[str, Set] = field(default_factory=dict)

    def read(self, text: str) -> Set:
        """What fanwall cannot read stands for everything."""
        if text not in self.known:
            try:
                self.known[text] = self._evaluate(text, negated=False)
            except (ValueError, KeyError, RecursionError):
                self.known[text] = _difference(self.families, [])
        return self.known[text]

    def _evaluate(self, text: str, *, negated: bool) -> Set:
        wanted: list[Range] = []
        unwanted: list[Range] = []
        self._collect(text, wanted, unwanted)
        if negated and unwanted and self.parse is _ports:
            raise ValueError("Suricata has no one meaning for a port that is negated twice")
        # A negation excludes from the whole of its own IP version, unless that has members.
        for low, high in self.families:
            has_wanted, has_unwanted = (
                any(low <= start < high for start, _ in side) for side in (wanted, unwanted)
            )
            if has_unwanted and not has_wanted:
                wanted.append((low, high))
        return _difference(wanted, unwanted)

    def _collect(self, text: str, wanted: list[Range], unwanted: list[Range]) -> None:
        """Suricata flattens nested lists, so a negation anywhere applies to the whole."""
        for item in _items(text):
            if _NEGATED_TWICE.match(item):
                raise ValueError(item)
            if item.startswith("!"):
                unwanted += ranges(self._evaluate(item[1:], negated=True))
            elif item.startswith("[") and item.endswith("]"):
                self._collect(item[1:-1], wanted, unwanted)
            elif item.startswith("$"):
                self._collect(self.variables[item[1:]], wanted, unwanted)
            else:
                wanted += self.families if item.lower() == "any" else [self.parse(item)]


def _items(text: str) -> Iterator[str]:
    start = depth = 0
    for mark in _PUNCTUATION.finditer(text):
        depth += (mark[0] == "[") - (mark[0] == "]")
        if mark[0] == "," and depth == 0:
            yield text[start : mark.start()].strip()
            start = mark.end()
    yield text[start:].strip()


def _difference(wanted: Iterable[Range], unwanted: Iterable[Range]) -> Set:
    changes: dict[int, list[int]] = {}
    for side, members in enumerate((wanted, unwanted)):
        for start, end in members:
            changes.setdefault(start, [0, 0])[side] += 1
            changes.setdefault(end, [0, 0])[side] -= 1
    result: list[int] = []
    inside = excluded = 0
    for place, (more, more_excluded) in sorted(changes.items()):
        inside, excluded = inside + more, excluded + more_excluded
        if (inside > 0 and excluded == 0) != len(result) % 2:
            result.append(place)
    return tuple(result)


def _ports(text: str) -> Range:
    match = _PORT_RANGE.fullmatch(text)
    if not match or not (match[1] or match[3]):
        raise ValueError(text)
    low = int(match[1] or 0)
    high = int(match[3] or 65535) if match[2] else low
    if not low <= high <= 65535:
        raise ValueError(text)
    return low, high + 1


def _addresses(text: str) -> Range:
    if "-" in text:
        first, last = map(ip_address, text.split("-"))
    else:
        network = ip_network(text, strict=False)
        first, last = network.network_address, network.broadcast_address
    if first.version != last.version or int(first) > int(last):
        raise ValueError(text)
    family, shift = first.version << 128, 128 - first.max_prefixlen
    return family + (int(first) << shift), family + (int(last) + 1 << shift)
