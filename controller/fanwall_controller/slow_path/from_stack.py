"""Sends out what the firewall's own stack sends, with a session for the replies."""

import time
from functools import partial

from fanwall.flows import TCP, UDP
from fanwall.headers import Kind
from fanwall.packets.fragments import Datagram, Reassembly
from fanwall.packets.parsing import RST, SYN, Drop, Packet, is_icmp, parse_frame
from fanwall.policy.model import SELF, Interface
from fanwall.policy.own_stack import DHCP_CLIENT, DHCP_SERVER, is_ping
from fanwall_controller.sessions.keys import make_key
from fanwall_controller.sessions.session import CLOSING
from fanwall_controller.slow_path.first_packets import FirstPackets


class FromStack:
    def __init__(self, first_packets: FirstPackets) -> None:
        self._first = first_packets
        self._context = first_packets.context
        self._reassembly = Reassembly(self._context.events)

    def on_frame(self, interface: Interface, frame: bytes) -> None:
        if self._context.stands_by:
            return
        try:
            packet = None if frame[0] & 1 else parse_frame(frame)
        except Drop:  # not IP
            packet = None
        try:
            if packet is None:
                self._context.send(frame, Kind.EMIT, interface=interface.id)
            elif datagram := self._reassembly.add(interface.id, packet, time.monotonic()):
                self._send(interface, datagram)
        except Drop as drop:
            self._context.events[str(drop)] += 1

    def _send(self, interface: Interface, datagram: Datagram) -> None:
        first, packet = self._first, datagram.packet
        key = make_key(SELF.id, 0, packet.flow)
        session = first.table.find(key)
        if session and session.state is CLOSING and packet.tcp_flags == SYN:
            first.table.end(session, "reopened")
            session = None
        if session is None:
            if not _expects_reply(packet):
                first.forwarder.emit(interface, datagram)
                return
            if packet.flow.protocol == TCP and packet.tcp_flags != SYN:
                raise Drop("no_session")  # or a connection that a commit has ended would go on
            session = first.opener.open_from_stack(interface, packet.flow, key)
        reply = key == session.server_key
        first.holds.send(
            session, partial(first.forwarder.carry, session, reply, interface, datagram)
        )


def _expects_reply(packet: Packet) -> bool:
    flow = packet.flow
    if is_icmp(flow):
        return is_ping(flow)
    # DHCP's answers have rules of their own, and may come from another address.
    is_dhcp = flow.protocol == UDP and flow.source_port in (DHCP_SERVER, DHCP_CLIENT)
    return not is_dhcp and not packet.tcp_flags & RST
