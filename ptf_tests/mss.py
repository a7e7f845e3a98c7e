"""Clamping TCP's MSS. wan has an MTU of 1,400, and the other interfaces 1,500."""

from fanwall.headers import Kind, Reason, add_shim
from harness.base import CPU, FirewallTest, released
from harness.inspected import HOME_BUCKET
from harness.network import CLIENT, ENDS, PUBLIC, SITE, STATELESS_PORT, WEB
from harness.packets import forwarded, tcp

NOP, SCALE, SACK, STAMPS = ("NOP", None), ("WScale", 7), ("SAckOK", b""), ("Timestamp", (1, 2))
MD5 = (19, bytes(range(16)))
LINUX = (SACK, STAMPS, NOP, SCALE)  # what follows the MSS
BEFORE_MSS = (
    *((), (NOP, SCALE), (SCALE, NOP), (NOP, NOP, SACK)),
    *((NOP, NOP, STAMPS), (SACK, STAMPS), (NOP, NOP, MD5)),
)


def syn(flow, mss, flags="S", before=(), after=LINUX, **fields):
    return flow.packet(flags=flags, options=[*before, ("MSS", mss), *after], **fields)


class MssTest(FirewallTest):
    def clamps(self, session, offered, wanted, reply=0, **fields):
        way = session.direction(reply)
        arriving, leaving = syn(way.arriving, offered, **fields), syn(way.leaving, wanted, **fields)
        self.routes(Reason.EXPRESS, way.inlet, arriving, way.outlet, leaving)


class BothSynsFitTheSmallerLink(MssTest):
    def runTest(self):
        for (client, site), room in zip(ENDS, (1360, 1340), strict=True):
            session = self.open(tcp(client, site))
            for offered in (room + 1, 1460, 0xFFFF):
                self.clamps(session, offered, room)
                self.clamps(session, offered, room, reply=1, flags="SA")
        self.clamps(self.open(tcp(CLIENT, WEB), self.lan, self.dmz), 8960, 1460)


class MssIsNeverRaised(MssTest):
    def runTest(self):
        for client, site in ENDS:
            session = self.open(tcp(client, site))
            for offered in (0, 536, 1340):
                self.clamps(session, offered, offered)
            self.passes(session, flags="S", payload=b"")
            self.passes(session, flags="S", options=list(LINUX))


class ChecksumIsRightWithNat(MssTest):
    def runTest(self):
        for session in (
            self.open(tcp(CLIENT, SITE), becomes=tcp(PUBLIC, SITE, sport=5)),
            self.open(tcp(SITE, PUBLIC, 80), self.wan, self.dmz, becomes=tcp(SITE, WEB, 8080)),
        ):
            self.clamps(session, 1460, 1360)
            self.clamps(session, 1460, 1360, reply=1, flags="SA")


class MssIsFoundAfterAnotherOption(MssTest):
    def runTest(self):
        session = self.open(tcp(CLIENT, SITE))
        for before in BEFORE_MSS:
            self.clamps(session, 1460, 1360, before=before, after=(), payload=b"")
            self.clamps(session, 1460, 1360, before=before, after=(NOP, SCALE))


class OnlyASynsOptionIsClamped(MssTest):
    def runTest(self):
        session = self.open(tcp(CLIENT, SITE))
        for before in BEFORE_MSS:
            self.passes(session, flags="S", options=list(before), payload=b"\x02\x04\x05\xb4")
        self.passes(session, reply=1, flags="SA")
        self.clamps(session, 1460, 1460, flags="A")


class EveryWayOutClamps(MssTest):
    def runTest(self):
        flow = tcp(CLIENT, SITE, STATELESS_PORT)
        self.routes(Reason.STATELESS, self.lan, syn(flow, 1460), self.wan, syn(flow, 1360))

        back = flow.reverse
        sent = add_shim(
            self.wan.frame(syn(back, 1460)), kind=Kind.SEND, interface=self.wan.interface.id
        )
        self.check(Reason.ORIGINATED, CPU, sent, zone=self.wan)
        self.expect(self.lan, self.lan.delivery(syn(back, 1360)))

        self.give_home(HOME_BUCKET, self.first)
        session = self.open(tcp(SITE, CLIENT), self.wan, self.lan, home_bucket=HOME_BUCKET)
        held = self.dispatches(session, self.first, flags="S", options=[("MSS", 1460), *LINUX])
        self.check(Reason.RELEASED, self.first, released(*held), zone=self.wan)
        self.expect(self.lan, self.lan.delivery(forwarded(syn(session.forth.leaving, 1360))))


class WireLeavesTheMssAlone(MssTest):
    def runTest(self):
        for client, site in ENDS:
            frame = self.near.frame(syn(tcp(client, site, STATELESS_PORT), 8960))
            self.crosses(Reason.STATELESS, frame)
