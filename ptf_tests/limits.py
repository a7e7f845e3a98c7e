"""The meters. A chip rounds rates and bursts, so these ask only that a flood is mostly cut."""

from fanwall.headers import Reason
from fanwall.program.entries import entry
from fanwall_controller.p4runtime.meters import outcome_index
from harness.base import BURST, FLOOD, MOSTLY_CUT, FirewallTest
from harness.network import CLIENT, CLIENT6, GUEST, SITE, SITE6
from harness.packets import number, tcp, udp


class FloodUsesUpOnlyItsOwnPunts(FirewallTest):
    def runTest(self):
        self.limit("punts", outcome_index(Reason.NEW_SESSION, self.lan.interface.zone.id), BURST)
        session = self.open(udp(CLIENT, SITE))
        syn = self.lan.frame(tcp(CLIENT, SITE).packet())
        cell = outcome_index(Reason.NEW_SESSION, self.lan.interface.zone.id)
        before = self.target.count("overflows", cell)
        punted = self.floods(Reason.NEW_SESSION, Reason.PUNT_RATE, self.lan, syn, FLOOD)
        self.wait_for(
            lambda: self.target.count("overflows", cell), before + FLOOD - punted, "the overflow"
        )
        self.assertIn(punted, MOSTLY_CUT)
        self.passes(session)
        self.punts(Reason.REPORT, self.lan, tcp(CLIENT, SITE, 23).packet())
        self.punts(Reason.NEW_SESSION, self.guest, udp(GUEST, SITE).packet())


class ThrottledSourceKeepsItsSessions(FirewallTest):
    def runTest(self):
        for index, (client, site) in enumerate(((CLIENT, SITE), (CLIENT6, SITE6)), 1022):
            session = self.open(udp(client, site))
            table = f"throttled{session.forth.arriving.version}"
            self.limit("source_limits", index, BURST)
            self.install(entry(table, {"address": number(client)}, "throttle", index=index))
            for _ in range(2 * BURST):
                self.passes(session)
            syn = self.lan.frame(tcp(client, site).packet())
            punted = self.floods(Reason.NEW_SESSION, Reason.SOURCE_LIMIT, self.lan, syn, FLOOD)
            self.assertIn(punted, MOSTLY_CUT)
            self.passes(session)
        self.punts(Reason.NEW_SESSION, self.lan, tcp("10.0.1.3", SITE).packet())


class RuleRateLimitsItsSessions(FirewallTest):
    def runTest(self):
        self.limit("rate_limits", 255, BURST * 1100)
        flow = udp(CLIENT, SITE)
        self.open(flow, limit=255)
        before = self.target.count("egress_drops", Reason.RULE_RATE)
        self.check(
            Reason.EXPRESS, self.lan, *[self.lan.frame(flow.packet(payload=bytes(1000)))] * FLOOD
        )
        passed = len(self.fence())
        self.assertIn(passed, MOSTLY_CUT)
        dropped = before + FLOOD - passed
        self.wait_for(lambda: self.target.count("egress_drops", Reason.RULE_RATE), dropped, "drops")
        self.passes(self.open(udp(CLIENT, SITE, 9)))
