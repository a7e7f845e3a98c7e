"""The TCP registers."""

from fanwall.headers import CONSTANTS, Reason
from fanwall.program.entries import entry
from harness.base import CPU, FirewallTest
from harness.network import CLIENT, CLIENT6, PUBLIC, SITE, SITE6
from harness.packets import number, tcp

ANSWERED, ESTABLISHED, CLIENT_FIN, SERVER_FIN, RESET = (
    CONSTANTS[f"TCP_{name}"]
    for name in ("ANSWERED", "ESTABLISHED", "CLIENT_FIN", "SERVER_FIN", "RESET")
)
OPEN = ANSWERED | ESTABLISHED

# Each side's next sequence number once the handshake is over.
C, S = 0x2468_1001, 0x9753_5001
FAR = 1 << 30


def wrapped(value):
    return value % (1 << 32)


class TcpTest(FirewallTest):
    def setUp(self):
        super().setUp()
        self.session = self.open(tcp(CLIENT, SITE), becomes=tcp(PUBLIC, SITE))

    def client(self, flags, seq=C, ack=S):
        self.passes(self.session, flags=flags, seq=wrapped(seq), ack=wrapped(ack))

    def server(self, flags, seq=S, ack=C):
        self.passes(self.session, reply=1, flags=flags, seq=wrapped(seq), ack=wrapped(ack))

    def answer(self, c=C, s=S):
        self.client("S", c - 1, 0)
        self.server("SA", s - 1, c)

    def connect(self, c=C, s=S):
        self.answer(c, s)
        self.client("A", c, s)

    def has_reached(self, milestones):
        self.assertEqual(self.milestones(self.session), milestones)

    def has_closed(self):
        names = {"slot": self.session.slot, "epoch": self.session.epoch}
        self.expect_shim(CPU, reason=Reason.CLOSED, **names)


class HandshakePassesEachMilestone(TcpTest):
    def runTest(self):
        self.client("S", C - 1, 0)
        self.client("S", C - 1, 0)
        self.has_reached(0)
        self.server("SA", S - 1)
        self.server("SA", S - 1)
        self.has_reached(ANSWERED)
        self.client("A")
        self.has_reached(OPEN)


class Ipv6IsTrackedAlike(TcpTest):
    def runTest(self):
        self.session = self.open(tcp(CLIENT6, SITE6))
        self.refuses(Reason.TCP_STATE, self.session, flags="A")
        self.connect()
        self.client("R")
        self.has_closed()


class NoDataPassesBeforeTheAnswer(TcpTest):
    def runTest(self):
        self.client("S", C - 1, 0)
        for flags in ("A", "PA", "FA", "SA"):
            self.refuses(Reason.TCP_STATE, self.session, flags=flags)
        for flags in ("PA", "FA"):
            self.refuses(Reason.TCP_STATE, self.session, reply=1, flags=flags)
        self.has_reached(0)


class RefusalAndChallengeReachTheClient(TcpTest):
    def runTest(self):
        self.client("S", C - 1, 0)
        self.server("RA", 0)
        self.server("A", ack=77)
        self.client("R", 77, 0)
        self.connect()
        self.has_reached(OPEN)


class BlindClientCannotFinishTheHandshake(TcpTest):
    def runTest(self):
        self.answer()
        for guess in (0, S + FAR, S + FAR, S + (1 << 17), S - (1 << 16)):
            self.client("A", ack=guess)
        self.has_reached(ANSWERED)


class ServerMaySendBeforeTheHandshakeEnds(TcpTest):
    def runTest(self):
        self.answer()
        self.server("PA")
        self.client("A", ack=S + 65535)
        self.has_reached(OPEN)


class BothEndsMayOpenAtOnce(TcpTest):
    def runTest(self):
        self.client("S", C - 1, 0)
        self.server("S", S - 1, 0)
        self.client("SA", C - 1)
        self.server("SA", S - 1)
        self.has_reached(OPEN)


class SecondFinClosesOnce(TcpTest):
    def runTest(self):
        self.connect()
        self.client("FA")
        self.server("PA", ack=C + 1)
        self.has_reached(OPEN | CLIENT_FIN)
        self.server("FA", S + 3_000_000, C + 1)
        self.has_closed()
        self.server("FA", S + 3_000_000, C + 1)
        self.client("A", C + 1, S + 3_000_001)
        self.has_reached(OPEN | CLIENT_FIN | SERVER_FIN)


