"""One real server, with the test in the place of the switch and of every other server."""

import json
import os
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, zip_longest
from pathlib import Path

from fanwall import headers
from fanwall.batches import MAX_RECORD_BYTES, Assembler, batch_numbers, split_batch
from fanwall.headers import CONSTANTS, HEADERS, Kind, Spread
from fanwall.site import REPORT_EVENT, Site
from fanwall.transfer import Parcel, answer, is_piece
from fanwall_controller.inspection.server_reports import CAUSES, SessionReports, drop_causes
from fanwall_lab.namespaces import Namespace, add_veth
from fanwall_lab.waiting import wait_until
from tests.agent.peer import OTHER, SERVER, Peer

RULES = Path(__file__).with_name("agent.rules")
DEPTH = 4000
MTU = 9000
PATIENCE = 30
_OUTGOING = 4


@dataclass
class Slot:
    """What the switch keeps of a session, and what came back for it."""

    number: int
    epoch: int = 1
    tag: int = 2**32 - 20
    session_flags: int = 0
    profile: int = 0
    sent: list = field(default_factory=list)  # (tag, frame)
    released: list = field(default_factory=list)  # (shim, frame)

    @property
    def spreads(self):
        return bool(self.session_flags & CONSTANTS["SESSION_SPREAD"])

    @property
    def blocked(self):
        return bool(self.session_flags & CONSTANTS["SESSION_BLOCKED"])

    @property
    def missing(self):
        """The frames that were not passed on. Those that were kept their order and bytes."""
        released = [(shim["tag"], frame) for shim, frame in self.released if not shim["back"]]
        tags = {tag for tag, _ in released}
        expected = [each for each in self.sent if each[0] in tags]
        assert released == expected, next(
            pair for pair in zip_longest(released, expected) if pair[0] != pair[1]
        )
        return [frame for tag, frame in self.sent if tag not in tags]


