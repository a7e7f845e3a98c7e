"""Sessions, routes and neighbours."""

from fanwall.headers import Reason
from fanwall.program.entries import entry
from fanwall.program.pipeline import INSERT
from harness.base import CPU, FirewallTest, released
from harness.network import CLIENT, CLIENT6, ENDS, SITE, SITE6, STATELESS_PORT, WEB
from harness.packets import gre, number, ping, udp


class SessionPassesBothWays(FirewallTest):
    def runTest(self):
        for client, site in ENDS:
            for flow in (udp, ping, gre):
                session = self.open(flow(client, site))
                self.passes(session)
                self.passes(session, reply=1)


class EveryPartOfTheKeyMatters(FirewallTest):
    def runTest(self):
        for (client, site), other in zip(ENDS, ("198.51.100.11", "2001:db8:a::11"), strict=True):
            reply = self.open(udp(client, site)).back.arriving
            for change in ({"src": other}, {"dst": other}, {"sport": 1}, {"dport": 1}):
                self.drops(Reason.POLICY, self.wan, reply._replace(**change).packet())
            self.drops(Reason.POLICY, self.wan, reply._replace(protocol=6).packet())


class SessionIsBoundToItsZone(FirewallTest):
    def runTest(self):
        session = self.open(udp(WEB, SITE, 9), self.dmz)
        self.passes(session)
        self.drops(Reason.POLICY, self.guest, session.forth.arriving.packet())


class PingDoesNotOpenTheWayForPingsBack(FirewallTest):
    def runTest(self):
        self.open(ping(CLIENT, SITE))
        self.drops(Reason.POLICY, self.wan, ping(SITE, CLIENT).packet())


class SessionCountsEachDirection(FirewallTest):
    def runTest(self):
        session = self.open(udp(CLIENT, SITE))
        for reply in (0, 0, 1):
            self.passes(session, reply, payload=bytes(1000))
        for reply, packets in ((0, 2), (1, 1)):
            counted = self.target.direct_count(session.egress_entry(reply))
            self.assertEqual(counted.packet_count, packets)
            # Chips differ in the framing that they count.
            self.assertIn(counted.byte_count // packets, range(1042, 1062))


class LongestPrefixChoosesTheWay(FirewallTest):
    def runTest(self):
        for address, outlet in (("198.51.100.127", self.wan), ("198.51.100.128", self.dmz)):
            packet = udp(CLIENT, address, STATELESS_PORT).packet()
            self.routes(Reason.STATELESS, self.lan, packet, outlet)


class SessionWithNoRouteIsDropped(FirewallTest):
    def runTest(self):
        self.refuses(Reason.NO_ROUTE, self.open(udp(CLIENT, "203.0.113.1")))
        self.refuses(Reason.NO_ROUTE, self.open(udp(CLIENT6, "2001:db8:b::1")))
        self.refuses(Reason.NO_ROUTE, self.open(udp(CLIENT, "10.0.2.1")))  # the firewall itself


class LastHopGoesToTheController(FirewallTest):
    def runTest(self):
        for client, site in ENDS:
            session = self.open(udp(client, site))
            self.passes(session, ttl=2)
            for ttl in (0, 1):
                packet = session.forth.arriving.packet(ttl=ttl)
                self.punts(Reason.TTL_EXPIRED, self.lan, packet, slot=session.slot)


class PacketOverTheMtuGoesToTheController(FirewallTest):
    def runTest(self):
        for (client, site), headers in zip(ENDS, (28, 48), strict=True):
            session = self.open(udp(client, site))
            room = self.wan.interface.mtu - headers
            self.passes(session, payload=bytes(room))
            self.passes(session, reply=1, payload=bytes(room + 1))
            self.punts(Reason.TOO_BIG, self.lan, udp(client, site).packet(payload=bytes(room + 1)))


class PacketWaitsInTheControllerForItsNeighbour(FirewallTest):
    def runTest(self):
        for site, host in ((SITE, "10.0.1.3"), (SITE6, "2001:db8:1::3")):
            flow = udp(site, host)
            self.open(flow, self.wan, self.lan)
            held = self.punts(Reason.UNRESOLVED, self.wan, flow.packet())
            key = {"interface": self.lan.interface.id, "address": number(host)}
            table = f"neighbours{flow.version}"
            self.install(entry(table, key, "address_to", mac=self.lan.neighbour_mac))
            self.check(Reason.RELEASED, CPU, released(*held), zone=self.wan)
            self.expect(self.lan, self.lan.delivery(flow.packet(ttl=63)))


class UnresolvedGatewayIsReported(FirewallTest):
    def runTest(self):
        gateways = self.target.run(self.target.switch.read_tables(["gateways"]))
        self.remove(*gateways)
        self.addCleanup(self.target.write, INSERT, gateways)
        self.punts(Reason.UNRESOLVED, self.lan, udp(CLIENT, SITE, STATELESS_PORT).packet())
