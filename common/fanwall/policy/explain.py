"""What would become of one connection, and why."""

from collections.abc import Iterator
from dataclasses import dataclass

from fanwall.flows import ICMP, ICMP6, TCP, UDP, WITH_PORTS, Flow, ip
from fanwall.policy import values
from fanwall.policy.block_list import read_block_list
from fanwall.policy.bogons import blocked_address, in_force
from fanwall.policy.decision import (
    Decision,
    Path,
    SourceChoice,
    decide,
    inside_flow,
    matchers,
    reaches_stack,
    spoofed,
)
from fanwall.policy.matcher import positions
from fanwall.policy.model import Action, Interface, Policy, Route, Rule, Selector
from fanwall.policy.nat_protocols import nat_obstacle
from fanwall.policy.own_stack import FROM_STACK, STACK, has_link_source
from fanwall.policy.problems import Invalid, quote, unknown
from fanwall.policy.ranges import size
from fanwall.policy.routes import prefix_text
from fanwall.policy.routing_table import Fault
from fanwall.text import endpoint

_EPHEMERAL_PORT = 49152
_ECHO_REQUEST = {ICMP: 8 << 8, ICMP6: 128 << 8}
_ITSELF = "the firewall itself"
_FAULTS = {Fault.PROBE: "its probe gets no answer", Fault.LINK: "its link is down"}

_Refusal = tuple[str, str]  # a reason, and its explanation


def parse_flow(service: str, source: str, destination: str) -> Flow:
    """Parses the words of a command line, such as tcp 10.0.1.2:40000 192.0.2.7:443."""
    version, src, src_port = values.endpoint(source)
    destination_version, dst, dst_port = values.endpoint(destination)
    if version != destination_version:
        raise Invalid("the source and the destination must both be IPv4, or both IPv6")
    name, _, detail = service.lower().partition("/")
    if name in ("ping", "icmp", "icmp6", "icmpv6"):
        protocol = ICMP if version == 4 else ICMP6
        kind = values.icmp_range(protocol, detail)[0] if detail else _ECHO_REQUEST[protocol]
        return Flow(version, protocol, src, dst, src_port or 0, kind)
    protocol = values.protocol(service)
    if protocol not in WITH_PORTS or (dst_port is None and protocol not in (TCP, UDP)):
        return Flow(version, protocol, src, dst)
    if dst_port is None:
        example = endpoint(str(ip(version, dst)), 443)
        raise Invalid(f"the destination needs a port, such as {example}")
    return Flow(
        version, protocol, src, dst, _EPHEMERAL_PORT if src_port is None else src_port, dst_port
    )


def find_ingress(policy: Policy, place: str | None, flow: Flow) -> Interface:
    """The ingress for a zone's or an interface's name, or else the one the source routes to."""
    route = policy.route(flow.version, flow.source)
    if place is None:
        if flow.source in policy.own_addresses[flow.version]:
            return STACK
        if route is None:
            raise Invalid("no route leads back to the source; name its zone with --from")
        return route.interface
    in_zone = [each for each in policy.interfaces.values() if each.zone.name == place]
    if in_zone:
        return route.interface if route and route.interface in in_zone else in_zone[0]
    if place in policy.interfaces:
        return policy.interfaces[place]
    names = [*policy.zones, *policy.interfaces]
    raise unknown("zone", place, names, f"choose from {', '.join(policy.zones)}")


