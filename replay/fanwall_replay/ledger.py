"""Matches the frames that leave the firewall to those that were sent, and so finds the drops."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from fanwall.flows import TCP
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
    was_missing: bool = False  # it once counted as dropped


def key_of(frame: bytes, packet: Packet | None, ends: Ends | None) -> Key:
    """Identifies a packet by its `ends` after NAT, if known, and the fields that never change.

    The key leaves out the payload, since Suricata may rewrite it.
    """
    if not packet:
        return None, frame.ljust(_SHORTEST_FRAME, b"\0")
    ip, transport, flow = packet.ip, packet.transport, packet.flow
    is_tcp = flow.protocol == TCP and packet.payload
    numbers = ip[transport + 4 : transport + 14] if is_tcp else packet.icmp_type
    offset = packet.fragment.offset if packet.fragment else 0
    ident = ip[4:6] if flow.version == 4 else packet.ident
    return ends, (flow.protocol, ident, offset, len(ip) - transport, numbers)


class Ledger:
    def __init__(self) -> None:
        self.reordered = 0  # frames that left after a later one of their direction
        self.in_flight = 0
        self.with_controller = 0  # those of `in_flight` that go through the controller
        self._entries: deque[Sent] = deque()
        self._awaited: dict[Key, list[Sent]] = {}
        self._missing: dict[Key, deque[Sent]] = {}  # presumed dropped, but may still leave
        self._in_flight: defaultdict[Leg, deque[Sent]] = defaultdict(deque)
        self._latest_left: dict[Leg, int] = {}

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def all_settled(self) -> bool:
        return not self._awaited

    @property
    def unsettled(self) -> int:
        return sum(map(len, self._awaited.values()))

    def is_busy(self, leg: Leg) -> bool:
        return leg in self._in_flight

    def could_confuse(self, key: Key, leg: Leg) -> bool:
        """Whether another conversation has a packet with the same key in flight."""
        candidates = self._awaited.get(key)
        return candidates is not None and candidates[0].leg is not leg

    def add(self, sent: Sent) -> None:
        self._entries.append(sent)
        if not sent.settled:
            self._awaited.setdefault(sent.key, []).append(sent)
            self._in_flight[sent.leg].append(sent)
            self.in_flight += 1
            self.with_controller += sent.via_controller

    def match(self, frame: bytes, packet: Packet | None) -> Sent | None:
        """Records a frame that has left. Returns None if the firewall itself generated it."""
        key = key_of(frame, packet, ends_of(packet) if packet else None)
        keys = key, (None, key[1])
        for key in keys:
            if candidates := self._awaited.pop(key, None):
                sent = candidates[0]
                if len(candidates) > 1:
                    sent = next(filter(_carries(packet), candidates), sent)
                    candidates.remove(sent)
                    self._awaited[key] = candidates
                self._retire(sent)
                break
        else:
            late = next((self._missing[key] for key in keys if self._missing.get(key)), None)
            if not late:
                return None
            sent = late.pop()
        sent.left, sent.settled = frame, True
        if sent.via_controller:
            return sent
        if sent.number < self._latest_left.get(sent.leg, 0):
            self.reordered += 1
        else:
            self._latest_left[sent.leg] = sent.number
        return sent

    def _retire(self, sent: Sent) -> None:
        """The firewall keeps order, so earlier frames of this leg are no longer in flight."""
        flight = self._in_flight.get(sent.leg)
        if not flight:
            return
        if not sent.via_controller:
            while flight and flight[0].number <= sent.number:
                self.in_flight -= 1
                self.with_controller -= flight.popleft().via_controller
        elif sent in flight:
            flight.remove(sent)
            self.in_flight -= 1
            self.with_controller -= 1
        if not flight:
            del self._in_flight[sent.leg]

    def settle(self) -> None:
        """Marks every frame that has not left as dropped. Call it when the firewall is empty."""
        for key, candidates in self._awaited.items():
            self._missing.setdefault(key, deque()).extend(candidates)
            for sent in candidates:
                sent.settled = sent.was_missing = True
        self._awaited.clear()
        self._in_flight.clear()
        self.in_flight = self.with_controller = 0

    def close_oldest(self, keep: int) -> list[Sent]:
        """Removes settled entries in the order they were sent, until `keep` remain."""
        entries, closed = self._entries, []
        for _ in range(len(entries) - keep):
            if not entries[0].settled:
                break
            closed.append(sent := entries.popleft())
            if sent.was_missing and (missing := self._missing.get(sent.key)) is not None:
                if missing and missing[0] is sent:
                    missing.popleft()
                if not missing:
                    del self._missing[sent.key]
        return closed


def _carries(packet: Packet | None) -> Callable[[Sent], bool]:
    return lambda sent: not (packet and sent.packet) or sent.packet.data == packet.data
