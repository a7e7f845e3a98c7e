"""The sections that describe the cabling: interfaces, zones, routes and servers."""

from collections.abc import Callable, Mapping
from hashlib import sha256
from ipaddress import IPv4Interface, IPv6Interface
from typing import TypeVar

from fanwall.flows import ADDRESS_BITS, ip
from fanwall.policy import schema, values
from fanwall.policy.document import Node
from fanwall.policy.ids import IdPool
from fanwall.policy.load_ports import Panel
from fanwall.policy.model import (
    MAX_SERVERS,
    UNROUTABLE,
    Ids,
    Interface,
    Limits,
    Route,
    RoutingTable,
    Server,
    Zone,
)
from fanwall.policy.problems import Invalid, quote, unknown
from fanwall.policy.reader import Fields, Reader

T = TypeVar("T")

MAX_INTERFACES = 255
MAX_ZONES = 63
MAX_ROUTES = 65_536
DEFAULT_MTU = 1500
SMALLEST_IPV6_MTU = 1280

_mtu = values.between(576, 9216, "an MTU")
_count = values.between(1, 10**9)


def one_named(kind: str, known: Mapping[str, T], advice: str) -> Callable[[str], T]:
    def find(name: str) -> T:
        if name not in known:
            raise unknown(kind, name, known, advice)
        return known[name]

    return find


