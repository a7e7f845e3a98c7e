"""Copies for `fanwall capture`. The Tofino program has none."""

from fanwall.headers import CONSTANTS, Kind, Reason, message, split_shim
from fanwall.program.entries import entry
from harness.base import BURST, CPU, FLOOD, MOSTLY_CUT, FirewallTest, padded, released
from harness.inspected import HOME_BUCKET
from harness.network import CLIENT, CLIENT6, PUBLIC, SITE, SITE6, WEB
from harness.packets import forwarded, number, tcp, udp

COPIED, MISSED = 0, 1


class CaptureTest(FirewallTest):
    def setUp(self):
        super().setUp()
        if "captures" not in self.target.pipeline.tables:
            self.skipTest("this program cannot capture")

    def capture(self, **match):
        self.install(entry("captures", match, "capture", 1))

    def capture_host(self, address):
        version, width = (6, 128) if ":" in address else (4, 32)
        for end in ("src", "dst"):
            host = {f"{end}{version}": (number(address), (1 << width) - 1)}
            self.capture(**host, **{f"ipv{version}": (1, 1)})

    def sees(self, frame, reason, link, back, **fields):
        names = {"home": reason, "session_flags": link.port, "back": back}
        _, copy = self.expect_shim(CPU, kind=Kind.PUNT, reason=Reason.CAPTURED, **names, **fields)
        self.assertEqual(padded(copy).hex(" "), padded(frame).hex(" "))

    def sees_arrive(self, way, reason=Reason.EXPRESS, **fields):
        self.sees(way.inlet.frame(way.arriving.packet(**fields)), reason, way.inlet, 0)

    def sees_leave(self, way, reason=Reason.EXPRESS, **fields):
        frame = way.outlet.delivery(forwarded(way.leaving.packet(**fields)))
        self.sees(frame, reason, way.outlet, 1)


class HostIsSeenOnBothSidesOfNat(CaptureTest):
    def runTest(self):
        for host, session in (
            (WEB, self.open(tcp(WEB, SITE), self.dmz, becomes=tcp(PUBLIC, SITE, sport=5))),
            (CLIENT6, self.open(udp(CLIENT6, SITE6))),
        ):
            self.capture_host(host)
            for reply in (0, 1):
                with self.counted("captured", COPIED):
                    self.passes(session, reply)
                self.sees_arrive(session.direction(reply))
                self.sees_leave(session.direction(reply))
        self.passes(self.open(udp(CLIENT, SITE)))


class DroppedPacketIsSeenWithItsReason(CaptureTest):
    def runTest(self):
        self.capture_host(CLIENT)
        denied, damaged = udp(CLIENT, SITE, 9).packet(), udp(CLIENT, SITE).packet()
        damaged.chksum = 1
        for reason, packet in ((Reason.POLICY, denied), (Reason.BAD_CHECKSUM, damaged)):
            self.drops(reason, self.lan, packet)
            self.sees(self.lan.frame(packet), reason, self.lan, 0, epoch=0)

        session = self.open(udp(CLIENT, SITE))
        self.replace([session.egress_entry(0)], [])
        self.refuses(Reason.EXPRESS, session)
        self.sees_arrive(session.forth)
        self.sees_leave(session.forth, Reason.NO_EXIT)


class CaptureTakesNothingFromTheController(CaptureTest):
    def runTest(self):
        self.capture_host(CLIENT)
        flow = tcp(CLIENT, SITE)
        self.drops(Reason.NEW_SESSION, self.lan, flow.packet())
        self.assertEqual(self.reasons(2), [Reason.CAPTURED, Reason.NEW_SESSION])

        session = self.open(flow, becomes=tcp(PUBLIC, SITE))
        reached = ("ANSWERED", "ESTABLISHED", "SERVER_FIN")
        self.milestones(session, add=sum(CONSTANTS[f"TCP_{name}"] for name in reached))
        self.passes(session, flags="FA")
        self.assertEqual(self.reasons(3), [Reason.CAPTURED, Reason.CAPTURED, Reason.CLOSED])

    def reasons(self, count):
        return sorted(split_shim(self.receive(CPU))[0]["reason"] for _ in range(count))


class InspectedSessionIsSeenOnceEachWay(CaptureTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        becomes = udp(PUBLIC, SITE)
        session = self.open(udp(CLIENT, SITE), becomes=becomes, home_bucket=HOME_BUCKET)
        self.capture(slot=(session.slot, 0xFFFF), epoch=(session.epoch, 0xFFFF))
        held = self.dispatches(session, self.first, reply=1)
        self.sees_arrive(session.back, Reason.DISPATCHED)
        self.check(Reason.RELEASED, self.first, released(*held), zone=self.wan)
        self.expect(self.lan, self.lan.delivery(forwarded(session.back.leaving.packet())))
        self.sees_leave(session.back, Reason.RELEASED)
        with self.counted("captured", COPIED, packets=0):
            flags = message(kind=Kind.SET_FLAGS, slot=session.slot, epoch=session.epoch)
            self.check(Reason.NOTED, self.first, flags)


class MonitoredPacketStillReachesItsServer(CaptureTest):
    def runTest(self):
        self.give_home(HOME_BUCKET, self.first)
        becomes = udp(PUBLIC, SITE, sport=5)
        session = self.open(udp(CLIENT, SITE), becomes=becomes, home_bucket=HOME_BUCKET, monitor=1)
        self.capture_host(CLIENT)
        self.passes(session, 1, Reason.MONITORED)
        self.expect_shim(self.first, session.back.inside.packet(), kind=Kind.INSPECT, copy=1)
        self.sees_arrive(session.back, Reason.MONITORED)
        self.sees_leave(session.back, Reason.MONITORED)


class CaptureOverItsLimitMissesOnlyCopies(CaptureTest):
    def runTest(self):
        self.capture_host(CLIENT)
        session = self.open(udp(CLIENT, SITE))
        self.limit("capture_limit", 0, BURST)
        before = [self.target.count("captured", cell) for cell in (COPIED, MISSED)]
        for _ in range(FLOOD):
            self.passes(session)
        self.wait_for(
            lambda: sum(self.target.count("captured", cell) for cell in (COPIED, MISSED)),
            sum(before) + FLOOD,
            "packets copied and missed",
        )
        copied = self.target.count("captured", COPIED) - before[COPIED]
        self.assertIn(copied, MOSTLY_CUT)
        for _ in range(2 * copied):
            self.expect_shim(CPU, reason=Reason.CAPTURED)
