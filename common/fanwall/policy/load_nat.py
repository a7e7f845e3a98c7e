"""The nat section."""

from dataclasses import replace

from fanwall.flows import ip
from fanwall.policy import schema, values
from fanwall.policy.document import Node
from fanwall.policy.load_network import Network
from fanwall.policy.load_selector import Selectors
from fanwall.policy.model import (
    ANY_SERVICE,
    TCP_AND_UDP,
    AddressSet,
    Forward,
    Selector,
    SourceNat,
    SourceNatKind,
)
from fanwall.policy.problems import Invalid, one_named
from fanwall.policy.ranges import Range, Ranges, intersect, merge, size, subtract
from fanwall.policy.reader import Fields, Reader

MAX_NAT_RULES = 4096
MAX_POOL = 65_536
MAX_FORWARDED_ADDRESSES = 16  # outside addresses in one port forward

_ONLY_IPV4 = "NAT translates only IPv4; route IPv6 as it is, and permit it under rules"

# Each kind of NAT rule, and the other keys that it takes.
_KINDS = {
    "masquerade": {*schema.SELECTOR, "ports"},
    "pool": {*schema.SELECTOR, "ports"},
    "one_to_one": {"to"},
    "forward_to": {"from", "destination", "interface", "service"},
}


class Nat:
    def __init__(
        self, reader: Reader, section: Node | None, selectors: Selectors, network: Network
    ) -> None:
        self._reader = reader
        self._selectors = selectors
        self._network = network
        self.forwards: list[Forward] = []
        self.dhcp_forwards: list[tuple[str, Forward]] = []
        self._mappings: list[SourceNat] = []
        self._shared: list[SourceNat] = []
        for node in reader.items(section, "nat", MAX_NAT_RULES):
            fields = reader.fields(node, "a NAT rule", schema.NAT)
            lists = self.forwards, self.dhcp_forwards, self._mappings, self._shared
            if fields.get("disabled", values.switch, False):
                # Read it into empty lists, so that it is checked but clashes with no other rule.
                self.forwards, self.dhcp_forwards, self._mappings, self._shared = [], [], [], []
            try:
                self._read(fields)
            except Invalid as error:
                reader.report(node.line, str(error))
            self.forwards, self.dhcp_forwards, self._mappings, self._shared = lists

    @property
    def source_nats(self) -> list[SourceNat]:
        """One-to-one mappings come first, so that a masquerade cannot take their outbound half."""
        return self._mappings + self._shared

    def _read(self, fields: Fields) -> None:
        kinds = [kind for kind in _KINDS if kind in fields]
        if len(kinds) != 1:
            raise Invalid(f"a NAT rule needs exactly one of {', '.join(_KINDS)}")
        kind = kinds[0]
        taken = {kind, "description", "disabled", *_KINDS[kind]}
        for key in fields:
            if key in schema.NAT["properties"] and key not in taken:
                fields.report(key, f"{kind} takes no {key}; narrow the traffic down under rules")
        selector = self._selectors.read(fields, is_nat=True)
        if selector is None:
            return
        if not (selector.source.v4 and selector.destination.v4):
            raise Invalid(_ONLY_IPV4)
        if kind == "forward_to":
            self._read_forward(fields, selector)
        elif kind == "one_to_one":
            self._read_mapping(fields, selector)
        elif kind == "pool":
            self._read_pool(fields, selector)
        else:
            self._read_masquerade(fields, selector)

    def _read_masquerade(self, fields: Fields, selector: Selector) -> None:
        translates = fields.get("masquerade", values.switch, True)
        kind = SourceNatKind.MASQUERADE if translates else SourceNatKind.EXEMPT
        ports = fields.get("ports", _nat_ports)
        self._shared.append(SourceNat(selector, kind, AddressSet(), ports, fields.line))

    def _read_pool(self, fields: Fields, selector: Selector) -> None:
        pool = self._addresses(fields, "pool")
        ports = fields.get("ports", _nat_ports)
        if pool is None:
            return
        if size(pool) > MAX_POOL:
            raise Invalid(f"a pool holds at most {MAX_POOL:,} addresses; use a smaller range")
        self._shared.append(
            SourceNat(selector, SourceNatKind.POOL, AddressSet(pool), ports, fields.line)
        )

    def _read_mapping(self, fields: Fields, selector: Selector) -> None:
        halves = self._reader.fields(fields.node("one_to_one"), "one_to_one", schema.ONE_TO_ONE)
        inside, outside = self._addresses(halves, "inside"), self._addresses(halves, "outside")
        if inside is None or outside is None or not self._network.complete:
            return
        if len(inside) != 1 or len(outside) != 1 or size(inside) != size(outside):
            raise Invalid(
                "inside and outside must be one address, network or range each, of equal size"
            )
        for other in self._mappings:
            if intersect(other.addresses.v4, outside):
                raise Invalid(f"line {other.line} maps these outside addresses too; use others")
        self._check_target(*inside[0])
        to_zones = selector.to_zones or frozenset((self._outer_zone(outside[0][0]),))
        outbound = Selector(to_zones=to_zones, source=AddressSet(inside))
        self._mappings.append(
            SourceNat(outbound, SourceNatKind.ONE_TO_ONE, AddressSet(outside), None, fields.line)
        )
        self.forwards.append(
            Forward(None, outside[0], ANY_SERVICE, inside[0][0], None, fields.line)
        )

    def _read_forward(self, fields: Fields, selector: Selector) -> None:
        target = fields.get("forward_to", values.endpoint)
        if "destination" in fields and "interface" in fields:
            raise Invalid('"interface" stands for its own address; remove it or "destination"')
        if "destination" not in fields and "interface" not in fields:
            raise Invalid(
                'forward_to needs "destination", the address that clients connect to,'
                ' or "interface" for that of an uplink'
            )
        if selector.destination_members:
            raise Invalid("a forward's destination takes no group of files or hosts; list it")
        if target is None or not self._network.complete:
            return
        version, inside, port = target
        destination, uplink = selector.destination, None
        if "interface" in fields:
            known = self._network.interfaces
            if not (uplink := fields.get("interface", one_named("interface", known, "declare it"))):
                return
            own = [int(each) for each in uplink.addresses if each.version == 4]
            if not own and not uplink.is_dhcp_client:
                raise Invalid(_ONLY_IPV4)
            destination = AddressSet(merge((each, each) for each in own))
        outside = destination.v4
        if size(outside) > MAX_FORWARDED_ADDRESSES:
            raise Invalid(
                f"a forward takes at most {MAX_FORWARDED_ADDRESSES} destinations; "
                "use one_to_one for a network"
            )
        if version == 6 or destination.v6:
            raise Invalid(_ONLY_IPV4)
        if port == 0:
            raise Invalid("cannot forward to port 0; leave the port out to keep the client's")
        if port is not None and subtract(selector.services, TCP_AND_UDP):
            raise Invalid("forwarding to a port needs a TCP or UDP service, such as tcp/80")
        self._check_target(inside, inside)
        forward = Forward(selector.from_zones, (0, 0), selector.services, inside, port, fields.line)
        if uplink and uplink.is_dhcp_client:
            self.dhcp_forwards.append((uplink.name, forward))
        self.forwards += [
            replace(forward, outside=(each, each))
            for first, last in outside
            for each in range(first, last + 1)
        ]

    def _addresses(self, fields: Fields, key: str) -> Ranges | None:
        addresses = self._selectors.addresses(fields.node(key), key) if key in fields else None
        if addresses is not None and addresses.v6:
            raise Invalid(_ONLY_IPV4)
        return None if addresses is None else addresses.v4

    def _check_target(self, first: int, last: int) -> None:
        unrouted = self._network.routing_table.reached(None, 4)
        if not subtract(((first, last),), unrouted):
            raise Invalid(
                f"no route leads to {ip(4, first)}; name a host behind the firewall, or add a route"
            )

    def _outer_zone(self, outside: int) -> str:
        for interface in self._network.interfaces.values():
            if any(ip(4, outside) in own.network for own in interface.addresses):
                return interface.zone.name
        route = self._network.routing_table.find(4, outside)
        if route is None:
            raise Invalid('add "to", the zones that know these hosts by the outside addresses')
        return route.interface.zone.name


def _nat_ports(text: str) -> Range:
    ports = values.port_range(text)
    if ports[0] == 0:
        raise Invalid("port 0 cannot be used; start the range at 1 or above")
    return ports
