"""The routes section, and the routes to the interfaces' own networks."""

from collections.abc import Mapping

from fanwall.flows import ADDRESS_BITS, ip
from fanwall.policy import schema, values
from fanwall.policy.address_sets import UNROUTABLE
from fanwall.policy.document import Node
from fanwall.policy.interfaces import Interface
from fanwall.policy.problems import Invalid, one_named, quote
from fanwall.policy.reader import Fields, Reader
from fanwall.policy.routes import Blackhole, Key, Origin, Route, Watched, prefix_text
from fanwall.policy.routing_table import RoutingTable

MAX_ROUTES = 65_536
MAX_ROUTES_TO_ONE = 32
MAX_PROBES = 64
MAX_METRIC = 65_535

_Address = tuple[int, int]  # IP version and value
_BY_DHCP: _Address = (4, -1)
_WAYS = ("via", "interface", "onlink", "probe")

_metric = values.between(0, MAX_METRIC, "a metric")


class Routes:
    def __init__(self, reader: Reader, interfaces: Mapping[str, Interface]) -> None:
        self._reader = reader
        self._interfaces = interfaces
        self._connected: list[Route] = []  # the longest prefix first
        self._by_prefix: dict[Key, list[Route | Blackhole]] = {}
        self._probes: set[Watched] = set()
        self.usable: list[Route] = []
        self.leased: list[Route] = []  # these wait for their interface's DHCP lease
        self.blackholes: list[Blackhole] = []

    def table(self) -> RoutingTable:
        return RoutingTable(self.usable, self._interfaces.values(), self.blackholes)

    def connect(self, interface: Interface, fields: Fields) -> None:
        for own in interface.addresses:
            if own.version == 6 and own.is_link_local:
                continue
            key = own.version, int(own.network.network_address), own.network.prefixlen
            route = Route(*key, interface, None, origin=Origin.CONNECTED, line=fields.line)
            (other,) = self._by_prefix.setdefault(key, [route])
            if other is route:
                self.usable.append(route)
            elif isinstance(other, Route) and other.interface is not interface:
                name = quote(other.interface.name)
                fields.report("addresses", f"{own.network} is already on {name}; use another")

    def read(self, section: Node | None, *, has_interfaces: bool) -> None:
        """Without sound interfaces, only the values are checked."""
        self._connected = sorted(self.usable, key=lambda route: -route.length)
        for node in self._reader.items(section, "routes", MAX_ROUTES):
            fields = self._reader.fields(node, "a route", schema.ROUTE)
            try:
                self._read_route(fields, has_interfaces)
            except Invalid as error:
                fields.report("", str(error))

    def _read_route(self, fields: Fields, has_interfaces: bool) -> None:
        problems = len(self._reader.problems)
        to = fields.get("to", _target)
        via = fields.get("via", _router)
        metric = fields.get("metric", _metric, 0)
        probe = fields.get("probe", values.address)
        onlink = fields.get("onlink", values.switch)
        blackhole = fields.get("blackhole", values.switch, False)
        disabled = fields.get("disabled", values.switch, False)
        named = None
        if has_interfaces:
            named = fields.get("interface", one_named("interface", self._interfaces, "declare it"))
        if len(self._reader.problems) > problems:
            return
        if blackhole and (extra := [key for key in _WAYS if key in fields]):
            raise Invalid(f"a blackhole leads nowhere; remove {quote(extra[0])}")
        if not blackhole and "via" not in fields and "interface" not in fields:
            raise Invalid('a route needs "via", the address of the next router')
        if to is None or not has_interfaces:
            return
        if blackhole:
            if not disabled:
                self._add(Blackhole(*to, metric, line=fields.line))
            return
        interface = self._way_out(to, via, named, onlink)
        gateway = via[1] if via and via != _BY_DHCP else None
        origin = Origin.DHCP if via == _BY_DHCP else Origin.STATIC
        target = self._check_probe(probe, to, via) if probe else None
        if not disabled:
            self._add(Route(*to, interface, gateway, metric, target, origin, fields.line))

    def _way_out(
        self, to: Key, via: _Address | None, named: Interface | None, onlink: bool | None
    ) -> Interface:
        version, target = to[0], prefix_text(to)
        if via is not None and via[0] != version:
            raise Invalid(f"the route to {target} needs an IPv{version} router")
        if onlink and via is None:
            raise Invalid('"onlink" describes a router; name it with "via"')
        if via == _BY_DHCP:
            return self._dhcp_client(named)
        interface = self._interface_towards(*via, named, onlink) if via else named
        if interface is None or not (
            interface.address_for(version, to[1]) or _needs_lease(interface, version)
        ):
            raise Invalid(f"the route to {target} needs an interface with an IPv{version} address")
        return interface

    def _dhcp_client(self, named: Interface | None) -> Interface:
        clients = [each for each in self._interfaces.values() if each.is_dhcp_client]
        if named and named.is_dhcp_client:
            return named
        if named or not clients:
            who = f"{quote(named.name)} does not take" if named else "no interface takes"
            raise Invalid(f"{who} its address by DHCP; give the router's address")
        if len(clients) > 1:
            raise Invalid('several interfaces take a lease; add "interface" to say whose router')
        return clients[0]

    def _interface_towards(
        self, version: int, gateway: int, named: Interface | None, onlink: bool | None
    ) -> Interface:
        router = ip(version, gateway)
        if version == 6 and router.is_link_local:
            if named is None:
                raise Invalid(f'{router} is link-local; add "interface" to say where it is')
            return named
        is_elsewhere = False
        for route in self._connected:
            first, last = route.range
            if route.version != version or not first <= gateway <= last:
                continue
            if any(own.ip == router for own in route.interface.addresses):
                raise Invalid(f"{router} is the firewall's own address; name the next router")
            if named is None or named is route.interface:
                return route.interface
            is_elsewhere = True
        if is_unroutable(version, gateway, ADDRESS_BITS[version]):
            raise Invalid(f"{router} is not a router's address; name the next router")
        if named is None and onlink:
            named = self._only_without_network(version, gateway)
        implied = onlink is None and not is_elsewhere and named and _has_no_network(named, version)
        if named and (onlink or implied):
            return named
        where = f"the network of {quote(named.name)}" if named else "any interface's network"
        keys = '"onlink: true"' if named else '"interface" and "onlink: true"'
        raise Invalid(
            f"{router} is not on {where}; name a router that is, or add {keys} if it is on the link"
        )

    def _only_without_network(self, version: int, gateway: int) -> Interface:
        found = [each for each in self._interfaces.values() if _has_no_network(each, version)]
        if len(found) != 1:
            raise Invalid(f'add "interface" to say on which link {ip(version, gateway)} is')
        return found[0]

    def _check_probe(self, probe: _Address, to: Key, via: _Address | None) -> int:
        version, target = probe
        address = ip(*probe)
        if via is None:
            raise Invalid('a probe tests a router; name it with "via"')
        if version != to[0]:
            raise Invalid(f"the route to {prefix_text(to)} needs an IPv{to[0]} probe")
        if is_unroutable(version, target, ADDRESS_BITS[version]) and probe != via:
            raise Invalid(f"{address} is never routed; probe the router, or a host beyond it")
        if any(own.ip == address for each in self._interfaces.values() for own in each.addresses):
            raise Invalid(f"{address} is the firewall's own address; probe a host further out")
        return target

    def _add(self, new: Route | Blackhole) -> None:
        others = self._by_prefix.setdefault(new.key, [])
        for other in others:
            if cause := _clash(new, other):
                raise Invalid(f"{prefix_text(new.key)} {cause}")
        if len(others) >= MAX_ROUTES_TO_ONE:
            raise Invalid(f"{prefix_text(new.key)} has over {len(others)} routes; use fewer")
        others.append(new)
        if isinstance(new, Blackhole):
            self.blackholes.append(new)
            return
        (self.leased if _needs_lease(new.interface, new.version) else self.usable).append(new)
        if new.probe:
            self._probes.add(new.watched)
            if len(self._probes) > MAX_PROBES:
                raise Invalid(f"more than {MAX_PROBES} different probes; let routes share them")