@dataclass(frozen=True)
class Explanation:
    policy: Policy
    ingress: Interface
    flow: Flow
    action: Action
    rule: Rule | None
    reason: str  # rule, default, closed, or the name under which the drop is counted
    detail: str
    path: Path

    def as_json(self) -> dict[str, object]:
        egress, source = self.path.egress, self._source_nat
        return {
            "action": self.action.value,
            "rule": self.rule.name if self.rule else None,
            "line": (self.rule.line or None) if self.rule else None,
            "profile": self.rule.profile.name if self.rule and self.rule.profile else None,
            "reason": self.reason,
            "listed": [{"address": address, "in": name} for address, name in self._listings()],
            "unknown": self._unknown(),
            "from": self.ingress.zone.name,
            "to": egress.zone.name if egress else None,
            "to_self": self.path.local,
            "in_interface": self.ingress.name,
            "out_interface": egress.name if egress else None,
            "route": self.path.route and self._route_as_json(self.path.route),
            "withdrawn": list(map(self._route_as_json, self._withdrawn())),
            "destination_nat": self.path.forward
            and {
                "address": str(ip(self.flow.version, self.path.destination)),
                "port": self._port(self.path.destination_port),
                "line": self.path.forward.line,
            },
            "source_nat": source
            and {
                "kind": source.kind.value,
                "address": _ranges(source)[0] if size(source.addresses) == 1 else None,
                "addresses": _ranges(source),
                "ports": source.ports,
                "line": source.line,
            },
        }

    def as_lines(self) -> Iterator[str]:
        flow, path, name = self.flow, self.path, self.policy.name
        yield f"action:      {self.action}"
        if self.rule and not self.rule.id:
            yield f"rule:        {self.rule.name}, which is built in"
        elif self.rule:
            yield f"rule:        {self.rule.name} ({name}:{self.rule.line})"
        else:
            yield f"rule:        none; {self.detail}"
        if profile := self.rule and self.rule.profile:
            yield f"profile:     {profile.name} ({name}:{profile.line})"
            yield from (f"             {line}" for line in profile.describe())
        for address, source_name in self._listings():
            yield f"listed:      {address} is in {source_name}"
        if names := self._unknown():
            yield f"unknown:     the addresses of {', '.join(names)}, which could change this"
        if path.egress:
            way_out = f"{path.egress.zone.name} ({path.egress.name})"
        else:
            way_out = _ITSELF if path.local else "nowhere"
        way_in = f"{self.ingress.zone.name} ({self.ingress.name})"
        yield f"path:        {_ITSELF if self.ingress is STACK else way_in} -> {way_out}"
        yield from self._route_lines()
        line = f"source:      {self._endpoint(flow.source, flow.source_port)}"
        if source := self._source_nat:
            line += f" -> {', '.join(_ranges(source))}"
            if source.ports:
                line += f" ports {source.ports[0]}-{source.ports[1]}"
            line += f" ({source.kind}, {name}:{source.line})"
        yield line
        line = f"destination: {self._endpoint(flow.destination, flow.destination_port)}"
        if path.forward:
            line += f" -> {self._endpoint(path.destination, path.destination_port)}"
            line += f" ({name}:{path.forward.line})"
        yield line
        rule = self.rule if self.action.permits and path.route else None
        if (
            rule
            and not rule.stateless
            and rule.selector.has_alg(flow.protocol, path.destination_port)
        ):
            yield "also:        the data connections that it announces"

    def _consulted(self) -> Iterator[Selector]:
        """The selectors with files or hosts that were tried on the way to this verdict."""
        if self.ingress is STACK or self.reason not in ("rule", "default", "closed"):
            return
        policy, egress, prepared = self.policy, self.path.egress, matchers(self.policy)
        place = self.ingress.zone.name, egress.zone.name if egress else None
        inside = inside_flow(self.flow, self.path)
        last = self.rule.id if self.rule else len(policy.rules)
        nats = policy.source_nats if self.action.permits and self.path.route else ()
        for matcher, users in ((prepared.rules, policy.rules[:last]), (prepared.source_nats, nats)):
            found = matcher.matching(*place, inside, untested=-1) & matcher.varying
            yield from (users[each].selector for each in positions(found) if each < len(users))

    def _unknown(self) -> list[str]:
        sources = (each for selector in self._consulted() for each in selector.sources)
        return sorted({str(each) for each in sources if each not in self.policy.contents})

    def _listings(self) -> list[tuple[str, str]]:
        """The files and hosts that were consulted and have one of the connection's addresses."""
        version, contents = self.flow.version, self.policy.contents
        found = (
            (str(ip(version, address)), str(source))
            for selector in self._consulted()
            for members, address in (
                (selector.source_members, self.flow.source),
                (selector.destination_members, self.path.destination),
            )
            for source in (members.sources if members else ())
            if source in contents and contents[source].holds(version, address)
        )
        return list(dict.fromkeys(found))

    def _route_lines(self) -> Iterator[str]:
        route, table = self.path.route, self.policy.routing_table
        if route and route.gateway:
            yield f"route:       {self._route_text(route)}"
        if route and self.rule and self.action.permits:
            via, equals = self.rule.via, table.best(route.version, self.path.destination)
            if route.interface.name in via:
                yield f"             chosen by the rule's via: {', '.join(via)}"
            elif via:
                yield f"             the rule's via ({', '.join(via)}) has no usable route"
            if route.interface.name not in via and len(equals) > 1 and not self.rule.stateless:
                yield f"             one of {len(equals)} equal routes, by source and port"
        for each in self._withdrawn():
            kept = ", but no other route is left" if each == route else ""
            fault = _FAULTS[table.faults[each.watched]]
            yield f"withdrawn:   {self._route_text(each)}: {fault}{kept}"

    def _withdrawn(self) -> list[Route]:
        """The failed routes to the destination. Only a running firewall has any."""
        if self.path.local or self.ingress.wire_to:
            return []
        table = self.policy.routing_table
        return list(filter(table.fault, table.standing(self.flow.version, self.path.destination)))

    def _route_text(self, route: Route) -> str:
        router = f" via {ip(route.version, route.gateway)}" if route.gateway else ""
        origin = route.origin if route.is_learned else f"{self.policy.name}:{route.line}"
        return f"{prefix_text(route.key)}{router} on {route.interface.name} ({origin})"

    def _route_as_json(self, route: Route) -> dict[str, object]:
        fault = self.policy.routing_table.fault(route)
        return {
            "to": prefix_text(route.key),
            "via": str(ip(route.version, route.gateway)) if route.gateway else None,
            "interface": route.interface.name,
            "metric": route.metric,
            "origin": str(route.origin),
            "fault": fault.name.lower() if fault else None,
        }

    @property
    def _source_nat(self) -> SourceChoice | None:
        return self.path.source if self.action.permits else None

    def _port(self, port: int) -> int | None:
        protocol = self.flow.protocol
        return port if protocol in (TCP, UDP) or (port and protocol in WITH_PORTS) else None

    def _endpoint(self, address: int, port: int) -> str:
        return endpoint(str(ip(self.flow.version, address)), self._port(port))


