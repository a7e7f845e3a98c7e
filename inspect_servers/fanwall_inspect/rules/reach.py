"""Whether a rule can match a packet that skips its home Suricata.

Such a packet is a plain TCP segment of an established session, past the reassembly depth or empty,
or a datagram of a UDP flow in which Suricata found no protocol. The agent sends all else home.
"""

import re
from collections.abc import Mapping

from fanwall.signatures.syntax import Option, Rule
from fanwall_inspect.rules import keywords
from fanwall_inspect.rules.payload import payload_of, reads_application_buffer

_BOTH = ("tcp", "udp")
_TRANSPORTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("tcp", "tcp-pkt", "tcp-stream"), ("tcp",)),
    **dict.fromkeys(("ip", "ip4", "ip6", "ipv4", "ipv6", "pkthdr"), _BOTH),
    **dict.fromkeys(("icmp", "icmpv4", "icmpv6", "sctp"), ()),
    "udp": ("udp",),
}
# Every other protocol in a header is an application's. One not listed here may use TCP or UDP.
_APPLICATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("ftp", "ftp-data", "http", "http1", "http2", "imap", "mqtt"), ("tcp",)),
    **dict.fromkeys(("pgsql", "rdp", "rfb", "smb", "smtp", "ssh", "telnet", "tls"), ("tcp",)),
    **dict.fromkeys(("doh2", "pop3", "websocket"), ("tcp",)),
    "mdns": ("udp",),
    **dict.fromkeys(("bittorrent-dht", "dhcp", "ike", "ntp", "quic", "snmp", "tftp"), ("udp",)),
}
_IP_PROTOCOLS = {"6": "tcp", "17": "udp", "tcp": "tcp", "udp": "udp"}
_OTHER_IP_PROTOCOL = re.compile(r"[1-9]\d*|icmp|igmp|gre|esp|ah|sctp|ospf|pim|vrrp")
_TCP_ONLY = frozenset({"flags", "tcp.flags", "tcp.hdr", "tcp.session", "stream_size"})
_NOT_ESTABLISHED = re.compile(r"((setup|closing)[\s,]*)+")
_TCP_FLAGS = re.compile(r"([+*]?)\s*([SAPRFU12CE]+)([+*]?)(?:\s*,\s*[SAPRFU12CE]+)?")
_MAY_BE_UNUSUAL = (
    keywords.CHECKSUMS | keywords.ANOMALIES | {"flags", "tcp.flags", "fragbits", "fragoffset"}
)
_VARIABLE = re.compile(r"\$([\w.-]+)")


def transports(rule: Rule) -> tuple[str, ...]:
    """Those of "tcp" and "udp" on which the rule could match an established session."""
    possible = set(_header_transports(rule))
    if rule.keywords & keywords.ICMP:
        return ()
    if rule.keywords & _TCP_ONLY:
        possible &= {"tcp"}
    if "udp.hdr" in rule.keywords:
        possible &= {"udp"}
    if "not_established" in flow_words(rule) and not runs_before_tracking(rule):
        possible &= {"udp"}  # an unanswered UDP flow is never established
    if any(_NOT_ESTABLISHED.fullmatch(option.value) for option in rule.all("tcp.session")):
        return ()
    for option in rule.all("ip_proto"):
        if option.value.lower() in _IP_PROTOCOLS:
            possible &= {_IP_PROTOCOLS[option.value.lower()]}
        elif _OTHER_IP_PROTOCOL.fullmatch(option.value.lower()):
            return ()
    return tuple(sorted(possible))


def is_tcp_only(rule: Rule) -> bool:
    return _header_transports(rule) == ("tcp",)


def _header_transports(rule: Rule) -> tuple[str, ...]:
    if "ip_proto" in rule.keywords:
        return _BOTH  # ip_proto replaces the header's protocol, if Suricata accepts it
    protocol = rule.header.protocol
    return _TRANSPORTS.get(protocol, _APPLICATIONS.get(protocol, _BOTH))


def names_application(rule: Rule) -> bool:
    return rule.header.protocol not in _TRANSPORTS


def reads_application_layer(rule: Rule) -> bool:
    return (
        not rule.keywords.isdisjoint(keywords.APPLICATION)
        or any(map(reads_application_buffer, rule.all("pcre")))
        or rule.header.arrow == "=>"  # a request and its response
        or _waits_for_transaction(rule)
    )


