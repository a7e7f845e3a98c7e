"""Where each packet of a capture enters the firewall, and with which addresses."""

import time
from dataclasses import dataclass, field

from fanwall.flows import TCP
from fanwall.headers import MACS
from fanwall.packets.parsing import ACK, SYN, Packet
from fanwall.packets.rewriting import translated, with_translated_quote
from fanwall.policy import decide
from fanwall.policy.model import Interface, Policy
from fanwall_replay.ends import Ends, ends_of, flow_with, quoted, swapped

_NOT_IP = -1  # in place of a protocol, for a conversation between MAC addresses


@dataclass(eq=False, slots=True)
class Leg:
    """One direction of a conversation."""

    interface: Interface | None  # the ingress interface; None if no route leads to the source
    enters_as: Ends
    leaves_as: Ends | None  # after NAT; None until a packet of this leg has left the firewall
    opened: bool = False  # the policy has permitted a first packet, in either direction
    has_sent: bool = False  # a packet, since it was opened
    awaits_first: bool = False  # the first packet of either direction must leave before the next
    opposite: "Leg" = field(init=False, repr=False)


class Conversations:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.translates = bool(policy.forwards or policy.source_nats)
        self._wire = next((each for each in policy.interfaces.values() if each.wire_to), None)
        self._legs: dict[Ends, Leg] = {}  # by their ends in the capture
        self._datagrams: dict[tuple[int, ...], Leg] = {}  # by protocol, addresses and IP id
        self._latest: dict[tuple[int, ...], Leg] = {}  # by protocol and addresses

    def leg_of(self, frame: bytes, packet: Packet | None) -> Leg:
        if not packet:
            destination, source = divmod(int.from_bytes(frame[:MACS]), 1 << 48)
            return self._leg(Ends(0, _NOT_IP, source, destination))
        if packet.tcp_flags and not packet.fragment:  # the usual case, in fewer steps
            return self._legs.get(packet.flow) or self._leg(packet.flow)
        ends = ends_of(packet)
        if packet.fragment_offset:
            # Only the first fragment has the ports, and it may not have come yet.
            known = self._datagrams.get((*ends[:4], packet.ident)) or self._latest.get(ends[:4])
            return known or self._leg(ends)
        if (quote := quoted(packet)) and (about := self._legs.get(ends_of(quote))):
            return about.opposite
        leg = self._leg(ends)
        if packet.is_fragment:
            self._datagrams[*ends[:4], packet.ident] = leg
        return leg

    def translated(self, packet: Packet, leg: Leg) -> Packet:
        """The packet that its sender would have sent, had it seen the firewall's translation."""
        ends = leg.enters_as
        if (quote := quoted(packet)) and (about := self._legs.get(ends_of(quote))):
            if packet.flow.source != quote.flow.destination:  # the error is from a router
                ends = ends._replace(source=packet.flow.source)
            ends = ends._replace(protocol=packet.flow.protocol)
            if about.leaves_as:
                packet = with_translated_quote(packet, quote, flow_with(quote, about.leaves_as))
        return translated(packet, flow_with(packet, ends))

    def opens_session(self, packet: Packet, leg: Leg) -> bool:
        """Predicts whether the packet opens a session. A wrong guess affects only pacing."""
        is_syn = packet.tcp_flags & (SYN | ACK) == SYN
        if not is_syn and (leg.opened or (packet.flow.protocol == TCP and not self._policy.pickup)):
            return False
        if packet.fragment_offset or quoted(packet) or not leg.interface:
            return False
        if not decide(self._policy, leg.interface, packet.flow, time.time()).action.permits:
            return False
        leg.opened = leg.opposite.opened = True
        return True

    def learn(self, leg: Leg, left_as: Ends, left_by: Interface) -> None:
        """Makes the replies of a conversation follow the translation of its first packet."""
        leg.leaves_as = left_as
        leg.opposite.interface = left_by
        leg.opposite.enters_as = swapped(left_as)
        leg.opposite.leaves_as = swapped(leg.enters_as)

    def _leg(self, ends: Ends) -> Leg:
        if leg := self._legs.get(ends):
            return leg
        back = swapped(ends)
        there, here = self._routed_source(ends), self._routed_source(back)
        if not there and self._wire:
            there, here = self._wire, self._policy.interfaces[self._wire.wire_to or ""]
        leg = Leg(there, ends, None if self.translates else ends)
        leg.opposite = Leg(here, back, None if self.translates else back)
        leg.opposite.opposite = leg
        self._legs[back] = self._latest[back[:4]] = leg.opposite
        self._legs[ends] = self._latest[ends[:4]] = leg
        return leg

    def _routed_source(self, ends: Ends) -> Interface | None:
        if ends.protocol == _NOT_IP:
            return None
        route = self._policy.route(ends.version, ends.source)
        return route.interface if route else None
