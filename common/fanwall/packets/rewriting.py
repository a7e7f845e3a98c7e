"""Translates packets. Checksums are patched, so a damaged packet stays damaged."""

from dataclasses import replace

from fanwall.flows import ICMP, TCP, UDP, Flow, make_flow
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
CHECKSUM_AT = {TCP: 16, UDP: 6, ICMP: 2}
_IPV4_CHECKSUM_AT = 10


def reverse(flow: Flow) -> Flow:
    """The flow of the packets that answer this one's."""
    version, protocol, source, destination, source_port, destination_port = flow
    if protocol != ICMP_OF[version]:
        return make_flow((version, protocol, destination, source, destination_port, source_port))
    icmp_type, code = divmod(destination_port, 256)
    opposite = _ICMP_OPPOSITES[version].get(icmp_type, icmp_type)
    return make_flow((version, protocol, destination, source, source_port, opposite << 8 | code))


def checksum(data: bytes | bytearray) -> bytes:
    return (-ones_sum(data) % 0xFFFF).to_bytes(2)


def seal_ipv4(ip: bytearray) -> None:
    """Works out the header's checksum."""
    ip[_IPV4_CHECKSUM_AT : _IPV4_CHECKSUM_AT + 2] = bytes(2)
    ip[_IPV4_CHECKSUM_AT : _IPV4_CHECKSUM_AT + 2] = checksum(ip[: (ip[0] & 0xF) * 4])


def _overwrite(ip: bytearray, at: int, new: bytes) -> int:
    """Returns what a checksum over these bytes must gain."""
    gain = ones_sum(ip[at : at + len(new)]) - ones_sum(new)
    ip[at : at + len(new)] = new
    return gain


def _patch(ip: bytearray, at: int, gain: int, protocol: int) -> None:
    if len(ip) < at + 2:  # a short quote
        return
    old = int.from_bytes(ip[at : at + 2])
    if protocol != UDP:
        ip[at : at + 2] = ((old + gain) % 0xFFFF).to_bytes(2)
    elif old:  # in UDP, 0 means no checksum
        ip[at : at + 2] = ((old + gain) % 0xFFFF or 0xFFFF).to_bytes(2)


def translated(packet: Packet, flow: Flow) -> Packet:
    """The packet with the addresses and ports of `flow`. Only IPv4 is ever translated."""
    if flow == packet.flow:
        return packet
    ip = bytearray(packet.ip)
    gain = _overwrite(ip, 12, flow.source.to_bytes(4) + flow.destination.to_bytes(4))
    seal_ipv4(ip)
    if flow.protocol == ICMP:  # its checksum leaves out the addresses
        gain = _overwrite(ip, packet.transport + 4, flow.source_port.to_bytes(2))
    elif flow.protocol in (TCP, UDP):
        ports = flow.source_port.to_bytes(2) + flow.destination_port.to_bytes(2)
        gain += _overwrite(ip, packet.transport, ports)
    if flow.protocol in CHECKSUM_AT:
        _patch(ip, packet.transport + CHECKSUM_AT[flow.protocol], gain, flow.protocol)
    return replace(packet, ip=bytes(ip), flow=flow)


def quote(error: Packet) -> Packet:
    return parse_ip(b"", error.ip[error.transport + ICMP_HEADER :], quoted=True)


def translated_error(error: Packet, source: int, flow: Flow) -> Packet:
    """An ICMP error from `source` that travels with `flow`, and so quotes the reverse of it."""
    quoted = quote(error)
    rewritten = translated(quoted, reverse(flow))
    if rewritten is not quoted:
        ip = bytearray(error.ip)
        gain = _overwrite(ip, error.transport + ICMP_HEADER, rewritten.ip)
        _patch(ip, error.transport + CHECKSUM_AT[ICMP], gain, ICMP)
        error = replace(error, ip=bytes(ip))
    return translated(error, error.flow._replace(source=source, destination=flow.destination))


def aged(packet: Packet) -> Packet:
    """One hop older."""
    ip = bytearray(packet.ip)
    ip[ttl_offset(packet.flow.version)] -= 1
    if packet.flow.version == 4:
        seal_ipv4(ip)
    return replace(packet, ip=bytes(ip))
