"""`make tofino`, and packing its output for a switch."""

import shutil
import struct
from dataclasses import replace
from pathlib import Path

import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from fanwall.errors import FanwallError
from fanwall.p4c.device_config import P4INFO, load_tofino, parser_fault
from fanwall.p4c.sources import Profile
from fanwall.p4c.tofino import CHIPS, build, check_stages
from fanwall.program.pipeline import GENERATED

needs_compiler = pytest.mark.skipif(
    not shutil.which("bfas"), reason="needs p4c with its Tofino back end on PATH"
)


def assembly(stages):
    return (
        "".join(f"stage {n} ingress:\n  gateway x 0:\n" for n in range(stages))
        + "stage 0 egress:\n"
    )


def test_a_thirteenth_stage_is_refused():
    assert check_stages(CHIPS["tofino1"], assembly(12)) == (12, 12)
    assert check_stages(CHIPS["tofino2"], assembly(13)) == (13, 20)
    with pytest.raises(FanwallError, match="needs 13 stages, and tofino1 has 12"):
        check_stages(CHIPS["tofino1"], assembly(13))


@pytest.fixture
def output(tmp_path):
    (tmp_path / "pipe").mkdir()
    (tmp_path / "pipe/tofino2.bin").write_bytes(b"\x00\xff" * 100)
    (tmp_path / "pipe/context.json").write_text("context")
    (tmp_path / "bfrt.json").write_text("bfrt")
    shutil.copy(GENERATED / "tofino2" / P4INFO, tmp_path)
    return tmp_path


def fields(message):
    return {field.field_number: field.data for field in UnknownFieldSet(Empty.FromString(message))}


def test_stratum_gets_its_protobuf(output):
    pipeline = load_tofino(output, "stratum")
    config = fields(pipeline.device_config)
    assert pipeline.on_tofino
    assert (config[1], config[2]) == (b"fanwall", b"bfrt")
    assert fields(config[3]) == {1: b"pipe", 2: b"context", 3: b"\x00\xff" * 100, 4: b"\0\1\2\3"}


def test_switchd_gets_four_counted_strings(output):
    parts = struct.unpack("<I7sI200sI7sI", load_tofino(output, "switchd").device_config)
    assert parts == (7, b"fanwall", 200, b"\x00\xff" * 100, 7, b"context", 0)


@pytest.mark.parametrize("name", ["pipe/tofino2.bin", "pipe/context.json", "bfrt.json", P4INFO])
def test_an_unfinished_build_is_refused(output, name):
    (output / name).write_bytes(b"")
    with pytest.raises(FanwallError, match=f"{name} is missing or empty; `make tofino`"):
        load_tofino(output, "stratum")


def test_a_parser_without_its_selects_is_refused(output):
    def write(select):
        parser = f"parser ingress:\n  states:\n    $init_match:\n{select}      *:\n"
        tables = "stage 0 ingress:\n  exact_match signals 0:\n    match: [ meta.in_port ]\n"
        (output / "pipe/tna.bfa").write_text(parser + tables)

    write("      match: [ half ]\n")
    assert load_tofino(output, "stratum").device_config
    write("")
    with pytest.raises(FanwallError, match=r"every select out of the parser.*docs/tofino\.md"):
        load_tofino(output, "stratum")


@pytest.mark.long
@needs_compiler
@pytest.mark.parametrize("name", CHIPS)
def test_the_program_compiles_assembles_and_fits(name, tmp_path):
    assert all(0 < used <= available for used, available in build(CHIPS[name], tmp_path).values())
    assert (tmp_path / P4INFO).read_text() == (GENERATED / name / P4INFO).read_text()
    if fault := parser_fault(tmp_path):
        pytest.skip(f"it fits, but {fault}")
    assert load_tofino(tmp_path, "stratum").device_config


@pytest.mark.long
@needs_compiler
def test_a_program_with_too_many_stages_leaves_nothing_to_load(tmp_path):
    shutil.copy(Path(__file__).with_name("chain.p4"), tmp_path / "tna.p4")
    chip = replace(CHIPS["tofino1"], profile=Profile("tofino1", str(tmp_path / "tna.p4")))
    with pytest.raises(FanwallError, match="needs 13 stages, and tofino1 has 12"):
        build(chip, tmp_path / "out")
    with pytest.raises(FanwallError, match="missing"):
        load_tofino(tmp_path / "out", "stratum")
