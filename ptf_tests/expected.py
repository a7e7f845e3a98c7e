"""Connections that the controller expects, such as FTP's for data."""

from fanwall.headers import CONSTANTS, Kind, Reason, add_shim
from fanwall.program.entries import entry
from harness.base import BURST, CPU, FLOOD, MOSTLY_CUT, FirewallTest
from harness.network import CLIENT, CLIENT6, PUBLIC, SITE, SITE6
from harness.packets import number, tcp, udp

PORT = 50_000  # no rule permits it


class ExpectingTest(FirewallTest):
    def announce(self, flow, inlet):
        key = {"zone": inlet.interface.zone.id, "protocol": flow.protocol, "dst_port": flow.dport}
        key |= {"src": number(flow.src), "dst": number(flow.dst)}
        self.install(entry(f"expected{flow.version}", key, "expect"))
        return flow


class ExpectedConnectionNeedsNoRule(ExpectingTest):
    def runTest(self):
        for inlet, flow in (
            (self.wan, tcp(SITE, PUBLIC, PORT)),
            (self.wan, udp(SITE6, CLIENT6, PORT)),
            (self.far, tcp(SITE, CLIENT, PORT)),
        ):
            self.drops(Reason.POLICY, inlet, flow.packet())
            self.announce(flow, inlet)
            with self.counted("rule_hits", 0, packets=0):
                self.punts(Reason.NEW_SESSION, inlet, flow.packet())
                self.punts(Reason.NEW_SESSION, inlet, flow._replace(sport=20).packet())


class NothingElseIsExpected(ExpectingTest):
    def runTest(self):
        for flow, other in (
            (tcp(SITE, CLIENT, PORT), "198.51.100.11"),
            (tcp(SITE6, CLIENT6, PORT), "2001:db8:a::11"),
        ):
            self.announce(flow, self.wan)
            for change in ({"src": other}, {"dst": other}, {"dport": 1}, {"protocol": 17}):
                self.drops(Reason.POLICY, self.wan, flow._replace(**change).packet())
            self.drops(Reason.POLICY, self.guest, flow.packet())
            self.drops(Reason.NO_SESSION, self.wan, flow.packet(flags="A"))
            frame = self.wan.frame(flow.packet())
            injected = add_shim(frame, kind=Kind.INJECT, interface=self.wan.interface.id)
            self.check(Reason.NO_SESSION, CPU, injected, zone=self.wan)


class ExpectedConnectionReopensAClosedSession(ExpectingTest):
    def runTest(self):
        flow = self.announce(tcp(SITE, PUBLIC, PORT), self.wan)
        session = self.open(flow, self.wan, self.lan, becomes=tcp(SITE, CLIENT, PORT))
        self.passes(session)
        self.milestones(session, add=CONSTANTS["TCP_RESET"])
        self.refuses(Reason.REOPEN, session)
        self.expect_shim(CPU, reason=Reason.REOPEN, slot=session.slot)


class ExpectedSourceIsStillThrottledAndBlocked(ExpectingTest):
    def runTest(self):
        frame = self.wan.frame(self.announce(tcp(SITE, CLIENT, PORT), self.wan).packet())
        self.limit("source_limits", 1020, BURST)
        self.install(entry("throttled4", {"address": number(SITE)}, "throttle", index=1020))
        punted = self.floods(Reason.NEW_SESSION, Reason.SOURCE_LIMIT, self.wan, frame, FLOOD)
        self.assertIn(punted, MOSTLY_CUT)
        self.install(entry("blocked_sources4", {"address": (number(SITE), 32)}, "block_source"))
        self.check(Reason.BLOCK_LIST, self.wan, frame)
