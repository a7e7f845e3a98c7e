"""Interfaces, and which port may send which shim."""

from scapy.layers.inet6 import ICMPv6ND_NS, IPv6
from scapy.layers.l2 import ARP, Dot1Q

from fanwall.headers import Kind, Reason, add_shim, message
from fanwall_controller.inspection.signals import home_signals
from harness.base import BROADCAST, CPU, FirewallTest, released
from harness.network import (
    CLIENT,
    CLIENT6,
    FROM_SERVERS,
    GUEST,
    SITE,
    STATELESS_PORT,
    WEB,
    ethernet,
)
from harness.packets import udp


class FrameForAnotherStationIsDropped(FirewallTest):
    def runTest(self):
        frame = self.lan.frame(udp(CLIENT, SITE).packet(), dst=0x0A0000000099)
        self.check(Reason.NO_INTERFACE, self.lan, frame, zone=CPU)


class UnknownOrMissingTagOnATrunkIsDropped(FirewallTest):
    def runTest(self):
        packet = udp(WEB, SITE, STATELESS_PORT).packet()
        tagged = self.dmz.frame(packet)
        untagged = tagged[:12] + tagged[16:]
        self.check(
            Reason.NO_INTERFACE, self.dmz, self.dmz.frame(packet, vlan=30), untagged, zone=CPU
        )


class TrunkSwapsTags(FirewallTest):
    def runTest(self):
        self.routes(
            Reason.STATELESS, self.dmz, udp(WEB, GUEST, STATELESS_PORT).packet(), self.guest
        )
        self.routes(Reason.STATELESS, self.dmz, udp(WEB, CLIENT, STATELESS_PORT).packet(), self.lan)
        self.routes(Reason.STATELESS, self.lan, udp(CLIENT, WEB, STATELESS_PORT).packet(), self.dmz)


class PriorityTagDoesNotHideAPacket(FirewallTest):
    def runTest(self):
        self.drops(Reason.POLICY, self.lan, udp(CLIENT, SITE, 9).packet(), vlan=0)


class SecondTagDoesNotHideAPacket(FirewallTest):
    def runTest(self):
        packet = Dot1Q(vlan=20) / udp(WEB, SITE, STATELESS_PORT).packet()
        self.drops(Reason.NO_INTERFACE, self.dmz, packet)
        self.drops(Reason.POLICY, self.near, Dot1Q(vlan=20) / udp(WEB, SITE, 9).packet(), vlan=5)


class ServiceTagNamesNoRoutedInterface(FirewallTest):
    def runTest(self):
        frame = self.dmz.frame(udp(WEB, SITE, STATELESS_PORT).packet())
        for kind in ("88a8", "9100"):
            self.check(Reason.NO_INTERFACE, self.dmz, frame[:12] + bytes.fromhex(kind) + frame[14:])


class ArpGoesToTheController(FirewallTest):
    def runTest(self):
        request = ARP(hwsrc="0a:00:00:00:00:01", psrc=CLIENT, pdst="10.0.1.1")
        self.drops(Reason.NEIGHBOUR, self.lan, request, dst=BROADCAST)
        self.expect_shim(CPU, request, reason=Reason.NEIGHBOUR, interface=self.lan.interface.id)


class NeighbourDiscoveryMustComeFromTheLink(FirewallTest):
    def runTest(self):
        def solicitation(hops):
            return IPv6(src=CLIENT6, dst="ff02::1:ff00:1", hlim=hops) / ICMPv6ND_NS(tgt=CLIENT6)

        self.punts(Reason.NEIGHBOUR, self.lan, solicitation(255))
        self.drops(Reason.MALFORMED, self.lan, solicitation(254))


class BroadcastFrameIsNeverRouted(FirewallTest):
    def runTest(self):
        packet = udp(CLIENT, SITE, STATELESS_PORT).packet()
        self.drops(Reason.NO_ROUTE, self.lan, packet, dst=BROADCAST)


class OtherEthernetTypesAreDropped(FirewallTest):
    def runTest(self):
        start = self.lan.frame(ARP())[:12]
        frames = [start + bytes.fromhex(kind) for kind in ("8137", "88cc", "0026 424203")]
        self.check(Reason.NOT_IP, self.lan, *frames)
        self.check(Reason.ENCAPSULATED, self.lan, start + bytes.fromhex("8847"))


