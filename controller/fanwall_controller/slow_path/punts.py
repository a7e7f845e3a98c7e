"""Dispatches every punt (a packet that the switch sends to the controller) by its reason."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fanwall.headers import MACS, SHIM, Kind, Reason, message_body, split_shim, without_shim
from fanwall.packets.fragments import Datagram, Reassembly
from fanwall.packets.parsing import SYN, Drop, claimed_source, is_icmp, padded_out, parse_frame
from fanwall.packets.rewriting import translated
from fanwall.policy.model import Interface
from fanwall_controller.inspection.servers import Servers
from fanwall_controller.p4runtime.barrier import Barrier
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.sessions.expiry import Expiry
from fanwall_controller.sessions.registers import Registers
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.table import MAX_HELD, SessionTable
from fanwall_controller.sessions.uplinks import pinned_hop
from fanwall_controller.slow_path.fair_queue import FairQueue
from fanwall_controller.slow_path.first_packets import FirstPackets
from fanwall_controller.slow_path.flood_guard import FloodGuard
from fanwall_controller.slow_path.forwarding import refuse_partial
from fanwall_controller.slow_path.neighbours import Neighbours
from fanwall_controller.slow_path.opening import vlan_of

log = logging.getLogger(__name__)

Shim = dict[str, int]

# Looking up an enum's member is slow in Python, and every punt is compared with these.
_NEW_SESSION, _NEW_LOCAL, _CLOSED = Reason.NEW_SESSION, Reason.NEW_LOCAL, Reason.CLOSED
_HEARTBEAT, _ALERTS, _CAPTURED = Reason.HEARTBEAT, Reason.ALERTS, Reason.CAPTURED
_STATE, _RATIONED = Reason.STATE, Reason.RATIONED
_FIELDS = SHIM.layout("reason", "slot", "epoch", "session_flags", "home", "helper", "interface")
_NEIGHBOUR_DISCOVERY = range(133, 138)  # ICMPv6 types


class Punts:
    def __init__(
        self,
        context: Context,
        table: SessionTable,
        barrier: Barrier,
        servers: Servers,
        expiry: Expiry,
        neighbours: Neighbours,
        first_packets: FirstPackets,
        registers: Registers,
        guard: FloodGuard,
    ) -> None:
        self._context, self._table, self._barrier = context, table, barrier
        self._servers, self._expiry, self._neighbours = servers, expiry, neighbours
        self._first_packets, self._registers, self._guard = first_packets, registers, guard
        self._holds, self._forwarder = first_packets.holds, first_packets.forwarder
        self.queue = FairQueue(context, self.on_punt, guard.floods_of)
        self.on_alerts: list[Callable[[int, bytes], None]] = []  # given a server's id and a body
        self.on_captured: Callable[[bytes], None] | None = None  # given a copy, with its shim
        # Offered each new packet for the firewall, ahead of any queue. True means that it is taken.
        self.takes_local: Callable[[bytes], bool] = lambda _: False
        self._early: list[bytes] | None = []  # the punts that came before start()
        longest = context.switch.traits.longest_frame
        self._cut_length = longest and longest - SHIM.size
        self._reassemblies: defaultdict[object, Reassembly] = defaultdict(
            lambda: Reassembly(context.events)
        )
        # The rarer reasons, whose handlers can afford to have the whole shim decoded.
        self._handlers: dict[int, Callable[[Interface, Shim, bytes], None]] = {
            Reason.HELD: self._on_held,
            Reason.REPORT: self._on_report,
            Reason.REOPEN: self._on_reopen,
            Reason.SLOW: self._on_slow,
            Reason.LOCAL: self._on_local,
            Reason.SLOW_RELEASED: self._on_slow_released,
            Reason.TTL_EXPIRED: self._on_route_error,
            Reason.TOO_BIG: self._on_route_error,
            Reason.UNRESOLVED: self._on_unresolved,
            Reason.NEIGHBOUR: lambda interface, _, frame: neighbours.on_discovery(interface, frame),
        }

    def start(self) -> None:
        """Handles the punts that waited while the controller was taking over the switch."""
        early, self._early = self._early, None
        for punted in early or ():
            self.on_punt(punted)

    def on_punt(self, punted: bytes, has_waited: bool = False) -> None:
        """A handler drops its packet by raising Drop, which is counted here."""
        try:
            reason, slot, epoch, flags, home, helper, interface = _FIELDS.unpack_from(punted, MACS)
            flood = 0
            if reason == _RATIONED:
                reason, flood = self._guard.reason_of(flags), flags
            if reason == _HEARTBEAT:
                if home:
                    self._servers.on_heartbeat(home, message_body(without_shim(punted)))
                else:
                    self._barrier.on_return(epoch)
            elif reason == _CAPTURED:
                if self.on_captured:
                    self.on_captured(punted)
                else:  # an earlier controller's capture, whose entries are about to go
                    self._context.events["captured_unwanted"] += 1
            elif reason == _ALERTS:
                # Before start() their sessions are unknown. The server will repeat them.
                for listener in self.on_alerts if self._early is None else ():
                    listener(home, message_body(without_shim(punted)))
            elif reason == _STATE and self._registers.take_answer(slot):
                return
            elif self._early is not None:
                if len(self._early) >= MAX_HELD:
                    raise Drop("shed_held")
                self._early.append(punted)
            elif reason == _STATE:  # the answer to a query; a pair asks about every connection
                if session := self._table.at(slot, epoch):
                    session.spread = session.home_bucket is not None and helper != 0
                    self._expiry.on_state(session, flags)
            elif not has_waited and (
                (reason == _NEW_LOCAL and self.takes_local(without_shim(punted)))
                or self.queue.defers(reason, interface, punted, flood)
            ):
                return
            elif reason == _NEW_SESSION:
                self._on_first_packet(self._interface(interface), without_shim(punted), flood)
            elif reason == _NEW_LOCAL:
                self._on_new_local(self._interface(interface), without_shim(punted), flood)
            elif handle := self._handlers.get(reason):
                handle(self._interface(interface), *split_shim(punted))
            elif reason == _CLOSED and (session := self._table.at(slot, epoch)):
                self._expiry.on_closed(session)
        except Drop as drop:
            self._context.events[str(drop)] += 1
        except Exception:  # one packet must never stop the firewall
            self._context.events["fault"] += 1
            if self._context.events["fault"] <= 10:
                log.exception("a fault in fanwall dropped this packet: %s", punted[:200].hex())

    def _interface(self, interface_id: int) -> Interface:
        try:
            return self._context.policy.interfaces_by_id[interface_id]
        except KeyError:
            raise Drop("no_interface") from None

    def _parse(self, frame: bytes) -> Datagram:
        """A Tofino cuts a long frame short, and its headers are enough to judge and answer it."""
        if len(frame) != self._cut_length:
            return Datagram(parse_frame(frame))
        padded = padded_out(frame)
        return Datagram(parse_frame(padded), is_partial=len(padded) > len(frame))

    def _as_arrived(self, frame: bytes, session: Session, shim: Shim) -> Datagram:
        """Undoes the destination NAT that the switch applied before it punted the packet."""
        datagram, arrives = self._parse(frame), session.views(bool(shim["reply"])).arrives
        if arrives == datagram.packet.flow:
            return datagram
        return replace(datagram, packet=translated(datagram.packet, arrives))

    def _on_first_packet(self, interface: Interface, frame: bytes, flood: int | None) -> None:
        """`flood` is 0 if it came by its zone's meter of new sessions, and None if by another."""
        try:
            datagram = self._parse(frame)
        except Drop:
            self._first_packets.charge(interface, claimed_source(frame))
            raise
        if flood is not None:
            self._guard.on_first_packet(interface.zone, _NEW_SESSION, flood, datagram.packet.flow)
        self._first_packets.admit(interface, datagram, None if datagram.is_partial else frame)

    def _on_new_local(self, interface: Interface, frame: bytes, flood: int) -> None:
        datagram = self._parse(frame)
        self._guard.on_first_packet(interface.zone, _NEW_LOCAL, flood, datagram.packet.flow)
        self._carry_slowly(interface, datagram)

    def _on_held(self, interface: Interface, shim: Shim, frame: bytes) -> None:
        session, reply = self._session(shim), bool(shim["reply"])
        arrives, inside, _ = session.views(reply)
        send = partial(self._context.inject, frame, interface.id)
        if arrives != inside or len(frame) == self._cut_length:
            datagram = self._as_arrived(frame, session, shim)
            if datagram.is_partial:
                send = partial(self._forwarder.carry, session, reply, interface, datagram)
            else:
                send = partial(self._context.inject, datagram.packet.frame, interface.id)
        self._holds.send_later(session, send, shim["session_flags"])

    def _on_report(self, interface: Interface, shim: Shim, frame: bytes) -> None:
        if shim["epoch"]:  # a denied SYN on a closed session
            self._on_reopen(interface, shim, frame)
        else:
            self._on_first_packet(interface, frame, None)

    def _on_reopen(self, interface: Interface, shim: Shim, frame: bytes) -> None:
        place = shim["slot"], shim["epoch"]
        if session := self._table.at(*place):
            self._expiry.on_closed(session)
        elif not (session := self._table.lately_ended(*place)):
            raise Drop("no_session")
        datagram = self._as_arrived(frame, session, shim)
        whole_frame = None if datagram.is_partial else datagram.packet.frame
        self._first_packets.admit(interface, datagram, whole_frame)

    def _on_route_error(self, interface: Interface, shim: Shim, frame: bytes) -> None:
        if shim["epoch"]:
            self._first_packets.admit(interface, self._as_arrived(frame, self._session(shim), shim))
        else:
            self._first_packets.admit(interface, self._parse(frame))

    def _on_slow(self, interface: Interface, _: Shim, frame: bytes) -> None:
        self._carry_slowly(interface, self._parse(frame), missed_guard=True)

    def _on_local(self, interface: Interface, _: Shim, frame: bytes) -> None:
        self._carry_slowly(interface, self._parse(frame))

    def _carry_slowly(
        self, interface: Interface, datagram: Datagram, *, missed_guard: bool = False
    ) -> None:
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
        is_icmp6 = flow.version == 6 and is_icmp(flow)
        if is_icmp6 and flow.destination_port >> 8 in _NEIGHBOUR_DISCOVERY:
            raise Drop("malformed")  # ND behind an extension header evades link filters (RFC 6980)
        if missed_guard and datagram.packet.tcp_flags == SYN:
            self._guard.on_slow_syn(interface.zone, flow)
        if datagram.packet.is_icmp_error:
            self._first_packets.relate(interface, datagram)
        else:
            self._first_packets.admit(interface, datagram)

    def _on_slow_released(self, interface: Interface, shim: Shim, frame: bytes) -> None:
        """Reassembles inspected fragments again, so that none leaves unless Suricata passed all."""
        session, reply = self._session(shim), bool(shim["reply"])
        reassembly = self._reassemblies["released", interface.zone.id]
        place = (session.slot, session.epoch)
        if datagram := reassembly.add(place, parse_frame(frame), time.monotonic()):
            if interface.wire_to and shim["back"]:
                interface = self._context.policy.interfaces[interface.wire_to]
            self._forwarder.let_out(session, reply, interface, datagram)

    def _on_unresolved(self, interface: Interface, shim: Shim, frame: bytes) -> None:
        # Once the next hop is known, the packet re-enters the pipeline at the stage that it left.
        kind = Kind.SEND if shim["slow"] else Kind.RELEASE if shim["epoch"] else Kind.INJECT
        kept = {name: shim[name] for name in ("slot", "epoch", "reply", "slow", "interface")}
        send = partial(self._context.send, frame, kind, **kept)
        datagram = self._parse(frame)
        flow, session = datagram.packet.flow, self._table.at(shim["slot"], shim["epoch"])
        hop = pinned_hop(self._context, session, bool(shim["reply"])) if session else None
        if datagram.is_partial:  # a cut packet is lost, but resolve the hop for the next one
            self._neighbours.notify_if_unresolved(flow, lambda: None, hop)
            refuse_partial(datagram)
        on_silent = None  # a slow packet may be our own, or have its source translated already
        if not shim["slow"] and (session or not shim["epoch"]):
            arrived = self._as_arrived(frame, session, shim) if session else datagram
            on_silent = partial(self._forwarder.report_silent_hop, interface, arrived.packet)
        self._neighbours.when_resolved(flow, send, hop, on_silent)

    def _session(self, shim: Shim) -> Session:
        session = self._table.at(shim["slot"], shim["epoch"])
        if session is None:
            raise Drop("no_session")
        return session
