"""Rules that no earlier one shadows, and that still cannot do what their author meant."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fanwall.flows import ICMP, ICMP6, TCP, ip
from fanwall.policy import values
from fanwall.policy.decision import matchers
from fanwall.policy.model import ANY_ADDRESS, ANY_PORT, Forward, Rule, service_key
from fanwall.policy.overlap import Box, boxes
from fanwall.policy.problems import quote
from fanwall.policy.ranges import Ranges, contains, intersect, merge, subtract
from fanwall.policy.reach import Reach, names_one_of
from fanwall.text import clock

# RFC 1918 and RFC 6598: the internet has no route back to these.
_PRIVATE = merge(
    values.address_range(network)[1]
    for network in ("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16")
)
PING = values.service("ping")
_LINK_PROTOCOLS = ("ospf", "vrrp")
_SYSTEM_PORTS = ((0, 1023),)


def _whole(protocol: int) -> Ranges:
    return ((service_key(protocol, 0), service_key(protocol, 0xFFFF)),)


def forward_target(forward: Forward) -> str:
    return str(ip(4, forward.inside)) + (f" port {forward.port}" if forward.port else "")


class Mistakes:
    def __init__(self, reach: Reach, now: float) -> None:
        self._reach, self._policy, self._now = reach, reach.policy, now
        defaults = [route for route in reach.routes if route.version == 4 and not route.length]
        self._outside = {route.interface.zone.name for route in defaults}
        # Behind a private uplink, the next router may do the NAT.
        self._public = {
            route.interface.zone.name
            for route in defaults
            if route.interface.is_dhcp_client or not contains(_PRIVATE, route.gateway or 0)
        }
        self._gatewayed: dict[tuple[str, int], Ranges] = {}

    def fatal(self, rule: Rule, region: Sequence[Box]) -> str | None:
        """Why the rule does nothing at all. The text follows the rule's name."""
        selector, schedule = rule.selector, rule.schedule
        if schedule and schedule.end is not None and schedule.end <= self._now:
            ended = f"schedule {quote(schedule.name)} ended at {clock(schedule.end)}"
            return f"never matches: {ended}; remove the rule, or move the end"
        if not region:
            return f"never matches: {self._outside_address(rule) or self._unreached(rule)}"
        for version, protocol, other in ((6, ICMP, "icmp6"), (4, ICMP6, "icmp")):
            is_one_version = all(box.version == version for box in region)
            if is_one_version and not subtract(selector.services, _whole(protocol)):
                return f"never matches: its traffic is all IPv{version}; write ping or {other}"
        is_own = all(box.to_zone is None for box in region)
        needs_self = rule.action.permits and not intersect(selector.services, PING)
        if is_own and needs_self and not selector.to_self:
            advice = (
                'its destination is the firewall itself, which needs "to: self" for more than ping'
            )
            return f"opens nothing: {self._outside_address(rule) or advice}"
        return None

    def partial(self, rule: Rule, region: Sequence[Box]) -> Iterator[str]:
        """What is wrong with a rule that does match something."""
        selector = rule.selector
        if advice := self._outside_address(rule):
            yield f"misses a forward: {advice}"
        if not rule.action.permits:
            return
        is_routed = all(each.wire_to is None for each in self._policy.interfaces.values())
        for name in _LINK_PROTOCOLS if is_routed and not selector.to_self else ():
            if names_one_of(selector.services, (service_key(values.PROTOCOLS[name], 0),)):
                yield (
                    f"permits {name}, whose multicast never crosses a router; "
                    'for the firewall itself to take part, write "to: self"'
                )
        if self._confuses_ports(rule):
            yield (
                "asks for the server's port as source_port too, but a TCP client picks its own; "
                "remove source_port"
            )
        for name in rule.via:
            if cause := self._unusable(name, region):
                yield f"never leaves by {quote(name)}: {cause}"

    def untranslated(self, rule: Rule, region: Sequence[Box]) -> Iterator[Box]:
        """The parts in which private sources go to the internet with no NAT rule for them."""
        # With neither `to` nor any NAT, it is likelier a lab or an inner firewall than a slip.
        if not rule.action.permits or not (rule.selector.to_zones or self._policy.source_nats):
            return
        if rule.selector.destination_members:  # they may all be private
            return
        nats = matchers(self._policy).source_nats
        for box in region:
            if (
                box.version != 4
                or box.to_zone not in self._public
                or box.from_zone in self._outside
            ):
                continue
            source, destination, *others = box.sets
            public = subtract(intersect(destination, self._beyond(box.to_zone)), _PRIVATE)
            part = box._replace(sets=(source, public, *others))
            if not public or subtract(source, _PRIVATE):
                continue
            if next(nats.touching(box.from_zone, box.to_zone, 4, part.sets), None) is None:
                yield part

    def _beyond(self, zone: str | None) -> Ranges:
        """The IPv4 addresses behind a zone's routers."""
        interfaces = (each for each in self._policy.interfaces.values() if each.zone.name == zone)
        return merge(run for each in interfaces for run in self._behind(each.name, 4))

    def _behind(self, interface: str, version: int) -> Ranges:
        if (interface, version) not in self._gatewayed:
            ranges = merge(
                route.range
                for route in self._reach.routes
                if (route.interface.name, route.version) == (interface, version) and route.gateway
            )
            self._gatewayed[interface, version] = intersect(ranges, self._reach.remote[version])
        return self._gatewayed[interface, version]

    def _unusable(self, name: str, region: Sequence[Box]) -> str | None:
        zone = self._policy.interfaces[name].zone.name
        if zone in self._reach.peering_zones and any(box.to_zone == zone for box in region):
            return None
        routed = [
            (box, intersect(box.sets[1], self._behind(name, box.version)))
            for box in region
            if box.to_zone
        ]
        if not any(addresses for _, addresses in routed):
            return "no route by a router there leads to its destination; add one, with a metric"
        for box, addresses in routed:
            if box.to_zone == zone and intersect(
                addresses, self._reach.table.reached(zone, box.version)
            ):
                return None
        return f"via chooses only within the best route's zone, which is not {quote(zone)}"

    def _confuses_ports(self, rule: Rule) -> bool:
        services, ports = rule.selector.services, rule.selector.source_ports
        if ports == ANY_PORT or rule.stateless or subtract(ports, _SYSTEM_PORTS):
            return False
        return services == tuple((service_key(TCP, a), service_key(TCP, b)) for a, b in ports)

    def _unreached(self, rule: Rule) -> str:
        selector, reach = rule.selector, self._reach
        destination = selector.destination
        if not (selector.source.v4 and destination.v4) and not self._routes_ipv6():
            return "it is for IPv6, which no interface routes; give them IPv6 addresses"
        if any(boxes(reach, replace(selector, source=ANY_ADDRESS))):
            return "its source does not route back by its from zones; check from and routes"
        if selector.to_self and not selector.to_zones:
            if any(intersect(destination.of(v), reach.stack.of(v)) for v in (4, 6)):
                return "a wire does not reach the firewall itself; name a routed zone under from"
            return "its destination is none of the firewall's own addresses; check it, or change to"
        if destination != ANY_ADDRESS and all(
            reach.table.is_blackholed(version, end)
            for version in (4, 6)
            for run in destination.of(version)
            for end in run
        ):
            return "its destination is routed to a blackhole; check routes"
        if not destination.v4 and not any(
            intersect(destination.v6, reach.zone(zone, 6)) for zone in self._policy.zones
        ):
            return 'no IPv6 route leads to its destination; add one, such as to "::/0"'
        if selector.to_zones:
            zones = " or ".join(map(quote, sorted(selector.to_zones)))
            return f"no route or wire takes its destination to {zones}; check to and routes"
        return "no route leads to its destination; check routes"

    def _routes_ipv6(self) -> bool:
        return any(route.version == 6 for route in self._reach.routes)

    def _outside_address(self, rule: Rule) -> str | None:
        """Advice for a rule that names a forward's outside address in place of the inside one."""
        selector = rule.selector
        if len(selector.destination.v4) != 1:
            return None
        first, last = selector.destination.v4[0]
        if first != last or not self._policy.nat_addresses.holds(4, first):
            return None
        for forward in self._policy.forwards:
            from_all = forward.from_zones is None or (
                selector.from_zones is not None and selector.from_zones <= forward.from_zones
            )
            takes_all = intersect(selector.services, forward.services) == selector.services
            if from_all and takes_all and forward.outside[0] <= first <= forward.outside[1]:
                target = forward_target(replace(forward, inside=forward.translate(first)))
                return f"rules see addresses after destination NAT; name {target} instead"
        return None
