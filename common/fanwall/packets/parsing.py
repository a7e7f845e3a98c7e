"""Parses and screens a frame, including the kinds that the switch cannot."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from fanwall.flows import ICMP, ICMP6, TCP, UDP, WITH_PORTS, Flow, make_flow
from fanwall.headers import CONSTANTS, ENUMS, MACS

ETHER_TYPES = {4: CONSTANTS["TYPE_IPV4"], 6: CONSTANTS["TYPE_IPV6"]}
ICMP_OF = {4: ICMP, 6: ICMP6}
IPV4_HEADER, IPV6_HEADER, ICMP_HEADER = 20, 40, 8
FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
DONT_FRAGMENT, MORE_FRAGMENTS = 0x4000, 0x2000
IPV6_FRAGMENT = ENUMS["extension_t"]["FRAGMENT"]
VLAN_BITS, VLAN_MASK = 12, 0xFFF

_TAG_TYPES = {
    CONSTANTS[name].to_bytes(2)
    for name in ("TYPE_VLAN", "TYPE_SERVICE_VLAN", "TYPE_OLD_SERVICE_VLAN")
}
_TAG = 4  # bytes
_LAST_TYPE_AT = MACS + CONSTANTS["MAX_VLANS"] * _TAG
_IPV4, _THREE_WORDS = struct.Struct("!2xHHHxB2xII"), struct.Struct("!HHH")
_STATE_FLAGS = FIN | SYN | RST | ACK
_PROPER_FLAGS = {SYN, SYN | ACK, ACK, FIN | ACK, RST, RST | ACK}
_ICMP4_ERRORS = {3, 4, 5, 11, 12}
_SOURCE_ROUTE_OPTIONS = {131, 137}
_HOP_BY_HOP, _ROUTING, _AUTHENTICATION = (
    ENUMS["extension_t"][name] for name in ("HOP_BY_HOP", "ROUTING", "AUTHENTICATION")
)
_EXTENSIONS = set(ENUMS["extension_t"].values())
_MAX_EXTENSIONS = 8


class Drop(Exception):
    """A packet that may not pass. The argument is the name that it is counted under."""


class Fragment(NamedTuple):
    ident: int
    offset: int  # of its data in the datagram, in bytes
    more: bool
    shared: int  # length of the headers that every fragment repeats
    protocol_at: int  # where those headers name the protocol that follows them


@dataclass(slots=True)
class Packet:
    link: bytes  # MAC addresses, any VLAN tags, and the type
    ip: bytes  # without the link's padding
    flow: Flow  # a fragment's has no ports
    transport: int  # where the transport header, or a fragment's data, starts in `ip`
    fragment: Fragment | None = None
    tcp_flags: int = 0  # only those that drive the state

    @property
    def frame(self) -> bytes:
        return self.link + self.ip

    @property
    def vlan(self) -> int:
        """The outer tag's id, with the inner tag's in the bits above it. No tag counts as 0."""
        outer = int.from_bytes(self.link[MACS + 2 : MACS + _TAG]) & VLAN_MASK
        inner = int.from_bytes(self.link[MACS + _TAG + 2 : MACS + 2 * _TAG]) & VLAN_MASK
        return inner << VLAN_BITS | outer

    @property
    def ttl(self) -> int:
        return self.ip[ttl_offset(self.flow.version)]

    @property
    def is_icmp_error(self) -> bool:
        if not is_icmp(self.flow) or self.fragment:
            return False
        icmp_type = self.flow.destination_port >> 8
        return icmp_type in _ICMP4_ERRORS if self.flow.version == 4 else icmp_type < 128

    @property
    def may_fragment(self) -> bool:
        return self.flow.version == 4 and not int.from_bytes(self.ip[6:8]) & DONT_FRAGMENT


def is_icmp(flow: Flow) -> bool:
    return flow.protocol == ICMP_OF[flow.version]


def ttl_offset(version: int) -> int:
    return 8 if version == 4 else 7


def ones_sum(data: bytes | bytearray) -> int:
    """The Internet checksum's sum, in which 0xffff is 0."""
    return int.from_bytes(data) % 0xFFFF * (256 if len(data) % 2 else 1) % 0xFFFF


def _ip_start(frame: bytes) -> int:
    at = MACS
    while frame[at : at + 2] in _TAG_TYPES and at < _LAST_TYPE_AT:
        at += _TAG
    return at + 2


def claimed_source(frame: bytes) -> tuple[int, int]:
    """The IP version and source of a frame that the switch could parse, even if it is unfit."""
    ip = frame[_ip_start(frame) :]
    return (4, int.from_bytes(ip[12:16])) if ip[0] >> 4 == 4 else (6, int.from_bytes(ip[8:24]))


