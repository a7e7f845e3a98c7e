"""Chooses the outside address and port of a session."""

import random
from collections import Counter
from collections.abc import Callable, Iterator

from fanwall.counting import count_down
from fanwall.policy.decision import SourceChoice
from fanwall.policy.model import ICMP, TCP, UDP, Flow, SourceNatKind
from fanwall.policy.ranges import Range, Ranges, contains, size

DEFAULT_PORTS: Range = (1024, 65535)
_PORT_TRIES = 128
_TRIES_FOR_A_FREE_PORT = 16
_ADDRESS_TRIES = 4
_STRIDE = 104729  # a prime above any range's size, so its steps visit each port once

_Endpoint = tuple[int, int, int]  # protocol, address, port
_random = random.SystemRandom()  # a port that can be guessed helps to forge answers


def _source(flow: Flow) -> _Endpoint:
    return flow.protocol, flow.source, flow.source_port


def _has_port(flow: Flow) -> bool:
    return flow.protocol in (TCP, UDP, ICMP)


def _nth(ranges: Ranges, index: int) -> int:
    for first, last in ranges:
        if index <= last - first:
            return first + index
        index -= last - first + 1
    raise IndexError(index)


def _port_range(inside: Flow, choice: SourceChoice) -> Range:
    if choice.kind is SourceNatKind.ONE_TO_ONE or not _has_port(inside):
        return inside.source_port, inside.source_port
    return choice.ports or ((0, 0xFFFF) if inside.protocol == ICMP else DEFAULT_PORTS)


def permits(inside: Flow, outside: Flow, choice: SourceChoice | None) -> bool:
    """Whether `choice` could have given this translation."""
    if choice is None:
        return inside == outside
    first, last = _port_range(inside, choice)
    return contains(choice.addresses, outside.source) and first <= outside.source_port <= last


class Mappings:
    """A sender keeps one mapping for all destinations (RFC 4787), and its own port if free.

    Senders share a port only when hardly any is free, and never towards one destination.
    """

    def __init__(self) -> None:
        # There are at most as many of each as outside ports, however many sessions share those.
        self._mapped: dict[_Endpoint, _Endpoint] = {}  # by sender
        self._owners: dict[_Endpoint, _Endpoint] = {}  # the reverse
        self._uses: Counter[_Endpoint] = Counter()

    def choose(
        self, inside: Flow, choice: SourceChoice, is_free: Callable[[Flow], bool]
    ) -> Flow | None:
        """`is_free` tells whether answers to that outside flow would reach no other session."""
        version, protocol, _, destination, _, destination_port = inside
        for address, port in self._candidates(inside, choice):
            outside = Flow(version, protocol, address, destination, port, destination_port)
            if is_free(outside):
                return outside
        return None

    def _candidates(self, inside: Flow, choice: SourceChoice) -> Iterator[tuple[int, int]]:
        first, last = _port_range(inside, choice)
        mapped = self._mapped.get(_source(inside))
        if mapped and contains(choice.addresses, mapped[1]) and first <= mapped[2] <= last:
            yield mapped[1:]
        pool = size(choice.addresses)
        for turn in range(min(pool, _ADDRESS_TRIES)):
            address = _nth(choice.addresses, (inside.source + turn) % pool)
            shared: list[tuple[int, int]] = []
            for port in _ports_to_try(inside.source_port, first, last):
                if (inside.protocol, address, port) not in self._uses:
                    yield address, port
                elif len(shared) < _TRIES_FOR_A_FREE_PORT:
                    shared.append((address, port))
                else:  # nearly all are taken
                    yield shared.pop(0)
                    shared.append((address, port))
            yield from shared

    def hold(self, inside: Flow, outside: Flow) -> None:
        sender, endpoint = _source(inside), _source(outside)
        if endpoint not in self._uses and sender not in self._mapped:
            self._mapped[sender], self._owners[endpoint] = endpoint, sender
        self._uses[endpoint] += 1

    def release(self, outside: Flow) -> None:
        endpoint = _source(outside)
        if not count_down(self._uses, endpoint) and endpoint in self._owners:
            del self._mapped[self._owners.pop(endpoint)]


def _ports_to_try(original: int, first: int, last: int) -> Iterator[int]:
    if first <= original <= last:
        yield original
    count = last - first + 1
    start = _random.randrange(count)
    for step in range(min(count, _PORT_TRIES)):
        yield first + (start + step * _STRIDE) % count
