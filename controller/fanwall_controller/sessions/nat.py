"""Chooses a session's source NAT address and port, in Mappings.choose."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, repeat

from fanwall.flows import ICMP, TCP, UDP, Flow, make_flow
from fanwall.policy.decision import SourceChoice
from fanwall.policy.model import SourceNatKind
from fanwall.policy.ranges import Range, Ranges, contains, size
from fanwall_controller.counting import count_down

DEFAULT_PORTS: Range = (1024, 65535)
_PORT_TRIES = 128
_SEARCHED_WHOLE = 512  # ports; random tries would often miss the last free ones of so small a range
_ADDRESS_TRIES = 4
_ONE_TO_ONE = SourceNatKind.ONE_TO_ONE
_PORTS = 1 << 16
_CROWDED = 32  # once at most one port in this many is unused, share ports rather than search
_LEAST_SHARED_RANGE = 16  # a range of fewer ports has no reserve
_FEW_FOR_A_ZONE = 256  # a zone with fewer sessions does not count as busy

_Endpoint = int  # protocol << 48 | address << 16 | port
# Random numbers, fetched from the system a thousand at a time.
_DRAWS = chain.from_iterable(memoryview(os.urandom(4096)).cast("I") for _ in repeat(None))


def _nth(ranges: Ranges, index: int) -> int:
    for first, last in ranges:
        if index <= last - first:
            return first + index
        index -= last - first + 1
    raise IndexError(index)


def _port_range(inside: Flow, choice: SourceChoice) -> Range:
    if choice.kind is _ONE_TO_ONE or inside.protocol not in (TCP, UDP, ICMP):
        return inside.source_port, inside.source_port
    return choice.ports or ((0, 0xFFFF) if inside.protocol == ICMP else DEFAULT_PORTS)


def permits(inside: Flow, outside: Flow, choice: SourceChoice | None) -> bool:
    """Whether `choice` could have given this translation."""
    if choice is None:
        return inside == outside
    first, last = _port_range(inside, choice)
    return contains(choice.addresses, outside.source) and first <= outside.source_port <= last


def reserved_ports(inside: Flow, choice: SourceChoice, of_source: int, of_zone: int) -> int:
    """How many of the lowest ports are kept from a sender, given its sessions and its zone's.

    Ports run out only towards one server. A busy source must leave a quarter of them, and a busy
    zone an eighth. "Busy" starts well below those shares, so no count by server is needed.
    """
    first, last = _port_range(inside, choice)
    ports = last - first + 1
    if ports < _LEAST_SHARED_RANGE or of_zone < ports // 16:
        return 0
    if of_source >= ports // 16:
        return ports // 4
    return ports // 8 if of_zone >= _FEW_FOR_A_ZONE else 0


class Mappings:
    """A sender keeps one mapping for all destinations (RFC 4787), and its own port if free.

    Senders share a port only when hardly any is free, and never towards one destination.
    """

    def __init__(self) -> None:
        # These grow with the outside ports in use, and not with the sessions that share them.
        self._mapped: dict[_Endpoint, _Endpoint] = {}  # outside endpoints, by inside endpoint
        self._owners: dict[_Endpoint, _Endpoint] = {}  # the reverse
        self._uses: dict[tuple[int, int], dict[int, int]] = {}  # [protocol, address][port]: count

    def choose(
        self, inside: Flow, choice: SourceChoice, is_free: Callable[[Flow], bool], reserved: int = 0
    ) -> Flow | None:
        """The translated flow, if any: the last that `is_free` was asked about.

        `is_free` says that no other session gets its replies.
        The lowest `reserved` ports are given only to a sender that is mapped to one already.
        """
        version, protocol, source, destination, source_port, destination_port = inside
        first, last = _port_range(inside, choice)
        if mapped := self._mapped.get(protocol << 48 | source << 16 | source_port):
            address, port = mapped >> 16 & 0xFFFFFFFF, mapped & 0xFFFF
            outside = make_flow((version, protocol, address, destination, port, destination_port))
            if contains(choice.addresses, address) and first <= port <= last and is_free(outside):
                return outside
        first += reserved
        for address in _addresses_to_try(choice.addresses, source):
            taken: Collection[int] = self._uses.get((protocol, address), ())
            if (_PORTS - len(taken)) * _CROWDED <= last - first:
                taken = ()
            if first <= source_port <= last and source_port not in taken:
                port = source_port
                kept = make_flow((version, protocol, address, destination, port, destination_port))
                if is_free(kept):
                    return kept
            for port in _other_ports(source_port, first, last, taken):
                fields = version, protocol, address, destination, port, destination_port
                outside = make_flow(fields)
                if is_free(outside):
                    return outside
        return None

    def hold(
        self, protocol: int, source: int, source_port: int, address: int, port: int, count: int = 1
    ) -> None:
        """Counts sessions that are translated to an address and port."""
        uses = self._uses.get((protocol, address))
        if uses is None:
            uses = self._uses[protocol, address] = {}
        sessions = uses[port] = uses.get(port, 0) + count
        if sessions == count:
            sender = protocol << 48 | source << 16 | source_port
            if sender not in self._mapped:
                endpoint = self._mapped[sender] = protocol << 48 | address << 16 | port
                self._owners[endpoint] = sender

    def release(self, protocol: int, address: int, port: int) -> None:
        uses = self._uses[protocol, address]
        if count_down(uses, port):
            return
        if not uses:
            del self._uses[protocol, address]
        if (sender := self._owners.pop(protocol << 48 | address << 16 | port, None)) is not None:
            del self._mapped[sender]


def _addresses_to_try(pool: Ranges, sender: int) -> Sequence[int]:
    if len(pool) == 1 and pool[0][0] == pool[0][1]:
        return pool[0][:1]
    count = size(pool)
    return [_nth(pool, (sender + step) % count) for step in range(min(count, _ADDRESS_TRIES))]


def _other_ports(original: int, first: int, last: int, taken: Collection[int]) -> Iterator[int]:
    """Random unused ports, and then ports to share with other senders, `original` first."""
    count = last - first + 1
    # Use real randomness, because a predictable port helps an attacker to forge replies.
    draws: Iterable[int] = islice(_DRAWS, _PORT_TRIES)
    if count <= _SEARCHED_WHOLE:
        start = next(_DRAWS)
        draws = range(start, start + count)
    shared = [original] if first <= original <= last and original in taken else []
    for draw in draws:
        port = first + draw % count
        if port in taken:
            shared.append(port)
        else:
            yield port
    yield from shared
