"""Where each rule has to run, so that spreading hides nothing from it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from fanwall_inspect.rules import keywords, reach
from fanwall_inspect.rules.payload import Payload, is_literal, payload_of
from fanwall_inspect.rules.syntax import Header, Option, Rule

_DIRECTIONS = {
    "to_server": "to_server",
    "from_client": "to_server",
    "to_client": "to_client",
    "from_server": "to_client",
}
_OPPOSITE = {"to_server": "to_client", "to_client": "to_server"}
_FLOWINT_TESTS = frozenset({"<", "<=", "==", "!=", ">=", ">", "isset", "notset", "isnotset"})
_NONZERO_SIZE = re.compile(r"(>=?\s*)?0*[1-9]\d*|>\s*\d+|\d+\s*<>\s*\d+")
_ANCHORS = frozenset({"depth", "startswith", "endswith", "dsize"})
_HEX_RUN = re.compile(r"\|([^|]*)\|")


class Place(StrEnum):
    HEAD = "head"  # cannot match a packet that skips home
    TAIL = "tail"  # helpers look for the packets that it could match
    HOME = "home"  # the sessions that it could match are not spread


@dataclass(frozen=True)
class Match:
    header: Header
    options: tuple[Option, ...] = ()


@dataclass(frozen=True)
class Placement:
    place: Place
    reason: str
    filters: tuple[Match, ...] = ()  # packets that helpers must send home
    pins: tuple[Header, ...] = ()  # sessions that never spread
    holds: tuple[Match, ...] = ()  # sessions that stay home while their state matches
    guard: bool = False  # probes could set off the rule's effects
    slow: bool = False  # the filters match much of ordinary traffic


def place_rule(rule: Rule | None, address_variables: Mapping[str, str]) -> Placement:
    if rule is None:
        return Placement(Place.HOME, "fanwall cannot read it", pins=(Header("ip"),))
    if reach.reads_application_layer(rule):
        return Placement(Place.HEAD, "reads the application layer")
    if rule.keywords <= keywords.KNOWN:
        rule = _before_side_effects(rule)
    transports = reach.transports(rule)
    if not transports:
        return Placement(Place.HEAD, "matches no established TCP and no UDP")
    if reach.needs_unusual_packet(rule):
        return Placement(Place.HEAD, "matches only packets that always go home")

    if unknown := sorted(rule.keywords - keywords.KNOWN):
        pins = tuple(rule.header.over(transport) for transport in transports)
        return Placement(Place.HOME, f'fanwall does not know the keyword "{unknown[0]}"', pins=pins)
    if reach.runs_on_first_packets(rule, address_variables):
        return Placement(Place.HEAD, "runs once, at the start of a session")

    payload = payload_of(rule)
    sizes = rule.all("dsize")
    if payload.required or any(_NONZERO_SIZE.fullmatch(size.value) for size in sizes):
        return _on_helpers(rule, transports, payload)
    return _at_home(rule, transports, "can match a packet without payload", matches_probes=True)


def _before_side_effects(rule: Rule) -> Rule:
    """A script or `dataset:set` changes state as it runs, even if the rest then fails to match."""
    for index, option in enumerate(rule.options):
        if option.name in ("lua", "luajit") or (
            option.name == "dataset" and option.arguments[0] not in ("isset", "isnotset")
        ):
            # Suricata tests packet buffers first, then the payload in order, then all else.
            certain = () if rule.keywords & keywords.PACKET_BUFFERS else rule.options[:index]
            return rule.with_options([*filter(is_literal, certain), option])
    return rule


def _on_helpers(rule: Rule, transports: tuple[str, ...], payload: Payload) -> Placement:
    options = (*rule.all("dsize"), *payload.options)
    slow = not _is_selective(options)
    if slow and any(option.arguments[0] == "isset" for option in rule.all("flowbits")):
        # Few sessions have the flowbit, whereas every session would pay for the filter.
        return _at_home(rule, transports, "has little to match on but a flowbit", matches_probes=False)

    # A rule with nothing but addresses would run once per session, not on each packet.
    options = options or (Option("dsize", ">0"),)
    filters = tuple(
        Match(rule.header.over("tcp-pkt" if transport == "tcp" else transport), options)
        for transport in transports
    )
    reason = "has no distinctive content" if slow else "matches on payload"
    if payload.widened_by:
        reason += f', once widened around "{payload.widened_by}"'
    return Placement(Place.TAIL, reason, filters=filters, slow=slow)


def _at_home(
    rule: Rule, transports: tuple[str, ...], reason: str, *, matches_probes: bool
) -> Placement:
    state = tuple(filter(_reads_session_state, rule.options))
    headers = tuple(rule.header.over(transport) for transport in transports)
    if reach.names_application(rule):
        headers = (rule.header,)
    elif not state:
        return Placement(Place.HOME, reason, pins=headers)
    holds = tuple(hold for header in headers for hold in _both_ways(rule, header, state))
    # Without a condition of its own, a guard would change the kind of rule that Suricata sees.
    return Placement(Place.HOME, reason, holds=holds, guard=matches_probes and bool(state))


def _both_ways(rule: Rule, header: Header, state: tuple[Option, ...]) -> tuple[Match, Match]:
    """A probe in either direction must find the hold, since the ACKs of a tail skip home too."""
    words = reach.flow_words(rule)
    direction = next((_DIRECTIONS[word] for word in words if word in _DIRECTIONS), None)
    if direction is None:
        return Match(header, state), Match(header.reversed(), state)
    return (
        Match(header, (Option("flow", direction), *state)),
        Match(header.reversed(), (Option("flow", _OPPOSITE[direction]), *state)),
    )


def _reads_session_state(option: Option) -> bool:
    """Only the session's own packets change such state, and those that do go home."""
    if option.name == "flowbits":
        return option.arguments[0] in ("isset", "isnotset")
    return option.name == "flowint" and not _FLOWINT_TESTS.isdisjoint(option.arguments[1:2])


def _is_selective(options: tuple[Option, ...]) -> bool:
    """A guess at speed alone: whether few packets of ordinary bulk data will match."""
    literal_bytes = sum(_length(option.value) for option in options if is_literal(option))
    names = {option.name for option in options}
    small = any(option.name == "dsize" and option.value[:1] != ">" for option in options)
    return small or literal_bytes >= (1 if names & _ANCHORS else 3)


def _length(content: str) -> int:
    text = content.strip('"')
    digits = sum(len(run.replace(" ", "")) for run in _HEX_RUN.findall(text))
    return digits // 2 + len(_HEX_RUN.sub("", text))
