"""A session's own next hop, and blackhole routes."""

from fanwall.headers import Kind, Reason, add_shim
from fanwall.program.entries import entry
from harness.base import CPU, FirewallTest, released
from harness.inspected import HOME_BUCKET, InspectionTest
from harness.network import CLIENT, ENDS, PUBLIC, SITE, SITE6, STATELESS_PORT
from harness.packets import forwarded, number, tcp, udp

GATEWAY = 200  # no route uses it


class PinnedTest(FirewallTest):
    """The routes lead to the site by wan, and GATEWAY is on guest."""

    def link(self, outlet):
        way = {"interface": outlet.interface.id, "port": outlet.port, "gateway": GATEWAY}
        self.install(entry("gateway_links", {"gateway": GATEWAY}, "via", **way))

    def resolve(self, outlet):
        key = {"gateway": GATEWAY}
        self.install(entry("gateways", key, "address_to", mac=outlet.neighbour_mac))

    def reach(self, outlet):
        self.link(outlet)
        self.resolve(outlet)

    def pinned(self, flow, **options):
        session = self.open(flow, self.lan, self.guest, **options)
        self.install(session.route_entry(0, "use_gateway", gateway=GATEWAY))
        return session

    def sent(self, packet, **names):
        frame = self.lan.frame(packet)
        return add_shim(frame, kind=Kind.SEND, interface=self.lan.interface.id, **names)


class SessionLeavesByItsGateway(PinnedTest):
    def runTest(self):
        self.reach(self.guest)
        for client, site in (*ENDS, (CLIENT, "203.0.113.1")):  # the last has no route
            session = self.pinned(udp(client, site))
            self.passes(session)
            self.passes(session, reply=1)
            self.passes(session, payload=bytes(self.wan.interface.mtu))
            self.punts(Reason.TTL_EXPIRED, self.lan, udp(client, site).packet(ttl=1))
        self.passes(self.pinned(udp(CLIENT, SITE, 9), becomes=udp(PUBLIC, SITE, 9, 5)))


class GatewaysMtuApplies(PinnedTest):
    def runTest(self):
        self.reach(self.wan)
        flow = self.pinned(udp(CLIENT, "10.0.2.2")).forth.arriving
        self.punts(Reason.TOO_BIG, self.lan, flow.packet(payload=bytes(self.wan.interface.mtu)))


class NextSessionInTheSlotIsNotPinned(PinnedTest):
    def runTest(self):
        self.reach(self.guest)
        old = self.pinned(udp(CLIENT, SITE))
        self.passes(self.open(udp(CLIENT, SITE, 9), slot=old.slot, epoch=old.epoch + 1))


class MissingGatewayNeverFallsBackToTheRoutes(PinnedTest):
    def runTest(self):
        self.resolve(self.guest)
        for client, site in ENDS:
            self.refuses(Reason.NO_ROUTE, self.pinned(udp(client, site)))


class ReleaseTakesTheSessionsGateway(PinnedTest, InspectionTest):
    def runTest(self):
        self.reach(self.guest)
        self.give_home(HOME_BUCKET, self.first)
        session = self.pinned(udp(CLIENT, SITE, 9), home_bucket=HOME_BUCKET)
        self.round_trip(session)
        by_helper = released(*self.dispatches(session, self.first), kind=Kind.HELPER_RELEASE)
        self.check(Reason.RELEASED, self.second, by_helper, zone=self.lan)
        self.expect(self.guest, self.guest.delivery(forwarded(session.forth.leaving.packet())))


class ControllerSendsByTheSessionsGateway(PinnedTest):
    def runTest(self):
        self.reach(self.guest)
        session = self.pinned(udp(CLIENT, SITE))
        packet = session.forth.leaving.packet()
        for epoch, outlet in ((session.epoch, self.guest), (0, self.wan)):
            frame = self.sent(packet, slot=session.slot, epoch=epoch)
            self.check(Reason.ORIGINATED, CPU, frame, zone=self.lan)
            self.expect(outlet, outlet.delivery(packet))


