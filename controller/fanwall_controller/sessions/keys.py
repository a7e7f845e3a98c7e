"""The lookup key of one direction of a session, packed small since there can be two million.

Keys are bytes because Python salts their hashes. With integers, a sender could force collisions.
"""

from struct import Struct

from fanwall.flows import TCP, UDP, Flow, make_flow

Key = bytes

# Zone, protocol, ports and addresses. The VLAN ids follow, unless both are 0.
_IPV4, _IPV6 = Struct("!BBHHII"), Struct("!BBHH16s16s")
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


def service_in(client_key: Key, server_key: Key) -> tuple[int, int]:
    """A session's protocol, and its destination port after destination NAT."""
    protocol = client_key[1]
    if protocol in (TCP, UDP):
        return protocol, server_key[2] << 8 | server_key[3]
    return protocol, client_key[4] << 8 | client_key[5]


def flow_in(key: Key) -> Flow:
    if len(key) < _IPV6.size:
        _, protocol, source_port, destination_port, source, destination = _IPV4.unpack_from(key)
        return make_flow((4, protocol, source, destination, source_port, destination_port))
    _, protocol, source_port, destination_port, *addresses = _IPV6.unpack_from(key)
    source, destination = map(int.from_bytes, addresses)
    return make_flow((6, protocol, source, destination, source_port, destination_port))
