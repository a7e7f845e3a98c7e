"""The keys that rules and NAT rules share: from, to, source, destination, service, source_port."""

from fanwall.policy import values
from fanwall.policy.document import Node
from fanwall.policy.groups import Groups
from fanwall.policy.load_network import MAX_ZONES, Network
from fanwall.policy.model import (
    ANY_ADDRESS,
    ANY_PORT,
    ANY_SERVICE,
    IPV6_START,
    TCP_AND_UDP,
    AddressSet,
    Selector,
)
from fanwall.policy.ranges import Ranges, contains, intersect
from fanwall.policy.reader import Fields, Reader


def _address(text: str) -> Ranges:
    version, (first, last) = values.address_range(text)
    start = IPV6_START if version == 6 else 0
    return ((start + first, start + last),)


_EVERY_ADDRESS = ANY_ADDRESS.line()


class Selectors:
    def __init__(self, reader: Reader, top: Fields, network: Network) -> None:
        self._network = network
        self._addresses = Groups(
            reader,
            "address",
            literal=_address,
            everything=_EVERY_ADDRESS,
            definitions=reader.named(top.node("addresses"), "addresses"),
            section="addresses",
        )
        self.services = Groups(
            reader,
            "service",
            literal=values.service,
            everything=ANY_SERVICE,
            definitions=reader.named(top.node("services"), "services"),
            section="services",
        )
        self._ports = Groups(
            reader, "port", literal=lambda text: (values.port_range(text),), everything=ANY_PORT
        )
        self._any_zone: Ranges = ((0, MAX_ZONES),)  # 0 is the firewall itself
        self._zones = Groups(reader, "zone", literal=self._zone, everything=self._any_zone)
        # Keyed by id(), since hashing a large group for every rule that names it would be slow.
        self._address_sets: dict[int, AddressSet] = {id(_EVERY_ADDRESS): ANY_ADDRESS}
        self._zone_sets: dict[Ranges, frozenset[str]] = {}

    def read(self, fields: Fields) -> Selector | None:
        source = self.addresses(fields.node("source"), "source")
        destination = self.addresses(fields.node("destination"), "destination")
        services = self.services.read(fields.node("service"), "service")
        source_ports = self._ports.read(fields.node("source_port"), "source_port")
        from_zones = self._zone_names(fields.node("from"), "from")
        to_zones = self._zone_names(fields.node("to"), "to")
        if source is None or destination is None or services is None or source_ports is None:
            return None
        if source_ports != ANY_PORT:
            services = intersect(services, TCP_AND_UDP)
            if not services:
                fields.report("source_port", "source_port needs a TCP or UDP service")
        if not (source.v4 and destination.v4) and not (source.v6 and destination.v6):
            fields.report("", "source and destination share no IP version, so nothing matches")
        return Selector(from_zones, to_zones, source, destination, services, source_ports)

    def addresses(self, node: Node | None, what: str) -> AddressSet | None:
        ranges = self._addresses.read(node, what)
        if ranges is None:
            return None
        if id(ranges) not in self._address_sets:
            self._address_sets[id(ranges)] = AddressSet.from_line(ranges)
        return self._address_sets[id(ranges)]

    def _zone(self, name: str) -> Ranges:
        zone = self._network.zone(name)
        return ((zone.id, zone.id),)

    def _zone_names(self, node: Node | None, what: str) -> frozenset[str] | None:
        ids = self._zones.read(node, what)
        if ids is None or ids == self._any_zone:
            return None
        if ids not in self._zone_sets:
            zones = self._network.zones.values()
            self._zone_sets[ids] = frozenset(zone.name for zone in zones if contains(ids, zone.id))
        return self._zone_sets[ids]
