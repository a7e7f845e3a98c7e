"""Dispatch to home and helper, session flags, and release."""

from collections import Counter

from fanwall.headers import CONSTANTS, Kind, Reason, add_shim, message
from fanwall.program.entries import entry
from harness.base import CPU, FirewallTest, released
from harness.network import CLIENT, CLIENT6, PUBLIC, SITE, SITE6, WEB
from harness.packets import forwarded, tcp, udp

SPREAD, BLOCKED = CONSTANTS["SESSION_SPREAD"], CONSTANTS["SESSION_BLOCKED"]
HOME_BUCKET, BUCKETS = 9, 256


class InspectionTest(FirewallTest):
    def setUp(self):
        super().setUp()
        self.session = self.open(
            udp(CLIENT, SITE), becomes=udp(PUBLIC, SITE, sport=5), home_bucket=HOME_BUCKET
        )

    def set_flags(self, session_flags, session=None):
        session = session or self.session
        frame = message(
            kind=Kind.SET_FLAGS, slot=session.slot, epoch=session.epoch, session_flags=session_flags
        )
        self.check(Reason.NOTED, self.first, frame)

    def set_helpers(self, choose):
        self.install(
            *(
                entry("helper_buckets", {"bucket": n}, "helper", server=choose(n).id)
                for n in range(BUCKETS)
            )
        )

    def round_trip(self, session, reply=0, session_flags=0, **fields):
        way = session.direction(reply)
        shim, frame = self.dispatches(session, self.first, reply, **fields)
        self.check(
            Reason.RELEASED,
            self.first,
            released(shim, frame, session_flags=session_flags),
            zone=way.inlet,
        )
        self.expect(way.outlet, way.outlet.delivery(forwarded(way.leaving.packet(**fields))))
        return shim

    def steered(self):
        """A fragment, which the controller has found to be the session's."""
        fragment = self.session.forth.arriving.packet()
        fragment.flags = "MF"
        names = {
            "slot": self.session.slot,
            "epoch": self.session.epoch,
            "home": HOME_BUCKET,
            "slow": 1,
        }
        frame = self.lan.frame(fragment)
        return fragment, add_shim(frame, kind=Kind.STEER, interface=self.lan.interface.id, **names)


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


class OnlyASpreadSessionReachesAHelper(InspectionTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        self.set_helpers(lambda _: self.second)
        self.dispatches(self.session, self.first, shim={"helper": 0})
        self.set_flags(SPREAD)
        at_home = self.dispatches(self.session, self.first, shim={"helper": self.second.id})
        self.assertEqual(self.expect_shim(self.second), at_home)
        self.set_flags(0)
        self.dispatches(self.session, self.first, shim={"helper": 0})


class QueryShowsSpreadingAndTakesNoTag(InspectionTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        self.set_helpers(lambda _: self.first)
        query = message(kind=Kind.QUERY, slot=self.session.slot, epoch=self.session.epoch)
        for session_flags, helper in ((0, 0), (SPREAD, self.first.id)):
            self.set_flags(session_flags)
            self.check(Reason.STATE, CPU, query)
            self.expect_shim(CPU, reason=Reason.STATE, helper=helper)
        self.dispatches(self.session, self.first, shim={"tag": 1})


class HomeThatHelpsItselfGetsOneCopy(InspectionTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        self.set_helpers(lambda _: self.first)
        self.set_flags(SPREAD)
        self.dispatches(self.session, self.first, shim={"helper": self.first.id})


class SpreadSessionWithNoHelperStillGoesHome(InspectionTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        self.set_flags(SPREAD)
        self.dispatches(self.session, self.first, shim={"helper": 0})


class HelpersGetTheirShareOfEveryRunOfTags(InspectionTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        self.set_helpers(lambda bucket: self.second if bucket < 37 else self.first)
        self.set_flags(SPREAD)
        burst = [self.lan.frame(self.session.forth.arriving.packet())] * 16
        helpers = Counter()
        for _ in range(BUCKETS // len(burst)):
            self.check(Reason.DISPATCHED, self.lan, *burst)
            chosen = [self.expect_shim(self.first)[0]["helper"] for _ in burst]
            for _ in range(chosen.count(self.second.id)):
                self.receive(self.second)
            helpers.update(chosen)
        # Tags start at 1, so the last is outside the aligned run that hits each bucket once.
        self.assertAlmostEqual(helpers[self.second.id], 37, delta=1)


class VerdictIsRelayedToHome(InspectionTest):
    def runTest(self):
        verdict = message(b"clean", kind=Kind.VERDICT, home=self.first.id, helper=self.second.id)
        self.check(Reason.SIGNALLING, self.second, verdict)
        self.expect(self.first, verdict)


class VerdictForNobodyGoesNowhere(InspectionTest):
    def runTest(self):
        for home in (0, 3):
            self.check(Reason.SIGNALLING, self.second, message(kind=Kind.VERDICT, home=home))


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
