"""Dispatch to a session's home, session flags, and release."""

from fanwall.headers import Kind, Reason, split_shim
from fanwall.program.entries import entry
from harness.base import CPU, released
from harness.inspected import BLOCKED, HOME_BUCKET, InspectionTest
from harness.network import CLIENT, CLIENT6, PUBLIC, SITE, SITE6, WEB
from harness.packets import tcp, udp


class HomeSeesInsideAddressesAndReleasesBothWays(InspectionTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        for session in (self.session, self.open(udp(CLIENT6, SITE6), home_bucket=HOME_BUCKET)):
            self.round_trip(session)
            self.round_trip(session, reply=1)


class HomeSeesNoVlanTag(InspectionTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        session = self.open(udp(WEB, SITE), self.dmz, home_bucket=HOME_BUCKET)
        self.round_trip(session)
        self.round_trip(session, reply=1)


class BothDirectionsShareOneSequenceOfTags(InspectionTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        other = self.open(udp(CLIENT, SITE, 9), home_bucket=HOME_BUCKET)
        tags = []
        for reply in (0, 1, 1, 0):
            tags.append(self.round_trip(self.session, reply)["tag"])
            self.round_trip(other)
        self.assertEqual(tags, [1, 2, 3, 4])


class ReusedSlotKeepsItsTagsAndLosesItsFlags(InspectionTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        old = self.session
        self.round_trip(old, session_flags=0xFFFC)
        self.remove(*old.entries)
        new = self.open(
            udp(CLIENT, SITE), home_bucket=HOME_BUCKET, slot=old.slot, epoch=old.epoch + 1
        )
        self.dispatches(new, self.first, shim={"tag": 2, "session_flags": 0})


class LateReleaseCannotUseTheSlotsNextSession(InspectionTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        old = self.session
        late = released(*self.dispatches(old, self.first))
        self.remove(*old.entries)
        self.open(udp(CLIENT, SITE), slot=old.slot, epoch=old.epoch + 1)
        with self.counted("egress_drops", Reason.NO_EXIT):
            self.check(Reason.RELEASED, self.first, late, zone=self.lan)


class FlagsOutliveTheirHome(InspectionTest):
    def runTest(self):
        first = entry("home_buckets", {"home_bucket": HOME_BUCKET}, "home", server=self.first.id)
        self.install(first)
        self.round_trip(self.session, session_flags=0xABC0)
        self.remove(first)
        self.give_home(HOME_BUCKET, self.second)
        self.dispatches(
            self.session, self.second, reply=1, shim={"session_flags": 0xABC0, "tag": 2}
        )


class ControllersReleaseLeavesTheFlagsAlone(InspectionTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        self.set_flags(BLOCKED)
        shim, frame = self.dispatches(self.session, self.first)
        self.check(Reason.RELEASED, CPU, released(shim, frame, session_flags=0), zone=self.lan)
        self.receive(self.wan)
        self.dispatches(self.session, self.first, shim={"session_flags": BLOCKED})


class WithNoServerOnlyInspectedTrafficStops(InspectionTest):
    def runTest(self):
        self.refuses(Reason.NO_SERVER, self.session)
        self.check(Reason.NO_SERVER, CPU, self.steered()[1], zone=self.lan)
        self.passes(self.open(udp(CLIENT, SITE, 9)))


class BypassSparesAllButBlockedSessions(InspectionTest):
    def runTest(self):
        self.install(entry("home_buckets", {"home_bucket": HOME_BUCKET}, "bypass"))
        fragment, steered = self.steered()
        self.passes(self.session, reason=Reason.BYPASSED)
        self.check(Reason.SLOW_RELEASED, CPU, steered, zone=self.lan)
        self.expect_shim(CPU, fragment, reason=Reason.SLOW_RELEASED, slot=self.session.slot)
        self.set_flags(BLOCKED)
        self.refuses(Reason.NO_SERVER, self.session)
        self.check(Reason.NO_SERVER, CPU, steered, zone=self.lan)


class SlowPacketIsInspectedInTurnAndReturnsToTheController(InspectionTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        self.round_trip(self.session)
        fragment, steered = self.steered()
        self.check(Reason.DISPATCHED, CPU, steered, zone=self.lan)
        held = self.expect_shim(self.first, fragment, tag=2, slow=1, home=self.first.id)
        self.check(Reason.SLOW_RELEASED, self.first, released(*held), zone=self.lan)
        self.expect_shim(CPU, fragment, reason=Reason.SLOW_RELEASED, slot=self.session.slot)
        # Without the shim's `slow` bit the packet would leave with its ports untranslated.
        self.check(Reason.MALFORMED, self.first, released(*held, slow=0), zone=self.lan)


class PacketIsInspectedBeforeItWaitsForANeighbour(InspectionTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        session = self.open(udp(CLIENT, "10.0.2.3"), self.lan, self.dmz, home_bucket=HOME_BUCKET)
        held = self.dispatches(session, self.first)
        self.check(Reason.UNRESOLVED, self.first, released(*held), zone=self.lan)
        self.expect_shim(CPU, session.forth.inside.packet(), reason=Reason.UNRESOLVED)


class ClosingSegmentReachesHomeAndTheController(InspectionTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        session = self.open(tcp(CLIENT, SITE), becomes=tcp(PUBLIC, SITE), home_bucket=HOME_BUCKET)
        self.round_trip(session, flags="S", seq=10)
        self.round_trip(session, reply=1, flags="SA", seq=50, ack=11)
        self.round_trip(session, flags="A", seq=11, ack=51)
        self.round_trip(session, reply=1, flags="R", seq=51)
        self.expect_shim(CPU, kind=Kind.PUNT, reason=Reason.CLOSED, slot=session.slot)


class ServerIsToldTheSessionsProfile(InspectionTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        for profile, flow in ((1, udp(CLIENT, SITE, 9)), (255, udp(CLIENT6, SITE6))):
            session = self.open(flow, home_bucket=HOME_BUCKET, profile=profile)
            for reply in (0, 1):
                self.assertEqual(self.round_trip(session, reply)["reason"], profile)

        steered = released(*split_shim(self.steered()[1]), kind=Kind.STEER, reason=7)
        self.check(Reason.DISPATCHED, CPU, steered, zone=self.lan)
        self.expect_shim(self.first, kind=Kind.INSPECT, reason=7)

        monitored = self.open(udp(CLIENT, SITE, 10), home_bucket=HOME_BUCKET, monitor=1, profile=8)
        self.passes(monitored, reason=Reason.MONITORED)
        self.expect_shim(self.first, kind=Kind.INSPECT, reason=8)
