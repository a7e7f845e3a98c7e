"""Packets for the firewall's own stack."""

from scapy.layers.inet import IPOption_Router_Alert
from scapy.layers.inet6 import ICMPv6MLReport2, IPv6ExtHdrHopByHop, RouterAlert

from fanwall.headers import CONSTANTS, Kind, Reason, add_shim
from fanwall.policy.plan_rules import DENY, PERMIT, REPORT, STATELESS
from fanwall.program.entries import entry
from fanwall_controller.p4runtime.meters import outcome_index
from harness.base import BROADCAST, BURST, CPU, FLOOD, MOSTLY_CUT, FirewallTest
from harness.network import CLIENT, CLIENT6, ENDS, PUBLIC, SITE, WEB
from harness.packets import ip, number, tcp, udp

OWN, OWN6 = "10.0.1.1", "2001:db8:1::1"
TO_OWN = ((CLIENT, OWN), (CLIENT6, OWN6))
GROUP_MAC, GROUP_MAC6 = 0x01005E000005, 0x333300000005
IGMP = 2
_CLASS = 0xFFF0  # the policy has no such class, nor the three after it


class LocalTest(FirewallTest):
    def setUp(self):
        super().setUp()
        for verdict in (DENY, PERMIT, REPORT, STATELESS):
            key = {"generation": 0, "destination": (_CLASS + verdict, 0xFFFF)}
            self.install(entry("rules", key, "rule", 9999, counter_index=0, verdict=verdict))

    def mark(self, address, verdict=PERMIT):
        """Makes the address local, with one verdict for all that is sent to it."""
        version, width = (6, 128) if ":" in address else (4, 32)
        key = {"generation": 0, "address": (number(address), width)}
        params = {"class_id": _CLASS + verdict, "local": 1}
        self.set_entry(entry(f"destinations{version}", key, "destination", **params))

    def reaches(self, reason, packet, mac=None, **fields):
        """Asserts that the controller gets the frame as it arrived."""
        frame = self.lan.frame(packet, dst=mac)
        self.check(reason, self.lan, frame)
        _, punted = self.expect_shim(CPU, reason=reason, interface=self.lan.interface.id, **fields)
        self.assertEqual(punted[: len(frame)].hex(" "), frame.hex(" "))


class ControllerJudgesWhatNoRuleDenies(LocalTest):
    def runTest(self):
        for client, own in TO_OWN:
            for verdict in (PERMIT, REPORT, STATELESS):
                self.mark(own, verdict)
                self.reaches(Reason.NEW_LOCAL, udp(client, own).packet(), epoch=0)
            self.mark(own, DENY)
            self.drops(Reason.POLICY, self.lan, udp(client, own).packet())


class SourceTtlAndTcpStateAreLeftToTheController(LocalTest):
    def runTest(self):
        self.mark(OWN)
        self.reaches(Reason.NEW_LOCAL, udp(WEB, OWN).packet())
        self.reaches(Reason.NEW_LOCAL, udp(CLIENT, OWN).packet(ttl=1))
        self.reaches(Reason.NEW_LOCAL, tcp(CLIENT, OWN).packet(flags="A"))
        self.drops(Reason.BAD_FLAGS, self.lan, tcp(CLIENT, OWN).packet(flags="SF"))


class InjectedPacketIsNotPuntedAgain(LocalTest):
    def runTest(self):
        self.mark(OWN)
        frame = self.lan.frame(udp(CLIENT, OWN).packet())
        injected = add_shim(frame, kind=Kind.INJECT, interface=self.lan.interface.id)
        self.check(Reason.NO_SESSION, CPU, injected, zone=self.lan)


class NatOnAnOwnAddressIsNotLocal(LocalTest):
    def runTest(self):
        self.mark(PUBLIC)
        self.punts(Reason.NEW_SESSION, self.wan, tcp(SITE, PUBLIC, 80).packet())
        self.punts(Reason.NEW_LOCAL, self.wan, tcp(SITE, PUBLIC, 81).packet())
        session = self.open(tcp(CLIENT, SITE), becomes=tcp(PUBLIC, SITE))
        self.passes(session, reply=1, flags="S")


class NothingIsLocalOnAWire(LocalTest):
    def runTest(self):
        for address, mac in ((OWN, None), ("224.0.0.5", GROUP_MAC)):
            self.mark(address, STATELESS)
            self.crosses(Reason.STATELESS, self.near.frame(udp(CLIENT, address).packet(), dst=mac))


