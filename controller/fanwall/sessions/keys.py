"""What the switch finds a session by, packed into one number: a million of them must be small."""

from fanwall.policy.model import ADDRESS_BITS, Flow

Key = int


def make_key(zone: int, vlan: int, flow: Flow) -> Key:
    version, protocol, source, destination, source_port, destination_port = flow
    rest = source_port << 45 | destination_port << 29 | protocol << 21 | vlan << 9 | zone << 3
    return (source << ADDRESS_BITS[version] | destination) << 61 | rest | version


def vlan_in(key: Key) -> int:
    return key >> 9 & 0xFFF


def flow_in(key: Key) -> Flow:
    rest = key & (1 << 61) - 1
    version = rest & 7
    source, destination = divmod(key >> 61, 1 << ADDRESS_BITS[version])
    return Flow(version, rest >> 21 & 0xFF, source, destination, rest >> 45, rest >> 29 & 0xFFFF)