class ServerMayFinishFirst(TcpTest):
    def runTest(self):
        self.connect()
        self.server("FA")
        self.has_reached(OPEN | SERVER_FIN)
        self.client("FA", ack=S + 1)
        self.has_closed()


class SequenceNumbersWrap(TcpTest):
    def runTest(self):
        self.connect(c=-10, s=0)
        self.client("FA", 20, 0)
        self.has_reached(OPEN | CLIENT_FIN)


class FinFarFromTheDataIsIgnored(TcpTest):
    def runTest(self):
        self.connect()
        self.client("FA", C + FAR)
        self.server("FA", S - 1)
        self.has_reached(OPEN)


class OnlyAnExactResetFromTheServerCloses(TcpTest):
    def runTest(self):
        self.connect()
        for seq in (S + FAR, S + 100, S - 1):
            self.server("R", seq)
        self.has_reached(OPEN)
        self.server("R")
        self.has_closed()
        self.has_reached(OPEN | RESET)


class OnlyAnExactResetFromTheClientCloses(TcpTest):
    def runTest(self):
        self.connect()
        self.server("A", ack=C + 500)
        self.client("R", C)
        self.has_reached(OPEN)
        self.client("R", C + 500)
        self.has_closed()


class ResetDrawnByAForgedAnswerDoesNotClose(TcpTest):
    def runTest(self):
        self.client("S", C - 1, 0)
        self.server("SA", 1, 77)
        self.server("R", 0)  # what a register holds at first
        self.client("R", 77, 0)
        self.server("SA", S - 1)
        self.client("A")
        self.has_reached(OPEN)


class BlindSenderCanNeitherStallNorClose(TcpTest):
    def runTest(self):
        self.connect()
        forged = self.session.back.arriving
        for start in range(0, 256, 16):
            guesses = [step << 24 for step in range(start, start + 16)]
            frames = [
                self.wan.frame(forged.packet(flags=flags, seq=guess, ack=guess))
                for guess in guesses
                for flags in ("A", "FA", "R")
            ]
            self.check(Reason.EXPRESS, self.wan, *frames)
            for _ in frames:
                self.receive(self.lan)
        self.server("A", 77, 77)
        self.server("R", 77, 77)
        self.assertEqual(self.milestones(self.session) & (RESET | CLIENT_FIN), 0)
        self.client("PA")
        self.server("PA")


class DroppedSegmentChangesNothing(TcpTest):
    def runTest(self):
        self.connect()
        self.refuses(Reason.BAD_LENGTH, self.session, flags="R", seq=C, dataofs=15)
        self.install(entry("blocked_sources4", {"address": (number(SITE), 32)}, "block_source"))
        self.refuses(Reason.BLOCK_LIST, self.session, reply=1, flags="R", seq=S)
        self.has_reached(OPEN)


class SynOnAnOpenSessionPasses(TcpTest):
    def runTest(self):
        self.connect()
        self.client("S", 900_000, 0)
        self.server("A")
        self.has_reached(OPEN)


class SynOnAClosedSessionIsJudgedAfresh(TcpTest):
    def runTest(self):
        self.connect()
        self.client("R")
        self.has_closed()
        syn = self.session.forth.arriving.packet(flags="S")
        self.punts(Reason.REOPEN, self.lan, syn, slot=self.session.slot, epoch=self.session.epoch)
        self.refuses(Reason.POLICY, self.session, reply=1, flags="S")


class NewEpochStartsAfresh(TcpTest):
    def runTest(self):
        self.connect()
        self.client("FA")
        old = self.session
        self.remove(*old.entries)
        self.session = self.open(tcp(CLIENT, SITE), slot=old.slot, epoch=old.epoch + 1)
        self.refuses(Reason.TCP_STATE, self.session, flags="A", seq=C, ack=S)
        self.connect()
        self.has_reached(OPEN)


class ControllerAdoptsARunningConnection(TcpTest):
    def runTest(self):
        self.milestones(self.session, add=OPEN)
        self.client("PA")
        self.server("PA")
        self.server("R")
        self.has_closed()
