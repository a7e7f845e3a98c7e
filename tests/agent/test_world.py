"""The agent's logic under ASan and UBSan, with the hosts, switch and Suricatas modelled."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from fanwall import native
from fanwall_inspect.agent.build import logic_sources
from fanwall_inspect.agent.header import c_header

HERE = Path(__file__).parent
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1")


def build(entry, *flags, compiler=None):
    world = sorted((HERE / "world").glob("*.[ch]"))
    return native.build(
        f"agent-{entry}",
        [native.DIRECTORY / "ring.h", *logic_sources(), *world, HERE / f"{entry}.c"],
        generated={"headers.h": c_header()},
        flags=[*SANITIZERS, "-DWAITS=8", *flags],
        compiler=compiler,
    )


@pytest.mark.parametrize("seeds", [40, pytest.param(5000, marks=pytest.mark.long)])
def test_what_leaves_is_what_one_suricata_would_pass_in_order(seeds):
    run = subprocess.run([build("seeded"), "1", str(seeds)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    totals = json.loads(run.stdout)
    assert min(totals.values()) > seeds, "some course of events is hardly ever taken"
    assert totals["spread"] > totals["released"] / 10


@pytest.mark.parametrize(
    "limit", ["-runs=300", pytest.param("-max_total_time=600", marks=pytest.mark.long)]
)
def test_fuzzing_finds_no_fault(limit, tmp_path):
    if not shutil.which("clang"):
        pytest.skip("needs clang, for libFuzzer")
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    for seed in range(16):
        (corpus / str(seed)).write_bytes(bytes([seed]) + random.Random(seed).randbytes(4000))
    fuzzer = build("fuzzed", "-fsanitize=fuzzer", compiler="clang")
    command = [fuzzer, limit, "-seed=1", f"-artifact_prefix={tmp_path}/", corpus]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert run.returncode == 0, run.stderr[-3000:]
    print(run.stderr[-300:])
