"""A policy as frozen values. Names are resolved and groups flattened; only the loader sees YAML."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import datetime, tzinfo
from enum import StrEnum
from functools import cached_property
from itertools import count, islice
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.flows import ADDRESS_BITS, ICMP, ICMP6, TCP, UDP
from fanwall.headers import CONSTANTS
from fanwall.policy.address_sets import IPV6_START as IPV6_START
from fanwall.policy.address_sets import UNROUTABLE as UNROUTABLE
from fanwall.policy.address_sets import AddressSet as AddressSet
from fanwall.policy.ids import IdPool
from fanwall.policy.interfaces import SELF as SELF
from fanwall.policy.interfaces import DhcpRelay as DhcpRelay
from fanwall.policy.interfaces import DhcpServer as DhcpServer
from fanwall.policy.interfaces import Interface as Interface
from fanwall.policy.interfaces import Limits as Limits
from fanwall.policy.interfaces import Quota as Quota
from fanwall.policy.interfaces import Zone as Zone
from fanwall.policy.members import Contents, Members, Source
from fanwall.policy.pair import Pair
from fanwall.policy.profiles import Profile
from fanwall.policy.ranges import Range, Ranges, contains, merge
from fanwall.policy.routes import Blackhole
from fanwall.policy.routes import Route as Route
from fanwall.policy.routing_table import RoutingTable

MAX_SERVERS = CONSTANTS["MAX_SERVERS"]
MAX_PORT = 509  # 510 is a software switch's CPU port, and 511 is v1model's drop port
SHIM_ROOM = 64  # bytes that a server's link needs beyond the MTU of the traffic
MINUTES_A_DAY = 24 * 60
DEFAULT_RULE = "default"  # the name under which unmatched traffic is counted

Ids = Mapping[str, Mapping[str, int]]  # ids by name, under "zones", "interfaces" and so on

PORT_BITS, SERVICE_BITS = 16, 24
ANY_PORT: Ranges = ((0, 0xFFFF),)
ANY_SERVICE: Ranges = ((0, 0xFFFFFF),)


def service_key(protocol: int, destination_port: int) -> int:
    """A service as one number. A set of services is `Ranges` of these."""
    return protocol << 16 | destination_port


TCP_AND_UDP: Ranges = tuple((service_key(p, 0), service_key(p, 0xFFFF)) for p in (TCP, UDP))


def address_set(version: int, ranges: Ranges) -> AddressSet:
    return AddressSet(v4=ranges) if version == 4 else AddressSet(v6=ranges)


ANY_ADDRESS = AddressSet(((0, 2**32 - 1),), ((0, 2**128 - 1),))


class Action(StrEnum):
    ALLOW = "allow"
    INSPECT = "inspect"
    MONITOR = "monitor"
    DENY = "deny"
    REJECT = "reject"

    @cached_property
    def permits(self) -> bool:
        return self not in (Action.DENY, Action.REJECT)

    @cached_property
    def inspects(self) -> bool:
        """Whether the servers see the packets of such a session, or copies of them."""
        return self in (Action.INSPECT, Action.MONITOR)

    @cached_property
    def monitors(self) -> bool:
        return self is Action.MONITOR


class OnFailure(StrEnum):
    DROP = "drop"
    PASS = "pass"


@dataclass(frozen=True)
class Schedule:
    name: str
    minutes: Ranges  # minutes of the week, counted from Monday 00:00
    timezone: tzinfo | None  # None: the machine's own
    start: float | None = None  # Unix time
    end: float | None = None

    def active(self, now: float) -> bool:
        if self.start is not None and now < self.start:
            return False
        if self.end is not None and now >= self.end:
            return False
        local = datetime.fromtimestamp(now, self.timezone)
        minute = local.weekday() * MINUTES_A_DAY + local.hour * 60 + local.minute
        return contains(self.minutes, minute)


@dataclass(frozen=True)
class Selector:
    """The traffic that a rule or a NAT rule applies to."""

    from_zones: frozenset[str] | None = None  # None: any
    to_zones: frozenset[str] | None = None  # None: any, and the firewall itself
    source: AddressSet = ANY_ADDRESS
    destination: AddressSet = ANY_ADDRESS
    services: Ranges = ANY_SERVICE
    source_ports: Ranges = ANY_PORT  # if restricted, `services` has only TCP and UDP
    to_self: bool = False  # `to` names the firewall's own stack, which `to_zones` leaves out
    algs: Ranges = ()  # the services named as ftp or tftp, whose data connections are expected
    # For a list that names files or hosts. `source` or `destination` is then the most it can hold.
    source_members: Members | None = None
    destination_members: Members | None = None

    @property
    def varies(self) -> bool:
        return bool(self.source_members or self.destination_members)

    @property
    def members(self) -> list[Members]:
        return [each for each in (self.source_members, self.destination_members) if each]

    @property
    def sources(self) -> list[Source]:
        return [source for members in self.members for source in members.sources]

    def has_alg(self, protocol: int, port: int) -> bool:
        return contains(self.algs, service_key(protocol, port))


@dataclass(frozen=True)
class Rule:
    name: str
    id: int  # its place in the policy, from 1
    selector: Selector
    action: Action
    stateless: bool = False
    log: bool = False
    rate_limit: int | None = None  # bytes a second, shared by all its sessions and both directions
    schedule: Schedule | None = None
    express_after: int | None = None  # bytes
    via: tuple[str, ...] = ()  # the interfaces that its sessions leave by, in order of preference
    profile: Profile | None = None
    line: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Forward:
    """IPv4 destination NAT: a port forward, or the inbound half of a one-to-one mapping."""

    from_zones: frozenset[str] | None
    outside: Range
    services: Ranges
    inside: int  # where the first outside address goes; the others follow in order
    port: int | None  # None: unchanged
    line: int = field(default=0, compare=False)

    @property
    def selector(self) -> Selector:
        outside = AddressSet(v4=(self.outside,))
        return Selector(self.from_zones, destination=outside, services=self.services)

    def translate(self, address: int) -> int:
        return self.inside + address - self.outside[0]

    @property
    def translated(self) -> Selector:
        """The forward's traffic after translation, which is how the rules see it."""
        inside = AddressSet(v4=((self.inside, self.translate(self.outside[1])),))
        services = self.services
        if self.port is not None:
            keys = (service_key(key >> 16, self.port) for run in services for key in run)
            services = merge((key, key) for key in keys)
        return Selector(self.from_zones, destination=inside, services=services)


