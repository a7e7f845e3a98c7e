"""A new session's packets follow its first ones through the controller, until it ends the hold."""

from fanwall.headers import CONSTANTS, Kind, Reason, add_shim, message
from harness.base import CPU, FirewallTest
from harness.network import CLIENT, SITE
from harness.packets import udp

EPOCH = CONSTANTS["EPOCH_HELD"] | 1
CREDIT = CONSTANTS["HOLD_CREDIT"]


class HoldTest(FirewallTest):
    def holds(self, session, credit, reply=0):
        way = session.direction(reply)
        names = {"slot": session.slot, "epoch": session.epoch, "reply": reply}
        return self.punts(
            Reason.HELD, way.inlet, way.arriving.packet(), session_flags=credit, **names
        )[1]

    def end_hold(self, session, credit):
        end = message(
            kind=Kind.END_HOLD, slot=session.slot, epoch=session.epoch, session_flags=credit
        )
        self.check(Reason.NOTED, CPU, end)


class HoldThatTookNothingEndsAtOnce(HoldTest):
    def runTest(self):
        session = self.open(udp(CLIENT, SITE), epoch=EPOCH)
        self.end_hold(session, 0)
        self.passes(session)
        self.passes(session, reply=1)


class HoldEndsOnlyWhenTheControllerHasSeenItsLastPacket(HoldTest):
    def runTest(self):
        session = self.open(udp(CLIENT, SITE), epoch=EPOCH)
        self.holds(session, CREDIT)
        self.end_hold(session, 0)
        self.holds(session, CREDIT - 1, reply=1)
        self.end_hold(session, CREDIT)
        self.holds(session, CREDIT - 2)
        self.end_hold(session, CREDIT - 2)
        self.passes(session)


class HeldPacketPassesWhenInjectedAndOnlyThenTakesATag(HoldTest):
    def runTest(self):
        self.give_home(1, self.first)
        session = self.open(udp(CLIENT, SITE), epoch=EPOCH, home_bucket=1)
        tags = []
        for credit in (CREDIT, CREDIT - 1):
            frame = self.holds(session, credit)
            injected = add_shim(frame, kind=Kind.INJECT, interface=self.lan.interface.id)
            self.check(Reason.DISPATCHED, CPU, injected, zone=self.lan)
            tags.append(self.expect_shim(self.first)[0]["tag"])
        self.assertEqual(tags[1], tags[0] + 1)


class SlotsNextSessionIsHeldAfresh(HoldTest):
    def runTest(self):
        old = self.open(udp(CLIENT, SITE), epoch=EPOCH)
        self.end_hold(old, 0)
        self.holds(self.open(udp(CLIENT, SITE, sport=1), slot=old.slot, epoch=EPOCH + 1), CREDIT)


class HoldEndsByItselfWhenItsCreditIsSpent(HoldTest):
    def runTest(self):
        session = self.open(udp(CLIENT, SITE), epoch=EPOCH)
        frame = self.lan.frame(session.forth.arriving.packet())
        for start in range(CREDIT, 0, -40):  # BMv2's queues are short
            credits = range(start, max(start - 40, 0), -1)
            self.check(Reason.HELD, self.lan, *[frame] * len(credits))
            for credit in credits:
                self.expect_shim(CPU, session_flags=credit)
        self.passes(session)