class DataPortMaySendNoShim(FirewallTest):
    def runTest(self):
        for link, outlet in ((self.lan, self.wan), (self.near, self.far)):
            session = self.open(udp(CLIENT, SITE), link, outlet)
            frame = link.frame(session.forth.arriving.packet())
            names = {"slot": session.slot, "epoch": session.epoch, "interface": link.interface.id}
            forged = [add_shim(frame, kind=kind, home=self.first.id, **names) for kind in Kind]
            self.check(Reason.FORGED_SHIM, link, *forged)


class ServerMaySendOnlyItsOwnKinds(FirewallTest):
    def runTest(self):
        frame = self.lan.frame(udp(CLIENT, SITE, STATELESS_PORT).packet())
        kinds = set(Kind) - set(FROM_SERVERS)
        forged = [add_shim(frame, kind=kind, interface=self.lan.interface.id) for kind in kinds]
        self.check(Reason.FORGED_SHIM, self.first, *forged, zone=self.lan)
        self.check(Reason.NO_INTERFACE, self.first, frame)


class DeadServerReleasesNothing(FirewallTest):
    def runTest(self):
        self.withdraw(home_signals, self.first)
        session = self.open(udp(CLIENT, SITE), home_bucket=1)
        self.give_home(1, self.first)
        shim, frame = self.dispatches(session, self.first)
        self.check(Reason.DEAD_SERVER, self.first, released(shim, frame), zone=self.lan)


class HeartbeatIsNamedByItsPort(FirewallTest):
    def runTest(self):
        claim = message(b"alive", kind=Kind.HEARTBEAT, home=self.first.id)
        self.check(Reason.HEARTBEAT, self.second, claim)
        self.expect_shim(CPU, b"alive", reason=Reason.HEARTBEAT, home=self.second.id)


class AlertsAreNamedByTheirPortAndAcknowledged(FirewallTest):
    def runTest(self):
        self.check(Reason.ALERTS, self.second, message(b"alert", kind=Kind.ALERTS))
        self.expect_shim(CPU, b"alert", reason=Reason.ALERTS, home=self.second.id)
        receipt = message(b"thanks", kind=Kind.RECEIPT, home=self.second.id)
        self.check(Reason.SIGNALLING, CPU, receipt)
        self.expect(self.second, receipt)


class SiteReachesTheServerThatItNames(FirewallTest):
    def runTest(self):
        site = message(b"networks", kind=Kind.SITE, home=self.second.id)
        self.check(Reason.SIGNALLING, CPU, site)
        self.expect(self.second, site)


class InjectedPacketTakesItsSession(FirewallTest):
    def runTest(self):
        shim, frame = self.punts(Reason.NEW_SESSION, self.lan, udp(CLIENT, SITE).packet())
        injected = add_shim(frame, kind=Kind.INJECT, interface=shim["interface"])
        self.check(Reason.NO_SESSION, CPU, injected, zone=self.lan)  # not punted again, so no loop
        self.open(udp(CLIENT, SITE))
        self.check(Reason.EXPRESS, CPU, injected, zone=self.lan)
        self.expect(self.wan, self.wan.delivery(udp(CLIENT, SITE).packet(ttl=63)))


class ControllerSendsByTheRoutes(FirewallTest):
    def runTest(self):
        packet = udp("10.0.1.1", WEB).packet(ttl=1)
        frame = add_shim(self.lan.frame(packet), kind=Kind.SEND, interface=self.lan.interface.id)
        self.check(Reason.ORIGINATED, CPU, frame, zone=self.lan)
        self.expect(self.dmz, self.dmz.delivery(packet))


class ControllerEmitsOnOneInterface(FirewallTest):
    def runTest(self):
        request = ARP(hwsrc="0a:00:00:00:00:01", psrc="10.0.3.1", pdst=GUEST)
        frame = ethernet(self.guest.neighbour_mac, 0, None, request)
        emit = add_shim(frame, kind=Kind.EMIT, interface=self.guest.interface.id)
        self.check(Reason.ORIGINATED, CPU, emit, zone=self.guest)
        self.expect(self.guest, self.guest.delivery(request))
