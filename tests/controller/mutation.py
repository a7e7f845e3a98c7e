"""Frames of every kind that the firewall parses, and ways to damage them."""

from scapy.layers.inet import ICMP, UDP, IPOption_NOP, IPOption_RR, fragment
from scapy.layers.inet6 import (
    ICMPv6DestUnreach,
    ICMPv6EchoRequest,
    ICMPv6ND_NS,
    ICMPv6NDOptSrcLLAddr,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
    fragment6,
)
from scapy.layers.l2 import ARP
from scapy.utils import checksum

from tests.controller.harness import C6, HOST_MAC, S6, C, S, ip, tcp


def seeds(pairs=((C, S), (C6, S6)), ports=(443, 23)):
    yield ARP(psrc=C, pdst="10.0.0.1", hwsrc=HOST_MAC)
    yield ip(C6, S6, hlim=255) / ICMPv6ND_NS(tgt=S6) / ICMPv6NDOptSrcLLAddr(lladdr=HOST_MAC)
    for source, destination in pairs:
        for port in ports:
            segment, datagram = tcp("S", sport=999, dport=port), UDP(sport=999, dport=port)
            header, quoted = ip(source, destination), ip(destination, source) / segment
            yield from (header / segment, header / datagram / b"data")
            yield header / tcp("PA", sport=999, dport=port) / b"data"
            if header.version == 4:
                yield ip(source, destination, options=[IPOption_NOP(), IPOption_RR()]) / segment
                yield from (header / ICMP(), header / ICMP(type=3) / bytes(quoted))
                yield from fragment(header / segment / bytes(30), 24)
            else:
                yield header / IPv6ExtHdrHopByHop() / IPv6ExtHdrDestOpt() / segment
                yield from (header / ICMPv6EchoRequest(), header / ICMPv6DestUnreach() / quoted)
                yield from fragment6(header / IPv6ExtHdrFragment(id=1) / segment / bytes(30), 72)


def mutate(frame, generator):
    """Mostly keeps the IPv4 checksum right, so that the damage gets further in."""
    data = bytearray(frame)
    for _ in range(generator.randrange(1, 4)):
        at, way = generator.randrange(12, len(data)), generator.random()
        if way < 0.45:
            data[at] ^= 1 << generator.randrange(8)
        elif way < 0.9:
            data[at] = generator.choice((0, 1, 6, 17, 23, 44, 60, 255, generator.randrange(256)))
        elif way < 0.95:
            del data[max(at, 15) :]
        else:
            data[at:at] = generator.randbytes(generator.choice((1, 4, 8)))
    if data[12:14] == b"\x08\x00" and len(data) >= 34 and generator.random() < 0.95:
        data[24:26] = bytes(2)
        data[24:26] = checksum(bytes(data[14 : 14 + (data[14] & 15) * 4])).to_bytes(2)
    return bytes(data)