class LinkScopeGroupsMeetThePolicy(LocalTest):
    def runTest(self):
        for source, group, mac in (
            (CLIENT, "224.0.0.255", GROUP_MAC),
            ("0.0.0.0", "255.255.255.255", BROADCAST),
            ("fe80::2", "ff02::1:2", GROUP_MAC6),
        ):
            packet = udp(source, group).packet(ttl=1)
            self.mark(group)
            self.reaches(Reason.NEW_LOCAL, packet, mac)
            self.mark(group, DENY)
            self.drops(Reason.POLICY, self.lan, packet, dst=mac)


class MembershipReportsAndGroupFragmentsAreLocal(LocalTest):
    def runTest(self):
        igmp = ip(CLIENT, "224.0.0.22", proto=IGMP, options=[IPOption_Router_Alert()]) / bytes(32)
        self.reaches(Reason.NEW_LOCAL, igmp, GROUP_MAC)
        self.reaches(Reason.NEW_LOCAL, ip(CLIENT, "224.0.0.5", flags="MF") / bytes(32), GROUP_MAC)
        mld = ip("::", "ff02::16") / IPv6ExtHdrHopByHop(options=[RouterAlert()]) / ICMPv6MLReport2()
        self.reaches(Reason.NEW_LOCAL, mld, GROUP_MAC6)


class GroupFrameForAnyOtherAddressIsDropped(LocalTest):
    def runTest(self):
        others = (
            *((CLIENT, each) for each in ("224.0.1.0", "239.0.0.5", "255.255.255.254", OWN)),
            *((CLIENT6, each) for each in ("ff05::2", "ff12::5", "2001:db8:a::ff02", OWN6)),
        )
        for source, destination in others:
            self.mark(destination)
            slow = ip(source, destination, **{"nh": 0} if ":" in source else {"flags": "MF"})
            for packet in (udp(source, destination).packet(), slow / bytes(32)):
                self.drops(Reason.NO_ROUTE, self.lan, packet, dst=GROUP_MAC)
        for client, site in ENDS:
            flow = udp(client, site)
            self.drops(Reason.NO_ROUTE, self.lan, flow.packet(), dst=BROADCAST)
            self.open(flow)
            self.drops(Reason.NO_ROUTE, self.lan, flow.packet(), dst=BROADCAST)


class SessionToSelfIsPuntedAsItArrived(LocalTest):
    def runTest(self):
        for client, own in (*TO_OWN, (CLIENT, SITE)):  # a route must not readdress the last
            flow = tcp(client, own)
            session = self.open(flow, self.lan, self.lan)
            self.install(session.route_entry(0, "to_self", gateway=0))
            names = {"slot": session.slot, "epoch": session.epoch, "reply": 0}
            # The switch never sees the stack's answers, so to it the handshake never ends.
            for flags, ttl in (("S", 64), ("A", 64), ("PA", 1), ("FA", 255), ("R", 64)):
                self.reaches(Reason.LOCAL, flow.packet(ttl, flags=flags), **names)
            self.milestones(session, add=CONSTANTS["TCP_RESET"])
            self.reaches(Reason.LOCAL, flow.packet(flags="S"), **names)


class FloodAtTheStackStallsNothingElse(LocalTest):
    def runTest(self):
        self.mark(OWN)
        known, new = udp(CLIENT, OWN), udp(CLIENT, OWN, 9)
        self.install(self.open(known, self.lan, self.lan).route_entry(0, "to_self", gateway=0))
        for reason, flow in ((Reason.NEW_LOCAL, new), (Reason.LOCAL, known)):
            self.punts(reason, self.lan, flow.packet())
            self.limit("punts", outcome_index(reason, self.lan.interface.zone.id), BURST)
            frame = self.lan.frame(flow.packet())
            self.assertIn(self.floods(reason, Reason.PUNT_RATE, self.lan, frame, FLOOD), MOSTLY_CUT)
        self.punts(Reason.NEW_SESSION, self.lan, udp(CLIENT, SITE).packet())
        self.punts(Reason.NEW_LOCAL, self.wan, udp(SITE, OWN).packet())


class ThrottledSourceIsThrottledAtTheStackToo(LocalTest):
    def runTest(self):
        self.mark(OWN)
        self.limit("source_limits", 1021, BURST)
        self.install(entry("throttled4", {"address": number(CLIENT)}, "throttle", index=1021))
        frame = self.lan.frame(udp(CLIENT, OWN).packet())
        punted = self.floods(Reason.NEW_LOCAL, Reason.SOURCE_LIMIT, self.lan, frame, FLOOD)
        self.assertIn(punted, MOSTLY_CUT)
