"""Flows, packets and frames, for the PTF tests and the controller's tests alike.

Scapy computes every length and checksum, so expected packets owe nothing to fanwall's own code.
"""

from ipaddress import ip_address
from typing import NamedTuple

from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6EchoReply, ICMPv6EchoRequest, IPv6
from scapy.layers.l2 import Dot1Q, Ether
from scapy.packet import Raw

ICMP4, TCP_NUMBER, UDP_NUMBER, GRE, ICMP6 = 1, 6, 17, 47, 58
ECHO_REQUEST, ECHO_REPLY, ECHO_REQUEST6, ECHO_REPLY6 = 8 << 8, 0, 128 << 8, 129 << 8
_ECHOES = ((ECHO_REQUEST, ECHO_REPLY), (ECHO_REQUEST6, ECHO_REPLY6))
_ANSWERS = dict(_ECHOES) | {reply: request for request, reply in _ECHOES}
# Long enough that no link pads the frame.
PAYLOAD = b"a payload of 27 bytes, odd."


def number(address):
    return int(ip_address(address))


def mac_text(mac):
    return mac.to_bytes(6).hex(":")


def ethernet(dst, src, vlan, packet):
    header = Ether(dst=mac_text(dst), src=mac_text(src))
    return bytes((header if vlan is None else header / Dot1Q(vlan=vlan)) / packet)


def ip(src, dst, **fields):
    return (IPv6 if ":" in src else IP)(src=src, dst=dst, **fields)


def forwarded(packet, **changes):
    """The packet one hop on, with any of src, dst, sport, dport or id changed."""
    packet = packet.copy()
    for name, value in changes.items():
        setattr(packet if name in ("src", "dst") else packet.payload, name, value)
    if packet.version == 4:
        packet.ttl -= 1
    else:
        packet.hlim -= 1
    return packet


class Flow(NamedTuple):
    """One direction of a session. For ICMP, sport is the id and dport is the type and code."""

    protocol: int
    src: str
    sport: int
    dst: str
    dport: int

    @property
    def version(self):
        return ip_address(self.src).version

    @property
    def reverse(self):
        if self.protocol in (ICMP4, ICMP6):
            return Flow(self.protocol, self.dst, self.sport, self.src, _ANSWERS[self.dport])
        return Flow(self.protocol, self.dst, self.dport, self.src, self.sport)

    def ip(self, ttl=64, **fields):
        return ip(self.src, self.dst, **{"ttl" if self.version == 4 else "hlim": ttl}, **fields)

    def carrying(self, transport, **fields):
        """A packet of this flow, around a given TCP or UDP header. `fields` belong to IP."""
        packet = ip(self.src, self.dst, **fields) / transport
        packet.sport, packet.dport = self.sport, self.dport
        return packet

    def translate(self, packet):
        """The packet one hop on, with this flow's addresses and ports."""
        return forwarded(packet, src=self.src, sport=self.sport, dst=self.dst, dport=self.dport)

    def packet(self, ttl=64, payload=PAYLOAD, **fields):
        """`fields` belong to the transport header."""
        if self.protocol in (TCP_NUMBER, UDP_NUMBER):
            layer = TCP if self.protocol == TCP_NUMBER else UDP
            transport = layer(sport=self.sport, dport=self.dport, **fields)
        elif self.protocol == ICMP4:
            transport = ICMP(type=self.dport >> 8, id=self.sport, **fields)
        elif self.protocol == ICMP6:
            echo = ICMPv6EchoRequest if self.dport == ECHO_REQUEST6 else ICMPv6EchoReply
            transport = echo(id=self.sport, **fields)
        else:
            protocol = {"proto" if self.version == 4 else "nh": self.protocol}
            return self.ip(ttl, **protocol) / Raw(payload)
        return self.ip(ttl) / transport / Raw(payload)


def tcp(src, dst, dport=443, sport=40000):
    return Flow(TCP_NUMBER, src, sport, dst, dport)


def udp(src, dst, dport=4000, sport=40000):
    return Flow(UDP_NUMBER, src, sport, dst, dport)


def ping(src, dst, identifier=7):
    if ip_address(src).version == 4:
        return Flow(ICMP4, src, identifier, dst, ECHO_REQUEST)
    return Flow(ICMP6, src, identifier, dst, ECHO_REQUEST6)


def gre(src, dst):
    return Flow(GRE, src, 0, dst, 0)
