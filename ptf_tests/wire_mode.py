"""A bump in the wire, which changes nothing in what it passes."""

import struct
from itertools import product

from scapy.layers.inet6 import ICMPv6ND_NS, IPv6
from scapy.layers.l2 import ARP, Dot1Q

from fanwall.headers import Reason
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


CONTROL_FRAMES = {
    "STP": "0180c2000000 0026 424203 000000",
    "PVST+": "01000ccccccd 0032 aaaa03 00000c 010b",
    "CDP": "01000ccccccc 05dc aaaa03 00000c 2000",
    "VTP": "01000ccccccc 0032 aaaa03 00000c 2003",
    "DTP": "01000ccccccc 0032 aaaa03 00000c 2004",
    "UDLD": "01000ccccccc 0032 aaaa03 00000c 0111",
    "PAgP": "01000ccccccc 0032 aaaa03 00000c 0104",
    "IS-IS": "0180c2000014 05d9 fefe03 83",
    "IS-IS in a jumbo frame": "0180c2000014 8870 fefe03 83",
    "EAPOL": "0180c2000003 888e",
    "PTP": "011b19000000 88f7",
    "CFM": "0180c2000030 8902",
    "MVRP": "0180c2000021 88f5",
    "MMRP": "0180c2000020 88f6",
    "MSRP": "0180c200000e 22ea",
    "MRP": "01154e000001 88e3",
    "RARP": "ffffffffffff 8035",
    "loop detection": "0a0000000001 9000",
}
CARRIERS = {
    "PPPoE discovery": "ffffffffffff 8863",
    "PPPoE": "0a0000000002 8864 1100 0001 0039 0021",
    "MPLS": "0a0000000002 8847 00010140",
    "multicast MPLS": "01005e800001 8848 00010140",
    "MACsec": "0a0000000002 88e5",
    "backbone bridging": "0a0000000002 88e7",
    "TRILL": "0a0000000002 22f3",
    "NSH": "0a0000000002 894f",
    "IP in SNAP": "0180c2000000 003f aaaa03 000000 0800",
    "IP in SNAP, by 802.1H": "01000ccccccd 003f aaaa03 0000f8 0800",
    "IP in a jumbo frame's SNAP": "0a0000000002 8870 aaaa03 000000 0800",
    "IP in LLC": "0a0000000002 003a 060603",
    "IP in OSI": "0180c2000014 003b fefe03 cc",
    "ISL": "01000c000000 0100 aaaa03 00000c 0104",
    "a third tag": "0a0000000002 88a8 0001 8100 0002 8100 0003 0800",
}
OTHER_FRAMES = {
    "pause": "0180c2000001 8808 0001 ffff",
    "IPX": "ffffffffffff 8137",
    "NetBEUI": "030000000001 003a f0f003",
    "IP under Cisco's code": "01000ccccccc 003f aaaa03 00000c 0800",
}


def frame_of(text, tags=""):
    """`text` is the destination and what follows the source. An IP packet fills the rest."""
    start = bytes.fromhex(text)
    link = start[:6] + bytes.fromhex("0a0000000001" + tags) + start[6:]
    return link + bytes(udp(CLIENT, SITE).packet())


class WirePassesBridgesAndPortsProtocols(FirewallTest):
    def runTest(self):
        for text in CONTROL_FRAMES.values():
            self.crosses(Reason.LINK_CONTROL, frame_of(text), self.far, self.near)
        for tags in ("8100 e005", "8100 e000", "8100 0064 8100 0005"):
            self.crosses(Reason.LINK_CONTROL, frame_of(CONTROL_FRAMES["PVST+"], tags))


class WireDropsWhatMayHideIp(FirewallTest):
    def runTest(self):
        self.check(Reason.ENCAPSULATED, self.near, *map(frame_of, CARRIERS.values()))


class WireDropsOtherFrames(FirewallTest):
    def runTest(self):
        self.check(Reason.NOT_IP, self.near, *map(frame_of, OTHER_FRAMES.values()))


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


class EachPairOfTagsHasItsOwnSessions(FirewallTest):
    def runTest(self):
        session = self.open(udp(CLIENT, SITE), self.near, self.far, vlan=5, inner_vlan=7)
        reply = session.back.arriving.packet()
        frame = self.far.frame(Dot1Q(vlan=7, prio=3) / reply, vlan=5)
        self.crosses(Reason.EXPRESS, frame, self.far, self.near)
        self.drops(Reason.POLICY, self.far, Dot1Q(vlan=8) / reply, vlan=5)
        self.drops(Reason.POLICY, self.far, Dot1Q(vlan=5) / reply, vlan=7)
        self.drops(Reason.POLICY, self.far, reply, vlan=5)


class PriorityTagSharesTheUntaggedSession(FirewallTest):
    def runTest(self):
        reply = self.open(udp(CLIENT, SITE), self.near, self.far).back.arriving.packet()
        self.crosses(
            Reason.EXPRESS, self.far.frame(Dot1Q(vlan=0, prio=5) / reply), self.far, self.near
        )


class SctpDccpAndUdpLiteHaveSessionsByPort(FirewallTest):
    def runTest(self):
        for protocol, ends in product((33, 132, 136), ((CLIENT, SITE), (CLIENT6, SITE6))):
            flow = udp(*ends)._replace(protocol=protocol)
            self.open(flow, self.near, self.far)
            ports = struct.pack("!HH", flow.dport, flow.sport)
            answer = self.far.frame(flow.reverse.packet(payload=ports + bytes(32)))
            self.crosses(Reason.EXPRESS, answer, self.far, self.near)
            self.drops(Reason.POLICY, self.far, flow.reverse.packet(payload=bytes(36)))


class InspectedFrameKeepsItsTag(FirewallTest):
    def runTest(self):
        self.give_home(1, self.first)
        self.open(udp(CLIENT, SITE), self.near, self.far, vlan=5, home_bucket=1)
        sent = self.near.frame(udp(CLIENT, SITE).packet(), vlan=5)
        self.check(Reason.DISPATCHED, self.near, sent)
        self.check(
            Reason.RELEASED, self.first, released(*self.expect_shim(self.first)), zone=self.near
        )
        self.expect(self.far, sent)


class HomeMayAnswerTheSender(FirewallTest):
    def runTest(self):
        self.give_home(1, self.first)
        session = self.open(udp(CLIENT, SITE), self.near, self.far, home_bucket=1)
        shim, _ = self.dispatches(session, self.first)
        answer = self.far.frame(session.back.arriving.packet())
        self.check(
            Reason.RELEASED, self.first, released(shim, answer, reply=1, back=1), zone=self.near
        )
        self.expect(self.near, answer)
