"""Matches the frames that leave the firewall to those that were sent, and so finds the drops."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from fanwall.packets.parsing import Packet
from fanwall_replay.conversations import Leg
from fanwall_replay.ends import Ends, ends_of

_SHORTEST_FRAME = 60

Key = tuple[Ends | None, Hashable]


@dataclass(eq=False, slots=True)
class Sent:
    number: int
    time: int
    frame: bytes
    packet: Packet | None
    leg: Leg
    via_controller: bool
    key: Key
    left: bytes | None = None  # the frame that came out
    settled: bool = False  # it has left, or counts as dropped because the firewall is empty


def key_of(frame: bytes, packet: Packet | None, ends: Ends | None) -> Key:
    """Identifies a packet by its `ends` after NAT, if known, and the fields that never change.

    The key leaves out the payload, since Suricata may rewrite it.
    """
    if not packet:
        return None, frame.ljust(_SHORTEST_FRAME, b"\0")
    transport = packet.transport
    numbers = packet.ip[transport + 4 : transport + 14] if packet.is_tcp else packet.icmp_type
    length = len(packet.ip) - transport
    return ends, (packet.flow.protocol, packet.ident, packet.fragment_offset, length, numbers)


class Ledger:
    def __init__(self) -> None:
        self.reordered = 0  # frames that left after a later one of their direction
        self._entries: deque[Sent] = deque()
        self._awaited: dict[Key, list[Sent]] = {}
        self._missing: dict[Key, deque[Sent]] = {}  # presumed dropped, but may still leave
        self._in_flight: dict[Leg, deque[Sent]] = {}
        self._latest_left: dict[Leg, int] = {}
        self._counts: Counter[bool] = Counter()  # frames in flight, by `via_controller`

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def in_flight(self) -> int:
        return self._counts[False] + self._counts[True]

    @property
    def with_controller(self) -> int:
        return self._counts[True]

    @property
    def all_settled(self) -> bool:
        return not self._awaited

    def is_busy(self, leg: Leg) -> bool:
        return leg in self._in_flight

    def could_confuse(self, key: Key, leg: Leg) -> bool:
        """Whether another conversation has a packet with the same key in flight."""
        return key in self._awaited and self._awaited[key][0].leg is not leg

    def add(self, sent: Sent) -> None:
        self._entries.append(sent)
        if not sent.settled:
            self._awaited.setdefault(sent.key, []).append(sent)
            self._in_flight.setdefault(sent.leg, deque()).append(sent)
            self._counts[sent.via_controller] += 1

    def match(self, frame: bytes, packet: Packet | None) -> Sent | None:
        """Records a frame that has left. Returns None if the firewall itself generated it."""
        keys = (
            key_of(frame, packet, ends_of(packet) if packet else None),
            key_of(frame, packet, None),
        )
        for key in keys:
            if candidates := self._awaited.get(key):
                sent = next(filter(_carries(packet), candidates), candidates[0])
                candidates.remove(sent)
                if not candidates:
                    del self._awaited[key]
                self._retire(sent)
                break
        else:
            late = next((self._missing[key] for key in keys if self._missing.get(key)), None)
            if not late:
                return None
            sent = late.pop()
        sent.left, sent.settled = frame, True
        if not sent.via_controller:
            self.reordered += sent.number < self._latest_left.get(sent.leg, 0)
            self._latest_left[sent.leg] = max(sent.number, self._latest_left.get(sent.leg, 0))
        return sent

    def _retire(self, sent: Sent) -> None:
        """The firewall keeps order, so earlier frames of this leg are no longer in flight."""
        flight = self._in_flight.get(sent.leg)
        if flight and sent.via_controller and sent in flight:
            flight.remove(sent)
            self._counts[True] -= 1
        while flight and not sent.via_controller and flight[0].number <= sent.number:
            self._counts[flight.popleft().via_controller] -= 1
        if not flight:
            self._in_flight.pop(sent.leg, None)

    def settle(self) -> None:
        """Marks every frame that has not left as dropped. Call it when the firewall is empty."""
        for key, candidates in self._awaited.items():
            self._missing.setdefault(key, deque()).extend(candidates)
            for sent in candidates:
                sent.settled = True
        self._awaited.clear()
        self._in_flight.clear()
        self._counts.clear()

    def close_oldest(self, keep: int) -> Iterator[Sent]:
        """Removes settled entries in the order they were sent, until `keep` remain."""
        while len(self._entries) > keep and self._entries[0].settled:
            sent = self._entries.popleft()
            missing = self._missing.get(sent.key)
            if missing and missing[0] is sent:
                missing.popleft()
            if not missing:
                self._missing.pop(sent.key, None)
            yield sent


def _carries(packet: Packet | None) -> Callable[[Sent], bool]:
    return lambda sent: not (packet and sent.packet) or sent.packet.data == packet.data
