"""Finds the headers of an Ethernet frame, including the kinds that the switch cannot parse.

`parse_frame` is strict: it refuses any packet that the firewall must not forward. `parse_leniently`
is for captures, where an invalid packet must still be assigned to its conversation.
"""

import struct
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from fanwall.flows import ICMP, ICMP6, TCP, UDP, WITH_PORTS, Flow, make_flow
from fanwall.headers import CONSTANTS, ENUMS, MACS

ETHER_TYPES = {4: CONSTANTS["TYPE_IPV4"], 6: CONSTANTS["TYPE_IPV6"]}
TYPE_IPV4, TYPE_IPV6, TYPE_VLAN = (
    CONSTANTS[f"TYPE_{name}"].to_bytes(2) for name in ("IPV4", "IPV6", "VLAN")
)
ICMP_OF = {4: ICMP, 6: ICMP6}
IPV4_HEADER, IPV6_HEADER, TCP_HEADER, ICMP_HEADER = 20, 40, 20, 8
IP_HEADER = {4: IPV4_HEADER, 6: IPV6_HEADER}
ICMP4_ERRORS = {3, 4, 5, 11, 12}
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
_VALID_FLAGS = {SYN, SYN | ACK, ACK, FIN | ACK, RST, RST | ACK}
_SOURCE_ROUTE_OPTIONS = {131, 137}
_HOP_BY_HOP, _ROUTING, _AUTHENTICATION = (
    ENUMS["extension_t"][name] for name in ("HOP_BY_HOP", "ROUTING", "AUTHENTICATION")
)
_EXTENSIONS = set(ENUMS["extension_t"].values())
# Lenient parsing treats the rare extension headers as upper-layer protocols.
_COMMON_EXTENSIONS = _EXTENSIONS - {
    ENUMS["extension_t"][name] for name in ("MOBILITY", "HOST_IDENTITY", "SHIM6")
}
_MAX_EXTENSIONS = 8


class Drop(Exception):
    """The packet must be dropped. The argument is the drop reason that counts it."""


class Fragment(NamedTuple):
    ident: int
    offset: int  # of its data in the datagram, in bytes
    more: bool
    shared: int  # length of the headers that every fragment repeats
    protocol_at: int  # offset of the next-protocol field in the last of the repeated headers


@dataclass(slots=True)
class Packet:
    link: bytes  # MAC addresses, any VLAN tags, and the EtherType
    ip: bytes  # the IP packet, without Ethernet padding
    flow: Flow  # its ports are 0 if no transport header was parsed, as in a fragment
    transport: int  # where the transport header, or a fragment's data, starts in `ip`
    fragment: Fragment | None = None
    tcp_flags: int = 0  # only FIN, SYN, RST and ACK
    payload: int = 0  # where the transport header ends in `ip`; 0 if none was parsed
    padding: bytes = b""  # what follows the IP packet in the frame; only lenient parsing keeps it

    @property
    def frame(self) -> bytes:
        return self.link + self.ip + self.padding

    @property
    def data(self) -> bytes:
        return self.ip[self.payload or self.transport :]

    @property
    def is_tcp(self) -> bool:
        return self.flow.protocol == TCP and self.payload > 0

    @property
    def icmp_type(self) -> int | None:
        has_type = self.payload and self.flow.protocol in (ICMP, ICMP6)
        return self.ip[self.transport] if has_type else None

    @property
    def ident(self) -> int:
        """The IP identification field. IPv6 has one only in a fragment header."""
        if self.flow.version == 4:
            return int.from_bytes(self.ip[4:6])
        return self.fragment.ident if self.fragment else 0

    @property
    def fragment_offset(self) -> int:
        return self.fragment.offset if self.fragment else 0

    @property
    def is_fragment(self) -> bool:
        """False for an IPv6 atomic fragment, which has a fragment header but is whole."""
        return self.fragment is not None and (self.fragment.more or self.fragment.offset > 0)

    @property
    def has_ip_options(self) -> bool:
        return self.transport > IP_HEADER[self.flow.version]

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
        return icmp_type in ICMP4_ERRORS if self.flow.version == 4 else icmp_type < 128

    @property
    def may_fragment(self) -> bool:
        return self.flow.version == 4 and not int.from_bytes(self.ip[6:8]) & DONT_FRAGMENT


