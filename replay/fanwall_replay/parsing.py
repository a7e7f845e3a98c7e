"""A shortcut through `parse_leniently` for most packets of a capture, each parsed three times."""

import struct

from fanwall.flows import TCP, make_flow
from fanwall.packets.parsing import (
    ACK,
    FIN,
    IPV4_HEADER,
    RST,
    SYN,
    TCP_HEADER,
    Packet,
    parse_leniently,
)

_LINK = 14
_PLAIN_IPV4 = b"\x08\x00\x45"  # untagged, and without options
_HEADERS = struct.Struct("!12x3sxH2xHxB2xIIHH8xBB6x")
_SHORTEST, _unpack = _HEADERS.size, _HEADERS.unpack_from
_FRAGMENT_BITS = 0x3FFF
_STATE_FLAGS = FIN | SYN | RST | ACK


def parse(frame: bytes) -> Packet | None:
    """Equals `parse_leniently`, and is three times as fast on a whole TCP segment over IPv4."""
    if len(frame) >= _SHORTEST:
        start, length, place, protocol, source, destination, port, to_port, offset, flags = _unpack(
            frame
        )
        payload, end = IPV4_HEADER + (offset >> 4) * 4, _LINK + length
        if (
            start == _PLAIN_IPV4
            and protocol == TCP
            and not place & _FRAGMENT_BITS
            and IPV4_HEADER + TCP_HEADER <= payload <= length
            and end <= len(frame)
        ):
            flow = make_flow((4, TCP, source, destination, port, to_port))
            link, ip, padding = frame[:_LINK], frame[_LINK:end], frame[end:]
            return Packet(link, ip, flow, IPV4_HEADER, None, flags & _STATE_FLAGS, payload, padding)
    return parse_leniently(frame)
