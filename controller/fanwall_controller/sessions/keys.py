"""The lookup key of one direction of a session, packed small since there can be two million.

Keys are bytes because Python salts their hashes. With integers, a sender could force collisions.
"""

from struct import Struct

from fanwall.flows import ICMP, TCP, UDP, Fields, Flow, make_flow
from fanwall.packets.parsing import ICMP_OF
from fanwall.packets.rewriting import reverse

Key = bytes

# Zone, protocol, ports and addresses. The VLAN ids follow, unless both are 0.
_IPV4, _IPV6 = Struct("!BBHHII"), Struct("!BBHH16s16s")
_IPV6_BYTES, _unpack_ipv4 = _IPV6.size, Struct("!xBHHII").unpack_from
_UNTAGGED = (_IPV4.size, _IPV6.size)
KEY_LENGTHS = (*_UNTAGGED, *(length + 3 for length in _UNTAGGED))


def make_key(zone: int, vlan: int, flow: Flow) -> Key:
    version, protocol, source, destination, source_port, destination_port = flow
    if version == 4:
        key = _IPV4.pack(zone, protocol, source_port, destination_port, source, destination)
    else:
        addresses = source.to_bytes(16), destination.to_bytes(16)
        key = _IPV6.pack(zone, protocol, source_port, destination_port, *addresses)
    return key + vlan.to_bytes(3) if vlan else key


def vlan_in(key: Key) -> int:
    return 0 if len(key) in _UNTAGGED else int.from_bytes(key[-3:])


def reply_key(zone: int, vlan: int, flow: Flow) -> Key:
    """The key of the replies to a flow."""
    version, protocol, source, destination, source_port, destination_port = flow
    if version == 4 and protocol != ICMP and not vlan:
        return _IPV4.pack(zone, protocol, destination_port, source_port, destination, source)
    return make_key(zone, vlan, reverse(flow))


def service_in(client_key: Key, server_key: Key) -> tuple[int, int]:
    """A session's protocol, and its destination port after destination NAT."""
    protocol = client_key[1]
    if protocol in (TCP, UDP):
        return protocol, server_key[2] << 8 | server_key[3]
    return protocol, client_key[4] << 8 | client_key[5]


def flow_in(key: Key) -> Flow:
    version, (protocol, source_port, destination_port, source, destination) = _fields_in(key)
    return make_flow((version, protocol, source, destination, source_port, destination_port))


def _fields_in(key: Key) -> tuple[int, tuple[int, ...]]:
    if len(key) < _IPV6_BYTES:
        return 4, _unpack_ipv4(key)
    _, *ports, source, destination = _IPV6.unpack_from(key)
    return 6, (*ports, int.from_bytes(source), int.from_bytes(destination))


def ends_in(client_key: Key, server_key: Key) -> tuple[Fields, Fields]:
    """The client's flow as it arrives and as it leaves."""
    if len(client_key) < _IPV6_BYTES:
        version = 4
        protocol, source_port, destination_port, source, destination = _unpack_ipv4(client_key)
        _, server_port, outside_port, server, outside = _unpack_ipv4(server_key)
    else:
        version, fields = _fields_in(client_key)
        protocol, source_port, destination_port, source, destination = fields
        _, server_port, outside_port, server, outside = _fields_in(server_key)[1]
    if protocol == ICMP_OF[version]:  # the id is the source port in both directions
        server_port, outside_port = destination_port, server_port
    arrives = version, protocol, source, destination, source_port, destination_port
    return arrives, (version, protocol, outside, server, outside_port, server_port)
