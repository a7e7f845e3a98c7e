"""Policies and frames: clients behind NAT, each session to another address."""

import random
import struct
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from scapy.utils import checksum

from fanwall.flows import TCP, UDP, Flow
from fanwall.policy.model import Interface

CLIENT, SERVER = "client", "server"
CLIENT_NETWORK, GATEWAY, OUTSIDE_ADDRESS = "10.0.1.1/24", "198.51.100.2", "198.51.100.1"
CLIENTS = IPv4Network(CLIENT_NETWORK, strict=False)
HOSTS = 16  # client addresses in use
ALLOWED_PORT, DENIED_PORT = 5001, 9
MANY_RULES, MANY_OBJECTS = 2502, 5000

SHORTEST = 64  # sizes count the four bytes of the frame check, which a veth leaves out
SIZES = {"64": [SHORTEST], "IMIX": [SHORTEST] * 7 + [594] * 4 + [1518], "1518": [1518]}

_FIRST_CLIENT = int(IPv4Address("10.0.1.2"))
_REMOTE, _REMOTE_BITS = int(IPv4Address("100.64.0.0")), 22
_FRAME_CHECK, _LINK_BYTES, _IP_BYTES = 4, 14, 20

_POLICY = f"""
interfaces:
  {CLIENT}: {{port: 1, zone: inside, addresses: [{CLIENT_NETWORK}]}}
  {SERVER}: {{port: 2, zone: outside, addresses: [{OUTSIDE_ADDRESS}/24]}}
routes:
  - {{to: 0.0.0.0/0, via: {GATEWAY}}}
nat:
  - {{from: inside, to: outside, masquerade: true}}
zones:
  inside: {{sessions: 1048576, sessions_per_source: 1048576,
           new_sessions: 999999, new_sessions_per_source: 999999}}
timeouts: {{udp: 1d}}
"""


class OtherRule(NamedTuple):
    """A rule that no session matches: it covers some of their addresses, but not their port."""

    objects: tuple[int, int]
    protocol: str
    port: int
    allows: bool


def other_rules(*, many_rules: bool) -> tuple[list[IPv4Network], list[OtherRule]]:
    """The address objects and rules that come before the rule that allows the sessions."""
    if not many_rules:
        return [], []
    chance = random.Random(0)
    objects = []
    for _ in range(MANY_OBJECTS - 1):
        spare = chance.choice([0, 0, 0, 2, 4, 6, 8])
        address = _REMOTE + (chance.getrandbits(_REMOTE_BITS) >> spare << spare)
        objects.append(IPv4Network((address, 32 - spare)))
    rules = [
        OtherRule(
            objects=(2 * number % len(objects), (2 * number + 1) % len(objects)),
            protocol=chance.choice(["tcp", "udp"]),
            port=chance.randint(10, 5000),
            allows=chance.choice([True, False]),
        )
        for number in range(MANY_RULES - 1)
    ]
    return objects, rules


def policy(*, many_rules: bool) -> str:
    objects, rules = other_rules(many_rules=many_rules)
    lines = [_POLICY, "addresses:", f"  clients: [{CLIENTS}]"]
    lines += [f"  a{number}: [{network}]" for number, network in enumerate(objects)]
    lines.append("rules:")
    for number, rule in enumerate(rules):
        named = ", ".join(f"a{each}" for each in rule.objects)
        service, action = f"{rule.protocol}/{rule.port}", "allow" if rule.allows else "deny"
        lines.append(
            f"  - {{name: r{number}, destination: [{named}], service: {service}, action: {action}}}"
        )
    services = f"[tcp/{ALLOWED_PORT}, udp/{ALLOWED_PORT}]"
    lines.append(
        f"  - {{name: out, from: inside, source: clients, service: {services}, action: allow}}"
    )
    return "\n".join(lines) + "\n"


def show_size(rules: int, sessions: int) -> str:
    if rules == 1:
        return "one rule and one session"
    return f"{rules:,} rules, {MANY_OBJECTS:,} objects and {sessions:,} sessions"


def flows(count: int, protocol: int = UDP, port: int = ALLOWED_PORT) -> list[Flow]:
    remotes = random.Random(port).sample(range(1 << _REMOTE_BITS), count)
    return [
        Flow(4, protocol, _FIRST_CLIENT + n % HOSTS, _REMOTE + remote, 1024 + n % 4096, port)
        for n, remote in enumerate(remotes)
    ]


def frame(interface: Interface, flow: Flow, size: int = SHORTEST, tcp_flags: int = 0) -> bytes:
    """A packet of zeros that arrives on `interface`."""
    length = size - _FRAME_CHECK - _LINK_BYTES
    inner = length - _IP_BYTES
    addresses = struct.pack("!II", flow.source, flow.destination)
    before = struct.pack("!HH", flow.source_port, flow.destination_port)
    if flow.protocol == TCP:
        before += struct.pack("!IIBBH", 1, 1, 0x50, tcp_flags, 0xFFFF)
    else:
        before += inner.to_bytes(2)
    total = checksum(addresses + struct.pack("!HH", flow.protocol, inner) + before) or 0xFFFF
    ip = struct.pack("!BxH4xBB", 0x45, length, 64, flow.protocol)
    packet = ip + checksum(ip + addresses).to_bytes(2) + addresses + before + total.to_bytes(2)
    return interface.mac.to_bytes(6) + b"\2\0\0\0\0\1\x08\0" + packet.ljust(length, b"\0")


def reply(frame: bytes, after_ports: bytes = b"") -> bytes:
    """Swaps the frame's MACs, addresses and ports, which leaves its checksums right."""
    ends = frame[6:12], frame[:6], frame[12:26], frame[30:34], frame[26:30], frame[36:38]
    return b"".join((*ends, frame[34:36], after_ports, frame[38 + len(after_ports) :]))
