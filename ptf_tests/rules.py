"""The policy, as it judges packets that have no session."""

from fanwall.headers import Reason
from fanwall.policy import make_plan
from fanwall.program.pipeline import MODIFY
from harness.base import FirewallTest
from harness.network import CLIENT, CLIENT6, GUEST, PUBLIC, SITE, SITE6, STATELESS_PORT, WEB
from harness.packets import gre, ping, tcp, udp


class PolicyTest(FirewallTest):
    def hit(self, rule):
        return self.counted("rule_hits", self.network.plan.counters[rule])

    def flip(self, plan):
        self.addCleanup(self.target.write, MODIFY, self.network.plan.interface_entries)
        self.target.write(MODIFY, plan.interface_entries)


class PermittedFirstPacketGoesToTheController(PolicyTest):
    def runTest(self):
        for client, site in ((CLIENT, SITE), (CLIENT6, SITE6)):
            for flow in (tcp, udp, ping, gre):
                with self.hit("out"):
                    self.punts(Reason.NEW_SESSION, self.lan, flow(client, site).packet())


class UnmatchedPacketIsDenied(PolicyTest):
    def runTest(self):
        with self.hit("default"):
            self.drops(Reason.POLICY, self.lan, tcp(CLIENT, SITE, 444).packet())
        with self.hit("default"):
            self.drops(Reason.POLICY, self.wan, tcp(SITE, CLIENT).packet())


class EarlierRuleOnAnAddressWins(PolicyTest):
    def runTest(self):
        for rule, source, destination in (
            ("printer", "10.0.1.200", SITE),
            ("printer", "2001:db8:1::200", SITE6),
            ("bad-site", CLIENT, "198.51.100.66"),
            ("bad-site", CLIENT6, "2001:db8:a::66"),
        ):
            with self.hit(rule):
                self.drops(Reason.POLICY, self.lan, tcp(source, destination).packet())


class RuleMatchesTheSourcePort(PolicyTest):
    def runTest(self):
        self.punts(Reason.NEW_SESSION, self.lan, udp(CLIENT, SITE, 123, sport=123).packet())
        self.drops(Reason.POLICY, self.lan, udp(CLIENT, SITE, 123, sport=124).packet())


class RuleMatchesTheDestinationZone(PolicyTest):
    def runTest(self):
        self.punts(Reason.NEW_SESSION, self.guest, udp(GUEST, SITE).packet())
        self.drops(Reason.POLICY, self.guest, udp(GUEST, CLIENT).packet())


class RejectedPacketIsReported(PolicyTest):
    def runTest(self):
        with self.hit("telnet"):
            self.punts(Reason.REPORT, self.lan, tcp(CLIENT, SITE, 23).packet())


class PortForwardIsJudgedByItsInsideAddress(PolicyTest):
    def runTest(self):
        with self.hit("web"):
            self.punts(Reason.NEW_SESSION, self.wan, tcp(SITE, PUBLIC, 80).packet())
        self.drops(Reason.POLICY, self.wan, tcp(SITE, PUBLIC, 8080).packet())


class StatelessRuleNeedsNoSession(PolicyTest):
    def runTest(self):
        packet = tcp(SITE, CLIENT, STATELESS_PORT).packet(flags="A")
        with self.hit("asymmetric"):
            self.routes(Reason.STATELESS, self.wan, packet, self.lan)


class SourceMustRouteBackByItsZone(PolicyTest):
    def runTest(self):
        for source in (WEB, "203.0.113.1", "10.0.1.1", "127.0.0.1"):
            self.drops(Reason.SPOOFED, self.lan, udp(source, SITE).packet())
        self.drops(Reason.SPOOFED, self.wan, udp(CLIENT6, SITE6, STATELESS_PORT).packet())


class ZoneMayWaiveTheSourceCheck(PolicyTest):
    def runTest(self):
        self.punts(Reason.NEW_SESSION, self.guest, udp(WEB, SITE).packet())


class MidstreamSegmentOpensNothing(PolicyTest):
    def runTest(self):
        for flags in ("A", "FA", "R", "SA"):
            self.drops(Reason.NO_SESSION, self.lan, tcp(CLIENT, SITE).packet(flags=flags))


class MidstreamSegmentIsPickedUpOnRequest(PolicyTest):
    def runTest(self):
        self.flip(make_plan(self.network.policy, picks_up=True))
        self.punts(Reason.NEW_SESSION, self.lan, tcp(CLIENT, SITE).packet(flags="A"))
        self.drops(Reason.POLICY, self.lan, tcp(CLIENT, SITE, 444).packet(flags="A"))


class NewGenerationCountsOnlyOnceItIsChosen(PolicyTest):
    def runTest(self):
        policy = self.network.read_policy(lambda text: text.replace("tcp/443", "tcp/444"))
        plan = make_plan(policy, generation=1)
        old, new = tcp(CLIENT, SITE, 443).packet(), tcp(CLIENT, SITE, 444).packet()
        self.install(*plan.policy_entries)
        self.punts(Reason.NEW_SESSION, self.lan, old)
        self.drops(Reason.POLICY, self.lan, new)
        self.flip(plan)
        self.drops(Reason.POLICY, self.lan, old)
        self.punts(Reason.NEW_SESSION, self.lan, new)
