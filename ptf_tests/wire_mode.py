"""A bump in the wire, which changes nothing in what it passes."""

from scapy.layers.inet6 import ICMPv6ND_NS, IPv6
from scapy.layers.l2 import ARP

from fanwall.wire import Reason
from harness.base import FirewallTest, released
from harness.network import CLIENT, CLIENT6, SITE, SITE6
from harness.packets import udp


class WirePassesLinkControl(FirewallTest):
    def runTest(self):
        arp = ARP(hwsrc="0a:00:00:00:00:01", psrc=CLIENT, pdst=SITE)
        solicitation = IPv6(src=CLIENT6, dst="ff02::1:ff00:10") / ICMPv6ND_NS(tgt=SITE6)
        start = self.near.frame(arp)[:12]
        for frame in (
            self.near.frame(arp),
            self.near.frame(arp, vlan=5),
            self.near.frame(solicitation),
            start + bytes.fromhex("8809"),  # LACP
            start + bytes.fromhex("88cc"),  # LLDP
        ):
            self.crosses(Reason.LINK_CONTROL, frame)
            self.crosses(Reason.LINK_CONTROL, frame, self.far, self.near)


class WireAppliesThePolicyToAnySource(FirewallTest):
    def runTest(self):
        packet = udp("203.0.113.1", "203.0.113.2").packet()
        self.punts(Reason.NEW_SESSION, self.near, packet)
        self.drops(Reason.POLICY, self.far, packet)


class WireIsNoHop(FirewallTest):
    def runTest(self):
        for flow in (udp(CLIENT, SITE), udp(CLIENT6, SITE6)):
            self.open(flow, self.near, self.far)
            self.crosses(Reason.EXPRESS, self.near.frame(flow.packet(ttl=1)))
            self.crosses(Reason.EXPRESS, self.far.frame(flow.reverse.packet()), self.far, self.near)


class EachVlanOnAWireHasItsOwnSessions(FirewallTest):
    def runTest(self):
        reply = self.open(udp(CLIENT, SITE), self.near, self.far, vlan=5).back.arriving.packet()
        self.crosses(Reason.EXPRESS, self.far.frame(reply, vlan=5), self.far, self.near)
        self.drops(Reason.POLICY, self.far, reply, vlan=6)
        self.drops(Reason.POLICY, self.far, reply)


class InspectedFrameKeepsItsTag(FirewallTest):
    def runTest(self):
        self.give_home(1, self.first)
        self.open(udp(CLIENT, SITE), self.near, self.far, vlan=5, lane=1)
        sent = self.near.frame(udp(CLIENT, SITE).packet(), vlan=5)
        self.check(Reason.DISPATCHED, self.near, sent)
        self.check(
            Reason.RELEASED, self.first, released(*self.expect_shim(self.first)), zone=self.near
        )
        self.expect(self.far, sent)


class HomeMayAnswerTheSender(FirewallTest):
    def runTest(self):
        self.give_home(1, self.first)
        session = self.open(udp(CLIENT, SITE), self.near, self.far, lane=1)
        shim, _ = self.dispatches(session, self.first)
        answer = self.far.frame(session.back.arriving.packet())
        self.check(
            Reason.RELEASED, self.first, released(shim, answer, reply=1, back=1), zone=self.near
        )
        self.expect(self.near, answer)
