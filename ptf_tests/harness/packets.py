"""Conversations and their packets. Scapy works out every length and checksum afresh."""

from ipaddress import ip_address
from typing import NamedTuple

from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6EchoReply, ICMPv6EchoRequest, IPv6
from scapy.packet import Raw

ICMP4, TCP_NUMBER, UDP_NUMBER, GRE, ICMP6 = 1, 6, 17, 47, 58
ECHO_REQUEST, ECHO_REPLY, ECHO_REQUEST6, ECHO_REPLY6 = 8 << 8, 0, 128 << 8, 129 << 8
_ECHOES = ((ECHO_REQUEST, ECHO_REPLY), (ECHO_REQUEST6, ECHO_REPLY6))
_ANSWERS = dict(_ECHOES) | {reply: request for request, reply in _ECHOES}
# Long enough that no link pads the frame.
PAYLOAD = b"a payload of 27 bytes, odd."


def number(address):
    return int(ip_address(address))


class Flow(NamedTuple):
    """One direction. As in the switch, ICMP's ports are its id, and its type and code."""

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
        if self.version == 4:
            return IP(src=self.src, dst=self.dst, ttl=ttl, **fields)
        return IPv6(src=self.src, dst=self.dst, hlim=ttl, **fields)

    def packet(self, ttl=64, payload=PAYLOAD, **fields):
        """`fields` belong to the transport header."""
        if self.protocol == TCP_NUMBER:
            transport = TCP(sport=self.sport, dport=self.dport, **fields)
        elif self.protocol == UDP_NUMBER:
            transport = UDP(sport=self.sport, dport=self.dport, **fields)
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


def aged(packet):
    """As it is one hop later."""
    packet = packet.copy()
    if packet.version == 4:
        packet.ttl -= 1
    else:
        packet.hlim -= 1
    return packet
