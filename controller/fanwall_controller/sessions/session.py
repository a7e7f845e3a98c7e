"""A session. There can be a million, so each stores packed keys and derives the rest from them."""

from enum import StrEnum
from typing import NamedTuple

from fanwall.flows import Flow, make_flow, maker
from fanwall.headers import EPOCH_EXPECTED
from fanwall.packets.parsing import VLAN_BITS, VLAN_MASK
from fanwall.packets.rewriting import reverse
from fanwall.policy.model import Interface, Rule
from fanwall_controller.sessions.keys import Key, ends_in, make_key, reply_key, service_in, vlan_in


class State(StrEnum):
    OPENING = "opening"  # only TCP sessions are ever opening or closing
    ESTABLISHED = "established"
    CLOSING = "closing"


# Aliases for hot paths: looking up an enum's member costs as much as three function calls.
OPENING, ESTABLISHED, CLOSING = State


class Views(NamedTuple):
    """One direction's addresses and ports: on arrival, between the two NATs, and on leaving."""

    arrives: Flow
    inside: Flow  # after destination NAT: what rules and servers see
    leaves: Flow

    def reversed(self) -> "Views":
        arrives, inside, leaves = self
        answers = reverse(leaves)
        inside_answers = answers if inside == leaves else reverse(inside)
        return Views(
            answers, inside_answers, inside_answers if inside == arrives else reverse(arrives)
        )


make_views = maker(Views)


def keys_of(ingress: Interface, egress: Interface, vlan: int, client: Views) -> tuple[Key, Key]:
    return (
        make_key(ingress.zone.id, vlan, client.arrives),
        reply_key(egress.zone.id, vlan, client.leaves),
    )


class Traffic(NamedTuple):
    packets: int = 0
    bytes: int = 0
    reply_packets: int = 0
    reply_bytes: int = 0


# A session packs its four 64-bit counts into one integer, with the replies' in the upper half.
# Above those from the switch are four more, of the traffic that its counters lack: that from before
# its restart, from the slow path, and from a pair's other member. Those may sum to below zero.
_BASE_BITS = 256
_COUNTERS = (1 << _BASE_BITS) - 1
_COUNT, _ONE_WAY = (1 << 64) - 1, (1 << 128) - 1
_make_traffic = maker(Traffic)


def _unpacked(counts: int) -> Traffic:
    sent, answered = counts & _ONE_WAY, counts >> 128
    return _make_traffic((sent >> 64, sent & _COUNT, answered >> 64, answered & _COUNT))


# A flag in a session's epoch, where the switch's entries and the ledger both keep it.
EPOCH_PROXIED = 0x4000  # all of its packets pass through the controller, for an ALG


def mode_of(rule: Rule) -> int:
    """How the rule's sessions are inspected: its profile's id, above a bit for monitoring."""
    return (rule.profile.id << 1 if rule.profile else 0) | rule.action.monitors


class Record:
    """What the switch's entries say of a session. A key's first byte is its zone."""

    __slots__ = (
        *("client_key", "server_key", "slot", "epoch", "home_bucket", "mode", "limit"),
        *("gateways", "installed"),
    )

    def __init__(
        self,
        client_key: Key,
        server_key: Key,
        slot: int,
        epoch: int,
        home_bucket: int | None,
        mode: int,
        limit: int,
        gateways: int = 0,
    ) -> None:
        self.client_key, self.server_key = client_key, server_key
        self.slot, self.epoch = slot, epoch
        self.home_bucket = home_bucket  # None if the session is not inspected
        self.mode = mode  # see mode_of()
        self.limit = limit  # its cell of the `rate_limits` meter
        self.gateways = gateways  # see gateway()
        self.installed = True

    @property
    def monitored(self) -> bool:
        """Whether its home gets only copies, and cannot drop."""
        return bool(self.mode & 1)

    @property
    def profile(self) -> int:
        return self.mode >> 1

    def gateway(self, reply: int) -> int:
        """The id of the router that a direction is pinned to, or 0 if it follows the routes."""
        return self.gateways >> 8 if reply else self.gateways & 0xFF

    @property
    def is_own(self) -> bool:
        """Whether one end is the firewall's own stack, which is zone 0."""
        return not (self.client_key[0] and self.server_key[0])

    @property
    def is_proxied(self) -> bool:
        return bool(self.epoch & EPOCH_PROXIED)

    @property
    def is_expected(self) -> bool:
        return bool(self.epoch & EPOCH_EXPECTED)

    @property
    def service(self) -> tuple[int, int]:
        return service_in(self.client_key, self.server_key)

    @property
    def vlan(self) -> int:
        """The outer and inner VLAN ids in one number, as in Packet.vlan."""
        return vlan_in(self.client_key)

    @property
    def vlans(self) -> list[int]:
        """The session's VLAN ids, outermost first."""
        outer, inner = self.vlan & VLAN_MASK, self.vlan >> VLAN_BITS
        return [outer, inner] if inner else [outer] if outer else []

    @property
    def client(self) -> Views:
        first, last = ends_in(self.client_key, self.server_key)
        arrives, leaves = make_flow(first), make_flow(last)
        if first[3] == last[3] and first[5] == last[5]:
            return make_views((arrives, arrives, leaves))
        return Views(arrives, arrives.to(leaves.destination, leaves.destination_port), leaves)

    def views(self, reply: bool) -> Views:
        return self.client.reversed() if reply else self.client


