"""The filters of `fanwall sessions`, and those that `fanwall alerts` shares with it."""

import re
from collections.abc import Callable, Iterator
from typing import Literal

from pydantic import BaseModel, ConfigDict

from fanwall.applications import APPLICATIONS
from fanwall.flows import ICMP, ICMP6, TCP, WITH_PORTS
from fanwall.packets.community_id import community_id
from fanwall.policy import values
from fanwall.policy.domains import parse_domain
from fanwall.policy.model import SELF, Policy
from fanwall.policy.own_stack import FROM_STACK
from fanwall.policy.problems import Invalid, quote, unknown
from fanwall_controller.sessions.session import CLOSING, Session, State, Views

Test = Callable[[Session, str | None], bool]  # given a session and its home
FlowTest = Callable[[Views], bool]
NameTest = Callable[[str | None, str | None], bool]  # given an application and a domain

_COMMUNITY_ID = re.compile(r"1:[A-Za-z0-9+/]{27}=")
_CLIENT, _SERVER = ((2, 4),), ((3, 5),)  # where a Flow has the address and the port


class CommonFilter(BaseModel):
    """What sessions and alerts are both chosen by. Every given field must match."""

    model_config = ConfigDict(extra="forbid")

    community_id: str | None = None
    address: str | None = None
    port: str | None = None
    protocol: str | None = None
    zone: str | None = None
    rule: str | None = None
    profile: str | None = None
    server: str | None = None

    def check_names(self, policy: Policy) -> None:
        for kind, name, names in (
            ("rule", self.rule, [rule.name for rule in (*policy.rules, FROM_STACK)]),
            ("zone", self.zone, [*policy.zones, SELF.name]),
            ("server", self.server, [server.name for server in policy.servers]),
        ):
            if name is not None and name not in names:
                raise unknown(kind, name, names, "see `fanwall status` for the names")
        if self.profile is not None and self.profile not in policy.profiles:
            raise unknown("profile", self.profile, policy.profiles, "see the policy's `profiles`")

    def flow_tests(self) -> Iterator[FlowTest]:
        """Addresses and ports match before or after NAT."""
        if self.protocol is not None:
            protocols = read_protocols(self.protocol)
            yield lambda views: views.inside.protocol in protocols
        if self.port is not None:
            yield _port_test(self.port)
        if self.address is not None:
            yield _address_test(self.address, _CLIENT + _SERVER)


class Filter(CommonFilter):
    id: int | None = None
    source: str | None = None
    destination: str | None = None
    application: str | None = None
    domain: str | None = None  # and its subdomains
    state: State | None = None
    path: Literal["express", "inspected", "spread", "stack"] | None = None

    def flow_tests(self) -> Iterator[FlowTest]:
        yield from super().flow_tests()
        for text, places in ((self.source, _CLIENT), (self.destination, _SERVER)):
            if text is not None:
                yield _address_test(text, places)
        if self.community_id is not None:
            wanted = read_community_id(self.community_id)
            yield lambda views: community_id(views.inside) == wanted

    def name_tests(self) -> Iterator[NameTest]:
        if self.application is not None:
            wanted = self.application.lower()
            if wanted not in APPLICATIONS:
                advice = f"use one of {', '.join(sorted(APPLICATIONS))}"
                raise unknown("application", self.application, APPLICATIONS, advice)
            yield lambda application, _: application == wanted
        if self.domain is not None:
            suffix = "." + parse_domain(self.domain)
            yield lambda _, domain: domain is not None and f".{domain}".endswith(suffix)

    def is_unsure_of(self, session: Session) -> bool:
        """Whether the switch must be asked for the session's state before this filter applies."""
        if self.path == "spread":
            return True
        return bool(self.state) and session.state is not CLOSING and session.service[0] == TCP

    def tests(self, policy: Policy, *, tentative: bool = False) -> Iterator[Test]:
        """With `tentative`, also passes sessions that may match once their state is refreshed."""
        self.check_names(policy)
        if self.id is not None:
            yield lambda session, _: session.slot == self.id
        if self.state:
            in_order = list(State)
            states = in_order[: in_order.index(self.state) + 1] if tentative else [self.state]
            yield lambda session, _: session.state in states
        if self.path:
            yield lambda session, _: session.is_own == (self.path == "stack")
            yield lambda s, _: (s.home_bucket is None) == (self.path in ("express", "stack"))
        if self.path == "spread" and not tentative:
            yield lambda session, _: session.spread
        if self.rule is not None:
            yield lambda session, _: session.rule.name == self.rule
        if self.profile is not None:
            yield lambda s, _: s.rule.profile is not None and s.rule.profile.name == self.profile
        if self.zone is not None:
            yield lambda s, _: self.zone in (s.ingress.zone.name, s.egress.zone.name)
        if self.server is not None:
            yield lambda _, home: home == self.server
        yield from map(_of_session, self.flow_tests())


def _of_session(test: FlowTest) -> Test:
    return lambda session, _: test(session.client)


def read_protocols(text: str) -> tuple[int, ...]:
    return (ICMP, ICMP6) if text.lower() in ("ping", "icmp") else (values.protocol(text),)


def read_community_id(text: str) -> str:
    text = text.strip('", ').replace("\\/", "/")  # as copied from a line of EVE
    if not _COMMUNITY_ID.fullmatch(text):
        raise Invalid(f"{quote(text)} is not a Community ID; copy one from `fanwall alerts`")
    return text


def _port_test(text: str) -> FlowTest:
    first, last = values.port_range(text)
    return lambda views: any(
        flow.protocol in WITH_PORTS
        and (first <= flow.source_port <= last or first <= flow.destination_port <= last)
        for flow in views
    )


def _address_test(text: str, places: tuple[tuple[int, int], ...]) -> FlowTest:
    """`text` is ADDRESS, ADDRESS/LENGTH, FIRST-LAST or ADDRESS:PORT."""
    port = None
    if text.count(":") == 1 or text.startswith("["):
        version, first, port = values.endpoint(text)
        last = first
    else:
        version, (first, last) = values.address_range(text, values.address_and_length)

    def test(views: Views) -> bool:
        arrives, _inside, leaves = views
        if arrives.version != version or (port is not None and arrives.protocol not in WITH_PORTS):
            return False
        for address_at, port_at in places:
            for flow in (arrives, leaves):
                if first <= flow[address_at] <= last and port in (None, flow[port_at]):
                    return True
        return False

    return test