def is_icmp(flow: Flow) -> bool:
    return flow.protocol == ICMP_OF[flow.version]


def ttl_offset(version: int) -> int:
    return 8 if version == 4 else 7


def ones_sum(data: bytes | bytearray) -> int:
    """The one's complement sum of 16-bit words (RFC 1071), with 0xffff given as 0."""
    return int.from_bytes(data) % 0xFFFF * (256 if len(data) % 2 else 1) % 0xFFFF


def type_position(frame: bytes, limit: int = sys.maxsize) -> int:
    """The offset of the EtherType, after any VLAN tags that start before `limit`."""
    at = MACS
    while frame[at : at + 2] in _TAG_TYPES and at < limit:
        at += _TAG
    return at


def claimed_source(frame: bytes) -> tuple[int, int]:
    """The IP version and source of a frame that the switch could parse, even an invalid one."""
    ip = frame[type_position(frame, _LAST_TYPE_AT) + 2 :]
    return (4, int.from_bytes(ip[12:16])) if ip[0] >> 4 == 4 else (6, int.from_bytes(ip[8:24]))


def padded_out(frame: bytes) -> bytes:
    """Pads a frame that the switch truncated with zeros, up to the length in its IP header."""
    at = type_position(frame, _LAST_TYPE_AT) + 2
    if frame[at] >> 4 == 4:
        return frame.ljust(at + int.from_bytes(frame[at + 2 : at + 4]), b"\0")
    return frame.ljust(at + IPV6_HEADER + int.from_bytes(frame[at + 4 : at + 6]), b"\0")


def parse_frame(frame: bytes) -> Packet:
    """Raises Drop unless the frame holds a valid IP packet."""
    start = type_position(frame, _LAST_TYPE_AT) + 2
    packet = parse_ip(frame[:start], frame[start:])
    if frame[start - 2] << 8 | frame[start - 1] != ETHER_TYPES[packet.flow.version]:
        raise Drop("malformed")
    return packet


def parse_ip(link: bytes, ip: bytes, quoted: bool = False) -> Packet:
    """A packet `quoted` in an ICMP error may be truncated, and may be a first fragment."""
    version = ip[0] >> 4 if ip else 0
    if version not in ETHER_TYPES:
        raise Drop("malformed")
    packet = (_parse_ipv4 if version == 4 else _parse_ipv6)(link, ip, quoted, True)
    if packet.fragment:
        if not quoted:
            return packet
        if packet.fragment.offset:
            raise Drop("icmp_unrelated")
        packet.fragment = None
    protocol = packet.flow[1]
    if protocol in WITH_PORTS or protocol == ICMP_OF[version]:
        _parse_transport(packet, quoted)
    return packet


def parse_leniently(frame: bytes) -> Packet | None:
    """None unless the frame holds a whole IP header, and as many bytes as that header states."""
    start = type_position(frame) + 2
    version = {TYPE_IPV4: 4, TYPE_IPV6: 6}.get(frame[start - 2 : start])
    return parse_ip_leniently(frame[:start], frame[start:], version) if version else None


def parse_ip_leniently(link: bytes, ip: bytes, version: int, quoted: bool = False) -> Packet | None:
    """Unlike `parse_ip`, this also reads the ports of a first fragment."""
    if len(ip) < IP_HEADER[version] or ip[0] >> 4 != version:
        return None
    packet = None
    with suppress(Drop):  # a packet with a bad transport header keeps what was parsed so far
        packet = (_parse_ipv4 if version == 4 else _parse_ipv6)(link, ip, quoted, False)
        packet.padding = ip[len(packet.ip) :]
        if not packet.fragment_offset and packet.flow.protocol in (TCP, UDP, ICMP, ICMP6):
            _parse_transport(packet, quoted)
    return packet


def _trimmed(ip: bytes, length: int, header: int, quoted: bool) -> bytes:
    if length < header or len(ip) < (header if quoted else length):
        raise Drop("bad_length")
    return ip[:length]