class SourceNatKind(StrEnum):
    MASQUERADE = "masquerade"
    POOL = "pool"
    ONE_TO_ONE = "one_to_one"
    HAIRPIN = "hairpin"
    EXEMPT = "exempt"  # masquerade: false


@dataclass(frozen=True)
class SourceNat:
    selector: Selector
    kind: SourceNatKind
    addresses: AddressSet  # the pool, or the outside half of a mapping; empty for masquerade
    ports: Range | None = None  # None: the allocator chooses
    line: int = field(default=0, compare=False)


# DNS, Kerberos, NTP, SNMP, CLDAP and RADIUS, where one datagram asks and one answers.
QUERY_PORTS = (53, 88, 123, 161, 389, 1812, 1813)


@dataclass(frozen=True)
class Timeouts:
    """Idle seconds after which a session ends."""

    tcp_opening: float = 20
    tcp_established: float = 7440  # RFC 5382 asks for at least 2 hours 4 minutes
    tcp_closing: float = 10
    udp: float = 120
    udp_answered: float = 5  # a query to one of the QUERY_PORTS, once it has its answer
    icmp: float = 60
    other: float = 600
    services: tuple[tuple[Ranges, float], ...] = ()  # idle times by service; first match wins

    @cached_property
    def queries(self) -> frozenset[tuple[int, int]]:
        """The protocols and ports that `udp_answered` applies to, less those in `services`."""
        stated = merge(run for services, _ in self.services for run in services)
        return frozenset(
            (UDP, port) for port in QUERY_PORTS if not contains(stated, service_key(UDP, port))
        )

    def idle(self, protocol: int, destination_port: int) -> float:
        """The idle timeout of an established session. Give the port after destination NAT."""
        for services, seconds in self.services:
            if contains(services, service_key(protocol, destination_port)):
                return seconds
        if protocol == TCP:
            return self.tcp_established
        if protocol == UDP:
            return self.udp
        return self.icmp if protocol in (ICMP, ICMP6) else self.other


@dataclass(frozen=True)
class Server:
    name: str
    id: int  # 1..MAX_SERVERS
    port: int
    line: int = field(default=0, compare=False)


class Fec(StrEnum):
    NONE = "none"
    FIRECODE = "fc"
    REED_SOLOMON = "rs"


@dataclass(frozen=True)
class PanelPort:
    connector: int
    channel: int
    device_port: int  # the number by which the P4 program knows it
    speed: int  # gigabits a second
    fec: Fec
    autoneg: bool | None  # None: the switch's default
    line: int = field(default=0, compare=False)

    @property
    def name(self) -> str:
        return f"{self.connector}/{self.channel}"


