"""Internet checksums, and changing a packet's ends."""

from fanwall.flows import ICMP, ICMP6, TCP, UDP
from fanwall.packets.parsing import ones_sum
from fanwall_replay.packets import Ends, Packet

CHECKSUM_POSITION = {TCP: 16, UDP: 6, ICMP: 2, ICMP6: 2}  # in the transport header
IPV4_CHECKSUM_POSITION = 10

_MODULUS = 0xFFFF
_ADDRESSES_POSITION = {4: 12, 6: 8}


def pseudo_header_sum(ends: Ends, length: int) -> int:
    if ends.protocol == ICMP:
        return 0
    return (ones_sum(ends.source + ends.destination) + ends.protocol + length) % _MODULUS


def put(frame: bytearray, position: int, value: int, size: int = 2) -> None:
    frame[position : position + size] = value.to_bytes(size)


def seal_ip(frame: bytearray, packet: Packet) -> None:
    """Sets the IPv4 header's checksum, in a frame that is laid out like `packet`."""
    if packet.version == 4:
        position = packet.network + IPV4_CHECKSUM_POSITION
        put(frame, position, 0)
        put(frame, position, -ones_sum(frame[packet.network : packet.transport]) % _MODULUS)


def seal_transport(frame: bytearray, ends: Ends, transport: int, end: int) -> None:
    position = transport + CHECKSUM_POSITION[ends.protocol]
    put(frame, position, 0)
    total = pseudo_header_sum(ends, end - transport) + ones_sum(frame[transport:end])
    _put_checksum(frame, position, -total, ends.protocol)


def _put_checksum(frame: bytearray, position: int, value: int, protocol: int) -> None:
    put(frame, position, value % _MODULUS or (0xFFFF if protocol == UDP else 0))


def readdress(packet: Packet, ends: Ends, quoted: Ends | None = None) -> bytes:
    """The frame with other addresses and ports, and for an ICMP error others in its quote.

    Checksums are adjusted, so that a wrong one stays wrong and a first fragment's stays right.
    """
    frame = bytearray(packet.frame)
    if quoted and (quote := packet.quoted()):
        _readdress(frame, quote, quoted)
    _readdress(frame, packet, ends)
    return bytes(frame)


def _readdress(frame: bytearray, packet: Packet, ends: Ends) -> None:
    old, transport, end = packet.ends, packet.transport, packet.end
    addresses = packet.network + _ADDRESSES_POSITION[packet.version]
    frame[addresses : addresses + 2 * len(ends.source)] = ends.source + ends.destination
    if packet.version == 4:
        change = ones_sum(old.source + old.destination) - ones_sum(ends.source + ends.destination)
        position = packet.network + IPV4_CHECKSUM_POSITION
        put(frame, position, (ones_sum(frame[position : position + 2]) + change) % _MODULUS)
    if not packet.has_transport_header:
        return
    if old.protocol in (TCP, UDP):
        put(frame, transport, ends.source_port << 16 | ends.destination_port, 4)
    elif packet.is_echo:
        put(frame, transport + 4, ends.source_port)

    position = transport + CHECKSUM_POSITION[old.protocol]
    checksum = int.from_bytes(frame[position : position + 2])
    if position + 2 > end or (old.protocol == UDP and checksum == 0):
        return
    before = pseudo_header_sum(old, 0) + ones_sum(packet.frame[transport:end])
    after = pseudo_header_sum(ends, 0) + ones_sum(frame[transport:end])
    _put_checksum(frame, position, checksum + before - after, old.protocol)