class Network:
    def __init__(self, reader: Reader, top: Fields, ids: Ids) -> None:
        self._reader = reader
        self._zone_ids = IdPool("zones", MAX_ZONES, ids.get("zones"))
        self._interface_ids = IdPool("interfaces", MAX_INTERFACES, ids.get("interfaces"))
        self._server_ids = IdPool("servers", MAX_SERVERS, ids.get("servers"))
        self.zones: dict[str, Zone] = {}
        self.interfaces: dict[str, Interface] = {}
        self._routes: dict[tuple[int, int, int], Route] = {}
        self._zone_settings = reader.named(top.node("zones"), "zones")
        self._port_users: dict[int, list[Interface]] = {}

        problems_before = len(reader.problems)
        self.panel = Panel(reader, top.node("ports"))
        self._read_interfaces(top)
        # If an interface had errors, later checks are skipped, as they would only repeat them.
        self.complete = len(reader.problems) == problems_before and bool(self.interfaces)
        self._connected = sorted(self._routes.values(), key=lambda route: -route.length)
        for name, node in self._zone_settings.items():
            reader.attempt(node.line, self.zone, name)
        for node in reader.items(top.node("routes"), "routes", MAX_ROUTES):
            self._read_route(reader.fields(node, "a route", schema.ROUTE))
        self.routing_table = RoutingTable(self.routes, self.interfaces.values())

    @property
    def routes(self) -> tuple[Route, ...]:
        return tuple(self._routes.values())

    def zone(self, name: str) -> Zone:
        return one_named("zone", self.zones, "give it to an interface")(name)

    def read_servers(self, node: Node | None) -> tuple[Server, ...]:
        servers: list[Server] = []
        users = {port: sharing[0].name for port, sharing in self._port_users.items()}
        for name, entry in self._reader.named(node, "servers", MAX_SERVERS).items():
            self._reader.attempt(entry.line, values.identifier, name)
            fields = self._reader.fields(entry, f"server {quote(name)}", schema.SERVER)
            if name in self.interfaces:
                fields.report("", f"{quote(name)} also names an interface; rename the server")
            port = fields.get("port", self.panel.number)
            number = self._reader.attempt(entry.line, self._server_ids.take, name)
            if port is None or number is None:
                continue
            if users.setdefault(port, name) != name:
                fields.report("port", f"port {port} is taken by {quote(users[port])}; use another")
            servers.append(Server(name, number, port, entry.line))
        return tuple(servers)

    def _read_interfaces(self, top: Fields) -> None:
        node = top.node("interfaces")
        if node and not node.value:
            top.report("interfaces", "interfaces is empty; add one like lan: {port: 1, zone: ...}")
        sections = {
            name: self._reader.fields(entry, f"interface {quote(name)}", schema.INTERFACE)
            for name, entry in self._reader.named(node, "interfaces", MAX_INTERFACES).items()
        }
        wires = _read_wires(sections)
        mtu = top.get("mtu", _mtu, DEFAULT_MTU)
        for name, fields in sections.items():
            self._reader.attempt(fields.line, values.identifier, name)
            zone = fields.get("zone", self._declare_zone)
            port = fields.get("port", self.panel.number)
            addresses = tuple(fields.each("addresses", _own_address))
            number = self._reader.attempt(fields.line, self._interface_ids.take, name)
            if zone is None or port is None or number is None:
                continue
            interface = Interface(
                name=name,
                id=number,
                port=port,
                zone=zone,
                addresses=addresses,
                mac=fields.get("mac", values.mac, _derived_mac(name, *addresses[:1])),
                vlan=fields.get("vlan", values.between(1, 4094, "a VLAN id")),
                mtu=fields.get("mtu", _mtu, mtu),
                wire_to=wires.get(name),
                line=fields.line,
            )
            self._check_zone(interface, fields)
            self.interfaces[name] = interface
            _check_interface(interface, fields)
            self._claim_port(interface, fields)
            self._connect(interface, fields)

    def _declare_zone(self, name: str) -> Zone:
        if values.identifier(name) in self.zones:
            return self.zones[name]
        number = self._zone_ids.take(name)
        fields = self._reader.fields(
            self._zone_settings.get(name), f"zone {quote(name)}", schema.ZONE
        )
        limits = Limits(
            new_sessions=fields.get("new_sessions", values.rate),
            sessions=fields.get("sessions", _count),
            new_sessions_per_source=fields.get("new_sessions_per_source", values.rate),
            sessions_per_source=fields.get("sessions_per_source", _count),
        )
        check_source = fields.get("check_source", values.switch, True)
        self.zones[name] = Zone(name, number, limits, check_source)
        return self.zones[name]

    def _check_zone(self, interface: Interface, fields: Fields) -> None:
        """Keeps wires out of routed zones: a zone shares sessions, and a wire's skip the NAT."""
        for other in self.interfaces.values():
            if other.zone == interface.zone and bool(other.wire_to) != bool(interface.wire_to):
                fields.report(
                    "zone",
                    f"zone {quote(interface.zone.name)} has both a wire and a routed interface"
                    f" ({other.name}); give the wire zones of its own",
                )
                return

    def _claim_port(self, interface: Interface, fields: Fields) -> None:
        sharing = self._port_users.setdefault(interface.port, [])
        for other in sharing:
            taken = f"port {interface.port} is taken by {quote(other.name)}"
            if interface.wire_to or other.wire_to:
                fields.report("port", f"{taken}; each end of a wire needs a port to itself")
            elif interface.vlan == other.vlan:
                fields.report("port", f"{taken}; use another, or give each its own vlan")
        sharing.append(interface)

    def _connect(self, interface: Interface, fields: Fields) -> None:
        for own in interface.addresses:
            if own.version == 6 and own.is_link_local:
                continue
            key = own.version, int(own.network.network_address), own.network.prefixlen
            other = self._routes.setdefault(key, Route(*key, interface, None)).interface
            if other is not interface:
                fields.report(
                    "addresses", f"{own.network} is already on {quote(other.name)}; use another"
                )

    def _read_route(self, fields: Fields) -> None:
        to = fields.get("to", _route_target)
        via = fields.get("via", values.address)
        if "via" not in fields and "interface" not in fields:
            fields.report("", 'a route needs "via", the address of the next router')
        if not self.complete:
            return
        interface = fields.get("interface", one_named("interface", self.interfaces, "declare it"))
        if to is None or (via is None and ("via" in fields or interface is None)):
            return
        try:
            self._add_route(to, via, interface)
        except Invalid as error:
            fields.report("", str(error))

    def _add_route(
        self, to: tuple[int, int, int], via: tuple[int, int] | None, interface: Interface | None
    ) -> None:
        version, network, length = to
        target = f"{ip(version, network)}/{length}"
        if to in self._routes:
            other = self._routes[to].interface.name
            raise Invalid(f"{target} is already reached by {quote(other)}; keep only one route")
        if via is not None:
            if via[0] != version:
                raise Invalid(f"the route to {target} needs an IPv{version} router")
            interface = self._interface_towards(*via, interface)
        if interface is None or interface.address_for(version, network) is None:
            raise Invalid(f"the route to {target} needs an interface with an IPv{version} address")
        self._routes[to] = Route(*to, interface, via[1] if via else None)

    def _interface_towards(self, version: int, gateway: int, named: Interface | None) -> Interface:
        router = ip(version, gateway)
        if version == 6 and router.is_link_local:
            if named is None:
                raise Invalid(f'{router} is link-local; add "interface" to say where it is')
            return named
        for route in self._connected:
            first, last = route.range
            if route.version != version or not first <= gateway <= last:
                continue
            if any(own.ip == router for own in route.interface.addresses):
                raise Invalid(f"{router} is the firewall's own address; name the next router")
            if named is None or named is route.interface:
                return route.interface
        where = f"the network of {quote(named.name)}" if named else "any interface's network"
        raise Invalid(f"{router} is not on {where}; name a router that is")


