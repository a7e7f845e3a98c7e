"""Checksums and NAT. Translation adjusts checksums incrementally, so a wrong one stays wrong."""

from dataclasses import replace

from fanwall.flows import ADDRESS_BITS, ICMP, ICMP6, TCP, UDP, Flow, make_flow
from fanwall.packets.parsing import (
    ICMP_HEADER,
    ICMP_OF,
    Packet,
    ones_sum,
    parse_ip,
    ttl_offset,
)

_ICMP_ANSWERS = {4: {8: 0, 13: 14}, 6: {128: 129}}
ICMP_REPLIES = {version: set(answers.values()) for version, answers in _ICMP_ANSWERS.items()}
_ICMP_OPPOSITES = {
    version: answers | {reply: request for request, reply in answers.items()}
    for version, answers in _ICMP_ANSWERS.items()
}
CHECKSUM_AT = {TCP: 16, UDP: 6, ICMP: 2, ICMP6: 2}  # in the transport header
IPV4_CHECKSUM_AT = 10
_ADDRESSES_AT = {4: 12, 6: 8}


def reverse(flow: Flow) -> Flow:
    """The flow of the replies to `flow`."""
    version, protocol, source, destination, source_port, destination_port = flow
    if protocol != ICMP_OF[version]:
        return make_flow((version, protocol, destination, source, destination_port, source_port))
    icmp_type, code = divmod(destination_port, 256)
    opposite = _ICMP_OPPOSITES[version].get(icmp_type, icmp_type)
    return make_flow((version, protocol, destination, source, source_port, opposite << 8 | code))


def checksum(data: bytes | bytearray) -> bytes:
    return (-ones_sum(data) % 0xFFFF).to_bytes(2)


def seal_ipv4(ip: bytearray) -> None:
    """Computes and stores the IPv4 header checksum."""
    ip[IPV4_CHECKSUM_AT : IPV4_CHECKSUM_AT + 2] = bytes(2)
    ip[IPV4_CHECKSUM_AT : IPV4_CHECKSUM_AT + 2] = checksum(ip[: (ip[0] & 0xF) * 4])


def pseudo_header_sum(flow: Flow, length: int) -> int:
    """What a transport checksum covers of the IP header. ICMP over IPv4 covers none of it."""
    if flow.protocol == ICMP:
        return 0
    return (flow.source + flow.destination + flow.protocol + length) % 0xFFFF


def transport_is_intact(packet: Packet) -> bool:
    """Whether the TCP, UDP or ICMP checksum is right."""
    segment = packet.ip[packet.transport :]
    return (pseudo_header_sum(packet.flow, len(segment)) + ones_sum(segment)) % 0xFFFF == 0


def seal_transport(ip: bytearray, flow: Flow, transport: int) -> None:
    """Computes and stores the checksum of the TCP, UDP or ICMP header at offset `transport`."""
    at = transport + CHECKSUM_AT[flow.protocol]
    ip[at : at + 2] = bytes(2)
    total = pseudo_header_sum(flow, len(ip) - transport) + ones_sum(ip[transport:])
    _store(ip, at, -total, flow.protocol)


def _store(ip: bytearray, at: int, value: int, protocol: int) -> None:
    """UDP sends a checksum of 0 as 0xffff, because 0 there means that it has none."""
    ip[at : at + 2] = (value % 0xFFFF or (0xFFFF if protocol == UDP else 0)).to_bytes(2)


def _overwrite(ip: bytearray, at: int, new: bytes) -> int:
    """Returns the amount to add to any checksum that covers these bytes."""
    gain = ones_sum(ip[at : at + len(new)]) - ones_sum(new)
    ip[at : at + len(new)] = new
    return gain


def _adjust(ip: bytearray, at: int, gain: int, protocol: int = 0) -> None:
    """Adds to a checksum, unless a truncated quote or a UDP datagram has none."""
    old = int.from_bytes(ip[at : at + 2])
    if len(ip) >= at + 2 and (old or protocol != UDP):
        _store(ip, at, old + gain, protocol)


def translated(packet: Packet, flow: Flow) -> Packet:
    """The packet with the addresses of `flow`, and its TCP or UDP ports or ICMP id."""
    if flow == packet.flow:
        return packet
    version, protocol, source, destination, source_port, destination_port = flow
    ip, transport, width = bytearray(packet.ip), packet.transport, ADDRESS_BITS[version] // 8
    addresses = source.to_bytes(width) + destination.to_bytes(width)
    gain = _overwrite(ip, _ADDRESSES_AT[version], addresses)
    if version == 4:
        _adjust(ip, IPV4_CHECKSUM_AT, gain)
    if packet.payload and protocol in CHECKSUM_AT:
        if protocol == ICMP:  # its checksum does not cover the addresses
            gain = 0
        if protocol in (TCP, UDP):
            gain += _overwrite(ip, transport, (source_port << 16 | destination_port).to_bytes(4))
        else:
            gain += _overwrite(ip, transport + 4, source_port.to_bytes(2))
        _adjust(ip, transport + CHECKSUM_AT[protocol], gain, protocol)
    return replace(packet, ip=bytes(ip), flow=flow)


def quote(error: Packet) -> Packet:
    return parse_ip(b"", error.ip[error.transport + ICMP_HEADER :], quoted=True)


def with_translated_quote(error: Packet, quoted: Packet, flow: Flow) -> Packet:
    """The ICMP error, with the packet that it quotes translated to `flow`."""
    if flow == quoted.flow:
        return error
    ip = bytearray(error.ip)
    gain = _overwrite(ip, error.transport + ICMP_HEADER, translated(quoted, flow).ip)
    _adjust(ip, error.transport + CHECKSUM_AT[ICMP], gain)
    return replace(error, ip=bytes(ip))


def translated_error(error: Packet, source: int, flow: Flow) -> Packet:
    """An ICMP error from `source` in the direction of `flow`, so quoting the reverse of `flow`."""
    error = with_translated_quote(error, quote(error), reverse(flow))
    return translated(error, error.flow._replace(source=source, destination=flow.destination))


def ttl_decremented(packet: Packet) -> Packet:
    ip = bytearray(packet.ip)
    ip[ttl_offset(packet.flow.version)] -= 1
    if packet.flow.version == 4:
        seal_ipv4(ip)
    return replace(packet, ip=bytes(ip))
