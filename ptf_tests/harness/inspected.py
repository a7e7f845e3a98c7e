"""The base of the tests that follow one inspected session, which is translated."""

from fanwall.headers import CONSTANTS, Kind, Reason, add_shim, message
from harness.base import FirewallTest, released
from harness.network import CLIENT, PUBLIC, SITE
from harness.packets import forwarded, udp

SPREAD, BLOCKED = CONSTANTS["SESSION_SPREAD"], CONSTANTS["SESSION_BLOCKED"]
HOME_BUCKET = 9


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
