"""What a translated program does, by values worked out here. These need no BMv2."""

import json
import random
import zlib

import pytest
from finsy.proto import p4r
from scapy.utils import checksum

from fanwall.errors import FanwallError
from fanwall.program.entries import entry
from fanwall.program.pipeline import MODIFY
from fanwall_lab.waiting import wait_until
from fanwall_softswitch.translate import Unsupported, translate
from tests.softswitch import features
from tests.softswitch.features import OPS, ask, probe, replicas, result, update

GREEN, YELLOW, RED = range(3)


def signed(value, width):
    return value - (value >> width - 1 << width)


def clamp(value, low, high):
    return min(max(value, low), high)


FORMULAS = {
    17: lambda wide, **_: zlib.crc32(wide.to_bytes(16)),
    18: lambda wide, odd, **_: checksum(wide.to_bytes(16) + (odd << 3).to_bytes(2)),
    22: lambda wide, a, odd, **_: wide * a - (wide >> odd % 256),
    23: lambda wide, a, b, odd, **_: ~(wide << odd % 256) ^ (a + b) % 2**64,
    24: lambda wide, a, b, **_: min(a + wide % 2**64, 2**64 - 1) << 32 | max(b - wide % 2**32, 0),
    25: lambda s, t, **_: clamp(signed(s, 16) + signed(t, 8), -(2**15), 2**15 - 1),
    26: lambda s, t, odd, **_: signed(s * signed(t, 8) % 2**16, 16) >> odd % 32,
    27: lambda wide, a, s, t, **_: signed(s, 16) < signed(t, 8) or wide >= a << 64,
}


def test_compiled_features_are_up_to_date():
    stamp = (features.DIRECTORY / "sources.sha256").read_text().strip()
    assert stamp == features.PROFILE.digest(features.DIRECTORY)


@pytest.mark.parametrize("op", FORMULAS)
def test_arithmetic_is_exact(switch, op):
    chance = random.Random(op)
    for _ in range(300):
        values = features.random_values(chance)
        assert ask(switch, op, **values) == FORMULAS[op](**values) % 2**128, values


@pytest.mark.parametrize(
    ("odd", "b", "answer"), [(9, 1, 0), (10, 1, 1), (20, 1, 1), (20, 0, 2), (4001, 2**31, 3)]
)
def test_first_constant_entry_that_matches_wins(switch, odd, b, answer):
    assert ask(switch, OPS["constants"], odd=odd, b=b) == answer


@pytest.mark.parametrize(
    ("tail", "error"), [("00", 0), ("", 2), ("10", 2), ("f000", 4), ("1004", 8), ("1008", 2)]
)
def test_parser_errors_reach_ingress(switch, tail, error):
    ((_, frame),) = switch.process(1, probe(15, small=7, odd=0x1000) + bytes.fromhex(tail))
    assert result(frame) & 0b1110 == error


def test_checksum_is_verified(switch):
    assert ask(switch, 15, odd=1, sum=0xFFF7) & 1 == 0
    assert ask(switch, 15, odd=1, sum=0xFFF6) & 1 == 1


def test_multicast_gives_each_replica_its_instance(switch):
    switch.write([update(**replicas("multicast_group", 3, (5, 1), (5, 2), (6, 9)))])
    leaving = switch.process(1, probe(features.MULTICAST, small=3))
    assert [(port, result(frame) & 0xFFFF) for port, frame in leaving] == [(5, 1), (5, 2), (6, 9)]
    assert switch.process(1, probe(features.MULTICAST, small=4)) == []


def test_clone_is_the_packet_as_it_came_with_only_the_listed_metadata(switch):
    switch.write([update(**replicas("clone_session", 3, (5, 0)))])
    leaving = dict(switch.process(1, probe(features.CLONE, small=3, a=2**64 - 1, b=77)))
    kept_and_lost = {port: result(f) >> 48 & 2**64 - 1 for port, f in leaving.items()}
    assert kept_and_lost == {5: 77, 1: 77 << 32 | 77}
    assert b"\xff" * 8 in leaving[5] and b"\xff" * 8 not in leaving[1]


def test_counter_counts_and_ignores_an_index_out_of_bounds(switch):
    for index in (2, 2, 7, 8, 15):
        ask(switch, features.TALLY, odd=index)
    cells = [each.counter_entry.data for each in switch.read(p4r.Entity(counter_entry={}))]
    assert [cell.packet_count for cell in cells] == [0, 0, 2, 0, 0, 0, 0, 1]
    assert cells[2].byte_count == 2 * len(probe(0))


def set_pace(program, switch, **config):
    meter = {"meter_id": program.meters["pace"].preamble.id, "index": {"index": 1}}
    switch.write([update(MODIFY, meter_entry=meter | {"config": config})])


def test_meter_turns_yellow_then_red(program, switch):
    set_pace(program, switch, cir=0, cburst=2, pir=0, pburst=3)
    colours = [ask(switch, features.PACE, small=1) for _ in range(5)]
    assert colours == [GREEN, GREEN, YELLOW, RED, RED]
    assert ask(switch, features.PACE, small=2) == GREEN


def test_meter_refills(program, switch):
    set_pace(program, switch, cir=20, cburst=1, pir=20, pburst=1)
    leaving = switch.process_all([(1, probe(features.PACE, small=1))] * 2)
    assert [result(frame) for _, frame in leaving] == [GREEN, RED]
    wait_until(lambda: ask(switch, features.PACE, small=1) == GREEN)


def test_direct_meter_counts_bytes(program, switch):
    policed = program.encode(entry("policed", {"small": 0}, "metered"))
    policed.meter_config.cburst = policed.meter_config.pburst = 2 * len(probe(0))
    switch.write([update(table_entry=policed)])
    assert [ask(switch, OPS["policed"]) for _ in range(3)] == [GREEN, GREEN, RED]


def changed(program, change):
    document = json.loads(program.device_config)
    change(document)
    return json.dumps(document).encode()


def add_primitive(op):
    return lambda json: json["actions"][0]["primitives"].append({"op": op, "parameters": []})


@pytest.mark.parametrize(
    ("change", "feature"),
    [
        (add_primitive("recirculate"), "recirculate"),
        (lambda json: json["calculations"][0].update(algo="toeplitz"), "toeplitz"),
        (lambda json: json["header_types"][0]["fields"].append(["x", 129]), "over 128 bits"),
        (lambda json: json["header_types"][0]["fields"].append(["x", "*"]), "varbit"),
        (lambda json: json["pipelines"][0]["tables"][0].update(type="indirect"), "action profiles"),
        (lambda json: json.update(learn_lists=[{}]), "digests"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(program, change, feature):
    with pytest.raises(Unsupported, match=feature):
        translate(changed(program, change), program.p4info)


@pytest.mark.parametrize("config", [b"", b"\xff", b"[]", b"{}", b"[" * 100_000])
def test_other_bytes_are_refused_as_no_program(program, config):
    with pytest.raises(FanwallError, match="not v1model JSON"):
        translate(config, program.p4info)


def leaves(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(value, dict | list):
            yield from leaves(value)
        else:
            yield node, key


def test_no_text_of_the_json_becomes_code(program):
    document = json.loads(program.device_config)
    text = '*/ "planted(); //'
    translated = 0
    for node, key in random.Random(1).sample(list(leaves(document)), 400):
        original, node[key] = node[key], text
        try:
            source = translate(json.dumps(document).encode(), program.p4info).source
        except FanwallError:
            pass
        else:
            translated += 1
            assert "planted();" not in source
        node[key] = original
    assert translated > 50
