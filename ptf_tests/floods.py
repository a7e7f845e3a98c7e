"""A flood's first packets: on a meter of their own, or first to a server for a cookie."""

from fanwall.headers import CONSTANTS, Kind, Reason, add_shim
from fanwall.program.entries import entry
from fanwall_controller.inspection.signals import home_signals
from fanwall_controller.p4runtime.meters import outcome_index
from harness.base import BURST, CPU, FLOOD, MOSTLY_CUT, FirewallTest
from harness.network import CLIENT, ENDS, GUEST, PUBLIC, SITE, WEB
from harness.packets import ethernet, number, tcp, udp

NUMBER = 511
BUCKETS = 1 << CONSTANTS["CHALLENGER_BITS"]


class FloodTest(FirewallTest):
    def guard(self, link, flow, *, needs_proof=1, local=0, servers=True):
        """Even addresses are challenged by the first server, and odd ones by the second."""
        match = {
            "zone": (link.interface.zone.id, 0x3F),
            "local": (local, 1),
            "protocol": (flow.protocol, 0xFF),
            "address": (number(flow.dst), (1 << (32 if flow.version == 4 else 128)) - 1),
            "port": (flow.dport, 0xFFFF),
        }
        params = {"flood": NUMBER, "needs_proof": needs_proof}
        self.install(entry(f"floods{flow.version}", match, "ration", 1, **params))
        if servers:
            table, ids = f"challengers{flow.version}", (self.first.id, self.second.id)
            self.install(
                *(
                    entry(table, {"bucket": n}, "challenge", server=ids[n % 2])
                    for n in range(BUCKETS)
                )
            )

    def challenges(self, link, packet, server):
        self.drops(Reason.CHALLENGED, link, packet)
        shim = {"kind": Kind.CHALLENGE, "home": server.id, "interface": link.interface.id}
        return self.expect_shim(server, packet, **shim, slot=0, epoch=0)[1]

    def vouches(self, reason, server, link, frame):
        proven = add_shim(frame, kind=Kind.PROVEN, interface=link.interface.id)
        self.check(reason, server, proven, zone=link)


class SynAndResetGoToTheServerOfTheirSource(FloodTest):
    def runTest(self):
        for client, site in ENDS:
            flow = tcp(client, site)
            self.guard(self.lan, flow)
            with self.counted("challenged_syns", NUMBER, 2):
                self.challenges(self.lan, flow.packet(flags="R"), self.first)
                self.challenges(self.lan, flow.packet(flags="S"), self.first)
                odd = flow._replace(src=client[:-1] + "3")
                self.challenges(self.lan, odd.packet(flags="SEC"), self.second)
            for flags in ("A", "SA", "RA", "FA"):
                self.drops(Reason.NO_SESSION, self.lan, flow.packet(flags=flags))


class ProvenSynIsRationed(FloodTest):
    def runTest(self):
        flow = tcp(SITE, PUBLIC, 80)
        self.guard(self.wan, flow)
        frame = self.challenges(self.wan, flow.packet(), self.first)
        with self.counted("rationed", NUMBER):
            self.vouches(Reason.RATIONED, self.first, self.wan, frame)
        shim = {"session_flags": NUMBER, "interface": self.wan.interface.id}
        self.expect_shim(CPU, flow.packet(), reason=Reason.RATIONED, **shim)

        session = self.open(flow, self.wan, self.dmz, becomes=flow._replace(dst=WEB, dport=8080))
        self.passes(session, flags="S")
        self.passes(session, flags="R")


class OnlyWhatThePolicyPermitsIsChallenged(FloodTest):
    def runTest(self):
        self.guard(self.lan, tcp(CLIENT, SITE))
        denied = tcp("10.0.1.200", SITE).packet()
        self.drops(Reason.POLICY, self.lan, denied)
        self.drops(Reason.SPOOFED, self.lan, tcp(GUEST, SITE).packet())
        self.vouches(Reason.POLICY, self.first, self.lan, self.lan.frame(denied))
        self.guard(self.lan, tcp(CLIENT, SITE, 23), servers=False)
        self.punts(Reason.REPORT, self.lan, tcp(CLIENT, SITE, 23).packet())


class OtherTargetsAreNotChallenged(FloodTest):
    def runTest(self):
        self.guard(self.lan, tcp(CLIENT, SITE))
        self.punts(Reason.NEW_SESSION, self.lan, tcp(CLIENT, "198.51.100.11").packet())
        self.punts(Reason.NEW_SESSION, self.lan, udp(CLIENT, SITE).packet())
        self.punts(Reason.NEW_SESSION, self.near, tcp(CLIENT, SITE).packet())