def _clash(new: Route | Blackhole, other: Route | Blackhole) -> str | None:
    if isinstance(other, Route):
        name = quote(other.interface.name)
        if other.origin == Origin.CONNECTED:
            return f"is already reached by {name}, whose network it is; remove this route"
        if isinstance(new, Route) and (new.hop, new.origin) == (other.hop, other.origin):
            return f"is already reached by {name} and the same next hop; keep only one route"
        if isinstance(new, Route) and new.interface.zone == other.interface.zone:
            return None
    if new.metric != other.metric:
        return None
    return (
        f"has a route with the same metric on line {other.line}, and only routes into one zone "
        "can share sessions; give one a higher metric"
    )


def _needs_lease(interface: Interface, version: int) -> bool:
    return interface.is_dhcp_client and version == 4


def _has_no_network(interface: Interface, version: int) -> bool:
    """Whether any router on this interface lies outside the networks that the policy gives it."""
    lengths = {own.network.prefixlen for own in interface.addresses if own.version == version}
    return lengths == {ADDRESS_BITS[version]} or _needs_lease(interface, version)


def _router(text: str) -> _Address:
    return _BY_DHCP if text.lower() == "dhcp" else values.address(text)


def _target(text: str) -> Key:
    if text.lower() in ("default", "any"):
        raise Invalid('write the default route as 0.0.0.0/0, or "::/0" for IPv6')
    target = values.network(text)
    if is_unroutable(*target):
        raise Invalid(f"{text} is never routed; remove this route")
    return target


_UNROUTABLE = {
    version: [
        (hole.prefixlen, bits - hole.prefixlen, int(hole.network_address) >> bits - hole.prefixlen)
        for hole in UNROUTABLE
        if hole.version == version
    ]
    for version, bits in ADDRESS_BITS.items()
}


def is_unroutable(version: int, address: int, length: int) -> bool:
    for shortest, host_bits, network in _UNROUTABLE[version]:
        if address >> host_bits == network and length >= shortest:
            return True
    return False