@dataclass(frozen=True)
class Policy:
    name: str = field(compare=False)  # the file's name, for messages
    interfaces: Mapping[str, Interface]
    zones: Mapping[str, Zone]
    routes: tuple[Route, ...]  # includes the interfaces' own networks
    rules: tuple[Rule, ...]
    forwards: tuple[Forward, ...]
    source_nats: tuple[SourceNat, ...]
    timeouts: Timeouts
    pickup: float  # seconds after start in which running connections are adopted
    block_lists: tuple[Path, ...]
    servers: tuple[Server, ...]
    on_failure: OnFailure
    signatures: tuple[Path, ...] = ()  # none: each server runs its own
    ports: tuple[PanelPort, ...] = ()
    home_networks: AddressSet | None = None  # None: the policy does not name them
    devices: Mapping[int, str] = field(default_factory=dict)  # the NIC of each port that names one
    blackholes: tuple[Blackhole, ...] = ()
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    pair: Pair | None = None
    added_addresses: frozenset[tuple[int, int]] = frozenset()  # by daemons; version, address
    groups: Mapping[str, Members] = field(default_factory=dict)  # those that name files or hosts
    contents: Contents = field(default_factory=dict)  # of those files and hosts; see filling.py
    in_switch: frozenset[Source] = frozenset()  # the ones that the switch holds
    # What waits for an interface's DHCP lease; see leases.py.
    dhcp_routes: tuple[Route, ...] = ()  # with no gateway if the lease is to name it
    dhcp_forwards: tuple[tuple[str, Forward], ...] = ()  # by interface, with no outside address

    @property
    def mtu(self) -> int:
        """The largest MTU of any interface."""
        return max(interface.mtu for interface in self.interfaces.values())

    @property
    def port_mtus(self) -> dict[int, int]:
        """The MTU of every switch port in use. A trunk takes the largest MTU of its VLANs."""
        interfaces = sorted(self.interfaces.values(), key=lambda interface: interface.mtu)
        return {interface.port: interface.mtu for interface in interfaces} | {
            server.port: self.mtu + SHIM_ROOM for server in self.servers
        }

    @property
    def ids(self) -> dict[str, dict[str, int]]:
        return {
            "zones": {name: zone.id for name, zone in self.zones.items()},
            "interfaces": {name: interface.id for name, interface in self.interfaces.items()},
            "servers": {server.name: server.id for server in self.servers},
            "profiles": {name: profile.id for name, profile in self.profiles.items()},
        }

    @cached_property
    def sources(self) -> Mapping[Source, None]:
        """The files and hosts that the rules and NAT depend on, as an ordered set."""
        users: tuple[Rule | SourceNat, ...] = (*self.rules, *self.source_nats)
        return dict.fromkeys(source for each in users for source in each.selector.sources)

    @cached_property
    def interfaces_by_id(self) -> Mapping[int, Interface]:
        return {interface.id: interface for interface in self.interfaces.values()}

    @cached_property
    def own_addresses(self) -> Mapping[int, frozenset[int]]:
        """The firewall's addresses, by IP version."""
        named = (own for interface in self.interfaces.values() for own in interface.addresses)
        every = {(own.version, int(own)) for own in named} | self.added_addresses
        return {
            version: frozenset(address for its, address in every if its == version)
            for version in ADDRESS_BITS
        }

    @cached_property
    def own_ranges(self) -> AddressSet:
        return AddressSet(*(merge((a, a) for a in own) for own in self.own_addresses.values()))

    @cached_property
    def nat_addresses(self) -> AddressSet:
        """The outside addresses of pools, mappings and forwards. We answer ARP for them."""
        translated = (run for nat in self.source_nats for run in nat.addresses.v4)
        return AddressSet(v4=merge([*translated, *(forward.outside for forward in self.forwards)]))

    def route(self, version: int, address: int) -> Route | None:
        """The route to an address. The firewall's own, multicast and the like have none."""
        return self.routing_table.find(version, address)

    @cached_property
    def routing_table(self) -> RoutingTable:
        interfaces = self.interfaces.values()
        return RoutingTable(self.routes, interfaces, self.blackholes, self.added_addresses)

    @property
    def configured(self) -> "Policy":
        """The policy as it was loaded, whose routing table never changes."""
        original: Policy = vars(self).get("_original", self)
        return original

    def with_own_table(self) -> "Policy":
        """An equal policy, whose routing table a controller may change."""
        live = copy(self)
        vars(live).pop("routing_table", None)
        vars(live)["_original"] = self.configured
        return live

    @cached_property
    def schedules(self) -> frozenset[Schedule]:
        return frozenset(rule.schedule for rule in self.rules if rule.schedule)

    def active_schedules(self, now: float) -> frozenset[Schedule]:
        """The schedules that apply at this time. The result changes only on a whole minute."""
        return frozenset(schedule for schedule in self.schedules if schedule.active(now))

    def with_servers(self, number: int) -> "Policy":
        """The same policy with its list of servers cut short, or extended on free ports."""
        if not 0 <= number <= MAX_SERVERS:
            raise FanwallError(f"cannot have {number} servers; use 0 to {MAX_SERVERS}")
        servers = list(self.servers[:number])
        ports = {each.port for each in self.interfaces.values()} | {s.port for s in servers}
        names = {*self.interfaces, *(server.name for server in servers)}
        ids = IdPool("servers", MAX_SERVERS, {server.name: server.id for server in servers})
        after = max((server.port for server in servers), default=10) + 1
        free_ports = (p for p in (*range(after, MAX_PORT + 1), *range(after)) if p not in ports)
        free_names = (name for n in count(len(servers) + 1) if (name := f"ids{n}") not in names)
        for name in islice(free_names, number - len(servers)):
            servers.append(Server(name, ids.take(name), next(free_ports)))
        return replace(self, servers=tuple(servers))
