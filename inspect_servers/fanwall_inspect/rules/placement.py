"""Where each rule has to run, so that spreading hides nothing from it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from fanwall.signatures.syntax import Header, Option, Rule
from fanwall_inspect.rules import keywords, reach
from fanwall_inspect.rules.flowbits import Flowbits
from fanwall_inspect.rules.payload import Payload, is_literal, payload_of

FTP_REASON = "reads FTP commands"

_FLOWINT_TESTS = frozenset({"<", "<=", "==", "!=", ">=", ">", "isset", "notset", "isnotset"})
_NONZERO_SIZE = re.compile(r"(>=?\s*)?0*[1-9]\d*|>\s*\d+|\d+\s*<>\s*\d+")
_ANCHORS = frozenset({"depth", "startswith", "endswith", "dsize"})
_NO_FLOWBITS = Flowbits()
_HEX_RUN = re.compile(r"\|([^|]*)\|")


class Place(StrEnum):
    HEAD = "head"  # cannot match a packet that skips home
    TAIL = "tail"  # the prefilter looks for the packets that it could match
    HOME = "home"  # the sessions that it could match are not spread


@dataclass(frozen=True)
class Match:
    header: Header
    options: tuple[Option, ...] = ()
    is_conditional: bool = False  # its rule also needs a protocol or state, which few sessions have


@dataclass(frozen=True)
class Placement:
    place: Place
    reason: str
    filters: tuple[Match, ...] = ()  # packets that must go to Suricata
    stay_home: tuple[Header, ...] = ()  # sessions that never spread
    pins: tuple[Match, ...] = ()  # TCP sessions that stay home while their state matches
    guard: bool = False  # the rule must be kept from matching probes
    slow: bool = False  # the filters match much of ordinary traffic
    widened_by: str = ""  # the keyword that left only the rule's literals to the filters


def place_rule(
    rule: Rule | None, address_variables: Mapping[str, str], flowbits: Flowbits = _NO_FLOWBITS
) -> Placement:
    if rule is None:
        return Placement(Place.HOME, "fanwall cannot read it", stay_home=(Header("ip"),))
    counts_packets = not rule.keywords.isdisjoint(keywords.COUNTERS)
    if reach.reads_application_layer(rule) and not counts_packets:
        return Placement(Place.HEAD, "reads the application layer")
    if rule.keywords <= keywords.KNOWN:
        rule = _before_side_effects(rule)
    transports = reach.transports(rule)
    if not transports:
        return Placement(Place.HEAD, "matches no established TCP and no UDP")
    if counts_packets:
        reason = "counts the packets or bytes of a session"
        return Placement(Place.HOME, reason, stay_home=_headers(rule, transports))
    if "udp" in transports and reach.asks_for_probes_options(rule):
        reason = "matches the IP options of the agent's probes"
        return Placement(Place.HOME, reason, stay_home=_headers(rule, ("udp",)))
    if reach.needs_unusual_packet(rule):
        return Placement(Place.HEAD, "matches only packets that always go home")

    if unknown := sorted(rule.keywords - keywords.KNOWN):
        reason = f'fanwall does not know the keyword "{unknown[0]}"'
        return Placement(Place.HOME, reason, stay_home=_headers(rule, transports))
    if reach.runs_before_tracking(rule):
        reason = f'runs at the hook "{rule.header.hook}"'
        return Placement(Place.HOME, reason, stay_home=_headers(rule, transports))
    if reach.runs_on_first_packets(rule, address_variables):
        return Placement(Place.HEAD, "runs once, at the start of a session")

    payload = payload_of(rule)
    sizes = rule.all("dsize")
    can_pin = flowbits.allow_buffer(rule)
    if payload.required or any(_NONZERO_SIZE.fullmatch(size.value) for size in sizes):
        return _in_prefilter(rule, transports, payload, can_pin=can_pin)
    return _at_home(rule, transports, can_pin=can_pin)


def _before_side_effects(rule: Rule) -> Rule:
    """A script or `dataset:set` changes state as it runs, even if the rest then fails to match."""
    for index, option in enumerate(rule.options):
        if option.name in keywords.SCRIPTS or (
            option.name == "dataset" and option.arguments[0] not in ("isset", "isnotset")
        ):
            # Suricata tests packet buffers first, then the payload in order, then all else.
            certain = () if rule.keywords & keywords.PACKET_BUFFERS else rule.options[:index]
            return rule.with_options([*filter(is_literal, certain), option])
    return rule


def _in_prefilter(
    rule: Rule, transports: tuple[str, ...], payload: Payload, *, can_pin: bool
) -> Placement:
    if reach.names_application(rule):
        if "tcp" not in transports:
            return Placement(Place.HEAD, "matches only UDP of a known protocol, which stays home")
        transports = ("tcp",)
    if rule.header.protocol == "ftp" and can_pin:
        # FTP's commands are common words in any text, and its files go by other sessions.
        return Placement(Place.HOME, FTP_REASON, pins=_pins(rule))
    options = (*rule.all("dsize")[:1], *payload.options)  # Suricata allows only one dsize
    slow = not _is_selective(options)
    needs_flowbit = any(option.arguments[0] == "isset" for option in rule.all("flowbits"))
    if slow and needs_flowbit and can_pin and transports == ("tcp",):
        # Few sessions have the flowbit, whereas every session would pay for the filter.
        return Placement(Place.HOME, "has little to match on but a flowbit", pins=_pins(rule))

    is_conditional = needs_flowbit or reach.names_application(rule)
    filters = tuple(Match(header, options, is_conditional) for header in _headers(rule, transports))
    reason = "has no distinctive content" if slow else "matches on payload"
    if payload.widened_by:
        reason += f', once widened around "{payload.widened_by}"'
    return Placement(Place.TAIL, reason, filters=filters, slow=slow, widened_by=payload.widened_by)


def _at_home(rule: Rule, transports: tuple[str, ...], *, can_pin: bool) -> Placement:
    """Places a rule that can match an empty packet, which the prefilter never sees."""
    reason = "can match a packet without payload"
    has_state = any(map(_reads_session_state, rule.options))
    if reach.names_application(rule) and reach.decides_whole_session(rule):
        return Placement(Place.HOME, reason, pins=_pins(rule))
    has_condition = has_state or (
        reach.names_application(rule) and "established" in reach.flow_words(rule)
    )
    # A guard would change how Suricata runs a rule that has no condition of its own.
    if has_condition and can_pin and _can_guard(rule):
        return Placement(Place.HOME, reason, pins=_pins(rule), guard=True)
    return Placement(Place.HOME, reason, stay_home=_headers(rule, transports))


def _can_guard(rule: Rule) -> bool:
    wants_stream = rule.header.protocol == "tcp-stream" or "only_stream" in reach.flow_words(rule)
    return reach.is_tcp_only(rule) and rule.keywords <= keywords.GUARDABLE and not wants_stream


def _headers(rule: Rule, transports: tuple[str, ...]) -> tuple[Header, ...]:
    return tuple(rule.header.over(transport) for transport in transports)


def _pins(rule: Rule) -> tuple[Match, Match]:
    """A pin for each direction, since Suricata detects each direction's protocol separately."""
    conditions = list(filter(_reads_session_state, rule.options))
    if reach.names_application(rule):
        conditions.append(Option("app-layer-protocol", rule.header.protocol))
    header = rule.header.over("tcp")
    return Match(header, tuple(conditions)), Match(header.reversed(), tuple(conditions))


def _reads_session_state(option: Option) -> bool:
    """Whether it tests flowbits or a flowint, which only packets inspected at home change."""
    if option.name == "flowbits":
        return option.arguments[0] in ("isset", "isnotset")
    return option.name == "flowint" and not _FLOWINT_TESTS.isdisjoint(option.arguments[1:2])


def _is_selective(options: tuple[Option, ...]) -> bool:
    """Estimates whether few packets of bulk data will match. A wrong guess costs only speed."""
    literal_bytes = sum(_length(option.value) for option in options if is_literal(option))
    names = {option.name for option in options}
    small = any(option.name == "dsize" and option.value[:1] != ">" for option in options)
    return small or literal_bytes >= (1 if names & _ANCHORS else 3)


def _length(content: str) -> int:
    text = content.strip('"')
    digits = sum(len(run.replace(" ", "")) for run in _HEX_RUN.findall(text))
    return digits // 2 + len(_HEX_RUN.sub("", text))