def _waits_for_transaction(rule: Rule) -> bool:
    """Whether a rule waits for a parser state. Suricata ignores that if it has a packet buffer."""
    hooked = bool(rule.header.hook) and names_application(rule)
    names_stage = hooked or "app-layer-state" in rule.keywords
    return names_stage and rule.keywords.isdisjoint(keywords.PACKET_BUFFERS)


def runs_before_tracking(rule: Rule) -> bool:
    """Whether a rule runs before the stream engine, where it sees encrypted payloads too."""
    return rule.header.hook in ("pre_flow", "pre_stream")


def needs_unusual_packet(rule: Rule) -> bool:
    return "only_frag" in flow_words(rule) or any(map(_is_unusual, rule.all(*_MAY_BE_UNUSUAL)))


def asks_for_probes_options(rule: Rule) -> bool:
    """Whether `ipopts` would match a UDP probe, whose mark follows an end-of-options byte."""
    wanted = {option.value.lower() for option in rule.all("ipopts")}
    return bool(wanted) and wanted <= {"any", "eol"} and not payload_of(rule).required


def runs_on_first_packets(rule: Rule, address_variables: Mapping[str, str]) -> bool:
    """Suricata tries some rules once per direction: on its first packet, or on recognising it."""
    if names_application(rule) or rule.header.hook or "content" in rule.keywords:
        return False
    rest = _beyond_addresses(rule)
    if any(option.name == "app-layer-protocol" for option in rest):
        return all(option.name == "app-layer-protocol" or _is_direction(option) for option in rest)
    addresses = f"{rule.header.source} {rule.header.destination}"
    return not rest and not _has_negation_or_range(addresses, address_variables)


def decides_whole_session(rule: Rule) -> bool:
    """A `drop` or `pass` that asks only for a protocol settles the session at its first match."""
    rationed = rule.all("threshold", "detection_filter")
    bare = all(map(_is_direction, _beyond_addresses(rule)))
    settles = rule.action in ("drop", "reject", "pass") and rule.scope != "packet"
    return settles and bare and not rationed


def flow_words(rule: Rule) -> list[str]:
    return [word.lower() for option in rule.all("flow") for word in option.arguments]


def _is_unusual(option: Option) -> bool:
    if option.name in ("flags", "tcp.flags"):
        return _needs_control_flag(option.value)
    if option.name in keywords.CHECKSUMS:
        return option.value.strip('"').lower() == "invalid"
    if option.name == "fragbits":
        return re.fullmatch(r"\+?\s*[DR]*M[DR]*", option.value.upper()) is not None
    if option.name == "fragoffset":
        return re.fullmatch(r">\s*\d+|[1-9]\d*", option.value) is not None
    return option.name in keywords.ANOMALIES


def _needs_control_flag(value: str) -> bool:
    """True only if every segment that matches has SYN, FIN, RST or URG set, or no flag at all."""
    if value == "0":
        return True
    match = _TCP_FLAGS.fullmatch(value)
    if not match:
        return False
    any_of = "*" in (match[1], match[3])
    is_control = [flag in "SFRU" for flag in match[2]]
    return all(is_control) if any_of else any(is_control)


def _beyond_addresses(rule: Rule) -> list[Option]:
    return [option for option in rule.options if not _suits_address_engine(option)]


def _suits_address_engine(option: Option) -> bool:
    if option.name in ("flowbits", "xbits", "hostbits"):
        return option.name != "flowbits" or option.arguments[0] in ("set", "noalert")
    return option.name in keywords.ADDRESS_ONLY


def _is_direction(option: Option) -> bool:
    directions = ("to_server", "to_client", "from_server", "from_client")
    return option.name == "flow" and option.value.lower() in directions


def _has_negation_or_range(addresses: str, variables: Mapping[str, str]) -> bool:
    """A negated address, or in Suricata 8 a range, takes a rule out of the IP-only engine."""
    seen: set[str] = set()
    pending = [addresses]
    while pending:
        text = pending.pop()
        if "!" in text or "-" in _VARIABLE.sub("", text):
            return True
        names = set(_VARIABLE.findall(text)) - seen
        seen |= names
        pending += [variables.get(name, "") for name in names]
    return False
