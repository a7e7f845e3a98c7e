"""The addresses and ports by which replay tells conversations apart."""

from fanwall.flows import ICMP, ICMP6, Flow, make_flow
from fanwall.packets.parsing import ICMP4_ERRORS, IP_HEADER, Packet, parse_ip_leniently

# One direction of a conversation. It differs from a packet's flow only for ICMP: both ports are
# the id of an echo request or reply, and 0 for any other message, so a reply swaps them as in TCP.
Ends = Flow

_ICMP = ICMP, ICMP6
_ECHOES = {(ICMP, 0), (ICMP, 8), (ICMP6, 128), (ICMP6, 129)}
_ERRORS = {(ICMP, kind) for kind in ICMP4_ERRORS} | {(ICMP6, kind) for kind in (1, 2, 3, 4)}


def ends_of(packet: Packet) -> Ends:
    flow = packet.flow
    if flow.protocol not in _ICMP or packet.icmp_type is None:
        return flow
    port = flow.source_port if (flow.protocol, packet.icmp_type) in _ECHOES else 0
    return make_flow((*flow[:4], port, port))


def swapped(ends: Ends) -> Ends:
    version, protocol, source, destination, source_port, destination_port = ends
    return make_flow((version, protocol, destination, source, destination_port, source_port))


def flow_with(packet: Packet, ends: Ends) -> Flow:
    """The flow to translate the packet to, so that it has these ends."""
    flow = packet.flow
    if packet.icmp_type is None:
        return ends
    ident = ends.source_port if (flow.protocol, packet.icmp_type) in _ECHOES else flow.source_port
    return make_flow((*ends[:4], ident, flow.destination_port))


def quoted(packet: Packet) -> Packet | None:
    """The packet that an ICMP error quotes. None for any other packet."""
    protocol = packet.flow.protocol
    if protocol not in _ICMP or (protocol, packet.icmp_type) not in _ERRORS:
        return None
    return parse_ip_leniently(b"", packet.data, packet.flow.version, quoted=True)


def takes_slow_path(packet: Packet) -> bool:
    """Whether the controller forwards it: a fragment, an ICMP error, or one with IP options."""
    flow = packet.flow
    if packet.fragment or packet.transport > IP_HEADER[flow.version]:
        return True
    return flow.protocol in _ICMP and quoted(packet) is not None
