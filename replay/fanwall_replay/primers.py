"""Chooses the sessions to open in bulk, before their first packets are due.

A first packet keeps its place in the capture only if everything behind it waits for the controller,
which takes a millisecond or two. So replay sends a *primer* ahead: a copy from PRIMER_MAC. The
controller opens the session as usual, and the switch ignores the copy when it is sent back in.
"""

import os
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from fanwall.flows import TCP
from fanwall.headers import MACS
from fanwall.packets.parsing import SYN, Packet
from fanwall.policy import decide
from fanwall.policy.decision import inside_flow
from fanwall.policy.model import Interface, Policy
from fanwall_replay.cables import framed_for
from fanwall_replay.conversations import Conversations
from fanwall_replay.ends import Ends, ends_of, quoted, swapped, takes_slow_path

PRIMER_MAC = b"\x02" + os.urandom(5)  # random, so that no frame of a capture has it

_FEWEST = 8  # fewer sessions open sooner one by one
_MOST = 1 << 18  # in one capture, which bounds the memory and leaves most of the table free


class Primer(NamedTuple):
    interface: Interface
    packet: Packet

    @property
    def frame(self) -> bytes:
        frame = framed_for(self.interface, self.packet.frame)
        return frame[: MACS // 2] + PRIMER_MAC + frame[MACS:]


@dataclass
class Batch:
    due: int  # the number of its first packet in the capture, from 0
    primers: list[Primer] = field(default_factory=list)


class Primers:
    """Primes a session only if no earlier packet could tell that it was opened early.

    NAT ports go to those who ask first. So under NAT, a batch ends at each packet that may open a
    session without a primer, and sessions open in the capture's order.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._conversations = Conversations(policy)
        self._seen: set[Ends] = set()
        self._opened: set[Ends] = set()
        self._dialled: set[tuple[int, int, int]] = set()  # protocol, address and port, after NAT
        self._batches: list[Batch] = []
        self._growing = False  # the last batch takes more primers
        self._count = 0

    @property
    def batches(self) -> deque[Batch]:
        return deque(batch for batch in self._batches if len(batch.primers) >= _FEWEST)

    def survey(self, number: int, packet: Packet) -> None:
        """Call it with every IP packet of the capture, in order."""
        is_slow = takes_slow_path(packet)
        if packet.flow in self._opened and packet.tcp_flags != SYN and not is_slow:
            return
        if self._count >= _MOST:
            return
        is_new = self._see(packet)
        if quote := quoted(packet):
            self._see(quote)
        leg = self._conversations.leg_of(packet.frame, packet)
        if self._conversations.opens_session(packet, leg):
            assert leg.interface
            self._opened.update((leg.enters_as, leg.opposite.enters_as))
            if self._is_plain(leg.interface, packet) and is_new and not is_slow:
                self._add(number, Primer(leg.interface, packet))
                return
        elif not (is_slow or self._is_for_nat_address(packet)):
            return
        if self._conversations.translates:
            self._growing = False

    def _see(self, packet: Packet) -> bool:
        """Returns whether this is the first sight of the conversation."""
        ends = ends_of(packet)
        is_new = ends not in self._seen
        self._seen.update((ends, swapped(ends)))
        return is_new

    def _is_plain(self, interface: Interface, packet: Packet) -> bool:
        """Whether the controller would just open a session, and send the packet back in."""
        flow = packet.flow
        rule, _, path = decide(self._policy, interface, flow, time.time())
        if not rule or rule.stateless or not path.egress:
            return False
        if self._conversations.translates:
            # A capture from both sides of a NAT has replies that look like new conversations.
            self._dialled.add((flow.protocol, *inside_flow(flow, path)[3::2]))
            if (flow.protocol, flow.source, flow.source_port) in self._dialled:
                return False
        return (
            (flow.protocol != TCP or packet.tcp_flags == SYN)
            and len(packet.ip) + len(packet.padding) <= min(interface.mtu, path.egress.mtu)
            and (packet.ttl > 1 or bool(interface.wire_to))
        )

    def _is_for_nat_address(self, packet: Packet) -> bool:
        version, _, _, destination, _, _ = packet.flow
        own = self._policy.own_addresses[version]
        return destination in own or self._policy.nat_addresses.holds(version, destination)

    def _add(self, number: int, primer: Primer) -> None:
        if not self._growing:
            self._batches.append(Batch(number))
            self._growing = True
        self._batches[-1].primers.append(primer)
        self._count += 1
