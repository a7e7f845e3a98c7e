"""Handles each packet of the wire that the switch sends to the controller."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fanwall.flows import Flow
from fanwall.headers import SHIM, Kind, Reason
from fanwall.packets.fragments import Datagram, Reassembly
from fanwall.packets.parsing import (
    SYN,
    Drop,
    Packet,
    claimed_source,
    is_icmp,
    padded_out,
    parse_frame,
)
from fanwall.packets.rewriting import quote, reverse, translated, transport_is_intact
from fanwall.policy import Decision, decide, spoofed
from fanwall.policy.model import Action, Interface
from fanwall_controller.p4runtime.blocks import Blocks
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.sessions.expiry import Expiry
from fanwall_controller.sessions.keys import make_key
from fanwall_controller.sessions.session import Session, State
from fanwall_controller.sessions.table import SessionTable, source_key
from fanwall_controller.slow_path.forwarding import SlowPath, refuse_partial
from fanwall_controller.slow_path.holds import Holds
from fanwall_controller.slow_path.limits import Limits
from fanwall_controller.slow_path.neighbours import Neighbours
from fanwall_controller.slow_path.opening import Opener, vlan_of
from fanwall_controller.slow_path.tcp_state import SlowTcp

Shim = dict[str, int]

_NEIGHBOUR_DISCOVERY = range(133, 138)
_ICMP4_FORWARDED_ERRORS = (3, 11, 12)  # not redirects, nor source quench (RFC 6633)


class Punts:
    """A handler raises Drop to drop its packet."""

    def __init__(
        self,
        context: Context,
        table: SessionTable,
        opener: Opener,
        limits: Limits,
        expiry: Expiry,
        neighbours: Neighbours,
        blocks: Blocks,
    ) -> None:
        self._context = context
        self._table = table
        self._opener = opener
        self._limits = limits
        self._expiry = expiry
        self._neighbours = neighbours
        self._blocks = blocks
        self.holds = Holds(context, table, neighbours)
        longest = context.switch.longest_frame
        self._cut_length = longest and longest - SHIM.size
        self._slow_path = SlowPath(context, SlowTcp(table, expiry))
        self._reassemblies: defaultdict[object, Reassembly] = defaultdict(
            lambda: Reassembly(context.events)
        )
        self.on_denied: list[Callable[[Interface, Flow, Decision], None]] = []
        self.on_refused: list[Callable[[Interface, Flow, Decision, str], None]] = []  # by a limit
        self.handlers: dict[int, Callable[[Interface, Shim, bytes], None]] = {
            Reason.HELD: self._on_held,
            Reason.REPORT: self._on_report,
            Reason.REOPEN: self._on_reopen,
            Reason.SLOW: self._on_slow,
            Reason.SLOW_RELEASED: self._on_slow_released,
            Reason.TTL_EXPIRED: self._on_hindered,
            Reason.TOO_BIG: self._on_hindered,
            Reason.UNRESOLVED: self._on_unresolved,
            Reason.NEIGHBOUR: lambda interface, _, frame: neighbours.on_discovery(interface, frame),
        }

    def _parse(self, frame: bytes) -> Datagram:
        """A Tofino cuts a long frame short, and its headers are enough to judge and answer it."""
        if len(frame) != self._cut_length:
            return Datagram(parse_frame(frame))
        padded = padded_out(frame)
        return Datagram(parse_frame(padded), is_partial=len(padded) > len(frame))

    def _as_arrived(self, frame: bytes, session: Session, shim: Shim) -> Datagram:
        """The switch has translated the destination of a packet that it matched to a session."""
        datagram, arrives = self._parse(frame), session.views(bool(shim["reply"])).arrives
        return replace(datagram, packet=translated(datagram.packet, arrives))

    def on_first_packet(self, interface: Interface, frame: bytes) -> None:
        try:
            datagram = self._parse(frame)
        except Drop:
            self._charge(interface, claimed_source(frame))
            raise
        self._admit(interface, datagram, None if datagram.is_partial else frame)

    def _on_held(self, interface: Interface, shim: Shim, frame: bytes) -> None:
        session, reply = self._session(shim), bool(shim["reply"])
        arrives, inside, _ = session.views(reply)
        send = partial(self._context.inject, frame, interface.id)
        if arrives != inside or len(frame) == self._cut_length:
            datagram = self._as_arrived(frame, session, shim)
            if datagram.is_partial:
                send = partial(self._carry, session, reply, interface, datagram)
            else:
                send = partial(self._context.inject, datagram.packet.frame, interface.id)
        self.holds.send_later(session, send, shim["session_flags"])

    def _charge(self, interface: Interface, source: tuple[int, int]) -> None:
        """A packet that opens no session has used up one of its zone's punts all the same."""
        self._limits.charge(interface.zone, source, time.monotonic())

    def _on_report(self, interface: Interface, shim: Shim, frame: bytes) -> None:
        if shim["epoch"]:  # a denied SYN on a closed session
            self._on_reopen(interface, shim, frame)
        else:
            self.on_first_packet(interface, frame)

    def _on_reopen(self, interface: Interface, shim: Shim, frame: bytes) -> None:
        place = shim["slot"], shim["epoch"]
        if session := self._table.at(*place):
            self._expiry.on_closed(session)
        elif not (session := self._table.lately_ended(*place)):
            raise Drop("no_session")
        datagram = self._as_arrived(frame, session, shim)
        self._admit(interface, datagram, None if datagram.is_partial else datagram.packet.frame)

    def _on_hindered(self, interface: Interface, shim: Shim, frame: bytes) -> None:
        if shim["epoch"]:
            self._admit(interface, self._as_arrived(frame, self._session(shim), shim))
        else:
            self._admit(interface, self._parse(frame))

    def _on_slow(self, interface: Interface, _: Shim, frame: bytes) -> None:
        datagram = self._parse(frame)
        packet = datagram.packet
        if packet.fragment or packet.is_icmp_error:
            refuse_partial(datagram)
        if packet.fragment:
            place = (interface.id, vlan_of(interface, packet))
            whole = self._reassemblies[interface.zone.id].add(place, packet, time.monotonic())
            if whole is None:
                return
            datagram = whole
        flow = datagram.packet.flow
        if (
            flow.version == 6
            and is_icmp(flow)
            and flow.destination_port >> 8 in _NEIGHBOUR_DISCOVERY
        ):
            raise Drop("malformed")  # RFC 6980: it is hiding from the switches on its link
        if datagram.packet.is_icmp_error:
            self._relate(interface, datagram)
        else:
            self._admit(interface, datagram)

    def _on_slow_released(self, interface: Interface, shim: Shim, frame: bytes) -> None:
        """Fragments are gathered again, so none leaves unless Suricata passed them all."""
        session, reply = self._session(shim), bool(shim["reply"])
        reassembly = self._reassemblies["released", interface.zone.id]
        place = (session.slot, session.epoch)
        if datagram := reassembly.add(place, parse_frame(frame), time.monotonic()):
            if interface.wire_to and shim["back"]:
                interface = self._context.policy.interfaces[interface.wire_to]
            self._slow_path.let_out(session, reply, interface, datagram)

    def _on_unresolved(self, interface: Interface, shim: Shim, frame: bytes) -> None:
        # It goes on from where it was stopped.
        kind = Kind.RELEASE if shim["epoch"] else Kind.SEND if shim["slow"] else Kind.INJECT
        kept = {name: shim[name] for name in ("slot", "epoch", "reply", "slow", "interface")}
        send = partial(self._context.send, frame, kind, **kept)
        datagram = self._parse(frame)
        if datagram.is_partial:  # it is lost, but the next one need not be
            self._neighbours.notify_if_unresolved(datagram.packet.flow, lambda: None)
            refuse_partial(datagram)
        self._neighbours.when_resolved(datagram.packet.flow, send)

    def _session(self, shim: Shim) -> Session:
        session = self._table.at(shim["slot"], shim["epoch"])
        if session is None:
            raise Drop("no_session")
        return session

    def _admit(self, interface: Interface, datagram: Datagram, frame: bytes | None = None) -> None:
        """Finds or opens the session. `frame` is given if the switch can take it from there."""
        packet = datagram.packet
        key = make_key(interface.zone.id, vlan_of(interface, packet), packet.flow)
        session = self._table.find(key)
        reopens = session and session.state is State.CLOSING and packet.tcp_flags == SYN
        if session is None or reopens:
            try:
                decision = self._judge(interface, packet)
            except Drop:
                self._charge(interface, source_key(packet.flow))
                raise
            if session:
                self._table.end(session, "reopened")
            if not self._needs_session(interface, datagram, decision):
                return
            try:
                session = self._opener.open(interface, packet, decision, metered=frame is not None)
            except Drop as drop:
                for listener in self.on_refused:
                    listener(interface, packet.flow, decision, str(drop))
                raise
            if packet.ttl > 1:
                self.holds.wait_for_next_hop(session)
        if frame is None:
            send = partial(self._carry, session, key == session.server_key, interface, datagram)
        else:
            send = partial(self._context.inject, frame, interface.id)
        self.holds.send(session, send)

    def _judge(self, interface: Interface, packet: Packet) -> Decision:
        policy, flow = self._context.policy, packet.flow
        if flow.source == flow.destination:
            raise Drop("land")
        if spoofed(policy, interface, flow.version, flow.source):
            raise Drop("spoofed")
        decision = decide(policy, interface, flow, time.time())
        egress, local, destination, _, forward, _ = decision.path
        if egress is None and not local:
            raise Drop("no_route")
        if forward and self._blocks.cover(flow.version, destination):
            raise Drop("block_list")
        return decision

    def _needs_session(self, interface: Interface, datagram: Datagram, decision: Decision) -> bool:
        """Deals with the datagram itself if it does not."""
        packet = datagram.packet
        if decision.rule is None or not decision.action.permits:
            self._context.events["denied"] += 1
            for listener in self.on_denied:
                listener(interface, packet.flow, decision)
            if decision.action is Action.REJECT:
                self._slow_path.reject(interface, packet)
        elif decision.path.local:
            self._charge(interface, source_key(packet.flow))
            self._slow_path.answer_locally(interface, datagram)
        elif not decision.rule.stateless:
            return True
        elif self._slow_path.can_forward(interface, datagram, packet.flow.destination):
            self._slow_path.forward(interface, datagram)
        return False

    def _relate(self, interface: Interface, datagram: Datagram) -> None:
        """An ICMP error passes as a packet of the session that it quotes."""
        error = datagram.packet
        flow = reverse(quote(error).flow)
        if not transport_is_intact(error):
            raise Drop("bad_checksum")
        if (flow.version, flow.destination) != (error.flow.version, error.flow.destination) or (
            flow.version == 4 and error.flow.destination_port >> 8 not in _ICMP4_FORWARDED_ERRORS
        ):
            raise Drop("icmp_unrelated")
        key = make_key(interface.zone.id, vlan_of(interface, error), flow)
        if session := self._table.find(key):
            reply = key == session.server_key
            self.holds.send(session, partial(self._carry, session, reply, interface, datagram))
            return
        decision = decide(self._context.policy, interface, flow, time.time())
        if not (decision.rule and decision.rule.stateless and decision.action.permits):
            raise Drop("icmp_unrelated")
        if self._slow_path.can_forward(interface, datagram, flow.destination):
            self._slow_path.forward(interface, datagram)

    def _carry(
        self, session: Session, reply: bool, interface: Interface, datagram: Datagram
    ) -> None:
        try:
            self._slow_path.carry(session, reply, interface, datagram)
        except Drop as drop:  # it may have been held, and then no handler is running
            self._context.events[str(drop)] += 1