class Bed:
    def __init__(self, process, cable, directory):
        self.process = process
        self.directory = directory
        self.rules = directory / RULES.name
        self.heartbeat = Counter()
        self.reports = SessionReports()
        self.other = Peer(self)
        self.fenced_at = 0  # when `trust` last left a helper out
        self.release_order = []  # of slots
        self.answers = []  # to CHALLENGEs, as (shim, frame)
        self._cable = cable
        self._slots = {}
        self._numbers = count(1)
        self._profiles, self._in_force = Parcel(), None
        self._batches, self._assembler = batch_numbers(), Assembler(MAX_RECORD_BYTES)
        self._spread = Spread.ALWAYS
        self._term = 0
        self._helper_term = 0
        self._trusted = {SERVER, OTHER}
        self._homed = 0  # packets sent to the server as their home
        self._carried = 0  # packets sent to the server as their helper

    def new_slot(self):
        slot = Slot(next(self._numbers))
        self._slots[slot.number] = slot
        return slot

    def set_spread(self, spread, helpers=2, takeover=0):
        self._spread = spread
        roster = HEADERS["roster_h"].pack(
            helpers=helpers,
            spread=spread,
            term=self._term,
            helper_term=self._helper_term,
            trusted=sum(1 << each - 1 for each in self._trusted),
        )
        self.send(headers.message(roster, kind=Kind.ROSTER, home=SERVER, tag=takeover))

    def set_profiles(self, parcel):
        """As the controller does. Returns once the server says that it enforces them."""
        self._profiles = parcel
        site = Site(profiles=parcel.root, profile_files=tuple(parcel.files))
        for part in split_batch(next(self._batches), site.encode()):
            self.send(headers.message(part, kind=Kind.SITE, home=SERVER))
        self.until(lambda: self._in_force == parcel.root)

    def _take_alerts(self, body):
        if is_piece(body):
            for piece in answer(body, [self._profiles], MTU):
                self.send(headers.message(piece, kind=Kind.SITE, home=SERVER))
        elif batch := self._assembler.add(body):
            receipt = HEADERS["receipt_h"].pack(batch=batch.number)
            self.send(headers.message(receipt, kind=Kind.RECEIPT, home=SERVER))
            for record in map(json.loads, (batch.data or b"").splitlines()):
                if record["event_type"] == REPORT_EVENT:
                    self._in_force = record["profiles"]

    def trust(self, *helpers):
        """Tells the server, as a home, that every helper but these is fenced."""
        if self._trusted - set(helpers):
            self.fenced_at = time.monotonic()
        self._trusted = set(helpers)
        self.set_spread(self._spread)

    def fence(self):
        """Tells the server that it has been fenced as a helper, and waits until it knows."""
        self._helper_term = (self._helper_term + 1) % 256
        self.set_spread(self._spread)
        self.until(lambda: self.heartbeat["helper_term"] == self._helper_term)

    def give_up(self):
        """As the controller does once it has moved the server's sessions."""
        self._term += 1
        self.set_spread(self._spread)
        self.until(lambda: self.heartbeat["term"] == self._term)

    def take_over(self, number):
        """As the controller does when its firewall becomes a pair's active member."""
        self.set_spread(self._spread, takeover=number)

    def dispatch(self, slot, frame, *, home=SERVER, helper=SERVER, lost=False, **fields):
        """Sends a packet to `helper` if the session spreads, or else home. Returns its tag."""
        slot.tag = (slot.tag + 1) % 2**32
        slot.sent.append((slot.tag, frame))
        if lost:
            return slot.tag
        helper = helper if slot.spreads else 0
        self._homed += home == SERVER
        self._carried += helper == SERVER
        shim = {
            "slot": slot.number,
            "epoch": slot.epoch,
            "tag": slot.tag,
            "session_flags": slot.session_flags,
            "reason": slot.profile,
            "home": home,
            "helper": helper,
        }
        frame = headers.add_shim(frame, kind=Kind.INSPECT, **shim | fields)
        if (helper or home) == SERVER:
            self.send(frame)
        else:
            self.other.hold(*headers.split_shim(frame))
        return slot.tag

    def send(self, frame):
        self._cable.send(frame)

    def release(self, shim, frame):
        slot = self._slots[shim["slot"]]
        slot.released.append((shim, frame))
        self.release_order.append(slot.number)

    def until(self, condition):
        """The switch works only during this call, so messages between servers wait for it."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"{self.heartbeat}\n{self.process.output()}"
            self.process.check()
            with suppress(TimeoutError):
                frame, address = self._cable.recvfrom(65536)
                if address[2] != _OUTGOING:
                    self._take(frame)

    def await_receipt(self):
        sent = self._homed, self._carried
        self.until(lambda: (self.heartbeat["received"], self.heartbeat["carried"]) == sent)

    def settle(self):
        """Waits until the server has accounted for every packet."""
        self.await_receipt()
        self.until(lambda: not self.heartbeat["held"])
        beat = self.heartbeat
        assert beat["received"] == beat["released"] + beat["dropped"] + beat["shed"]
        assert sum(beat[cause] for cause in CAUSES) == beat["dropped"] + beat["shed"]

    def report(self, slot):
        """What the controller knows of the session, once the server has nothing more to say."""
        self.settle()
        for _ in range(2):  # session reports come with periodic heartbeats, not early ones
            beat = self.heartbeat
            self.until(lambda beat=beat: self.heartbeat is not beat)
        return self.reports.of(slot.number, slot.epoch)

    def catch_up(self, slot):
        """Waits until the slot's last packet has come back. It is quicker than `settle`."""
        self.until(lambda: slot.released and slot.released[-1][0]["tag"] == slot.tag)

    @contextmanager
    def counting(self):
        """What the heartbeat's counters gain inside the block."""
        self.settle()
        before, gained = self.heartbeat, Counter()
        yield gained
        self.settle()
        gained.update({name: self.heartbeat[name] - before[name] for name in before})

    def _take(self, whole):
        shim, frame = headers.split_shim(whole)
        body = headers.message_body(frame)
        if shim["kind"] == Kind.HEARTBEAT:
            if self.reports.take(body):
                return
            self.heartbeat = HEADERS["heartbeat_h"].unpack(body) | drop_causes(body)
            if self.heartbeat["server"] != SERVER:
                self.set_spread(self._spread)
        elif shim["kind"] == Kind.ALERTS:
            self._take_alerts(body)
        elif shim["kind"] in (Kind.COOKIE, Kind.PROVEN):
            self.answers.append((shim, frame))
        elif shim["kind"] >= Kind.RECORDS:
            if shim["home"] == SERVER:
                self.send(whole)
            else:
                self.other.take(shim, body)
        if shim["kind"] in (Kind.RELEASE, Kind.SET_FLAGS):
            slot = self._slots[shim["slot"]]
            if shim["epoch"] == slot.epoch:
                slot.session_flags = shim["session_flags"]
        if shim["kind"] in (Kind.RELEASE, Kind.HELPER_RELEASE):
            self.release(shim, frame)

    def alerts(self, port):
        """The sids raised so far on the session with this client port."""
        lines = (self.directory / "eve.json").read_text().splitlines()
        return [
            event["alert"]["signature_id"]
            for event in map(json.loads, lines)
            if event["event_type"] == "alert"
            and port in (event.get("src_port"), event.get("dest_port"))
        ]

    def pid(self, part):
        """Of "suricata", or of the first of the "agents"."""
        state = self.directory / "serve.json"
        return wait_until(lambda: json.loads(state.read_text())[part], PATIENCE, part)[0]

    def add_rule(self, rule, meanwhile):
        """Reloads with one more rule, and calls `meanwhile` until it is in force."""
        old = self.heartbeat["digest"]
        with self.rules.open("a") as rules:
            rules.write(f"{rule}\n")
        os.kill(self.process.pid, signal.SIGHUP)

        def is_in_force():
            meanwhile()
            return self.heartbeat["digest"] not in (0, old)

        self.until(is_in_force)

    @contextmanager
    def frozen(self, part):
        pid = self.pid(part)
        os.kill(pid, signal.SIGSTOP)
        try:
            threads = list(Path(f"/proc/{pid}/task").glob("*/status"))
            wait_until(lambda: all("(stopped)" in each.read_text() for each in threads))
            yield pid
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    def crash_home(self):
        """Returns once a new home Suricata serves."""
        boot = self.heartbeat["boot"]
        os.kill(self.pid("suricata"), signal.SIGKILL)
        self.until(lambda: self.heartbeat["boot"] != boot and self.heartbeat["ready"])


@contextmanager
def running_bed(directory, environment, *options, while_starting=lambda process: None):
    with ExitStack() as stack:
        namespace = stack.enter_context(Namespace.create())
        add_veth(namespace, "switch", namespace, "server", MTU + 64)
        cable = stack.enter_context(namespace.packet_socket("switch"))
        cable.settimeout(1)
        (directory / RULES.name).write_text(RULES.read_text())
        (directory / "site.json").write_text("{}")  # or the server would wait for a controller
        command = [
            *(sys.executable, "-m", "fanwall_cli", "serve", "--interface", "server", "--mtu", MTU),
            *("--signatures", directory / RULES.name, "--log-dir", directory),
            *("--set", f"stream.reassembly.depth={DEPTH}", *options),
        ]
        process = namespace.start("the server", command, directory / "server.log", environment)
        bed = Bed(stack.enter_context(process), cable, directory)
        while_starting(process)
        wait_until(lambda: process.check() or "ready" in process.output(), 300)
        bed.until(lambda: bed.heartbeat["ready"] and bed.heartbeat["server"])
        yield bed
        assert "the agent ended" not in process.output(), process.output()
