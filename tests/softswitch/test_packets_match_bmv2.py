"""The same packets and table changes give the same bytes, ports and counters as on BMv2."""

import random
from collections import Counter

import pytest
from finsy.proto import p4r

from fanwall.headers import Reason
from fanwall.program.entries import entry
from fanwall.program.pipeline import Pipeline
from fanwall_lab.switches import CPU_PORT, SwitchKind
from fanwall_lab.waiting import wait_until
from fanwall_softswitch.pipeline import CompiledPipeline
from tests.softswitch import features
from tests.softswitch.firewall_load import PORTS, FirewallLoad
from tests.softswitch.live import live_switch

pytestmark = pytest.mark.bmv2

BURST = 24  # BMv2 drops what overflows a queue of 64
LONGEST_BURST = 30


class Twins:
    """BMv2 on real interfaces, and the embedded switch, whose answers say what to wait for."""

    def __init__(self, bmv2, program, counters):
        bmv2.push(program)
        self.bmv2 = bmv2
        self.embedded = CompiledPipeline(program.device_config, program.p4info)
        self.counters = counters
        self.sent = 0
        self.left = Counter()

    def write(self, updates):
        self.bmv2.write(updates)
        self.embedded.write(updates)

    def burst(self, port, make_frame):
        """BMv2 keeps order within a port only, so a burst ends with a frame that leaves again."""
        expected = []
        for count in range(LONGEST_BURST):
            frame = make_frame()
            leaving = [
                (out, data, frame)
                for out, data in self.embedded.process(port, frame)
                if out in self.bmv2.cables or out == CPU_PORT
            ]
            self.bmv2.send(port, frame)
            self.sent += 1
            expected += leaving
            if leaving and count >= BURST // 2:
                break
        for out, data, cause in expected:
            assert self.bmv2.receive(out, 20) == data, f"port {port} to {out}: {cause.hex()}"
            self.left[out] += 1
        if not leaving:
            self.settle()

    def counted(self, switch):
        found = (each for entity in self.counters for each in switch.read(entity))
        return {each.SerializeToString() for each in found}

    def settle(self):
        expected = self.counted(self.embedded)
        wait_until(lambda: self.counted(self.bmv2) == expected, 20, "the counters to agree")

    def finish(self):
        self.settle()
        for port in (*self.bmv2.cables, CPU_PORT):
            assert self.bmv2.receive(port, 0.05) is None


def test_firewall_treats_100000_packets_alike(tmp_path):
    program = Pipeline.load()
    load = FirewallLoad(program, seed=1)
    with live_switch(SwitchKind.BMV2, PORTS, tmp_path / "log") as bmv2:
        twins = Twins(bmv2, program, load.counters())
        twins.write(load.updates())
        for _ in range(100):
            goal = twins.sent + 1000
            while twins.sent < goal:
                port = load.random.choice(list(load.frames))
                twins.burst(port, lambda port=port: load.frame(port))
            twins.settle()
            twins.write(load.changes())
        twins.finish()

    # The comparison means little unless the packets went many ways.
    assert all(twins.left[port] > 500 for port in load.frames), twins.left
    outcomes = p4r.Entity(counter_entry={"counter_id": program.counters["outcomes"].preamble.id})
    cells = [each.counter_entry for each in twins.embedded.read(outcomes)]
    reasons = {cell.index.index >> 6 for cell in cells if cell.data.packet_count}
    assert len(reasons) >= 25
    assert reasons >= {Reason.LOCAL, Reason.NEW_LOCAL, Reason.BLACKHOLE}


def random_probe(chance):
    values = features.random_values(chance)
    op = chance.randrange(features.OP_COUNT)
    if op in (features.PACE, features.TALLY):  # an index that is out of bounds crashes BMv2
        values |= {"small": chance.randrange(4), "odd": chance.randrange(8)}
    frame = features.probe(op, **values)
    frame += chance.randbytes(chance.choice([0, 1, 2, 9, 40]))
    return frame[: chance.randint(14, len(frame))] if chance.random() < 0.05 else frame


def test_every_feature_gives_the_same_packets(program, tmp_path):
    chance = random.Random(2)
    entries = [
        entry("short_keys", {"small": 1}, "pair", high=17, low=2**59 + 5),
        entry("exacts", {"wide": 1, "odd": 0}, "answer", value=2**127),
        *(entry("prefixes", {"small": 7, "wide": (0, n)}, "answer", value=n) for n in (0, 1, 125)),
        entry("ternaries", {"a": (1, 1)}, "answer", 5, value=1),
        entry("ternaries", {"b": (0, 2**31)}, "answer", 6, value=2),
    ]
    exacts = {"table_id": program.tables["exacts"].preamble.id}
    counters = [
        p4r.Entity(counter_entry={}),
        p4r.Entity(direct_counter_entry={"table_entry": exacts}),
    ]
    with live_switch(SwitchKind.BMV2, (1, 2, 3, 4), tmp_path / "log") as bmv2:
        twins = Twins(bmv2, program, counters)
        twins.write([features.update(table_entry=program.encode(each)) for each in entries])
        twins.write(
            [
                features.update(**features.replicas("multicast_group", 1, (2, 7), (3, 9))),
                features.update(**features.replicas("clone_session", 7, (3, 4), (4, 0))),
            ]
        )
        while twins.sent < 8000:
            twins.burst(1, lambda: random_probe(chance))
        twins.finish()
    assert all(twins.left[port] > 20 for port in (1, 2, 3, 4))
