"""Spread sessions: each stripe's helper, its releases, and the messages between servers."""

from fanwall.headers import Kind, Reason, message
from fanwall.program.entries import entry
from fanwall_controller.inspection.signals import helper_signals, home_signals
from harness.base import CPU, STRIPE, released
from harness.inspected import BLOCKED, HOME_BUCKET, SPREAD, InspectionTest
from harness.network import CLIENT, FROM_HELPERS, SITE, TO_HELPERS
from harness.packets import forwarded, udp

MESSAGES = (*TO_HELPERS, *FROM_HELPERS)


class StripeTest(InspectionTest):
    def spread(self, choose):
        self.give_home(HOME_BUCKET, self.first)
        self.give_helpers(choose)
        self.set_flags(SPREAD)

    def held(self, reply=0, **shim):
        """A packet's shim and frame, as the second server gets them as a helper of the first."""
        return self.dispatches(self.session, self.first, reply, shim, helper=self.second)

    def between(self, kind, sender, addressee):
        """A message about the session. Its shim's flags would stop the spreading, if stored."""
        return message(
            bytes(range(200)),
            kind=kind,
            home=addressee.id,
            helper=sender.id,
            slot=self.session.slot,
            epoch=self.session.epoch,
            tag=0x89ABCDEF,
            session_flags=0xFFFE,
        )

    def relays(self, kinds, sender, addressee):
        frames = [self.between(kind, sender, addressee) for kind in kinds]
        self.check(Reason.SIGNALLING, sender, *frames)
        for frame in frames:
            self.expect(addressee, frame)

    def refuses_messages(self, reason, kinds, sender):
        self.check(reason, sender, *(self.between(kind, sender, self.first) for kind in kinds))