class UnresolvedGatewayIsReportedWithItsSession(PinnedTest):
    def runTest(self):
        self.link(self.guest)
        session = self.open(udp(SITE, CLIENT), self.guest, self.lan)
        self.install(session.route_entry(1, "use_gateway", gateway=GATEWAY))
        names = {"slot": session.slot, "epoch": session.epoch, "reply": 1}
        packet = session.back.arriving.packet()
        self.check(Reason.UNRESOLVED, CPU, self.sent(packet, slow=1, **names), zone=self.lan)
        self.expect_shim(CPU, packet, reason=Reason.UNRESOLVED, slow=1, **names)
        held = self.punts(Reason.UNRESOLVED, self.lan, packet, slow=0, **names)
        self.resolve(self.guest)
        self.check(Reason.RELEASED, CPU, released(*held), zone=self.lan)
        self.expect(self.guest, self.guest.delivery(forwarded(packet)))


class ProxiedSessionGoesThroughTheController(PinnedTest):
    def runTest(self):
        self.reach(self.guest)
        session = self.open(tcp(CLIENT, SITE), becomes=tcp(PUBLIC, SITE))
        for reply, gateway, outlet in ((0, GATEWAY, self.guest), (1, 0, self.lan)):
            self.install(session.route_entry(reply, "to_self", gateway=gateway))
            way = session.direction(reply)
            names = {"slot": session.slot, "epoch": session.epoch, "reply": reply}
            self.drops(Reason.LOCAL, way.inlet, way.arriving.packet())
            self.expect_shim(CPU, way.inside.packet(), reason=Reason.LOCAL, **names)
            packet = way.leaving.packet()
            self.check(Reason.ORIGINATED, CPU, self.sent(packet, **names), zone=self.lan)
            self.expect(outlet, outlet.delivery(packet))


class SessionIsProxiedOnAWireToo(FirewallTest):
    def runTest(self):
        flow = tcp(CLIENT, SITE)
        session = self.open(flow, self.near, self.far)
        self.install(session.route_entry(0, "to_self", gateway=0))
        shim, frame = self.punts(Reason.LOCAL, self.near, flow.packet(), slot=session.slot)
        self.check(Reason.ORIGINATED, CPU, released(shim, frame, kind=Kind.SEND), zone=self.near)
        self.expect(self.far, self.near.frame(flow.packet()))


class BlackholeTest(FirewallTest):
    def blackhole(self, address):
        version, width = (6, 128) if ":" in address else (4, 32)
        key = {"address": (number(address), width)}
        self.set_entry(entry(f"routes{version}", key, "blackhole"))


class BlackholeDropsWithoutAWord(BlackholeTest):
    def runTest(self):
        self.blackhole(SITE)
        self.blackhole(SITE6)
        for client, site in ENDS:
            self.drops(Reason.BLACKHOLE, self.lan, udp(client, site).packet())
            self.drops(Reason.BLACKHOLE, self.lan, udp(client, site, STATELESS_PORT).packet())
            session = self.open(udp(client, site))
            self.refuses(Reason.BLACKHOLE, session)
            self.refuses(Reason.BLACKHOLE, session, ttl=1)
        self.passes(self.open(udp(CLIENT, "198.51.100.11")))


class RulesComeBeforeABlackhole(BlackholeTest):
    def runTest(self):
        self.blackhole(SITE)
        self.drops(Reason.POLICY, self.lan, udp(CLIENT, SITE, 9).packet())
        self.punts(Reason.REPORT, self.lan, tcp(CLIENT, SITE, 23).packet())


class PortIsForwardedFromABlackholedAddress(BlackholeTest):
    """A site that announces its public network by BGP keeps a blackhole route for it."""

    def runTest(self):
        self.blackhole(PUBLIC)
        flow = tcp(SITE, PUBLIC, 80)
        self.punts(Reason.NEW_SESSION, self.wan, flow.packet())
        self.passes(self.open(flow, self.wan, self.dmz, becomes=tcp(SITE, "10.0.2.2", 8080)))