def _parse_ipv4(link: bytes, ip: bytes, quoted: bool, strict: bool) -> Packet:
    header = (ip[0] & 0xF) * 4
    if len(ip) < IPV4_HEADER or header < IPV4_HEADER:
        raise Drop("bad_length")
    length, ident, place, protocol, source, destination = _IPV4.unpack_from(ip)
    if not strict and _ignores_length(length, protocol, quoted):
        length = len(ip)
    if length != len(ip) or length < header:
        ip = _trimmed(ip, length, header, quoted)
    if strict:
        if int.from_bytes(ip[:header]) % 0xFFFF:  # ones_sum(), inlined for speed
            raise Drop("bad_checksum")
        if header > IPV4_HEADER:
            _screen_options(ip[IPV4_HEADER:header])
    fragment = None
    if place & 0x3FFF:
        fragment = Fragment(ident, (place & 0x1FFF) * 8, bool(place & MORE_FRAGMENTS), header, 9)
    return Packet(link, ip, make_flow((4, protocol, source, destination, 0, 0)), header, fragment)


def _ignores_length(stated: int, protocol: int, quoted: bool) -> bool:
    """A quote is only the start of a packet, and TCP segmentation offload may state length 0."""
    return quoted or (stated == 0 and protocol == TCP)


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


def _parse_ipv6(link: bytes, ip: bytes, quoted: bool, strict: bool) -> Packet:
    stated = int.from_bytes(ip[4:6])
    if strict:
        ip = _trimmed(ip, IPV6_HEADER + stated, IPV6_HEADER, quoted)
    protocol_at, start, extensions = 6, IPV6_HEADER, 0
    fragment: Fragment | None = None
    while (protocol := ip[protocol_at]) in (_EXTENSIONS if strict else _COMMON_EXTENSIONS):
        if strict:
            if fragment and not quoted:  # the rest is parsed after reassembly
                break
            _screen_extension(ip, protocol, start)
        elif (fragment and fragment.offset) or len(ip) < start + 8:
            break
        length = (ip[start + 1] + 2) * 4 if protocol == _AUTHENTICATION else (ip[start + 1] + 1) * 8
        if protocol == IPV6_FRAGMENT:
            place, ident = struct.unpack_from("!HI", ip, start + 2)
            fragment = Fragment(ident, place & 0xFFF8, bool(place & 1), start, protocol_at)
            length = 8
        protocol_at, start, extensions = start, start + length, extensions + 1
        if start > len(ip) or (strict and extensions > _MAX_EXTENSIONS):
            raise Drop("malformed")
    if not strict and not _ignores_length(stated, protocol, quoted):
        ip = _trimmed(ip, IPV6_HEADER + stated, start, quoted)
    flow = make_flow((6, protocol, int.from_bytes(ip[8:24]), int.from_bytes(ip[24:40]), 0, 0))
    return Packet(link, ip, flow, start, fragment)


def _screen_extension(ip: bytes, protocol: int, start: int) -> None:
    if len(ip) < start + 8 or (protocol == _HOP_BY_HOP and start != IPV6_HEADER):
        raise Drop("malformed")
    if protocol == _ROUTING and (ip[start + 2] == 0 or ip[start + 3]):  # type 0, or segments left
        raise Drop("source_route")


def _parse_transport(packet: Packet, quoted: bool) -> None:
    """Fills in the ports before it checks flags and UDP's length, as lenient parsing needs them."""
    version, protocol, source, destination, _, _ = packet.flow
    ip, start = packet.ip, packet.transport
    room, size = len(ip) - start, 8
    is_tcp = protocol == TCP and not quoted
    if room < (TCP_HEADER if is_tcp else size):
        raise Drop("bad_length")
    if is_tcp and not TCP_HEADER <= (size := (ip[start + 12] >> 4) * 4) <= room:
        raise Drop("bad_length")
    first, second, third = _THREE_WORDS.unpack_from(ip, start)
    if protocol not in WITH_PORTS:  # ICMP: the echo id, then the type and code
        first, second = third, first
    packet.flow = make_flow((version, protocol, source, destination, first, second))
    packet.payload = start + size
    if is_tcp:
        packet.tcp_flags = ip[start + 13] & _STATE_FLAGS
        if packet.tcp_flags not in _VALID_FLAGS:
            raise Drop("bad_flags")
    elif protocol == UDP and not quoted and not 8 <= third <= room:
        raise Drop("bad_length")
