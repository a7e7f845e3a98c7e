"""The sections that describe the cabling: interfaces, zones and servers."""

from collections.abc import Mapping
from dataclasses import replace
from hashlib import sha256
from ipaddress import IPv4Interface, IPv6Interface

from fanwall.flows import ADDRESS_BITS
from fanwall.policy import schema, values
from fanwall.policy.document import Node
from fanwall.policy.ids import IdPool
from fanwall.policy.load_dhcp import or_dhcp, read_dhcp
from fanwall.policy.load_ports import Panel
from fanwall.policy.load_routes import Routes, is_unroutable
from fanwall.policy.model import (
    MAX_SERVERS,
    Ids,
    Interface,
    Limits,
    Server,
    Zone,
)
from fanwall.policy.problems import Invalid, one_named, quote
from fanwall.policy.reader import Fields, Reader
from fanwall.system import machine_identity

MAX_INTERFACES = 255
MAX_ZONES = 63
DEFAULT_MTU = 1500
SMALLEST_IPV6_MTU = 1280

_mtu = values.between(576, 9216, "an MTU")
_count = values.between(1, 10**9)


class Network:
    def __init__(self, reader: Reader, top: Fields, ids: Ids) -> None:
        self._reader = reader
        self._zone_ids = IdPool("zones", MAX_ZONES, ids.get("zones"))
        self._interface_ids = IdPool("interfaces", MAX_INTERFACES, ids.get("interfaces"))
        self._server_ids = IdPool("servers", MAX_SERVERS, ids.get("servers"))
        self.zones: dict[str, Zone] = {}
        self.interfaces: dict[str, Interface] = {}
        self.routes = Routes(reader, self.interfaces)
        self._zone_settings = reader.named(top.node("zones"), "zones")
        self._port_users: dict[int, list[Interface]] = {}

        problems_before = len(reader.problems)
        self.panel = Panel(reader, top.node("ports"))
        self._read_interfaces(top)
        # If an interface had errors, later checks are skipped, as they would only repeat them.
        self.complete = len(reader.problems) == problems_before and bool(self.interfaces)
        for name, node in self._zone_settings.items():
            reader.attempt(node.line, self.zone, name)
        self.routes.read(top.node("routes"), has_interfaces=self.complete)
        self.routing_table = self.routes.table()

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
            addresses = tuple(filter(None, fields.each("addresses", or_dhcp(_own_address))))
            number = self._reader.attempt(fields.line, self._interface_ids.take, name)
            if zone is None or port is None or number is None:
                continue
            interface = Interface(
                name=name,
                id=number,
                port=port,
                zone=zone,
                addresses=addresses,
                mac=fields.get("mac", values.mac, derived_mac(name, *addresses[:1])),
                vlan=fields.get("vlan", values.between(1, 4094, "a VLAN id")),
                mtu=fields.get("mtu", _mtu, mtu),
                wire_to=wires.get(name),
                line=fields.line,
            )
            interface = read_dhcp(self._reader, interface, fields)
            if interface.is_dhcp_client and "mac" not in fields:
                interface = replace(interface, mac=derived_mac(name, machine_identity()))
            self._check_zone(interface, fields)
            self.interfaces[name] = interface
            _check_interface(interface, fields)
            self._claim_port(interface, fields)
            self.routes.connect(interface, fields)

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
    if is_edge or (is_unroutable(version, address, ADDRESS_BITS[version]) and not is_link_local):
        raise Invalid(f"{own} is not a host's address; give the firewall's own, like 10.0.1.1/24")
    return own


def derived_mac(*identity: object) -> int:
    """A locally administered MAC. Hashing the IP address too keeps two firewalls' distinct."""
    digest = sha256(" ".join(map(str, identity)).encode()).digest()
    return int.from_bytes(b"\x02" + digest[:5])