def padded_out(frame: bytes) -> bytes:
    """A frame that the switch could parse, with zeros up to the length that its IP header gives."""
    at = _ip_start(frame)
    if frame[at] >> 4 == 4:
        return frame.ljust(at + int.from_bytes(frame[at + 2 : at + 4]), b"\0")
    return frame.ljust(at + IPV6_HEADER + int.from_bytes(frame[at + 4 : at + 6]), b"\0")


def parse_frame(frame: bytes) -> Packet:
    start = _ip_start(frame)
    packet = parse_ip(frame[:start], frame[start:])
    if frame[start - 2] << 8 | frame[start - 1] != ETHER_TYPES[packet.flow.version]:
        raise Drop("malformed")
    return packet


def parse_ip(link: bytes, ip: bytes, *, quoted: bool = False) -> Packet:
    """The quote in an ICMP error is cut short, and may be a datagram's first fragment."""
    version = ip[0] >> 4 if ip else 0
    if version not in ETHER_TYPES:
        raise Drop("malformed")
    packet = _parse_ipv4(link, ip, quoted) if version == 4 else _parse_ipv6(link, ip, quoted)
    if packet.fragment and quoted:
        if packet.fragment.offset:
            raise Drop("icmp_unrelated")
        packet.fragment = None
    if not packet.fragment:
        _parse_transport(packet, quoted)
    return packet


def _trimmed(ip: bytes, length: int, header: int, quoted: bool) -> bytes:
    if length < header or len(ip) < (header if quoted else length):
        raise Drop("bad_length")
    return ip[:length]


def _parse_ipv4(link: bytes, ip: bytes, quoted: bool) -> Packet:
    header = (ip[0] & 0xF) * 4
    if len(ip) < IPV4_HEADER or header < IPV4_HEADER:
        raise Drop("bad_length")
    length, ident, place, protocol, source, destination = _IPV4.unpack_from(ip)
    ip = _trimmed(ip, length, header, quoted)
    if ones_sum(ip[:header]):
        raise Drop("bad_checksum")
    if header > IPV4_HEADER:
        _screen_options(ip[IPV4_HEADER:header])
    fragment = None
    if place & 0x3FFF:
        fragment = Fragment(ident, (place & 0x1FFF) * 8, bool(place & MORE_FRAGMENTS), header, 9)
    return Packet(link, ip, make_flow((4, protocol, source, destination, 0, 0)), header, fragment)


def _screen_options(options: bytes) -> None:
    while options and options[0] != 0:
        if options[0] in _SOURCE_ROUTE_OPTIONS:
            raise Drop("source_route")
        if options[0] == 1:
            options = options[1:]
        elif len(options) >= 2 and 2 <= options[1] <= len(options):
            options = options[options[1] :]
        else:
            raise Drop("malformed")


def _parse_ipv6(link: bytes, ip: bytes, quoted: bool) -> Packet:
    ip = _trimmed(ip, IPV6_HEADER + int.from_bytes(ip[4:6]), IPV6_HEADER, quoted)
    protocol_at, start = 6, IPV6_HEADER
    fragment = None
    for _ in range(_MAX_EXTENSIONS + 1):
        protocol = ip[protocol_at]
        if protocol not in _EXTENSIONS or (fragment and not quoted):
            flow = Flow(6, protocol, int.from_bytes(ip[8:24]), int.from_bytes(ip[24:40]))
            return Packet(link, ip, flow, start, fragment)
        if len(ip) < start + 8 or (protocol == _HOP_BY_HOP and start != IPV6_HEADER):
            break
        length = (ip[start + 1] + 2) * 4 if protocol == _AUTHENTICATION else (ip[start + 1] + 1) * 8
        if protocol == IPV6_FRAGMENT:
            place, ident = struct.unpack_from("!HI", ip, start + 2)
            fragment = Fragment(ident, place & 0xFFF8, bool(place & 1), start, protocol_at)
            length = 8
        elif protocol == _ROUTING and (ip[start + 2] == 0 or ip[start + 3]):
            raise Drop("source_route")
        protocol_at, start = start, start + length
        if start > len(ip):
            break
    raise Drop("malformed")


def _parse_transport(packet: Packet, quoted: bool) -> None:
    version, protocol, source, destination, _, _ = packet.flow
    has_ports = protocol in WITH_PORTS
    if not has_ports and protocol != ICMP_OF[version]:
        return
    ip, start = packet.ip, packet.transport
    room = len(ip) - start
    if room < 8:
        raise Drop("bad_length")
    first, second, third = _THREE_WORDS.unpack_from(ip, start)
    if protocol == TCP and not quoted:
        if room < 20 or not 20 <= (ip[start + 12] >> 4) * 4 <= room:
            raise Drop("bad_length")
        packet.tcp_flags = ip[start + 13] & _STATE_FLAGS
        if packet.tcp_flags not in _PROPER_FLAGS:
            raise Drop("bad_flags")
    elif protocol == UDP and not quoted and not 8 <= third <= room:
        raise Drop("bad_length")
    if not has_ports:
        first, second = third, first
    packet.flow = make_flow((version, protocol, source, destination, first, second))
