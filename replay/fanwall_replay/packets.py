"""Where the headers of a captured frame are, and whose it is.

Unlike the controller's parser this screens nothing: an unfit packet must still enter on the right
side, and one that was left to a network card is unfit until it is completed.
"""

import struct
from typing import NamedTuple

from fanwall.flows import ICMP, ICMP6, TCP, UDP
from fanwall.headers import CONSTANTS, MACS
from fanwall.packets.parsing import (
    ICMP_HEADER,
    IPV4_HEADER,
    IPV6_FRAGMENT,
    IPV6_HEADER,
    MORE_FRAGMENTS,
)

TYPE_IPV4, TYPE_IPV6, TYPE_VLAN, TYPE_ARP = (
    CONSTANTS[f"TYPE_{name}"].to_bytes(2) for name in ("IPV4", "IPV6", "VLAN", "ARP")
)
IP_HEADER = {4: IPV4_HEADER, 6: IPV6_HEADER}

_TAG_TYPES = [
    CONSTANTS[f"TYPE_{kind}VLAN"].to_bytes(2) for kind in ("", "SERVICE_", "OLD_SERVICE_")
]
_IPV6_OPTIONS = (0, 43, 60)
_AUTHENTICATION = 51
_SHORTEST_HEADER = {TCP: 20, UDP: 8, ICMP: ICMP_HEADER, ICMP6: ICMP_HEADER}
_ECHOES = {(ICMP, 0), (ICMP, 8), (ICMP6, 128), (ICMP6, 129)}
_ERRORS = {(ICMP, kind) for kind in (3, 4, 5, 11, 12)} | {(ICMP6, kind) for kind in (1, 2, 3, 4)}
_IPV4 = struct.Struct("!BxHHHxBxx4s4s")
_IPV6 = struct.Struct("!B3xHBx16s16s")
_IPV6_FRAGMENT = struct.Struct("!BxHI")
_PORTS = struct.Struct("!HH")


class Ends(NamedTuple):
    """One direction of a conversation. Both ports of a ping are its id."""

    protocol: int
    source: bytes
    destination: bytes
    source_port: int = 0
    destination_port: int = 0

    def reverse(self) -> "Ends":
        protocol, source, destination, source_port, destination_port = self
        return Ends(protocol, destination, source, destination_port, source_port)


class Packet(NamedTuple):
    """An IP packet. Positions count from the start of `frame`."""

    frame: bytes
    version: int
    ends: Ends
    network: int
    transport: int
    payload: int  # equals `transport` if there is no transport header that we know
    end: int  # before any Ethernet padding
    id: int
    fragment_offset: int  # in bytes
    more_fragments: bool

    @property
    def is_fragment(self) -> bool:
        return self.more_fragments or self.fragment_offset > 0

    @property
    def has_transport_header(self) -> bool:
        return self.payload > self.transport

    @property
    def has_ip_options(self) -> bool:
        return self.transport - self.network > IP_HEADER[self.version]

    @property
    def is_tcp(self) -> bool:
        return self.ends.protocol == TCP and self.has_transport_header

    @property
    def tcp_flags(self) -> int:
        return self.frame[self.transport + 13] if self.is_tcp else 0

    @property
    def icmp_type(self) -> int | None:
        is_icmp = self.ends.protocol in (ICMP, ICMP6) and self.has_transport_header
        return self.frame[self.transport] if is_icmp else None

    @property
    def is_echo(self) -> bool:
        return (self.ends.protocol, self.icmp_type) in _ECHOES

    @property
    def data(self) -> bytes:
        return self.frame[self.payload : self.end]

    def quoted(self) -> "Packet | None":
        """The packet that an ICMP error is about, as a view of the same frame."""
        if (self.ends.protocol, self.icmp_type) not in _ERRORS:
            return None
        return _parse_ip(self.frame, self.version, self.payload, self.end, quote=True)


def type_position(frame: bytes) -> int:
    """Where the EtherType is, after any VLAN tags."""
    position = MACS
    while frame[position : position + 2] in _TAG_TYPES:
        position += 4
    return position


def parse(frame: bytes) -> Packet | None:
    """None unless the frame holds a well-formed IP header and as many bytes as that claims."""
    position = type_position(frame)
    ether_type = frame[position : position + 2]
    if ether_type not in (TYPE_IPV4, TYPE_IPV6):
        return None
    return _parse_ip(frame, 4 if ether_type == TYPE_IPV4 else 6, position + 2, len(frame))


def _parse_ip(
    frame: bytes, version: int, network: int, limit: int, quote: bool = False
) -> Packet | None:
    if limit < network + IP_HEADER[version] or frame[network] >> 4 != version:
        return None
    if version == 4:
        first, length, ip_id, fragment, protocol, source, destination = _IPV4.unpack_from(
            frame, network
        )
        transport, end = network + (first & 0xF) * 4, network + length
        offset, more = (fragment & 0x1FFF) * 8, bool(fragment & MORE_FRAGMENTS)
    else:
        _, length, protocol, source, destination = _IPV6.unpack_from(frame, network)
        transport = network + IP_HEADER[6]
        end = transport + length
        ip_id, offset, more = 0, 0, False
        while not offset and transport + 8 <= limit:
            if protocol == IPV6_FRAGMENT:
                protocol, fragment, ip_id = _IPV6_FRAGMENT.unpack_from(frame, transport)
                offset, more, size = fragment & ~7, bool(fragment & 1), 8
            elif protocol in _IPV6_OPTIONS:
                protocol, size = frame[transport], (frame[transport + 1] + 1) * 8
            elif protocol == _AUTHENTICATION:
                protocol, size = frame[transport], (frame[transport + 1] + 2) * 4
            else:
                break
            transport += size
    # Segmentation offload may leave the length 0, and a quote is only a packet's beginning.
    if quote or (length == 0 and protocol == TCP):
        end = limit
    if not network + IP_HEADER[version] <= transport <= end <= limit:
        return None

    payload = transport if offset else _payload_position(frame, protocol, transport, end, quote)
    ports = (0, 0)
    if payload > transport:
        if protocol in (TCP, UDP):
            ports = _PORTS.unpack_from(frame, transport)
        elif (protocol, frame[transport]) in _ECHOES:
            echo_id = int.from_bytes(frame[transport + 4 : transport + 6])
            ports = (echo_id, echo_id)
    ends = Ends(protocol, source, destination, *ports)
    return Packet(frame, version, ends, network, transport, payload, end, ip_id, offset, more)


def _payload_position(frame: bytes, protocol: int, transport: int, end: int, quote: bool) -> int:
    size = _SHORTEST_HEADER.get(protocol, 0)
    if quote:
        size = min(size, 8)
    elif protocol == TCP and transport + size <= end:
        claimed = (frame[transport + 12] >> 4) * 4
        size = claimed if claimed >= size else 0
    return transport + size if transport + size <= end else transport
