"""Judges by the policy each packet that the switch could not match to a session."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from fanwall.flows import Flow
from fanwall.packets.fragments import Datagram
from fanwall.packets.parsing import SYN, Drop, Packet
from fanwall.packets.rewriting import quote, reverse, transport_is_intact
from fanwall.policy import Decision, decide, spoofed
from fanwall.policy.decision import first_rule, inside_flow, reaches_stack, was_deferred
from fanwall.policy.model import Action, Interface, Rule
from fanwall.policy.own_stack import LINK_GROUPS, has_link_source, is_forged_dhcp, is_ping
from fanwall_controller.p4runtime.blocks import Blocks
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.sessions.expectations import Expectation
from fanwall_controller.sessions.keys import make_key
from fanwall_controller.sessions.session import CLOSING, EPOCH_PROXIED
from fanwall_controller.sessions.table import EPOCH_HELD, SessionTable, source_key
from fanwall_controller.slow_path.crowding import Crowding
from fanwall_controller.slow_path.forwarding import Forwarder
from fanwall_controller.slow_path.holds import Holds
from fanwall_controller.slow_path.limits import Limits
from fanwall_controller.slow_path.opening import Opener, vlan_of

_ICMP4_FORWARDED_ERRORS = (3, 11, 12)  # not redirects, nor source quench (RFC 6633)


def _is_conversation(rule: Rule, flow: Flow) -> bool:
    """Whether a packet for the stack gets a session. An implied rule (id 0) gives none."""
    return (
        bool(rule.id)
        and not is_ping(flow)
        and not LINK_GROUPS.holds(flow.version, flow.destination)
    )


@dataclass
class FirstPackets:
    context: Context
    table: SessionTable
    blocks: Blocks
    limits: Limits
    opener: Opener
    holds: Holds
    forwarder: Forwarder
    # The last argument is "policy", or the drop reason of the limit that refused the session.
    on_denied: list[Callable[[Interface, Flow, Decision, str], None]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._crowding = Crowding(self.context, self.forwarder.stack)
        self._hits: Counter[str | None] = Counter()  # by rule, of what the switch left to us

    def with_own_hits(self, hits: dict[str, int]) -> dict[str, int]:
        """Adds to the switch's counts by rule, the last of which is for no rule."""
        default = next(reversed(hits), None)
        return {name: n + self._hits[None if name == default else name] for name, n in hits.items()}

    def charge(self, interface: Interface, source: tuple[int, int]) -> None:
        """Counts a packet that opens no session against its source's rate: it cost a punt too."""
        self.limits.charge(interface.zone, source, time.monotonic())

    def admit(self, interface: Interface, datagram: Datagram, frame: bytes | None = None) -> None:
        """Finds or opens the session, then injects `frame` or, without one, forwards in Python."""
        packet = datagram.packet
        key = make_key(interface.zone.id, vlan_of(interface, packet), packet.flow)
        session = self.table.find(key)
        reopens = session and session.state is CLOSING and packet.tcp_flags == SYN
        if session is None or reopens:
            if self.context.stands_by:
                raise Drop("standby")
            expectations = self.forwarder.algs.expectations
            expected = expectations.find(key, packet.flow)
            try:
                decision = self._judge(interface, packet, expected)
            except Drop:
                self.charge(interface, source_key(packet.flow))
                raise
            if session:
                self.table.end(session, "reopened")
            if not self._needs_session(interface, datagram, decision):
                return
            try:
                session = self.opener.open(
                    interface, packet, key, decision, metered=frame is not None, expected=expected
                )
            except Drop as drop:
                for listener in self.on_denied:
                    listener(interface, packet.flow, decision, str(drop))
                raise
            if expected:
                expectations.fulfil(expected, session)
            if session.epoch & EPOCH_HELD and packet.ttl > 1:
                self.holds.wait_for_next_hop(session, inside_flow(packet.flow, decision.path))
        if frame is None or session.epoch & EPOCH_PROXIED or session.is_own:
            reply = key == session.server_key
            send = partial(self.forwarder.carry, session, reply, interface, datagram)
        else:
            send = partial(self.context.inject, frame, interface.id)
        self.holds.send(session, send)

    def _judge(
        self, interface: Interface, packet: Packet, expected: Expectation | None
    ) -> Decision:
        """The policy's decision, by `fanwall.policy.decide`. Raises Drop for an unusable packet."""
        policy, flow = self.context.policy, packet.flow
        if flow.source == flow.destination:
            raise Drop("land")
        if expected:
            return expected.decision(policy, flow)
        decision = decide(policy, interface, flow, time.time())
        egress, local, destination, _, forward, _, _, _ = decision.path
        if spoofed(policy, interface, flow.version, flow.source) and not (
            local and has_link_source(interface, flow)
        ):
            raise Drop("spoofed")
        if egress is None and not local:
            is_blackholed = policy.routing_table.is_blackholed(flow.version, destination)
            raise Drop("blackhole" if is_blackholed else "no_route")
        if forward and self.blocks.blocked_range(flow.version, destination):
            raise Drop("block_list")
        if policy.sources and was_deferred(policy, interface, flow, decision.path, time.time()):
            self._stand_in(decision, flow)
        elif local:
            self._count_for_stack(interface, flow, decision)
        return decision

    def _count_for_stack(self, interface: Interface, flow: Flow, decision: Decision) -> None:
        """Gives a rule to `self` the hits that the switch has counted on some earlier entry."""
        policy, rule, inside = self.context.policy, decision.rule, inside_flow(flow, decision.path)
        if not (rule and rule.id and rule.selector.to_self):
            return
        is_to_group = LINK_GROUPS.holds(flow.version, flow.destination)
        if is_to_group or rule is not first_rule(
            policy, interface.zone.name, None, inside, time.time()
        ):
            self._hits[rule.name] += 1

    def _stand_in(self, decision: Decision, flow: Flow) -> None:
        """Counts, and denies in silence, as the switch would have if it held the rule's groups."""
        rule = decision.rule
        if (rule and not rule.id) or LINK_GROUPS.holds(flow.version, flow.destination):
            return
        self._hits[rule.name if rule else None] += 1
        if decision.action is Action.DENY and not (rule and rule.log):
            raise Drop("policy")

    def _needs_session(self, interface: Interface, datagram: Datagram, decision: Decision) -> bool:
        """If no session is needed, this denies, answers or forwards the datagram itself."""
        packet = datagram.packet
        if decision.rule is None or not decision.action.permits:
            self.context.events["denied"] += 1
            for listener in self.on_denied:
                listener(interface, packet.flow, decision, "policy")
            if decision.action is Action.REJECT:
                self.forwarder.reject(interface, packet)
        elif decision.path.local:
            flow, is_let_in = packet.flow, reaches_stack(decision, packet.flow)
            if is_let_in and self.forwarder.stack:
                self._crowding.check(interface, packet)
                if _is_conversation(decision.rule, flow):
                    return True
            self.charge(interface, source_key(flow))
            if is_forged_dhcp(flow, packet.data):
                raise Drop("malformed")
            answer = self.forwarder.to_stack if is_let_in else self.forwarder.answer_locally
            answer(interface, datagram)
        elif not decision.rule.stateless:
            return True
        elif self.forwarder.can_forward(interface, datagram, packet.flow.destination):
            self.forwarder.forward(interface, datagram)
        return False

    def relate(self, interface: Interface, datagram: Datagram) -> None:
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
        if session := self.table.find(key):
            reply = key == session.server_key
            carry = partial(self.forwarder.carry, session, reply, interface, datagram)
            self.holds.send(session, carry)
            return
        decision = decide(self.context.policy, interface, flow, time.time())
        if not (decision.rule and decision.rule.stateless and decision.action.permits):
            raise Drop("icmp_unrelated")
        if self.forwarder.can_forward(interface, datagram, flow.destination):
            self.forwarder.forward(interface, datagram)
