"""The IP packets that the firewall sends on its own account."""

import struct
from enum import Enum

from fanwall.flows import ADDRESS_BITS, ICMP, TCP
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
from fanwall.packets.rewriting import CHECKSUM_AT, checksum, seal_ipv4

ECHO_REQUEST = {4: 8 << 8, 6: 128 << 8}  # as a flow's destination port
_ECHO_REPLY = {4: 0, 6: 129}
_LONGEST_QUOTE = {4: 576 - IPV4_HEADER - ICMP_HEADER, 6: 1280 - IPV6_HEADER - ICMP_HEADER}
_TTL = 64


class Error(Enum):
    """ICMP's type and code, then ICMPv6's."""

    NO_ROUTE = (3, 0), (1, 0)
    PORT_UNREACHABLE = (3, 3), (1, 4)
    PROHIBITED = (3, 13), (1, 1)
    TOO_BIG = (3, 4), (2, 0)
    TIME_EXCEEDED = (11, 0), (3, 0)


def _pseudo_header(version: int, protocol: int, source: int, destination: int, size: int) -> bytes:
    width = ADDRESS_BITS[version] // 8
    return source.to_bytes(width) + destination.to_bytes(width) + struct.pack("!II", protocol, size)


def ip_packet(
    version: int, protocol: int, source: int, destination: int, body: bytes, ttl: int = _TTL
) -> bytes:
    """Fills in the checksum of `body`, which is TCP, UDP or ICMP."""
    pseudo = _pseudo_header(version, protocol, source, destination, len(body))
    at = CHECKSUM_AT.get(protocol, CHECKSUM_AT[ICMP])
    body = body[:at] + checksum(body if protocol == ICMP else pseudo + body) + body[at + 2 :]
    if version == 6:
        return struct.pack("!IHBB", 6 << 28, len(body), protocol, ttl) + pseudo[:32] + body
    header = bytearray(struct.pack("!BxH4xBB2x", 0x45, IPV4_HEADER + len(body), ttl, protocol))
    header += pseudo[:8]
    seal_ipv4(header)
    return bytes(header) + body


def icmp(
    version: int, source: int, destination: int, kind: tuple[int, int], rest: bytes, ttl: int = _TTL
) -> bytes:
    return ip_packet(
        version, ICMP_OF[version], source, destination, bytes((*kind, 0, 0)) + rest, ttl
    )


def icmp_is_intact(packet: Packet) -> bool:
    version, protocol, source, destination = packet.flow[:4]
    body = packet.ip[packet.transport :]
    pseudo = _pseudo_header(version, protocol, source, destination, len(body))
    return checksum(body if version == 4 else pseudo + body) == bytes(2)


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
    named = bytearray(reply[:4] + request.ip[4:6] + reply[6:])  # in case it leaves in fragments
    seal_ipv4(named)
    return bytes(named)


def reset(segment: Packet) -> bytes:
    """The RST that a closed port would answer with (RFC 9293, 3.10.7.1)."""
    flow, flags = segment.flow, segment.tcp_flags
    seq, ack, words = struct.unpack_from("!IIB", segment.ip, segment.transport + 4)
    length = len(segment.ip) - segment.transport - (words >> 4) * 4 + bool(flags & (SYN | FIN))
    numbers = (ack, 0, RST) if flags & ACK else (0, (seq + length) % 2**32, RST | ACK)
    body = struct.pack(
        "!HHIIBB6x", flow.destination_port, flow.source_port, *numbers[:2], 5 << 4, numbers[2]
    )
    return ip_packet(flow.version, TCP, flow.destination, flow.source, body)
