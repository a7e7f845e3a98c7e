"""Translates and forwards the packets that the switch cannot, and makes ICMP errors and resets."""

import time
from dataclasses import replace

from fanwall.flows import TCP, Flow
from fanwall.headers import MACS, Kind
from fanwall.packets.fragments import Datagram
from fanwall.packets.making import ECHO_REQUEST, Error, echo_reply, error_about, reset
from fanwall.packets.parsing import RST, Drop, Packet, is_icmp
from fanwall.packets.rewriting import translated, translated_error, ttl_decremented
from fanwall.policy.model import Interface
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.sessions.session import Session
from fanwall_controller.slow_path.tcp_state import SlowTcp


def _is_unicast(version: int, address: int) -> bool:
    return 0 < address < 0xE0000000 if version == 4 else 0 < address < 0xFF << 120


def _as(packet: Packet, before: Flow, after: Flow) -> Packet:
    if before == after:  # also right for Suricata's `rejectdst` error, which quotes its own flow
        return packet
    if not packet.is_icmp_error:
        return translated(packet, after)
    # An error from a router behind source NAT must not reveal that router's inside address.
    source = packet.flow.source if before.source == after.source else after.source
    return translated_error(packet, source, after)


def refuse_partial(datagram: Datagram) -> None:
    if datagram.is_partial:
        raise Drop("cut_punt")


class Forwarder:
    def __init__(self, context: Context, tcp: SlowTcp) -> None:
        self._context = context
        self._tcp = tcp

    def can_forward(self, interface: Interface, datagram: Datagram, destination: int) -> bool:
        """Checks the route, TTL and MTU, and sends the sender an ICMP error if one fails."""
        packet = datagram.packet
        if interface.wire_to:
            return True
        route = self._context.policy.route(packet.flow.version, destination)
        if route is None:
            self._send_error(interface, packet, Error.NO_ROUTE)
        elif packet.ttl <= 1:
            self._send_error(interface, packet, Error.TIME_EXCEEDED)
        elif not packet.may_fragment and datagram.longest() > route.interface.mtu:
            self._send_error(interface, packet, Error.TOO_BIG, route.interface.mtu)
        else:
            return True
        return False

    def carry(
        self, session: Session, reply: bool, interface: Interface, datagram: Datagram
    ) -> None:
        """Translates a datagram of an installed session, and forwards it or has it inspected."""
        try:
            self._carry(session, reply, interface, datagram)
        except Drop as drop:  # a held datagram is sent later, outside the punt handler that counts
            self._context.events[str(drop)] += 1

    def _carry(
        self, session: Session, reply: bool, interface: Interface, datagram: Datagram
    ) -> None:
        packet = datagram.packet
        arrives, inside, _ = session.views(reply)
        if not self.can_forward(interface, datagram, inside.destination):
            return
        refuse_partial(datagram)
        if not packet.is_icmp_error:
            session.last_active = time.monotonic()
        if packet.tcp_flags:
            self._tcp.follow(session, reply, packet)
        datagram = replace(datagram, packet=_as(packet, arrives, inside))
        if session.home_bucket is None or session.monitored:
            self.let_out(session, reply, interface, datagram)
        if session.home_bucket is None:
            return
        for frame in datagram.frames():
            self._context.send(
                frame,
                Kind.STEER,
                slot=session.slot,
                epoch=session.epoch,
                reply=reply,
                home=session.home_bucket,
                interface=interface.id,
                slow=1,
                copy=session.monitored,
            )

    def let_out(
        self, session: Session, reply: bool, interface: Interface, datagram: Datagram
    ) -> None:
        """Applies source NAT to a datagram that needs no more inspection, and forwards it."""
        _, inside, leaves = session.views(reply)
        self.forward(interface, replace(datagram, packet=_as(datagram.packet, inside, leaves)))
        if not datagram.packet.is_icmp_error:  # an error must not pass for the peer's answer
            session.count_slow(reply, len(datagram.packet.frame))

    def forward(self, interface: Interface, datagram: Datagram) -> None:
        refuse_partial(datagram)
        mtu = None
        if not interface.wire_to:
            flow = datagram.packet.flow
            route = self._context.policy.route(flow.version, flow.destination)
            if route is None or datagram.packet.ttl <= 1:
                raise Drop("no_route")
            datagram = replace(datagram, packet=ttl_decremented(datagram.packet))
            mtu = route.interface.mtu
        for frame in datagram.frames(mtu):
            self._context.send(frame, Kind.SEND, interface=interface.id, slow=1)

    def answer_locally(self, interface: Interface, datagram: Datagram) -> None:
        """The firewall answers ping, and offers nothing else."""
        packet = datagram.packet
        flow = packet.flow
        if is_icmp(flow) and flow.destination_port == ECHO_REQUEST[flow.version]:
            refuse_partial(datagram)
            self._send_back(interface, packet, echo_reply(packet), datagram)
        else:
            self.reject(interface, packet, Error.PORT_UNREACHABLE)

    def reject(self, interface: Interface, packet: Packet, error: Error = Error.PROHIBITED) -> None:
        if packet.flow.protocol != TCP:
            self._send_error(interface, packet, error)
        elif not packet.tcp_flags & RST and _may_answer(packet):
            self._send_back(interface, packet, reset(packet))

    def _send_error(self, interface: Interface, packet: Packet, error: Error, mtu: int = 0) -> None:
        flow = packet.flow
        self._context.events[error.name.lower()] += 1
        source = interface.address_for(flow.version, flow.source)
        if source is None or error is Error.PORT_UNREACHABLE:
            source = flow.destination
        if _may_answer(packet):
            self._send_back(interface, packet, error_about(packet, error, source, mtu))

    def _send_back(
        self, interface: Interface, cause: Packet, ip: bytes, cut_like: Datagram | None = None
    ) -> None:
        link = cause.link[MACS // 2 : MACS] + cause.link[: MACS // 2] + cause.link[MACS:]
        frames = [link + ip] if cut_like is None else cut_like.answered_by(link, ip).frames()
        if interface.wire_to:  # a frame sent in at a wire's far end comes out at this end
            interface = self._context.policy.interfaces[interface.wire_to]
        for frame in frames:
            self._context.send(frame, Kind.SEND, interface=interface.id, slow=1)


def _may_answer(packet: Packet) -> bool:
    """No error may answer an ICMP error, a broadcast or a multicast (RFC 1122, 3.2.2)."""
    version, _, source, destination = packet.flow[:4]
    to_group = packet.link[0] & 1 or not _is_unicast(version, destination)
    return not packet.is_icmp_error and not to_group and _is_unicast(version, source)