def _read_wires(sections: Mapping[str, Fields]) -> dict[str, str]:
    """The far end of each interface that is on a wire."""
    ends: dict[str, str] = {}
    names = {name: name for name in sections}
    for name, fields in sections.items():
        far = fields.get("wire_to", one_named("interface", names, "declare it"))
        if far is None:
            continue
        if far == name:
            fields.report("wire_to", f"{quote(name)} is wired to itself; name the other end")
        elif ends.setdefault(name, far) != far or ends.setdefault(far, name) != name:
            fields.report("wire_to", "a wire has two ends, and one of these is on another wire")
    return ends


def _check_interface(interface: Interface, fields: Fields) -> None:
    name = quote(interface.name)
    if interface.wire_to:
        if "addresses" in fields:
            fields.report("addresses", f"{name} is on a wire, which has no addresses; remove them")
        if "vlan" in fields:
            fields.report("vlan", f"{name} is on a wire, which carries every VLAN; remove vlan")
    elif "addresses" not in fields and "wire_to" not in fields:
        fields.report("", f'interface {name} needs "addresses" to route, or "wire_to"')
    if interface.mtu < SMALLEST_IPV6_MTU and any(own.version == 6 for own in interface.addresses):
        fields.report("mtu", f"{name} has IPv6, which needs an MTU of {SMALLEST_IPV6_MTU} or more")


def _own_address(text: str) -> IPv4Interface | IPv6Interface:
    version, address, length = values.address_and_length(text)
    if "/" not in text:
        example = f"{text}/{24 if version == 4 else 64}"
        raise Invalid(f"{text} needs its network's prefix length, such as {example}")
    own = IPv4Interface((address, length)) if version == 4 else IPv6Interface((address, length))
    edges = [own.network.network_address]
    if version == 4:
        edges.append(own.network.broadcast_address)
    is_edge = length < ADDRESS_BITS[version] - 1 and own.ip in edges
    is_link_local = version == 6 and own.is_link_local
    if is_edge or (_is_unroutable(version, address, ADDRESS_BITS[version]) and not is_link_local):
        raise Invalid(f"{own} is not a host's address; give the firewall's own, like 10.0.1.1/24")
    return own


def _route_target(text: str) -> tuple[int, int, int]:
    if text.lower() in ("default", "any"):
        raise Invalid('write the default route as 0.0.0.0/0, or "::/0" for IPv6')
    target = values.network(text)
    if _is_unroutable(*target):
        raise Invalid(f"{text} is never routed; remove this route")
    return target


def _is_unroutable(version: int, address: int, length: int) -> bool:
    return any(ip(version, address) in hole and length >= hole.prefixlen for hole in UNROUTABLE)


def _derived_mac(*identity: object) -> int:
    """A locally administered MAC. Hashing the IP address too keeps two firewalls' distinct."""
    digest = sha256(" ".join(map(str, identity)).encode()).digest()
    return int.from_bytes(b"\x02" + digest[:5])
