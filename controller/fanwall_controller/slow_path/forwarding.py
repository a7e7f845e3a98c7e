"""Translates and forwards the packets that the switch cannot, and makes ICMP errors and resets."""

import time
from dataclasses import replace
from functools import partial

from fanwall.flows import TCP, Flow
from fanwall.headers import MACS, Kind
from fanwall.packets.fragments import Datagram
from fanwall.packets.making import Error, echo_reply, error_about, reset
from fanwall.packets.parsing import RST, Drop, Packet
from fanwall.packets.rewriting import translated, translated_error, ttl_decremented
from fanwall.policy.model import Interface
from fanwall.policy.own_stack import STACK, has_link_source, is_ping
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.uplinks import pinned_hop
from fanwall_controller.slow_path.algs import Algs
from fanwall_controller.slow_path.tcp_state import SlowTcp
from fanwall_controller.stack.stack import Stack

_Way = tuple[Session, bool]  # a direction of a session: true for its replies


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
    def __init__(self, context: Context, tcp: SlowTcp, algs: Algs, stack: Stack | None) -> None:
        self.algs, self.stack = algs, stack
        self._context = context
        self._tcp = tcp

    def _egress(self, version: int, destination: int, way: _Way | None) -> Interface | None:
        policy = self._context.policy
        if hop := way and pinned_hop(self._context, *way):
            return policy.interfaces_by_id.get(hop[0])
        route = policy.route(version, destination)
        return route.interface if route else None

    def can_forward(
        self, interface: Interface, datagram: Datagram, destination: int, way: _Way | None = None
    ) -> bool:
        """Checks the route, TTL and MTU, and sends the sender an ICMP error if one fails."""
        packet = datagram.packet
        if interface.wire_to:
            return True
        egress = self._egress(packet.flow.version, destination, way)
        if egress is None:
            if self._context.policy.routing_table.is_blackholed(packet.flow.version, destination):
                raise Drop("blackhole")
            self._send_error(interface, packet, Error.NO_ROUTE)
        elif packet.ttl <= 1:
            self._send_error(interface, packet, Error.TIME_EXCEEDED)
        elif not packet.may_fragment and datagram.longest() > egress.mtu:
            self._send_error(interface, packet, Error.TOO_BIG, egress.mtu)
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
        is_own = session.is_own
        way = session, reply
        if not is_own and not self.can_forward(interface, datagram, inside.destination, way):
            return
        refuse_partial(datagram)
        if not packet.is_icmp_error:
            session.last_active = time.monotonic()
        if session.is_proxied:
            packet = self.algs.arriving(session, reply, packet)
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
                reason=session.profile,
                interface=interface.id,
                slow=1,
                copy=session.monitored,
            )

    def let_out(
        self, session: Session, reply: bool, interface: Interface, datagram: Datagram
    ) -> None:
        """Applies source NAT to a datagram that needs no more inspection, and forwards it."""
        send = partial(self._let_out, session, reply, interface)
        if session.is_proxied:
            self.algs.leaving(session, reply, datagram, send)
        else:
            send(datagram)

    def _let_out(
        self, session: Session, reply: bool, interface: Interface, datagram: Datagram
    ) -> None:
        _, inside, leaves = session.views(reply)
        if not session.is_own:
            translation = replace(datagram, packet=_as(datagram.packet, inside, leaves))
            self.forward(interface, translation, (session, reply))
        elif (session.ingress if reply else session.egress) is STACK:
            self.to_stack(interface, datagram)
        else:
            self.emit(interface, datagram)
        if not datagram.packet.is_icmp_error:  # an error must not pass for the peer's answer
            session.count_slow(reply, len(datagram.packet.frame))

    def forward(self, interface: Interface, datagram: Datagram, way: _Way | None = None) -> None:
        refuse_partial(datagram)
        mtu = None
        if not interface.wire_to:
            flow = datagram.packet.flow
            egress = self._egress(flow.version, flow.destination, way)
            if egress is None or datagram.packet.ttl <= 1:
                raise Drop("no_route")
            datagram = replace(datagram, packet=ttl_decremented(datagram.packet))
            mtu = egress.mtu
        shim = {"interface": interface.id, "slow": 1}
        if way:  # so that the switch takes the session's next hop
            shim |= {"slot": way[0].slot, "epoch": way[0].epoch, "reply": way[1]}
        for frame in datagram.frames(mtu):
            self._context.send(frame, Kind.SEND, **shim)

    def emit(self, interface: Interface, datagram: Datagram) -> None:
        for frame in datagram.frames():
            self._context.send(frame, Kind.EMIT, interface=interface.id)

    def to_stack(self, interface: Interface, datagram: Datagram) -> None:
        refuse_partial(datagram)
        if self.stack is None:
            self.answer_locally(interface, datagram)
            return
        for frame in datagram.frames():
            if not frame[0] & 1:  # a lookup in the switch may have rewritten the destination
                frame = interface.mac.to_bytes(6) + frame[6:]
            self.stack.deliver(interface, frame)

    def answer_locally(self, interface: Interface, datagram: Datagram) -> None:
        """Answers as a host with every port closed."""
        packet = datagram.packet
        flow = packet.flow
        if not _may_answer(packet):
            raise Drop("denied")
        if is_ping(flow):
            refuse_partial(datagram)
            self._send_back(interface, packet, echo_reply(packet), datagram)
        else:
            self.reject(interface, packet, Error.PORT_UNREACHABLE)

    def reject(self, interface: Interface, packet: Packet, error: Error = Error.PROHIBITED) -> None:
        if packet.flow.protocol != TCP:
            self._send_error(interface, packet, error)
        elif not packet.tcp_flags & RST and _may_answer(packet):
            self._send_back(interface, packet, reset(packet))

    def report_silent_hop(self, interface: Interface, packet: Packet) -> None:
        self._send_error(interface, packet, Error.HOST_UNREACHABLE)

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
        kind = Kind.EMIT if self._routes_elsewhere(interface, cause.flow) else Kind.SEND
        for frame in frames:
            self._context.send(frame, kind, interface=interface.id, slow=1)

    def _routes_elsewhere(self, interface: Interface, flow: Flow) -> bool:
        """Whether an answer must go to the packet's source MAC address, and not by a route."""
        if interface.wire_to:
            return False
        egress = self._egress(flow.version, flow.source, None)
        if egress is None:
            return has_link_source(interface, flow)
        return egress.id != interface.id and egress.zone.id == interface.zone.id


def _may_answer(packet: Packet) -> bool:
    """No error may answer an ICMP error, a broadcast or a multicast (RFC 1122, 3.2.2)."""
    version, _, source, destination = packet.flow[:4]
    to_group = packet.link[0] & 1 or not _is_unicast(version, destination)
    return not packet.is_icmp_error and not to_group and _is_unicast(version, source)
