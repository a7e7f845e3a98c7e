"""The switch as a process. Tests that take `either` run on BMv2 too, where it is on PATH."""

import random

import grpc
import pytest
from finsy.proto import U128, p4r, rpc_code

from fanwall.program.entries import entry
from fanwall.program.pipeline import DELETE, MODIFY
from fanwall_lab.switches import CPU_PORT, DEVICE_ID, SwitchKind
from fanwall_softswitch.library import MAX_FRAME_BYTES
from tests.softswitch import p4runtime_cases as cases
from tests.softswitch.features import OPS, probe, result, update
from tests.softswitch.live import PRIMARY, SetConfig, Stream, live_switch

GetConfig = p4r.GetForwardingPipelineConfigRequest
KINDS = [SwitchKind.EMBEDDED, pytest.param(SwitchKind.BMV2, marks=pytest.mark.bmv2)]


@pytest.fixture(scope="module", params=KINDS)
def process(request, tmp_path_factory):
    with live_switch(request.param, (1, 2), tmp_path_factory.mktemp("switch") / "log") as switch:
        assert outcome(switch.read, p4r.Entity(table_entry={})) == "FAILED_PRECONDITION"
        yield switch


@pytest.fixture
def either(process, program):
    process.push(program)
    return process


def outcome(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except grpc.RpcError as error:
        return error.code().name


def write_cases(switch, program):
    updates, codes = zip(*cases.table_writes(program), *cases.other_writes(program), strict=True)
    for each, answered, expected in zip(updates, switch.try_write(updates), codes, strict=True):
        assert answered == expected, each


def test_each_update_of_a_batch_gets_its_own_code(either, program):
    write_cases(either, program)


@pytest.mark.bmv2
def test_reads_give_what_bmv2_gives(program, tmp_path):
    answers = []
    for kind in SwitchKind:
        with live_switch(kind, (), tmp_path / kind) as switch:
            switch.push(program)
            write_cases(switch, program)
            found = [outcome(switch.read, entity) for entity in cases.reads(program)]
            answers.append([f if isinstance(f, str) else sorted(map(str, f)) for f in found])
    for entity, embedded, bmv2 in zip(cases.reads(program), *answers, strict=True):
        assert embedded == bmv2, entity


def test_config_comes_back_with_its_cookie(either, program):
    def config(kind):
        request = GetConfig(device_id=DEVICE_ID, response_type=kind)
        return either.stub.GetForwardingPipelineConfig(request).config

    assert config(GetConfig.COOKIE_ONLY) == p4r.ForwardingPipelineConfig(
        cookie={"cookie": program.cookie}
    )
    assert config(GetConfig.ALL).p4_device_config == program.device_config
    assert config(GetConfig.P4INFO_AND_COOKIE).p4info == program.p4info


def test_write_takes_effect_and_a_new_program_wipes_it(either, program):
    def answer():
        either.send(1, probe(OPS["short_keys"], small=2))
        return result(either.receive(1))

    row = program.encode(entry("short_keys", {"small": 2}, "answer", value=42))
    either.write([update(table_entry=row)])
    assert answer() == 42
    either.push(program, SetConfig.VERIFY)
    assert answer() == 42
    either.push(program)
    assert answer() == 0


def test_atomic_batches_are_refused(either):
    atomic = {"atomicity": p4r.WriteRequest.ROLLBACK_ON_ERROR}
    assert outcome(either.try_write, [], **atomic) == "UNIMPLEMENTED"


def test_only_the_highest_bidder_may_write(either):
    def standing(message):
        return message.arbitration.status.code, U128.decode(message.arbitration.election_id)

    def write_as(election_id):
        return outcome(either.try_write, [], election_id=U128.encode(election_id))

    rival = Stream(either.stub)
    assert standing(rival.bid(PRIMARY - 1)) == (rpc_code.ALREADY_EXISTS, PRIMARY)
    assert write_as(PRIMARY - 1) == "PERMISSION_DENIED"
    assert Stream(either.stub).bid(PRIMARY) == grpc.StatusCode.INVALID_ARGUMENT

    assert standing(rival.bid(PRIMARY + 1)) == (rpc_code.OK, PRIMARY + 1)
    assert standing(either.stream.next()) == (rpc_code.ALREADY_EXISTS, PRIMARY + 1)
    assert (write_as(PRIMARY), write_as(PRIMARY + 1)) == ("PERMISSION_DENIED", [])

    rival.close()
    assert standing(either.stream.next()) == (rpc_code.OK, PRIMARY)


def test_packets_in_and_out_carry_controller_headers(either):
    frame = bytes(12) + b"\x88\xb6" + bytes(range(50))
    either.send(2, frame)
    packet = either.stream.next().packet
    assert packet.payload == frame
    assert [(each.metadata_id, each.value) for each in packet.metadata] == [(1, b"\2"), (2, b"\0")]

    either.stream.send(packet={"payload": b"lost" * 20, "metadata": [{"metadata_id": 9}]})
    either.stream.send(packet={"payload": frame, "metadata": [{"metadata_id": 2, "value": b"\1"}]})
    assert either.receive(1) == frame


def test_a_crowd_of_packets_of_any_size_passes_the_cpu_port_in_order(program, tmp_path):
    sizes = random.Random(0).choices([4, 60, 1500, 70_000, MAX_FRAME_BYTES - 2], k=200)
    payloads = [number.to_bytes(4).ljust(size, b"\1") for number, size in enumerate(sizes)]
    back_in = [{"metadata_id": 2, "value": CPU_PORT.to_bytes(2)}]
    with live_switch(SwitchKind.EMBEDDED, (), tmp_path / "log") as switch:
        switch.push(program)
        for payload in payloads:
            switch.stream.send(packet={"payload": payload, "metadata": back_in})
        assert all(switch.receive(CPU_PORT) == payload for payload in payloads)


def test_stratum_subset_refuses_what_stratum_lacks(program, tmp_path):
    with live_switch(SwitchKind.EMBEDDED, (), tmp_path / "log", ["--stratum-subset"]) as switch:
        switch.push(program)
        optional = program.encode(entry("ternaries", {}, "answer", 1, value=1))
        optional.match.add(field_id=4, optional={"value": b"\1"})
        tally = program.counters["tally"].preamble.id
        lacking = [
            update(table_entry=optional),
            update(table_entry=program.encode(entry("ternaries", {}, "answer", 2**24, value=1))),
            update(DELETE, counter_entry={"counter_id": tally, "index": {}}),
        ]
        assert [outcome(switch.try_write, [each]) for each in lacking] == ["UNIMPLEMENTED"] * 3
        assert outcome(switch.read, p4r.Entity(counter_entry={})) == "UNIMPLEMENTED"
        switch.write([update(MODIFY, counter_entry={"counter_id": tally, "index": {}})])
