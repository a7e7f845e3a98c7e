"""The connections that a policy permits between a lab's hosts."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from ipaddress import ip_interface
from itertools import product

from fanwall.flows import TCP, UDP, Flow, ip
from fanwall.policy.decision import decide
from fanwall.policy.leases import example_leases, with_leases
from fanwall.policy.model import Action, Policy, Rule
from fanwall.policy.profiles import Profile
from fanwall_lab.dhcp import given_addresses
from fanwall_lab.layout import INTERNET, Address
from fanwall_lab.nodes import Host

# The first pair of the lab's internet addresses is left to probes of routes.
WEBSITES, SPARE = INTERNET[2:4], INTERNET[4]

_NO_PROFILE = Profile("", 0)
_ANY_PORT = 40_000


class Service(Enum):
    """Each has the name that profiles know it by."""

    http = TCP, 80
    tls = TCP, 443
    ftp = TCP, 21
    dns = UDP, 53


@dataclass(frozen=True)
class Way:
    client: Host
    source: Address
    destination: Address  # as the client dials it
    service: Service
    rule: Rule
    server: tuple[Address, int]  # after a forward
    has_aliases: bool = False  # the client reaches that server at other addresses too

    def __str__(self) -> str:
        return f"{self.service.name} from {self.client.name} {self.source} to {self.destination}"

    @property
    def target(self) -> tuple[str, int]:
        return str(self.destination), self.service.value[1]

    @property
    def profile(self) -> Profile:
        return self.rule.profile or _NO_PROFILE

    @property
    def is_enforced(self) -> bool:
        return self.rule.action is Action.INSPECT and not self.rule.express_after

    @property
    def drops_by_signature(self) -> bool:
        return self.is_enforced and not (self.profile.alert_only or self.profile.exemptions)

    @property
    def permitted_domain(self) -> str | None:
        allowed = self.profile.allow_domains
        return min(allowed.names, default=None) if allowed else "soak.example"

    @property
    def refused_domain(self) -> str | None:
        if not self.is_enforced:
            return None
        if blocked := self.profile.block_domains:
            return min(blocked.names, default=None)
        return "elsewhere.example" if self.profile.allow_domains else None

    def permits(self, application: str) -> bool:
        return self.profile.applications is None or application in self.profile.applications


def fixed_addresses(host: Host) -> list[Address]:
    return [*(own.ip for own in host.plan.addresses), *host.plan.beyond]


def _addresses(host: Host) -> list[Address]:
    """Those that the host's traffic uses: given ones, or else the internet's, or else its own."""
    given = [ip_interface(address).ip for address in given_addresses(host.pid).values()]
    fixed = fixed_addresses(host)
    return given or [address for address in WEBSITES if address in fixed] or fixed


def find_ways(policy: Policy, hosts: list[Host]) -> list[Way]:
    policy = with_leases(policy, example_leases(policy))
    served = [each for host in hosts for each in _addresses(host) if each in fixed_addresses(host)]
    published = [ip(4, forward.outside[0]) for forward in policy.forwards]
    destinations = list(dict.fromkeys([*served, *published]))
    ways = [way for host in hosts for way in _ways_from(policy, host, destinations)]
    forwarded = {(way.source, way.server) for way in ways if way.server[0] != way.destination}
    return [replace(way, has_aliases=(way.source, way.server) in forwarded) for way in ways]


def _ways_from(policy: Policy, host: Host, destinations: list[Address]) -> Iterator[Way]:
    interface, own = policy.interfaces[host.name], fixed_addresses(host)
    for source, destination, service in product(_addresses(host), destinations, Service):
        if source.version != destination.version or destination in own:
            continue
        protocol, port = service.value
        flow = Flow(source.version, protocol, int(source), int(destination), _ANY_PORT, port)
        rule, action, path = decide(policy, interface, flow, time.time())
        if not (rule and action.permits and path.egress) or rule.schedule or rule.stateless:
            continue
        if (server := ip(source.version, path.destination)) in own:
            continue
        way = Way(host, source, destination, service, rule, (server, path.destination_port))
        has_data = rule.selector.has_alg(protocol, port) and not way.profile.allow_domains
        if service is Service.ftp and not has_data:
            continue
        if way.permits(service.name) and way.permitted_domain:
            yield way
