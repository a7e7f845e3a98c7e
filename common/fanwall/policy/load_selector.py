"""The keys that rules and NAT rules share: from, to, source, destination, service, source_port."""

from pathlib import Path

from fanwall.policy import values
from fanwall.policy.document import Node
from fanwall.policy.groups import Groups
from fanwall.policy.load_network import MAX_ZONES, Network
from fanwall.policy.load_sources import split_sources
from fanwall.policy.members import Members, bounds
from fanwall.policy.model import (
    ANY_ADDRESS,
    ANY_PORT,
    ANY_SERVICE,
    IPV6_START,
    SELF,
    SERVICE_BITS,
    TCP_AND_UDP,
    AddressSet,
    Selector,
)
from fanwall.policy.problems import Invalid, unknown
from fanwall.policy.ranges import Ranges, contains, intersect
from fanwall.policy.reader import Fields, Reader
from fanwall.policy.service_names import SERVICE_NAMES, WITH_ALG

ALWAYS_SELF = "(self)"  # names the stack even where a zone is called self. No zone can be so named

_ANY_ZONE: Ranges = ((SELF.id, MAX_ZONES),)
# Outside _ANY_ZONE, so that neither "any" nor a negation opens the stack.
_NAMED_SELF = MAX_ZONES + 1
# Added to a service that was named with its ALG, likewise to stay outside "any".
_NAMED_ALG = 1 << SERVICE_BITS


def _address(text: str) -> Ranges:
    version, (first, last) = values.address_range(text)
    start = IPV6_START if version == 6 else 0
    return ((start + first, start + last),)


def _service(text: str) -> Ranges:
    services = values.service(text)
    if text.lower() not in WITH_ALG:
        return services
    return services + tuple((first + _NAMED_ALG, last + _NAMED_ALG) for first, last in services)


_EVERY_ADDRESS = ANY_ADDRESS.line()


class Selectors:
    def __init__(self, reader: Reader, top: Fields, network: Network, base_dir: Path) -> None:
        self._reader = reader
        self._network = network
        addresses = reader.named(top.node("addresses"), "addresses")
        self._addresses = Groups(
            reader,
            "address",
            literal=_address,
            everything=_EVERY_ADDRESS,
            definitions=addresses,
            sources=split_sources(reader, addresses, base_dir),
            section="addresses",
        )
        self._services = Groups(
            reader,
            "service",
            literal=_service,
            everything=ANY_SERVICE,
            definitions=reader.named(top.node("services"), "services"),
            section="services",
            built_in=SERVICE_NAMES,
        )
        self._ports = Groups(
            reader, "port", literal=lambda text: (values.port_range(text),), everything=ANY_PORT
        )
        self._from = Groups(reader, "zone", literal=self._from_zone, everything=_ANY_ZONE)
        self._to = Groups(reader, "zone", literal=self._to_zone, everything=_ANY_ZONE)
        self._nat_zones = Groups(reader, "zone", literal=self._nat_zone, everything=_ANY_ZONE)
        # Keyed by id(), since hashing a large group for every rule that names it would be slow.
        self._address_sets: dict[int, AddressSet] = {id(_EVERY_ADDRESS): ANY_ADDRESS}
        self._zone_sets: dict[Ranges, frozenset[str]] = {}

    @property
    def groups(self) -> dict[str, Members]:
        """The address groups that name files or hosts."""
        return self._addresses.varying

    def read(self, fields: Fields, *, is_nat: bool = False) -> Selector | None:
        source, source_members = self._varying(fields, "source")
        destination, destination_members = self._varying(fields, "destination")
        services, algs = self.services(fields.node("service"))
        source_ports = self._ports.read(fields.node("source_port"), "source_port")
        from_ids = (self._nat_zones if is_nat else self._from).read(fields.node("from"), "from")
        to_ids = (self._nat_zones if is_nat else self._to).read(fields.node("to"), "to")
        if source is None or destination is None or services is None or source_ports is None:
            return None
        if source_ports != ANY_PORT:
            services = intersect(services, TCP_AND_UDP)
            if not services:
                fields.report("source_port", "source_port needs a TCP or UDP service")
        if not (source.v4 and destination.v4) and not (source.v6 and destination.v6):
            fields.report("", "source and destination share no IP version, so nothing matches")
        from_zones, to_zones = self._zone_names(from_ids), self._zone_names(to_ids)
        to_self = contains(to_ids or (), _NAMED_SELF)
        return Selector(
            *(from_zones, to_zones, source, destination, services, source_ports, to_self, algs),
            *(source_members, destination_members),
        )

    def _varying(self, fields: Fields, key: str) -> tuple[AddressSet | None, Members | None]:
        found = self._addresses.read_varying(fields.node(key), key)
        if found is None:
            return None, None
        return self._as_set(bounds(found)[1]), found if isinstance(found, Members) else None

    def services(self, node: Node | None) -> tuple[Ranges | None, Ranges]:
        """A list's services, and those of them that have an ALG."""
        listed = self._services.read(node, "service")
        if node is None or listed is None or listed[-1][0] < _NAMED_ALG:
            return listed, ()
        services = intersect(listed, ANY_SERVICE)
        if not services:
            self._reader.report(node.line, 'service matches nothing; "not" takes away all of it')
        named = tuple((a - _NAMED_ALG, b - _NAMED_ALG) for a, b in listed[len(services) :])
        return services or None, intersect(services, named)

    def addresses(self, node: Node | None, what: str) -> AddressSet | None:
        ranges = self._addresses.read(node, what)
        return None if ranges is None else self._as_set(ranges)

    def _as_set(self, ranges: Ranges) -> AddressSet:
        if id(ranges) not in self._address_sets:
            self._address_sets[id(ranges)] = AddressSet.from_line(ranges)
        return self._address_sets[id(ranges)]

    def _is_self(self, name: str) -> bool:
        return name == ALWAYS_SELF or (name == SELF.name and name not in self._network.zones)

    def _zone(self, name: str) -> Ranges:
        zone = self._network.zone(name)
        return ((zone.id, zone.id),)

    def _from_zone(self, name: str) -> Ranges:
        if self._is_self(name):
            raise Invalid(
                "self goes only under to: what the firewall itself sends needs no rule; remove it"
            )
        return self._zone(name)

    def _to_zone(self, name: str) -> Ranges:
        if self._is_self(name):
            return (SELF.id, SELF.id), (_NAMED_SELF, _NAMED_SELF)
        if name not in self._network.zones:
            raise unknown(
                "zone", name, [SELF.name, *self._network.zones], "give it to an interface"
            )
        return self._zone(name)

    def _nat_zone(self, name: str) -> Ranges:
        if self._is_self(name):
            raise Invalid(
                "NAT takes no self: the firewall's own traffic is never translated; "
                "name a zone, or forward one of its addresses with destination and forward_to"
            )
        return self._zone(name)

    def _zone_names(self, ids: Ranges | None) -> frozenset[str] | None:
        if ids is None or intersect(ids, _ANY_ZONE) == _ANY_ZONE:
            return None
        if ids not in self._zone_sets:
            zones = self._network.zones.values()
            self._zone_sets[ids] = frozenset(zone.name for zone in zones if contains(ids, zone.id))
        return self._zone_sets[ids]