def explain(
    policy: Policy, ingress: Interface, flow: Flow, now: float, *, reads_lists: bool = True
) -> Explanation:
    decision = _from_stack(policy, flow) if ingress is STACK else decide(policy, ingress, flow, now)
    rule, action, path = decision
    refusal = _screen(policy, ingress, flow, path, reads_lists) or _obstacle(policy, flow, decision)
    if refusal:
        return Explanation(policy, ingress, flow, Action.DENY, None, *refusal, path)
    return Explanation(policy, ingress, flow, action, rule, "rule", "", path)


def _from_stack(policy: Policy, flow: Flow) -> Decision:
    route = policy.route(flow.version, flow.destination)
    is_local = matchers(policy).stack.holds(flow.version, flow.destination)
    egress = route.interface if route else None
    path = Path(egress, is_local, flow.destination, flow.destination_port, None, None, route)
    return Decision(FROM_STACK, Action.ALLOW, path)


def _screen(
    policy: Policy, ingress: Interface, flow: Flow, path: Path, reads_lists: bool
) -> _Refusal | None:
    """Why the packet is dropped before the rules see it."""
    if flow.source == flow.destination:
        return "land", "the source is the destination"
    for file in policy.block_lists if reads_lists else ():
        address = blocked_address(flow, in_force(policy, read_block_list(file)).run_of)
        if address is not None:
            return "block_list", f"{ip(flow.version, address)} is blocked by {file}"
    if ingress is STACK or (path.local and has_link_source(ingress, flow)):
        return None
    if spoofed(policy, ingress, flow.version, flow.source):
        zone = quote(ingress.zone.name)
        return "spoofed", f"{ip(flow.version, flow.source)} does not route back by zone {zone}"
    return None


def _obstacle(policy: Policy, flow: Flow, decision: Decision) -> _Refusal | None:
    """Why no rule decides, or why the one that permits the packet does not get it through."""
    rule, action, path = decision
    if path.egress is None and not path.local:
        destination = ip(flow.version, path.destination)
        if policy.routing_table.is_blackholed(flow.version, path.destination):
            return "blackhole", f"the route to {destination} is a blackhole"
        return "no_route", f"no route leads to {destination}"
    if rule is None:
        advice = '; the firewall itself needs a rule with "to: self"' if path.local else ""
        return "default", f"what no rule matches is denied{advice}"
    if not action.permits:
        return None
    if path.egress is None:
        if reaches_stack(decision, flow):
            return None
        return "closed", f'{quote(rule.name)} matches, but without "to: self" it lets only ping in'
    if path.source and not path.source.addresses:
        line = f"{policy.name}:{path.source.line}"
        return "nat_uplink", f"the NAT at {line} has no address for {path.egress.name}"
    obstacle = nat_obstacle(flow, path)
    return ("nat_protocol", obstacle) if obstacle else None


def _ranges(source: SourceChoice) -> list[str]:
    return [
        f"{ip(4, first)}-{ip(4, last)}" if last > first else str(ip(4, first))
        for first, last in source.addresses
    ]
