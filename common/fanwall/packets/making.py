"""Builds the IP packets that the firewall itself sends: ICMP messages and TCP resets."""

import struct
from enum import Enum

from fanwall.flows import ADDRESS_BITS, TCP, Flow
from fanwall.packets.parsing import (
    ACK,
    FIN,
    ICMP_HEADER,
    ICMP_OF,
    IPV4_HEADER,
    IPV6_HEADER,
    RST,
    SYN,
    Packet,
)
from fanwall.packets.rewriting import seal_ipv4, seal_transport

ECHO_REQUEST = {4: 8 << 8, 6: 128 << 8}  # type and code, as Flow.destination_port holds them
_ECHO_REPLY = {4: 0, 6: 129}
_LONGEST_QUOTE = {4: 576 - IPV4_HEADER - ICMP_HEADER, 6: 1280 - IPV6_HEADER - ICMP_HEADER}
_TTL = 64


class Error(Enum):
    """Each value is the (type, code) in ICMP, then the (type, code) in ICMPv6."""

    NO_ROUTE = (3, 0), (1, 0)
    HOST_UNREACHABLE = (3, 1), (1, 3)
    PORT_UNREACHABLE = (3, 3), (1, 4)
    PROHIBITED = (3, 13), (1, 1)
    TOO_BIG = (3, 4), (2, 0)
    TIME_EXCEEDED = (11, 0), (3, 0)


def ip_packet(
    version: int, protocol: int, source: int, destination: int, body: bytes, ttl: int = _TTL
) -> bytes:
    """Fills in the checksum of `body`, which is TCP, UDP or ICMP."""
    width = ADDRESS_BITS[version] // 8
    addresses = source.to_bytes(width) + destination.to_bytes(width)
    if version == 6:
        ip = bytearray(struct.pack("!IHBB", 6 << 28, len(body), protocol, ttl))
    else:
        ip = bytearray(struct.pack("!BxH4xBB2x", 0x45, IPV4_HEADER + len(body), ttl, protocol))
    ip += addresses + body
    if version == 4:
        seal_ipv4(ip)
    seal_transport(ip, Flow(version, protocol, source, destination), len(ip) - len(body))
    return bytes(ip)


def icmp(
    version: int, source: int, destination: int, kind: tuple[int, int], rest: bytes, ttl: int = _TTL
) -> bytes:
    return ip_packet(
        version, ICMP_OF[version], source, destination, bytes((*kind, 0, 0)) + rest, ttl
    )


def error_about(packet: Packet, error: Error, source: int, mtu: int = 0) -> bytes:
    version = packet.flow.version
    rest = mtu.to_bytes(4) + packet.ip[: _LONGEST_QUOTE[version]]
    return icmp(version, source, packet.flow.source, error.value[version == 6], rest)


def echo_reply(request: Packet) -> bytes:
    flow = request.flow
    rest = request.ip[request.transport + 4 :]
    reply = icmp(flow.version, flow.destination, flow.source, (_ECHO_REPLY[flow.version], 0), rest)
    if flow.version == 6:
        return reply
    # Reuse the request's IP id, since a reply that leaves in fragments needs a distinct one.
    numbered = bytearray(reply[:4] + request.ip[4:6] + reply[6:])
    seal_ipv4(numbered)
    return bytes(numbered)


def reset(segment: Packet) -> bytes:
    """The RST that a closed port would answer with (RFC 9293, 3.10.7.1)."""
    flow, flags = segment.flow, segment.tcp_flags
    seq, ack = struct.unpack_from("!II", segment.ip, segment.transport + 4)
    length = len(segment.data) + bool(flags & (SYN | FIN))
    numbers = (ack, 0, RST) if flags & ACK else (0, (seq + length) % 2**32, RST | ACK)
    body = struct.pack(
        "!HHIIBB6x", flow.destination_port, flow.source_port, *numbers[:2], 5 << 4, numbers[2]
    )
    return ip_packet(flow.version, TCP, flow.destination, flow.source, body)
