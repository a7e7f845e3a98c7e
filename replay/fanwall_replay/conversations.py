"""Where each packet of a capture enters the firewall, and with which addresses."""

import time
from dataclasses import dataclass, field

from fanwall.flows import TCP, Flow
from fanwall.headers import MACS
from fanwall.packets.parsing import ACK, SYN
from fanwall.policy import decide
from fanwall.policy.model import Interface, Policy
from fanwall_replay.packets import Ends, Packet
from fanwall_replay.rewriting import readdress

_NOT_IP = -1  # in place of a protocol, for a conversation between MAC addresses


@dataclass(eq=False, slots=True)
class Leg:
    """One direction of a conversation."""

    interface: Interface | None  # where it enters; None if no route leads to its source
    enters_as: Ends
    leaves_as: Ends | None  # None until the firewall has shown how it translates it
    opened: bool = False  # the policy has permitted a first packet, in either direction
    opposite: "Leg" = field(init=False, repr=False)


class Conversations:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.translates = bool(policy.forwards or policy.source_nats)
        self._wire = next((each for each in policy.interfaces.values() if each.wire_to), None)
        self._legs: dict[Ends, Leg] = {}  # by their ends in the capture
        self._datagrams: dict[tuple[int, bytes, bytes, int], Leg] = {}
        self._latest: dict[tuple[int, bytes, bytes], Leg] = {}  # by protocol and addresses

    def leg_of(self, frame: bytes, packet: Packet | None) -> Leg:
        if not packet:
            return self._leg(Ends(_NOT_IP, frame[MACS // 2 : MACS], frame[: MACS // 2]))
        if packet.fragment_offset:
            # Only the first fragment has the ports, and it may not have come yet.
            addresses = packet.ends[:3]
            known = self._datagrams.get((*addresses, packet.id)) or self._latest.get(addresses)
            return known or self._leg(packet.ends)
        if about := self._quoted_leg(packet):
            return about.opposite
        leg = self._leg(packet.ends)
        if packet.more_fragments:
            self._datagrams[*packet.ends[:3], packet.id] = leg
        return leg

    def translated(self, packet: Packet, leg: Leg) -> bytes:
        """The frame that its sender would have sent, had it seen what left the firewall."""
        if not self.translates:
            return packet.frame
        if about := self._quoted_leg(packet):
            quote = packet.quoted()
            assert quote
            from_far_end = packet.ends.source == quote.ends.destination
            source = leg.enters_as.source if from_far_end else packet.ends.source
            ends = Ends(packet.ends.protocol, source, leg.enters_as.destination)
            return readdress(packet, ends, about.leaves_as)
        return packet.frame if packet.ends == leg.enters_as else readdress(packet, leg.enters_as)

    def opens_session(self, packet: Packet, leg: Leg) -> bool:
        """Whether the switch will ask the controller for a session. This affects only timing."""
        is_syn = packet.tcp_flags & (SYN | ACK) == SYN
        if not is_syn and (leg.opened or (packet.ends.protocol == TCP and not self._policy.pickup)):
            return False
        if packet.fragment_offset or packet.quoted() or not leg.interface:
            return False
        if not decide(self._policy, leg.interface, _flow(packet), time.time()).action.permits:
            return False
        leg.opened = leg.opposite.opened = True
        return True

    def learn(self, leg: Leg, left_as: Ends, left_by: Interface) -> None:
        """Makes the replies of a conversation follow the translation of its first packet."""
        leg.leaves_as = left_as
        leg.opposite.interface = left_by
        leg.opposite.enters_as = left_as.reverse()
        leg.opposite.leaves_as = leg.enters_as.reverse()

    def _quoted_leg(self, packet: Packet) -> Leg | None:
        quote = packet.quoted()
        return self._legs.get(quote.ends) if quote else None

    def _leg(self, ends: Ends) -> Leg:
        if leg := self._legs.get(ends):
            return leg
        back = ends.reverse()
        there, here = self._routed_source(ends), self._routed_source(back)
        if not there and self._wire:
            there, here = self._wire, self._policy.interfaces[self._wire.wire_to or ""]
        leg = Leg(there, ends, None if self.translates else ends)
        leg.opposite = Leg(here, back, None if self.translates else back)
        leg.opposite.opposite = leg
        self._legs[back] = self._latest[back[:3]] = leg.opposite
        self._legs[ends] = self._latest[ends[:3]] = leg
        return leg

    def _routed_source(self, ends: Ends) -> Interface | None:
        if ends.protocol == _NOT_IP:
            return None
        route = self._policy.route(4 if len(ends.source) == 4 else 6, int.from_bytes(ends.source))
        return route.interface if route else None


def _flow(packet: Packet) -> Flow:
    protocol, source, destination, source_port, destination_port = packet.ends
    if packet.icmp_type is not None:
        destination_port = int.from_bytes(packet.frame[packet.transport : packet.transport + 2])
    addresses = int.from_bytes(source), int.from_bytes(destination)
    return Flow(packet.version, protocol, *addresses, source_port, destination_port)
