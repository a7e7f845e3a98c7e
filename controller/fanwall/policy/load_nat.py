"""The nat section."""

from fanwall.policy import schema, values
from fanwall.policy.document import Node
from fanwall.policy.load_network import Network
from fanwall.policy.load_selector import Selectors
from fanwall.policy.model import (
    ANY_SERVICE,
    TCP_AND_UDP,
    AddressSet,
    Forward,
    Route,
    Selector,
    SourceNat,
    SourceNatKind,
    address_set,
    ip,
)
from fanwall.policy.problems import Invalid
from fanwall.policy.ranges import Range, size, subtract
from fanwall.policy.reader import Fields, Reader

MAX_NAT_RULES = 4096
MAX_POOL = 65_536
MAX_FORWARDED_ADDRESSES = 16  # of one port forward

# Each kind of NAT rule, and the other keys that it takes.
_KINDS = {
    "masquerade": {*schema.SELECTOR, "ports"},
    "pool": {*schema.SELECTOR, "ports"},
    "one_to_one": {"to"},
    "forward_to": {"from", "destination", "service"},
}


class Nat:
    def __init__(
        self, reader: Reader, section: Node | None, selectors: Selectors, network: Network
    ) -> None:
        self._reader = reader
        self._selectors = selectors
        self._network = network
        self.forwards: list[Forward] = []
        self._mappings: list[SourceNat] = []
        self._shared: list[SourceNat] = []
        for node in reader.items(section, "nat", MAX_NAT_RULES):
            fields = reader.fields(node, "a NAT rule", schema.NAT)
            try:
                self._read(fields)
            except Invalid as error:
                reader.report(node.line, str(error))

    @property
    def source_nats(self) -> list[SourceNat]:
        """A mapping holds both ways wherever it stands, so it goes before any masquerade."""
        return self._mappings + self._shared

    def _read(self, fields: Fields) -> None:
        kinds = [kind for kind in _KINDS if kind in fields]
        if len(kinds) != 1:
            raise Invalid(f"a NAT rule needs exactly one of {', '.join(_KINDS)}")
        kind = kinds[0]
        for key in fields:
            if key in schema.NAT["properties"] and key not in {kind, "description", *_KINDS[kind]}:
                fields.report(key, f"{kind} takes no {key}; narrow the traffic down under rules")
        selector = self._selectors.read(fields)
        if selector is None:
            return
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
        if translates and not (selector.source.v4 and selector.destination.v4):
            raise Invalid("masquerade translates only IPv4; use a pool for IPv6")
        kind = SourceNatKind.MASQUERADE if translates else SourceNatKind.EXEMPT
        ports = fields.get("ports", _nat_ports)
        self._shared.append(SourceNat(selector, kind, AddressSet(), ports, fields.line))

    def _read_pool(self, fields: Fields, selector: Selector) -> None:
        pool = self._selectors.addresses(fields.node("pool"), "pool")
        ports = fields.get("ports", _nat_ports)
        if pool is None:
            return
        if size(pool.v4) + size(pool.v6) > MAX_POOL:
            raise Invalid(f"a pool holds at most {MAX_POOL:,} addresses; use a smaller range")
        if not any(pool.of(v) and selector.source.of(v) for v in (4, 6)):
            raise Invalid("pool and source share no IP version, so nothing is translated")
        self._shared.append(SourceNat(selector, SourceNatKind.POOL, pool, ports, fields.line))

    def _read_mapping(self, fields: Fields, selector: Selector) -> None:
        halves = self._reader.fields(fields.node("one_to_one"), "one_to_one", schema.ONE_TO_ONE)
        inside_half, outside_half = self._half(halves, "inside"), self._half(halves, "outside")
        if inside_half is None or outside_half is None or not self._network.complete:
            return
        (version, inside), (outside_version, outside) = inside_half, outside_half
        if version != outside_version or size((inside,)) != size((outside,)):
            raise Invalid("inside and outside must be equally large and of one IP version")
        self._check_target(version, inside)
        to_zones = selector.to_zones
        if to_zones is None:
            route = self._route(version, outside[0])
            if route is None:
                raise Invalid('add "to", the zones that know these hosts by the outside addresses')
            to_zones = frozenset((route.interface.zone.name,))
        outbound = Selector(to_zones=to_zones, source=address_set(version, (inside,)))
        addresses = address_set(version, (outside,))
        self._mappings.append(
            SourceNat(outbound, SourceNatKind.ONE_TO_ONE, addresses, None, fields.line)
        )
        self.forwards.append(
            Forward(None, version, outside, ANY_SERVICE, inside[0], None, fields.line)
        )

    def _half(self, halves: Fields, key: str) -> tuple[int, Range] | None:
        addresses = self._selectors.addresses(halves.node(key), key) if key in halves else None
        if addresses is None:
            return None
        if len(addresses.v4) + len(addresses.v6) != 1:
            raise Invalid(f"{key} must be one address, network or range")
        return (4, addresses.v4[0]) if addresses.v4 else (6, addresses.v6[0])

    def _read_forward(self, fields: Fields, selector: Selector) -> None:
        target = fields.get("forward_to", values.endpoint)
        if "destination" not in fields:
            raise Invalid('forward_to needs "destination", the address that clients connect to')
        if target is None or not self._network.complete:
            return
        version, inside, port = target
        outside = selector.destination.of(version)
        if selector.destination != address_set(version, outside):
            raise Invalid("destination and forward_to must be of one IP version")
        if size(outside) > MAX_FORWARDED_ADDRESSES:
            raise Invalid(
                f"a forward takes at most {MAX_FORWARDED_ADDRESSES} destinations; "
                "use one_to_one for a network"
            )
        if port == 0:
            raise Invalid("cannot forward to port 0; leave the port out to keep the client's")
        if port is not None and subtract(selector.services, TCP_AND_UDP):
            raise Invalid("forwarding to a port needs a TCP or UDP service, such as tcp/80")
        self._check_target(version, (inside, inside))
        self.forwards += [
            Forward(
                from_zones=selector.from_zones,
                version=version,
                outside=(address, address),
                services=selector.services,
                inside=inside,
                port=port,
                line=fields.line,
            )
            for first, last in outside
            for address in range(first, last + 1)
        ]

    def _check_target(self, version: int, inside: Range) -> None:
        if self._route(version, inside[0]) is None:
            raise Invalid(f"no route leads to {ip(version, inside[0])}; add one under routes")

    def _route(self, version: int, address: int) -> Route | None:
        return self._network.routing_table.find(version, address)


def _nat_ports(text: str) -> Range:
    ports = values.port_range(text)
    if ports[0] == 0:
        raise Invalid("port 0 cannot be used; start the range at 1 or above")
    return ports
