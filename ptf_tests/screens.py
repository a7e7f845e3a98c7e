"""Stateless checks of each packet, block lists, and packets that need the slow path."""

from scapy.layers.inet import ICMP, UDP, IPOption_NOP
from scapy.layers.inet6 import ICMPv6PacketTooBig
from scapy.packet import Raw

from fanwall.headers import ENUMS, Kind, Reason, add_shim
from fanwall.program.entries import entry
from harness.base import CPU, FirewallTest
from harness.network import CLIENT, CLIENT6, SITE, SITE6, STATELESS_PORT
from harness.packets import GRE, ICMP6, PAYLOAD, TCP_NUMBER, UDP_NUMBER, gre, number, ping, tcp, udp

# Each packet here would be forwarded, but for its fault.
TCP4, TCP6 = tcp(CLIENT, SITE, STATELESS_PORT), tcp(CLIENT6, SITE6, STATELESS_PORT)
UDP4, UDP6 = udp(CLIENT, SITE, STATELESS_PORT), udp(CLIENT6, SITE6, STATELESS_PORT)


def changed(packet, **fields):
    for name, value in fields.items():
        setattr(packet, name, value)
    return packet


def with_length(packet, transport_bytes):
    if packet.version == 4:
        return changed(packet, len=20 + transport_bytes)
    return changed(packet, plen=transport_bytes)


class LandIsDropped(FirewallTest):
    def runTest(self):
        self.drops(Reason.LAND, self.lan, udp(CLIENT, CLIENT, STATELESS_PORT).packet())


class EveryImpossibleFlagSetIsDropped(FirewallTest):
    def runTest(self):
        for flags in ("", "F", "FS", "SR", "FR", "FSR", "FSA", "SRA", "FRA", "FSRA", "FPU"):
            self.drops(Reason.BAD_FLAGS, self.lan, TCP4.packet(flags=flags))
        for flags in ("S", "SA", "A", "FA", "R", "RA", "SEC", "FPAU"):
            self.routes(Reason.STATELESS, self.lan, TCP4.packet(flags=flags), self.wan)


class LengthMustCoverTheTcpHeader(FirewallTest):
    def runTest(self):
        for flow in (TCP4, TCP6):
            for words in range(5, 16):
                packet = flow.packet(dataofs=words, payload=bytes(40))
                self.drops(Reason.BAD_LENGTH, self.lan, with_length(packet, 4 * words - 1))
                self.routes(Reason.STATELESS, self.lan, with_length(packet, 4 * words), self.wan)
            for words in range(5):
                self.drops(Reason.BAD_LENGTH, self.lan, flow.packet(dataofs=words))


class LengthMustCoverOtherHeaders(FirewallTest):
    def runTest(self):
        for flow in (UDP4, UDP6, ping(CLIENT, SITE), ping(CLIENT6, SITE6)):
            self.drops(Reason.BAD_LENGTH, self.lan, with_length(flow.packet(), 7))
        self.drops(Reason.BAD_LENGTH, self.lan, UDP4.packet(len=7))
        self.drops(Reason.BAD_LENGTH, self.lan, changed(gre(CLIENT, SITE).packet(), len=19))
        self.routes(Reason.STATELESS, self.lan, UDP6.packet(payload=b""), self.wan)


class BadHeaderChecksumIsDropped(FirewallTest):
    def runTest(self):
        self.drops(Reason.BAD_CHECKSUM, self.lan, changed(UDP4.packet(), chksum=1))


class HeadersThatCannotBeReadAreDropped(FirewallTest):
    def runTest(self):
        self.check(Reason.MALFORMED, self.lan, self.lan.frame(TCP6.packet())[:60])
        self.drops(Reason.MALFORMED, self.lan, changed(UDP4.packet(), ihl=4))
        self.drops(Reason.MALFORMED, self.lan, changed(UDP6.packet(), version=4))


class BlockListsCutOpenSessionsBothWays(FirewallTest):
    def runTest(self):
        for client, site, bits in ((CLIENT, SITE, 32), (CLIENT6, SITE6, 128)):
            session = self.open(udp(client, site))
            version = session.forth.arriving.version
            network = {"address": (number(site) & ~0xF, bits - 4)}
            self.install(entry(f"blocked_sources{version}", network, "block_source"))
            self.passes(session)
            self.refuses(Reason.BLOCK_LIST, session, reply=1)
            self.install(entry(f"blocked_destinations{version}", network, "block_destination"))
            self.refuses(Reason.BLOCK_LIST, session)


class BlockListCoversSlowAndInjectedPackets(FirewallTest):
    def runTest(self):
        self.install(entry("blocked_sources4", {"address": (number(CLIENT), 32)}, "block_source"))
        self.drops(Reason.BLOCK_LIST, self.lan, changed(UDP4.packet(), flags="MF"))
        frame = self.lan.frame(UDP4.packet())
        injected = add_shim(frame, kind=Kind.INJECT, interface=self.lan.interface.id)
        self.check(Reason.BLOCK_LIST, CPU, injected, zone=self.lan)


class ListedLinkAddressSpeaksOnlyToItsLink(FirewallTest):
    def runTest(self):
        self.install(
            entry("blocked_sources4", {"address": (0, 32)}, "link_source"),
            entry("blocked_destinations4", {"address": (2**32 - 1, 32)}, "link_destination"),
        )
        discover = udp("0.0.0.0", "255.255.255.255", STATELESS_PORT)
        self.crosses(Reason.STATELESS, self.near.frame(discover.packet()))
        self.drops(Reason.BLOCK_LIST, self.near, discover._replace(dst=SITE).packet())


class FragmentsGoToTheControllerUntranslated(FirewallTest):
    def runTest(self):
        flow = gre(CLIENT, SITE)
        self.open(flow, becomes=flow._replace(dst="198.51.100.11"))
        for packet in (UDP4.packet, flow.packet):
            self.punts(Reason.SLOW, self.lan, changed(packet(), flags="MF"))
            self.punts(Reason.SLOW, self.lan, changed(packet(), frag=1))


class IpOptionsGoToTheController(FirewallTest):
    def runTest(self):
        packet = UDP4.ip(options=[IPOption_NOP()] * 4) / UDP(dport=STATELESS_PORT) / Raw(PAYLOAD)
        self.punts(Reason.SLOW, self.lan, packet)


class ExtensionHeadersGoToTheController(FirewallTest):
    def runTest(self):
        for header in ENUMS["extension_t"].values():
            self.punts(Reason.SLOW, self.lan, UDP6.ip(nh=header) / Raw(bytes(32)))


class NoOtherNumberIsAnExtensionHeader(FirewallTest):
    def runTest(self):
        permitted_or_parsed = {GRE, TCP_NUMBER, UDP_NUMBER, ICMP6}
        others = set(range(256)) - set(ENUMS["extension_t"].values()) - permitted_or_parsed
        frames = [self.lan.frame(UDP6.ip(nh=number) / Raw(bytes(32))) for number in others]
        for start in range(0, len(frames), 32):  # BMv2's queues are short
            self.check(Reason.POLICY, self.lan, *frames[start : start + 32])


class IcmpErrorsGoToTheController(FirewallTest):
    def runTest(self):
        for kind in (3, 4, 5, 11, 12):
            self.punts(Reason.SLOW, self.lan, UDP4.ip() / ICMP(type=kind) / Raw(PAYLOAD))
        self.punts(Reason.SLOW, self.lan, UDP6.ip() / ICMPv6PacketTooBig() / Raw(PAYLOAD))
