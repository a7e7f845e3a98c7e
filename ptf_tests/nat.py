"""Translation, and the checksums that it must patch."""

from scapy.layers.inet import IP, UDP

from fanwall.headers import Reason
from harness.base import FirewallTest
from harness.network import CLIENT, PUBLIC, SITE, WEB
from harness.packets import forwarded, gre, ping, tcp, udp


def masqueraded(flow, port=50000):
    return flow._replace(src=PUBLIC, sport=port)


class NatTest(FirewallTest):
    def passes_both_ways(self, session):
        is_tcp = session.forth.arriving.protocol == 6
        self.passes(session)
        self.passes(session, reply=1, **({"flags": "SA"} if is_tcp else {}))


class SourceAddressAndPortAreTranslated(NatTest):
    def runTest(self):
        for flow in (tcp(CLIENT, SITE), udp(CLIENT, SITE), ping(CLIENT, SITE)):
            self.passes_both_ways(self.open(flow, becomes=masqueraded(flow)))


class SourceAddressAloneIsTranslated(NatTest):
    def runTest(self):
        for make in (tcp, udp, ping, gre):
            flow = make(CLIENT, SITE)
            self.passes_both_ways(self.open(flow, becomes=flow._replace(src=PUBLIC)))


class PortIsForwarded(NatTest):
    def runTest(self):
        session = self.open(tcp(SITE, PUBLIC, 80), self.wan, self.dmz, becomes=tcp(SITE, WEB, 8080))
        self.passes_both_ways(session)


class HairpinTranslatesBothEnds(NatTest):
    def runTest(self):
        inside = masqueraded(tcp(CLIENT, WEB, 8080))
        self.passes_both_ways(
            self.open(tcp(CLIENT, PUBLIC, 80), self.lan, self.dmz, becomes=inside)
        )


class UdpWithoutAChecksumKeepsNone(NatTest):
    def runTest(self):
        session = self.open(udp(CLIENT, SITE), becomes=masqueraded(udp(CLIENT, SITE)))
        self.passes(session, chksum=0)
        self.passes(session, reply=1, chksum=0)


class UdpChecksumNeverBecomesNone(NatTest):
    def runTest(self):
        session = self.open(udp(CLIENT, SITE), becomes=masqueraded(udp(CLIENT, SITE)))
        for reply in (0, 1):
            leaving = session.direction(reply).leaving
            # A payload that equals the checksum without it makes the sum zero.
            payload = bytes(leaving.packet(payload=bytes(2)))[26:28]
            self.assertEqual(IP(bytes(leaving.packet(payload=payload)))[UDP].chksum, 0xFFFF)
            self.passes(session, reply, payload=payload)


class WrongChecksumStaysWrong(NatTest):
    def runTest(self):
        flow = udp(CLIENT, SITE)
        self.open(flow, becomes=masqueraded(flow))
        sent = self.lan.frame(flow.packet())
        wanted = self.wan.delivery(forwarded(masqueraded(flow).packet()))
        self.check(Reason.EXPRESS, self.lan, sent[:-1] + b"!")
        self.expect(self.wan, wanted[:-1] + b"!")


class EthernetPaddingIsNotSummed(NatTest):
    def runTest(self):
        flow, padding = tcp(CLIENT, SITE), b"\xaa" * 6
        self.open(flow, becomes=masqueraded(flow))
        self.check(Reason.EXPRESS, self.lan, self.lan.frame(flow.packet(payload=b"")) + padding)
        wanted = self.wan.delivery(forwarded(masqueraded(flow).packet(payload=b"")))
        self.expect(self.wan, wanted + padding)


class NothingLeavesWithoutItsEgressEntry(NatTest):
    def runTest(self):
        session = self.open(udp(CLIENT, SITE), becomes=masqueraded(udp(CLIENT, SITE)))
        self.remove(session.egress_entry(0))
        with self.counted("egress_drops", Reason.NO_EXIT):
            self.refuses(Reason.EXPRESS, session)
        self.passes(session, reply=1)
