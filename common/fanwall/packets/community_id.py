"""Community ID (version 1, seed 0) as Suricata computes it, so both logs name a flow alike."""

from binascii import b2a_base64
from hashlib import sha1
from struct import Struct

from fanwall.flows import ICMP, ICMP6, Fields

_LAYOUTS = {4: (4, Struct("!2x4s4sBxHH")), 6: (16, Struct("!2x16s16sBxHH"))}
# ICMP request and reply types. Suricata pairs any other type with 0.
_PAIRS = {
    ICMP: ((8, 0), (13, 14), (15, 16), (10, 9), (17, 18)),
    ICMP6: (
        *((128, 129), (130, 131), (133, 134), (135, 136), (139, 140)),
        *((144, 145), (146, 147), (148, 149), (151, 152), (157, 158)),
    ),
}
_COUNTERPARTS = {
    protocol: dict(pairs) | {answer: question for question, answer in pairs}
    for protocol, pairs in _PAIRS.items()
}


def community_id(flow: Fields) -> str:
    version, protocol, source, destination, source_port, destination_port = flow
    if protocol in _COUNTERPARTS:
        source_port = destination_port >> 8
        destination_port = _COUNTERPARTS[protocol].get(source_port, 0)
    if source > destination:
        source, destination = destination, source
        source_port, destination_port = destination_port, source_port
    size, layout = _LAYOUTS[version]
    packed = layout.pack(
        source.to_bytes(size), destination.to_bytes(size), protocol, source_port, destination_port
    )
    return "1:" + b2a_base64(sha1(packed, usedforsecurity=False).digest(), newline=False).decode()
