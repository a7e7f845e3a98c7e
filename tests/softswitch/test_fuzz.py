"""Generated code and the runtime under libFuzzer, ASan and UBSan."""

import random
import re
import subprocess
from pathlib import Path

import pytest
from finsy.proto import p4r

from fanwall import native
from fanwall.program.entries import entry
from fanwall.program.pipeline import DELETE, MODIFY, Pipeline
from fanwall_softswitch.library import FLAGS, PROGRAM_SOURCES
from fanwall_softswitch.translate import translate
from tests.softswitch import features, p4runtime_cases
from tests.softswitch.firewall_load import FirewallLoad
from tests.support.seeds import SEED

SANITIZERS = ["-O1", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
LARGE_TABLE = 2100  # entries, so that packets are staggered


def features_load():
    program = features.load()
    chance = random.Random(0)
    many = (entry("exacts", {"wide": n, "odd": 0}, "answer", value=n) for n in range(LARGE_TABLE))
    updates = [each for each, _ in p4runtime_cases.table_writes(program)]
    frames = [
        features.probe(op, **features.random_values(chance)) for op in range(features.OP_COUNT)
    ]
    frames.append(features.probe(13, small=7, odd=0x1000) + b"\x10\x08 payload")
    filling = [features.update(table_entry=program.encode(each)) for each in many]
    return program, updates, filling, [(1, frame) for frame in frames]


def firewall_load():
    program = Pipeline.load()
    load = FirewallLoad(program, seed=0)
    many = (load.complete("egress_sessions", {"epoch": n + 1}, "as_is") for n in range(LARGE_TABLE))
    frames = [(port, frame[:200]) for port, sent in load.frames.items() for frame in sent[:150]]
    filling = [features.update(table_entry=program.encode(each)) for each in many]
    return program, load.updates(), filling, frames


def fuzz(load, directory, limit):
    """Returns how many edges only the packets covered."""
    program, updates, filling, frames = load()
    setup = p4r.WriteRequest(updates=updates + filling).SerializeToString()
    generated = {
        "program.c": translate(program.device_config, program.p4info).source,
        "setup.h": f"static const u8 SETUP[] = {{{','.join(map(str, setup))}}};",
    }
    sources = [*PROGRAM_SOURCES, Path(__file__).with_name("fuzz.c")]
    flags = [*FLAGS, *SANITIZERS]
    fuzzer = native.build(
        "fuzz-switch", sources, generated=generated, flags=flags, compiler="clang"
    )

    seeds = []
    for each in updates[:: len(updates) // 100 + 1]:
        variants = [each, *(p4r.Update(type=kind, entity=each.entity) for kind in (MODIFY, DELETE))]
        seeds += [b"\0" + p4r.WriteRequest(updates=[v]).SerializeToString() for v in variants]
        direct = p4r.Entity(direct_counter_entry={"table_entry": each.entity.table_entry})
        seeds.append(b"\1" + p4r.ReadRequest(entities=[each.entity, direct]).SerializeToString())
    packets = [bytes([min(port + 1, 0xFF)]) + frame for port, frame in frames]

    def edges(name, inputs, limit):
        """How many the inputs covered as they are, and how many in the end."""
        (corpus := directory / name).mkdir()
        for number, each in enumerate(inputs):
            (corpus / str(number)).write_bytes(each)
        run = subprocess.run(
            [fuzzer, f"-seed={SEED + 1}", "-max_len=600", limit, corpus],
            cwd=directory,
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stderr[-5000:]
        return [int(count) for count in re.findall(r"(?:INITED|DONE) +cov: (\d+)", run.stderr)]

    without_packets, _ = edges("requests", seeds, "-runs=0")
    seeded, mutated = edges("all", packets + seeds, limit)
    # Survival shows nothing unless packets reach the program, and mutants reach further.
    assert seeded - without_packets >= len(program.p4info.tables)
    assert mutated > seeded
    return seeded - without_packets


@pytest.mark.not_quick
def test_features_survive_a_little_fuzzing(tmp_path):
    """Each operation is a branch of its own, which only a packet takes."""
    assert fuzz(features_load, tmp_path, "-runs=20000") >= features.OP_COUNT


@pytest.mark.long
@pytest.mark.parametrize("load", [features_load, firewall_load])
def test_survives_five_minutes_of_fuzzing(load, tmp_path):
    fuzz(load, tmp_path, "-max_total_time=300")
