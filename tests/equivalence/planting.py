"""Makes payloads that match a rule set's rules, and long sessions that carry them."""

import re
from collections import defaultdict
from ipaddress import ip_address

from fanwall.signatures.syntax import parse_rule
from fanwall_inspect.rules import keywords
from tests.equivalence.stories import DEPTH
from tests.support.traffic import CLIENT, SERVER, Connection, Datagrams

_SEGMENT = 1460
_PER_SESSION = 40
_CLEAN_SEGMENTS = 10  # between payloads
TIMES_IN_A_TAIL = 3
_PORT_VARIABLES = {
    "$HTTP_PORTS": 80,
    "$FILE_DATA_PORTS": 80,
    "$ORACLE_PORTS": 1521,
    "$SSH_PORTS": 22,
    "$DNP3_PORTS": 20000,
}
_ONLY_LITERALS = {
    *("content", "nocase", "fast_pattern", "offset", "depth", "startswith", "distance", "within"),
    *("flow", "msg", "sid", "rev", "classtype", "metadata", "reference", "target"),
}
_PLAIN_ADDRESSES = ("$HOME_NET", "$EXTERNAL_NET"), ("$EXTERNAL_NET", "$HOME_NET"), ("any", "any")
_PIECE = re.compile(r"\|([^|]*)\||\\?(.)")
_NUMERIC_MODIFIERS = ("offset", "distance")


def _literal(text):
    pieces = _PIECE.findall(text.strip()[1:-1])
    return b"".join(
        bytes.fromhex(digits.replace(" ", "")) + char.encode() for digits, char in pieces
    )


def payload_for(rule, rng):
    """A payload with the rule's literals in their places, which satisfies most rules."""
    contents = []
    for option in rule.options:
        if option.name == "content":
            negated = option.value.startswith("!")
            contents.append({"bytes": b"" if negated else _literal(option.value)})
        elif option.name in _NUMERIC_MODIFIERS and contents and option.value.lstrip("-").isdigit():
            contents[-1][option.name] = int(option.value)
        elif option.name in ("depth", "within", "startswith") and contents:
            contents[-1].setdefault("distance" if option.name == "within" else "offset", 0)
    payload, end = bytearray(), 0
    for content in contents:
        if content["bytes"]:
            start = end + content["distance"] if "distance" in content else len(payload)
            start = max(content.get("offset", start), 0)
            end = start + len(content["bytes"])
            payload += rng.randbytes(max(end - len(payload), 0))
            payload[start:end] = content["bytes"]
    if size := re.fullmatch(r"(>?)\s*(\d+)(<>\d+)?", rule.first("dsize")):
        wanted = int(size[2]) + bool(size[1] or size[3])
        payload += rng.randbytes(max(wanted - len(payload), 0))
    elif not rule.first("dsize") and "isdataat" in rule.keywords and "!" not in str(rule):
        payload = payload.ljust(_SEGMENT, b"A")
    return bytes(payload)


def _port(text, otherwise):
    first = re.match(r"\[?(\$\w+|\d+)", text)
    if not first:
        return otherwise
    return max(int(first[1]), 1) if first[1].isdigit() else _PORT_VARIABLES.get(first[1], otherwise)


def _route(rule):
    """The protocol, whether the client is at home, both ports, and the side that sends."""
    header, flow = rule.header, rule.first("flow")
    side = SERVER if "to_client" in flow or "from_server" in flow else CLIENT
    from_home = header.source != "$EXTERNAL_NET" and header.destination != "$HOME_NET"
    ports = _port(header.source_port, 40000), _port(header.destination_port, 40001)
    protocol = "udp" if header.protocol == "udp" else "tcp"
    return protocol, from_home == (side == CLIENT), ports[:: 1 if side == CLIENT else -1], side


def sure_to_match(rule_text):
    """The sids of the rules that ask only for literals in one packet, on ports of no protocol."""
    return {
        int(rule.first("sid"))
        for rule in filter(None, map(parse_rule, rule_text.splitlines()))
        if "content" in rule.keywords
        and rule.keywords <= _ONLY_LITERALS
        and "only_stream" not in rule.first("flow")
        and rule.action == "alert"
        and rule.header.protocol in ("tcp", "udp")
        and (rule.header.source, rule.header.destination) in _PLAIN_ADDRESSES
        and rule.header.source_port == rule.header.destination_port == "any"
    }


def planted_sessions(rule_text, rng):
    """Returns each session's frames, and how many frames in all come after a head."""
    groups = defaultdict(list)
    for rule in filter(None, map(parse_rule, rule_text.splitlines())):
        if "content" in rule.keywords and rule.keywords.isdisjoint(keywords.APPLICATION):
            payload = payload_for(rule, rng)
            if 0 < len(payload) <= _SEGMENT and not rule.action.startswith("#"):
                groups[_route(rule)].append(payload)
    sessions, tail_frames = [], 0
    for route, payloads in groups.items():
        for start in range(0, len(payloads), _PER_SESSION):
            frames, head = _session(len(sessions), route, payloads[start:][:_PER_SESSION], rng)
            sessions.append(frames)
            tail_frames += len(frames) - head
    return sessions, tail_frames


def _session(number, route, payloads, rng):
    protocol, client_at_home, ports, side = route
    hosts = [str(ip_address(network) + 1 + number) for network in ("10.0.0.0", "64.0.0.0")]
    ends = zip(hosts[:: 1 if client_at_home else -1], ports, strict=True)
    if protocol == "udp":
        session = Datagrams(*ends).send(CLIENT, rng.randbytes(300)).send(SERVER, rng.randbytes(300))
    else:
        session = Connection(*ends).open()
        if ports[SERVER] == 80:  # lets `alert http` rules see raw payload
            session.send(CLIENT, b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % 2**30)
            session.send(SERVER, b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % 2**30)
        else:
            session.send(1 - side, rng.randbytes(100))
        before = rng.randbytes(3000) + payloads[0]
        across = rng.randbytes(max(DEPTH - len(before) - len(payloads[-1]) // 2, 0)) + payloads[-1]
        session.send(side, before + across)
    head = len(session.frames)

    def send_clean(segments):
        for _ in range(segments):
            data = rng.randbytes(_SEGMENT)
            session.send(side, data) if protocol == "udp" else session.push(side, data)

    send_clean(50)
    for payload in payloads * TIMES_IN_A_TAIL:
        session.send(side, payload)
        send_clean(_CLEAN_SEGMENTS)
    if protocol == "tcp":
        session.acknowledge(1 - side).close()
    return session.frames, head