class Session(Record):
    __slots__ = (
        *("ingress", "egress", "rule", "began", "last_active", "state", "handed_over", "spread"),
        *("ended", "_counts"),
    )

    def __init__(
        self,
        keys: tuple[Key, Key],
        ingress: Interface,
        egress: Interface,
        rule: Rule,
        began: float,
        last_active: float,
        state: State,
        slot: int = 0,
        epoch: int = 0,
        home_bucket: int | None = None,
        mode: int = 0,
        limit: int = 0,
        gateways: int = 0,
    ) -> None:
        self.client_key, self.server_key = keys
        self.slot, self.epoch = slot, epoch
        self.home_bucket, self.mode, self.limit = home_bucket, mode, limit
        self.gateways = gateways
        self.ingress, self.egress, self.rule, self.state = ingress, egress, rule, state
        self.began = began  # Unix time
        self.last_active = last_active  # monotonic time; never earlier than its last packet
        self.handed_over = False  # inspection has stopped, after its rule's express_after bytes
        self.spread = False  # whether it was using helpers, when the switch was last asked
        self.installed = self.ended = False
        self._counts = 0

    @property
    def traffic(self) -> Traffic:
        """The session's totals, as of the last read of the switch's counters."""
        return _unpacked(self._total())

    @property
    def counters(self) -> Traffic:
        """The switch's counters as last read. Unlike `traffic`, they restart with the switch."""
        return _unpacked(self._counts & _COUNTERS)

    def rebase(self) -> None:
        """Keeps the totals so far, when the switch's counters are about to restart from zero."""
        self._counts = self._total() << _BASE_BITS

    def _total(self) -> int:
        counts = self._counts
        return counts if 0 <= counts <= _COUNTERS else (counts & _COUNTERS) + (counts >> _BASE_BITS)

    @property
    def is_answered(self) -> bool:
        return self._total() > _ONE_WAY

    def count(self, reply: int, packets: int, octets: int, now: float) -> None:
        """Records one direction's counters, as read from the switch."""
        shift = 128 * reply
        gain = (packets << 64 | octets) - (self._counts >> shift & _ONE_WAY)
        # Reads can overtake each other, and an older one must not look like activity.
        if gain > 0:
            self._counts += gain << shift
            self.last_active = now

    def count_slow(self, reply: bool, octets: int) -> None:
        """Records a packet that the controller has forwarded, which the switch does not count."""
        self._counts += (1 << 64 | octets) << 128 * reply + _BASE_BITS

    def add_traffic(self, traffic: Traffic, times: int = 1) -> None:
        """Adds to its totals what another switch has carried. -1 `times` gives that away."""
        packets, octets, reply_packets, reply_octets = traffic
        counts = (reply_packets << 64 | reply_octets) << 128 | packets << 64 | octets
        self._counts += times * counts << _BASE_BITS

    def has_earned_express(self) -> bool:
        after = self.rule.express_after
        return after is not None and self.traffic.bytes + self.traffic.reply_bytes >= after
