"""Monitored sessions, whose packets leave at once while the servers get a copy."""

from fanwall.headers import CONSTANTS, Kind, Reason
from harness.base import CPU, FirewallTest, released
from harness.network import CLIENT, CLIENT6, PUBLIC, SITE, SITE6, WEB
from harness.packets import ping, tcp, udp

HOME_BUCKET = 9


class MonitoringTest(FirewallTest):
    def monitor(self, *arguments, **options):
        return self.open(*arguments, home_bucket=HOME_BUCKET, monitor=1, **options)

    def copies(self, session, reply=0, shim=(), helper=None, **fields):
        self.passes(session, reply, Reason.MONITORED, **fields)
        return self.expect_shim(
            helper or self.first,
            session.direction(reply).inside.packet(**fields),
            kind=Kind.INSPECT,
            copy=1,
            slot=session.slot,
            epoch=session.epoch,
            reply=reply,
            home=self.first.id,
            helper=helper.id if helper else 0,
            interface=session.direction(reply).inlet.interface.id,
            **dict(shim),
        )


class CopyHasInsideAddresses(MonitoringTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        for session in (
            self.monitor(udp(CLIENT, SITE), becomes=udp(PUBLIC, SITE, sport=5)),
            self.monitor(ping(CLIENT, SITE), becomes=ping(PUBLIC, SITE, 5)),
            self.monitor(udp(CLIENT6, SITE6)),
            self.monitor(udp(WEB, SITE), self.dmz),
        ):
            self.copies(session, shim={"tag": 1})
            self.copies(session, reply=1, shim={"tag": 2})


class ReleasedCopyOnlyStoresItsFlags(MonitoringTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        self.give_helpers(lambda _: self.second)
        session = self.monitor(udp(CLIENT, SITE))
        session_flags = CONSTANTS["SESSION_SPREAD"] | CONSTANTS["SESSION_BLOCKED"]
        self.check(
            Reason.NOTED,
            self.first,
            released(*self.copies(session), session_flags=session_flags),
            zone=self.lan,
        )
        self.copies(session, helper=self.second, shim={"session_flags": session_flags})


class CopyOfASpreadSessionReachesOnlyItsHelper(MonitoringTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        self.give_helpers(lambda _: self.second)
        session = self.monitor(udp(CLIENT, SITE), becomes=udp(PUBLIC, SITE, sport=5))
        spread = CONSTANTS["SESSION_SPREAD"]
        first = released(*self.copies(session), session_flags=spread)
        self.check(Reason.NOTED, self.first, first, zone=self.lan)
        self.copies(session, reply=1, helper=self.second, shim={"tag": 2})
        held = self.copies(session, helper=self.second, shim={"tag": 3})
        # The packet has already left, so its copy must not leave too.
        again = released(*held, kind=Kind.HELPER_RELEASE, session_flags=0)
        self.check(Reason.NOTED, self.second, again, zone=self.lan)
        self.copies(session, helper=self.second, shim={"session_flags": spread})


class MonitoredSessionNeedsNoServer(MonitoringTest):
    def runTest(self):
        self.passes(self.monitor(udp(CLIENT, SITE)), reason=Reason.MONITORED)


class PacketThatWaitsForANeighbourIsCopiedToo(MonitoringTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        flow = udp(CLIENT, "10.0.2.3")
        self.monitor(flow, self.lan, self.dmz)
        self.punts(Reason.UNRESOLVED, self.lan, flow.packet(), copy=0)
        self.expect_shim(self.first, flow.packet(), copy=1)


class ClosingSegmentReachesDataPortHomeAndController(MonitoringTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        session = self.monitor(tcp(CLIENT, SITE), becomes=tcp(PUBLIC, SITE))
        self.copies(session, flags="S", seq=10)
        self.refuses(Reason.TCP_STATE, session, flags="PA")
        self.copies(session, reply=1, flags="SA", seq=50, ack=11)
        self.copies(session, flags="A", seq=11, ack=51)
        self.copies(session, reply=1, flags="R", seq=51)
        self.expect_shim(CPU, reason=Reason.CLOSED, slot=session.slot, epoch=session.epoch)
