"""The base of every test. A frame that a test did not expect, on any port, fails it."""

import itertools
import queue
import time
from contextlib import contextmanager

import ptf
from ptf.base_tests import BaseTest

from fanwall.headers import CONSTANTS, Kind, Reason, add_shim, message, split_shim
from fanwall.program.entries import entry
from fanwall.program.pipeline import DELETE, INSERT
from fanwall_controller.p4runtime.meters import outcome_index, set_meter
from harness.network import Link, build_network
from harness.packets import forwarded
from harness.session import Direction, Session

CPU = "the CPU port"
STRIPE = 1 << CONSTANTS["STRIPE_BITS"]
BUCKETS = 256
BROADCAST = (1 << 48) - 1
NO_LIMIT = 1_000_000_000
BURST, FLOOD = 4, 40
MOSTLY_CUT = range(1, FLOOD // 2)
_SHORTEST_FRAME = 60
_FENCE = bytes.fromhex("0a00000000ff0a00000000fe88b6").ljust(_SHORTEST_FRAME, b"\xfe")
_FENCE_EPOCH = 0xFE7C

_slots = itertools.count(1)


def padded(frame):
    return frame.ljust(_SHORTEST_FRAME, b"\0")


def released(shim, frame, **changes):
    """The RELEASE that a home sends back for an inspected packet."""
    fields = {name: value for name, value in shim.items() if name != "ether_type"}
    return add_shim(frame, **fields | {"kind": Kind.RELEASE} | changes)


class FirewallTest(BaseTest):
    def setUp(self):
        super().setUp()
        self.network = build_network()
        self.target = self.network.target
        links = self.network.links
        self.lan, self.wan, self.dmz = links["lan"], links["wan"], links["dmz"]
        self.guest, self.near, self.far = links["guest"], links["near"], links["far"]
        self.first, self.second = self.network.policy.servers
        self.dataplane = ptf.dataplane_instance

    def tearDown(self):
        strays = self.fence()
        super().tearDown()
        self.assertEqual(strays, [], "frames that the test did not expect")

    # Table entries. Each change is undone when the test ends.

    def install(self, *entries):
        self.addCleanup(self.target.write, DELETE, entries)
        self.target.write(INSERT, entries)

    def remove(self, *entries):
        self.target.write(DELETE, entries)

    def replace(self, old, new):
        self.remove(*old)
        self.addCleanup(self.target.write, INSERT, old)
        self.install(*new)

    def set_entry(self, new):
        """Installs the entry, in place of any with the same match."""
        present = self.target.run(self.target.switch.read_tables([new.table]))
        self.replace([old for old in present if dict(old.match) == dict(new.match)], [new])

    def limit(self, meter, index, burst):
        """Sets a meter to pass `burst` packets or bytes, and then nearly nothing."""

        def set_to(rate, burst):
            update = set_meter(self.target.pipeline, meter, index, rate, burst)
            self.target.run(self.target.switch.write([update]))

        self.addCleanup(set_to, NO_LIMIT, NO_LIMIT)
        set_to(1, burst)

    def open(self, flow, inlet=None, outlet=None, *, becomes=None, home_bucket=None, **options):
        """`becomes` is the flow after NAT. A session with a home bucket is inspected."""
        inlet, outlet, becomes = inlet or self.lan, outlet or self.wan, becomes or flow
        defaults = {"slot": next(_slots), "epoch": 0x1234, "monitor": 0, "limit": 0}
        defaults |= {"vlan": 0, "inner_vlan": 0, "profile": 0}
        session = Session(
            forth=Direction(inlet, outlet, flow, becomes),
            back=Direction(outlet, inlet, becomes.reverse, flow.reverse),
            home_bucket=home_bucket,
            **defaults | options,
        )
        self.install(*session.entries)
        return session

    def give_home(self, home_bucket, server):
        self.install(entry("home_buckets", {"home_bucket": home_bucket}, "home", server=server.id))

    def give_helpers(self, choose):
        """`choose` gives each bucket's server."""
        self.install(
            *(
                entry("helper_buckets", {"bucket": n}, "helper", server=choose(n).id)
                for n in range(BUCKETS)
            )
        )

    def withdraw(self, role, server):
        """Has the switch refuse a role's kinds. `role` is home_signals or helper_signals."""
        accepted, refused = (set(role(server.port, server.id, accepted=a)) for a in (True, False))
        self.replace(accepted - refused, refused - accepted)

    # Frames

    def send(self, source, frame):
        """`source` is a link, a server or CPU."""
        if source is CPU:
            self.target.send(padded(frame))
        else:
            self.dataplane.send(0, source.port, padded(frame))

    def receive(self, sink):
        patience = self.target.patience
        if sink is CPU:
            try:
                return self.target.punts.get(timeout=patience)
            except queue.Empty:
                self.fail("nothing reached the controller")
        result = self.dataplane.poll(port_number=sink.port, timeout=patience)
        self.assertIsInstance(result, self.dataplane.PollSuccess, f"nothing left port {sink.port}")
        return result.packet

    def expect(self, sink, frame):
        self.assertEqual(padded(self.receive(sink)).hex(" "), padded(frame).hex(" "))

    def expect_shim(self, sink, packet=None, **fields):
        """Returns the shim and the frame without it. `packet` is all that follows the type."""
        shim, frame = split_shim(self.receive(sink))
        self.assertEqual({name: shim[name] for name in fields}, fields)
        if packet is not None:
            wanted = bytes(packet)
            self.assertEqual(frame[14 : 14 + len(wanted)].hex(" "), wanted.hex(" "))
        return shim, frame

    def fence(self):
        """Sends a marker out of every port, and returns the frames that left before the markers."""
        fences = [(CPU, message(kind=Kind.HEARTBEAT, epoch=_FENCE_EPOCH))]
        for link in (self.lan, self.wan, self.dmz, self.near, self.far):
            fences += [
                (link, add_shim(_FENCE, kind=Kind.EMIT, back=1, interface=link.interface.id))
            ]
        for server in (self.first, self.second):
            fences += [(server, add_shim(_FENCE, kind=Kind.ROSTER, home=server.id))]
        for _, frame in fences:
            self.send(CPU, frame)
        strays = []
        for sink, _ in fences:
            while not _is_fence(sink, frame := self.receive(sink)):
                strays.append((getattr(sink, "port", sink), frame.hex()))
        return strays

    # Reasons

    @contextmanager
    def counted(self, counter, index, packets=1):
        wanted = self.target.count(counter, index) + packets
        yield
        self.wait_for(lambda: self.target.count(counter, index), wanted, f"{counter}[{index}]")

    def wait_for(self, read, wanted, what):
        deadline = time.monotonic() + self.target.patience
        while (found := read()) < wanted and time.monotonic() < deadline:
            time.sleep(0.002)
        self.assertEqual(found, wanted, what)

    def outcome(self, reason, source):
        """The switch's count for `reason` in the zone of `source`: zone 0 unless it is a link."""
        zone = source.interface.zone.id if isinstance(source, Link) else 0
        return self.target.count("outcomes", outcome_index(reason, zone))

    def check(self, reason, source, *frames, zone=None):
        """Sends the frames, and asserts that each is counted as `reason`. `zone` is a link."""
        zone = zone or source
        wanted = self.outcome(reason, zone) + len(frames)
        for frame in frames:
            self.send(source, frame)
        self.wait_for(lambda: self.outcome(reason, zone), wanted, reason.name)

    def floods(self, reason, excess, link, frame, copies):
        """Every copy must be punted for `reason` or dropped for `excess`. Returns the punts."""
        before = self.outcome(reason, link), self.outcome(excess, link)
        for _ in range(copies):
            self.send(link, frame)
        self.wait_for(
            lambda: self.outcome(reason, link) + self.outcome(excess, link),
            sum(before) + copies,
            f"{reason.name} and {excess.name}",
        )
        punted = self.outcome(reason, link) - before[0]
        for _ in range(punted):
            self.expect_shim(CPU, reason=reason)
        return punted

    def drops(self, reason, link, packet, **framing):
        self.check(reason, link, link.frame(packet, **framing))

    def punts(self, reason, link, packet, **fields):
        self.check(reason, link, link.frame(packet))
        return self.expect_shim(
            CPU, packet, kind=Kind.PUNT, reason=reason, interface=link.interface.id, **fields
        )

    def routes(self, reason, inlet, packet, outlet, result=None):
        self.check(reason, inlet, inlet.frame(packet))
        self.expect(outlet, outlet.delivery(forwarded(packet if result is None else result)))

    def crosses(self, reason, frame, inlet=None, outlet=None):
        """Asserts that the frame crosses the wire (transparent mode) unchanged."""
        self.check(reason, inlet or self.near, frame)
        self.expect(outlet or self.far, frame)

    # A session's packets

    def passes(self, session, reply=0, reason=Reason.EXPRESS, **fields):
        way = session.direction(reply)
        arriving, leaving = way.arriving.packet(**fields), way.leaving.packet(**fields)
        self.routes(reason, way.inlet, arriving, way.outlet, leaving)

    def refuses(self, reason, session, reply=0, **fields):
        way = session.direction(reply)
        self.drops(reason, way.inlet, way.arriving.packet(**fields))

    def dispatches(self, session, home, reply=0, shim=(), helper=None, **fields):
        """Returns the shim and the frame, as the helper gets them if there is one, or the home."""
        way = session.direction(reply)
        self.drops(Reason.DISPATCHED, way.inlet, way.arriving.packet(**fields))
        return self.expect_shim(
            helper or home,
            way.inside.packet(**fields),
            kind=Kind.INSPECT,
            reason=session.profile,
            slot=session.slot,
            epoch=session.epoch,
            reply=reply,
            home=home.id,
            helper=helper.id if helper else 0,
            interface=way.inlet.interface.id,
            **dict(shim),
        )

    def milestones(self, session, add=0):
        query = message(kind=Kind.QUERY, slot=session.slot, epoch=session.epoch, session_flags=add)
        self.check(Reason.STATE, CPU, query)
        shim, _ = self.expect_shim(CPU, reason=Reason.STATE, slot=session.slot, epoch=session.epoch)
        return shim["session_flags"]


def _is_fence(sink, frame):
    if sink is CPU:
        return split_shim(frame)[0]["epoch"] == _FENCE_EPOCH
    return frame.endswith(_FENCE[12:])