class SpreadPacketReachesOnlyItsHelper(StripeTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        self.give_helpers(lambda _: self.second)
        self.dispatches(self.session, self.first, shim={"tag": 1})
        self.set_flags(SPREAD)
        self.held(tag=2, session_flags=SPREAD)
        self.held(reply=1, tag=3)
        self.set_flags(0)
        self.dispatches(self.session, self.first, shim={"tag": 4})


class HomeThatHelpsItselfGetsOneCopy(StripeTest):
    def runTest(self):
        self.spread(lambda _: self.first)
        self.dispatches(self.session, self.first, helper=self.first)


class SpreadSessionWithNoHelperStillGoesHome(StripeTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        self.set_flags(SPREAD)
        self.dispatches(self.session, self.first)


class SpreadSessionWithNoHomeReachesNoHelper(StripeTest):
    def runTest(self):
        self.give_helpers(lambda _: self.second)
        self.set_flags(SPREAD)
        self.refuses(Reason.NO_SERVER, self.session)
        self.install(entry("home_buckets", {"home_bucket": HOME_BUCKET}, "bypass"))
        self.passes(self.session, reason=Reason.BYPASSED)


class SuccessiveStripesFollowTheBuckets(StripeTest):
    def runTest(self):
        turns = [self.second, self.first, self.second, self.second, self.first]
        self.spread(lambda bucket: turns[bucket % len(turns)])
        frame = self.lan.frame(self.session.forth.arriving.packet())
        for start in range(1, 4 * STRIPE + 1, 32):
            tags = range(start, start + 32)
            self.check(Reason.DISPATCHED, self.lan, *[frame] * len(tags))
            for tag in tags:
                helper = turns[tag // STRIPE]
                self.expect_shim(helper, tag=tag, helper=helper.id, home=self.first.id)


class QueryShowsSpreadingAndTakesNoTag(StripeTest):
    def runTest(self):
        self.spread(lambda _: self.second)
        query = message(kind=Kind.QUERY, slot=self.session.slot, epoch=self.session.epoch)
        for session_flags, helper in ((0, 0), (SPREAD, self.second.id)):
            self.set_flags(session_flags)
            self.check(Reason.STATE, CPU, query)
            self.expect_shim(CPU, reason=Reason.STATE, helper=helper)
        self.held(tag=1)


class SlowPacketReachesItsHelperAndReturnsToTheController(StripeTest):
    def runTest(self):
        self.spread(lambda _: self.second)
        fragment, steered = self.steered()
        self.check(Reason.DISPATCHED, CPU, steered, zone=self.lan)
        names = {"home": self.first.id, "helper": self.second.id}
        held = self.expect_shim(self.second, fragment, tag=1, slow=1, **names)
        release = released(*held, kind=Kind.HELPER_RELEASE)
        self.check(Reason.SLOW_RELEASED, self.second, release, zone=self.lan)
        self.expect_shim(CPU, fragment, reason=Reason.SLOW_RELEASED, slot=self.session.slot)


class HelpersReleaseLeavesTranslatedAndStoresNoFlags(StripeTest):
    def runTest(self):
        self.spread(lambda _: self.second)
        held = [self.held(reply) for reply in (0, 1)]
        self.set_flags(SPREAD | BLOCKED)
        for reply, (shim, frame) in enumerate(held):
            way = self.session.direction(reply)
            release = released(shim, frame, kind=Kind.HELPER_RELEASE)
            self.check(Reason.RELEASED, self.second, release, zone=way.inlet)
            self.expect(way.outlet, way.outlet.delivery(forwarded(way.leaving.packet())))
        self.held(session_flags=SPREAD | BLOCKED)


class HelpersLateReleaseCannotUseTheSlotsNextSession(StripeTest):
    def runTest(self):
        self.spread(lambda _: self.second)
        old, late = self.session, released(*self.held(), kind=Kind.HELPER_RELEASE)
        self.remove(*old.entries)
        self.open(udp(CLIENT, SITE), slot=old.slot, epoch=old.epoch + 1)
        with self.counted("egress_drops", Reason.NO_EXIT):
            self.check(Reason.RELEASED, self.second, late, zone=self.lan)


class MessagesAreRelayedUnchangedEvenToTheirSender(StripeTest):
    def runTest(self):
        self.spread(lambda _: self.second)
        for sender in (self.first, self.second):
            for addressee in (self.first, self.second):
                self.relays(MESSAGES, sender, addressee)
        self.held(tag=1, session_flags=SPREAD)


class ForwardKeepsThePacketsOwnShim(StripeTest):
    def runTest(self):
        self.spread(lambda _: self.second)
        for reply in (0, 1):
            shim, frame = self.held(reply)
            del shim["ether_type"]
            for bits in ({}, {"slow": 1}, {"copy": 1}):
                forward = message(b"\2\0" + frame[12:], **shim | bits | {"kind": Kind.FORWARD})
                inlet = self.session.direction(reply).inlet
                self.check(Reason.SIGNALLING, self.second, forward, zone=inlet)
                self.expect(self.first, forward)


class MessageForNobodyGoesNowhere(StripeTest):
    def runTest(self):
        for home in (0, 3):
            frames = [message(kind=kind, home=home) for kind in MESSAGES]
            self.check(Reason.SIGNALLING, self.second, *frames)


class FencedHelperReleasesAndSaysNothingButIsStillAHome(StripeTest):
    def runTest(self):
        self.spread(lambda _: self.second)
        held = self.held()
        self.withdraw(helper_signals, self.second)
        release = released(*held, kind=Kind.HELPER_RELEASE)
        self.check(Reason.DEAD_SERVER, self.second, release, zone=self.lan)
        self.refuses_messages(Reason.DEAD_SERVER, FROM_HELPERS, self.second)
        self.relays(TO_HELPERS, self.second, self.first)
        self.relays(FROM_HELPERS, self.first, self.first)
        self.check(Reason.RELEASED, self.second, released(*held), zone=self.lan)
        self.receive(self.wan)


class DeadHomeOrdersNothingButStillHelps(StripeTest):
    def runTest(self):
        self.withdraw(home_signals, self.second)
        self.refuses_messages(Reason.DEAD_SERVER, TO_HELPERS, self.second)
        self.relays(FROM_HELPERS, self.second, self.first)


class DataPortMaySendNoMessage(StripeTest):
    def runTest(self):
        for link in (self.lan, self.near):
            frames = [self.between(kind, self.second, self.first) for kind in MESSAGES]
            macs = link.frame(self.session.forth.arriving.packet())[:12]
            self.check(Reason.FORGED_SHIM, link, *(macs + frame[12:] for frame in frames))
