"""What would become of one connection, and why."""

from collections.abc import Iterator
from dataclasses import dataclass

from fanwall.flows import ICMP, ICMP6, TCP, UDP, WITH_PORTS, Flow, ip
from fanwall.policy import values
from fanwall.policy.block_list import read_block_list
from fanwall.policy.bogons import blocked_address, in_force
from fanwall.policy.decision import Path, SourceChoice, decide, spoofed
from fanwall.policy.model import Action, Interface, Policy, Rule
from fanwall.policy.nat_protocols import nat_obstacle
from fanwall.policy.problems import Invalid, quote, unknown
from fanwall.policy.ranges import size
from fanwall.text import endpoint

_EPHEMERAL_PORT = 49152
_ECHO_REQUEST = {ICMP: 8 << 8, ICMP6: 128 << 8}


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
    reason: str  # rule, default, no_route, spoofed, land, block_list or nat_protocol
    detail: str
    path: Path

    def as_json(self) -> dict[str, object]:
        egress, source = self.path.egress, self._source_nat
        return {
            "action": self.action.value,
            "rule": self.rule.name if self.rule else None,
            "line": self.rule.line if self.rule else None,
            "reason": self.reason,
            "from": self.ingress.zone.name,
            "to": egress.zone.name if egress else None,
            "in_interface": self.ingress.name,
            "out_interface": egress.name if egress else None,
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
        if self.rule:
            yield f"rule:        {self.rule.name} ({name}:{self.rule.line})"
        else:
            yield f"rule:        none; {self.detail}"
        if path.egress:
            way_out = f"{path.egress.zone.name} ({path.egress.name})"
        else:
            way_out = "the firewall itself" if path.local else "nowhere"
        yield f"path:        {self.ingress.zone.name} ({self.ingress.name}) -> {way_out}"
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

    @property
    def _source_nat(self) -> SourceChoice | None:
        return self.path.source if self.action.permits else None

    def _port(self, port: int) -> int | None:
        protocol = self.flow.protocol
        return port if protocol in (TCP, UDP) or (port and protocol in WITH_PORTS) else None

    def _endpoint(self, address: int, port: int) -> str:
        return endpoint(str(ip(self.flow.version, address)), self._port(port))


def explain(policy: Policy, ingress: Interface, flow: Flow, now: float) -> Explanation:
    rule, action, path = decide(policy, ingress, flow, now)
    reason, detail = "rule", ""
    if refusal := _screen(policy, ingress, flow):
        rule, action = None, Action.DENY
        reason, detail = refusal
    elif path.egress is None and not path.local:
        reason, detail = "no_route", f"no route leads to {ip(flow.version, path.destination)}"
    elif rule is None:
        reason, detail = "default", "what no rule matches is denied"
    elif action.permits and path.egress and (obstacle := nat_obstacle(flow, path)):
        rule, action, reason, detail = None, Action.DENY, "nat_protocol", obstacle
    return Explanation(policy, ingress, flow, action, rule, reason, detail, path)


def _screen(policy: Policy, ingress: Interface, flow: Flow) -> tuple[str, str] | None:
    """The reason and its explanation, if the packet is dropped before the rules see it."""
    if flow.source == flow.destination:
        return "land", "the source is the destination"
    for path in policy.block_lists:
        address = blocked_address(flow, in_force(policy, read_block_list(path)).run_of)
        if address is not None:
            return "block_list", f"{ip(flow.version, address)} is blocked by {path}"
    if spoofed(policy, ingress, flow.version, flow.source):
        zone = quote(ingress.zone.name)
        return "spoofed", f"{ip(flow.version, flow.source)} does not route back by zone {zone}"
    return None


def _ranges(source: SourceChoice) -> list[str]:
    return [
        f"{ip(4, first)}-{ip(4, last)}" if last > first else str(ip(4, first))
        for first, last in source.addresses
    ]
