"""Opens a session for a permitted first packet, with its NAT port (`sessions.nat`) and its home."""

import time
from collections.abc import Callable

from fanwall.clock import STEADY_OFFSET
from fanwall.flows import TCP, Flow
from fanwall.headers import EPOCH_EXPECTED
from fanwall.packets.parsing import ACK, SYN, Drop, Packet, is_icmp
from fanwall.packets.rewriting import ICMP_REPLIES
from fanwall.policy.decision import Decision, Path, inside_flow
from fanwall.policy.model import SELF, Interface
from fanwall.policy.nat_protocols import nat_obstacle
from fanwall.policy.own_stack import FROM_STACK, STACK
from fanwall_controller.inspection.homes_and_helpers import Dispatch
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.sessions.expectations import Expectation
from fanwall_controller.sessions.expiry import HANDSHAKE_DONE, Expiry
from fanwall_controller.sessions.hold_down import HoldDown
from fanwall_controller.sessions.keys import Key, ends_in, reply_key
from fanwall_controller.sessions.nat import reserved_ports
from fanwall_controller.sessions.session import (
    EPOCH_PROXIED,
    ESTABLISHED,
    OPENING,
    Session,
    mode_of,
)
from fanwall_controller.sessions.table import SessionTable
from fanwall_controller.sessions.uplinks import Uplinks
from fanwall_controller.slow_path.limits import Limits

_STACK_SHARE = 16  # the stack's own connections may fill one part in this many of the table


def vlan_of(interface: Interface, packet: Packet) -> int:
    """The VLAN ids for a session's key. Only packets on a wire are punted with their tags."""
    return packet.vlan if interface.wire_to and len(packet.link) > 14 else 0


class Opener:
    def __init__(
        self,
        context: Context,
        table: SessionTable,
        limits: Limits,
        expiry: Expiry,
        dispatch: Dispatch,
        uplinks: Uplinks,
    ) -> None:
        self._context = context
        self._table = table
        self._limits = limits
        self._expiry = expiry
        self._dispatch = dispatch
        self._uplinks = uplinks
        self._hold_down = HoldDown()
        # Senders that just found no NAT port. A failed search is slow, so it is not repeated soon.
        self._without_ports: set[tuple[int, ...]] = set()
        self._search_again = 0.0
        self.on_open: list[Callable[[Session], None]] = []
        table.on_end.append(self._hold_port_down)

    def open(
        self,
        interface: Interface,
        packet: Packet,
        key: Key,
        decision: Decision,
        *,
        metered: bool,
        expected: Expectation | None = None,
    ) -> Session:
        (rule, action, path), flow = decision, packet.flow
        egress = path.egress or STACK
        assert rule
        now = time.monotonic()
        began = now + STEADY_OFFSET
        self._limits.admit(interface.zone, flow, now, metered=metered)
        picked_up = packet.tcp_flags != SYN and self._is_picked_up(packet, began)
        if nat_obstacle(flow, path):
            raise Drop("nat_protocol")
        inside = inside_flow(flow, path)
        if path.source:
            server_key = self._translate(interface, inside, path, now)
        else:
            server_key = reply_key(egress.zone.id, vlan_of(interface, packet), inside)
        state = OPENING if packet.tcp_flags == SYN else ESTABLISHED
        session = Session((key, server_key), interface, egress, rule, began, now, state)
        session.gateways = self._uplinks.choose(interface, flow, path)
        if action.inspects:
            session.home_bucket = self._dispatch.home_bucket(inside)
            session.mode = mode_of(rule)
        if expected:
            control, reply = expected.control, expected.reply
            session.epoch, session.home_bucket = EPOCH_EXPECTED, control.home_bucket
            session.mode = control.mode
            session.gateways = control.gateway(not reply) << 8 | control.gateway(reply)
        elif rule.selector.algs and path.egress and rule.selector.has_alg(*session.service):
            session.epoch = EPOCH_PROXIED
        if rule.rate_limit:
            session.limit = self._limits.bandwidth_cell(rule)
        self._table.add(session, flow.version)
        self._expiry.watch(session, now)
        if picked_up:
            self._expiry.ask_state(session, adding=HANDSHAKE_DONE)
        self._context.events["opened"] += 1
        for listener in self.on_open:
            listener(session)
        return session

    def open_from_stack(self, egress: Interface, flow: Flow, key: Key) -> Session:
        """The session keeps NAT off the stack's port, and lets the replies in."""
        table, now = self._table, time.monotonic()
        if table.tally.in_zone(SELF.id) >= table.capacity // _STACK_SHARE:
            raise Drop("zone_sessions")
        keys = key, reply_key(egress.zone.id, 0, flow)
        state = OPENING if flow.protocol == TCP else ESTABLISHED
        session = Session(keys, STACK, egress, FROM_STACK, now + STEADY_OFFSET, now, state)
        table.add(session, flow.version)
        self._expiry.watch(session, now)
        self._context.events["opened"] += 1
        for listener in self.on_open:
            listener(session)
        return session

    def _is_picked_up(self, packet: Packet, now: float) -> bool:
        """Whether a non-SYN resumes a TCP connection. Raises Drop if it may open no session."""
        flow = packet.flow
        if flow.protocol == TCP:
            if packet.tcp_flags != ACK or not self._context.picks_up(self._context.policy, now):
                raise Drop("no_session")
            return True
        if is_icmp(flow) and flow.destination_port >> 8 in ICMP_REPLIES[flow.version]:
            raise Drop("no_session")
        return False

    def _translate(self, ingress: Interface, inside: Flow, path: Path, now: float) -> Key:
        """Picks the source NAT address and port, and returns the key of the replies to them."""
        assert path.egress and path.source
        if not path.source.addresses:
            raise Drop("nat_uplink")
        zone, find, choice = path.egress.zone.id, self._table.find, path.source
        _, protocol, source, destination, source_port, destination_port = inside
        sender, tally, key, spares_ports = source << 16 | source_port, self._table.tally, b"", True

        def is_free(outside: Flow) -> bool:
            nonlocal key
            key = reply_key(zone, 0, outside)
            return not (
                find(key) or (spares_ports and self._hold_down.is_held_down(key, sender, now))
            )

        of_source = tally.by_source.get((4, source), 0)
        of_zone = tally.by_zone.get((ingress.zone.id, 4), 0)
        reserved = reserved_ports(inside, choice, of_source, of_zone)
        asking = source, protocol, destination, destination_port
        if now >= self._search_again:
            self._without_ports.clear()
            self._search_again = now + self._context.options.timing.nat_retry_seconds
        if reserved and asking in self._without_ports:
            raise Drop("source_ports")
        if tally.mappings.choose(inside, choice, is_free, reserved):
            return key
        spares_ports = False  # a held-down port is better than none
        if tally.mappings.choose(inside, choice, is_free, reserved):
            return key
        self._without_ports.add(asking)
        raise Drop("source_ports" if reserved else "nat_exhausted")

    def _hold_port_down(self, session: Session, _cause: str) -> None:
        if session.client_key[1] == TCP and session.state is not OPENING:
            arrives, leaves = ends_in(session.client_key, session.server_key)
            _, _, source, _, port, _ = arrives
            if source != leaves[2] or port != leaves[4]:
                self._hold_down.add(session.server_key, source << 16 | port, time.monotonic())