class CookieLeavesByTheLinkOfItsSyn(FloodTest):
    def runTest(self):
        answer = tcp(CLIENT, SITE).reverse.packet(flags="SA")
        for link, vlan in ((self.lan, None), (self.dmz, None), (self.near, 7)):
            frame = ethernet(link.neighbour_mac, 0x0A00000000EE, vlan, answer)
            cookie = add_shim(frame, kind=Kind.COOKIE, back=1, interface=link.interface.id)
            self.check(Reason.ORIGINATED, self.first, cookie, zone=link)
            self.expect(link, frame if link is self.near else link.delivery(answer))


class ChallengeKeepsAWiresTags(FloodTest):
    def runTest(self):
        flow = tcp(CLIENT, SITE)
        self.guard(self.near, flow)
        frame = self.near.frame(flow.packet(), dst=0x0A00000000EE, vlan=7)
        self.check(Reason.CHALLENGED, self.near, frame)
        self.assertEqual(self.expect_shim(self.first, kind=Kind.CHALLENGE)[1], frame)
        self.vouches(Reason.RATIONED, self.first, self.near, frame)
        self.assertEqual(self.expect_shim(CPU, reason=Reason.RATIONED)[1], frame)


class FirewallItselfIsGuarded(FloodTest):
    def runTest(self):
        flow = tcp(CLIENT, "10.0.1.1")
        self.guard(self.lan, flow, local=1)
        frame = self.challenges(self.lan, flow.packet(), self.first)
        self.vouches(Reason.RATIONED, self.first, self.lan, frame)
        self.expect_shim(CPU, flow.packet(), reason=Reason.RATIONED, session_flags=NUMBER)


class OnlyALiveServerMayVouch(FloodTest):
    def runTest(self):
        frame = self.lan.frame(tcp(CLIENT, SITE).packet())
        self.withdraw(home_signals, self.first)
        for kind in (Kind.PROVEN, Kind.COOKIE):
            forged = add_shim(frame, kind=kind, interface=self.lan.interface.id)
            self.check(Reason.FORGED_SHIM, self.lan, forged)
            self.check(Reason.DEAD_SERVER, self.first, forged, zone=self.lan)


class WithoutServersSynsAreOnlyRationed(FloodTest):
    def runTest(self):
        flow = tcp(CLIENT, SITE)
        self.guard(self.lan, flow, servers=False)
        self.punts(Reason.RATIONED, self.lan, flow.packet(), session_flags=NUMBER)
        self.drops(Reason.NO_SESSION, self.lan, flow.packet(flags="R"))


class FloodUsesUpOnlyItsRation(FloodTest):
    def runTest(self):
        flow = udp(CLIENT, SITE)
        self.guard(self.lan, flow, needs_proof=0)
        self.limit("rations", NUMBER, BURST)
        self.limit("punts", outcome_index(Reason.NEW_SESSION, self.lan.interface.zone.id), BURST)
        frame = self.lan.frame(flow.packet())
        with self.counted("rationed", NUMBER, FLOOD):
            punted = self.floods(Reason.RATIONED, Reason.PUNT_RATE, self.lan, frame, FLOOD)
        self.assertIn(punted, MOSTLY_CUT)
        self.punts(Reason.NEW_SESSION, self.lan, tcp(CLIENT, SITE).packet())


class ServerGetsALimitedRateOfChallenges(FloodTest):
    def runTest(self):
        flow = tcp(CLIENT, SITE)
        self.guard(self.lan, flow)
        self.limit("challenges", self.first.id, BURST)
        with self.counted("challenged_syns", NUMBER, FLOOD):
            for _ in range(FLOOD):
                self.send(self.lan, self.lan.frame(flow.packet()))
        self.assertIn(len(self.fence()), MOSTLY_CUT)
        self.challenges(self.lan, flow._replace(src="10.0.1.3").packet(), self.second)


class ThrottledSourceIsNotChallenged(FloodTest):
    def runTest(self):
        flow = tcp(CLIENT, SITE)
        self.guard(self.lan, flow)
        self.limit("source_limits", 1021, BURST)
        self.install(entry("throttled4", {"address": number(CLIENT)}, "throttle", index=1021))
        frame = self.lan.frame(flow.packet())
        before = self.outcome(Reason.CHALLENGED, self.lan) + self.outcome(
            Reason.SOURCE_LIMIT, self.lan
        )
        for _ in range(FLOOD):
            self.send(self.lan, frame)
        self.wait_for(
            lambda: sum(
                self.outcome(r, self.lan) for r in (Reason.CHALLENGED, Reason.SOURCE_LIMIT)
            ),
            before + FLOOD,
            "the SYNs",
        )
        self.assertIn(len(self.fence()), MOSTLY_CUT)
        self.vouches(Reason.RATIONED, self.first, self.lan, frame)  # it is not metered twice
        self.expect_shim(CPU, reason=Reason.RATIONED)
