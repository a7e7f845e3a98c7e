"""The agent's logic under ASan and UBSan, with the hosts, switch, controller, Suricatas and
prefilters as models."""

import graphlib
import json
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fanwall import native
from fanwall_inspect import prefilter
from fanwall_inspect.agent.build import DIRECTORY, logic_sources
from fanwall_inspect.agent.header import c_header

HERE = Path(__file__).parent
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1")


def build(entry, *flags, compiler=None):
    world = sorted((HERE / "world").glob("*.[ch]"))
    modelled = native.DIRECTORY / "ring.h", Path(prefilter.__file__).with_name("prefilter.h")
    return native.build(
        f"agent-{entry}",
        [*modelled, *logic_sources(), *world, HERE / f"{entry}.c"],
        generated={"headers.h": c_header()},
        flags=[*SANITIZERS, "-DWAITS=8", *flags],
        compiler=compiler,
    )


def test_the_agents_c_files_include_and_call_each_other_in_no_circle():
    """A C file depends on another if it includes that one's header, or uses its functions."""
    texts = {path.name: path.read_text() for path in DIRECTORY.glob("*.[ch]")}
    definers = {
        function: name
        for name, text in texts.items()
        if name.endswith(".c")
        for function in re.findall(r"^(?!static|typedef)[a-z][\w *]*?(\w+)\(", text, re.MULTILINE)
    }
    uses = {}
    for name, text in texts.items():
        headers = re.findall(r'#include "(\w+)\.h"', text)
        uses[name] = {f"{header}.h" for header in headers}
        if name.endswith(".c"):
            uses[name] |= {f"{header}.c" for header in headers}
            uses[name] |= {
                definers[word] for word in re.findall(r"\w+(?=\()", text) & definers.keys()
            }
            uses[name].discard(name)
    assert {"merge.h", "merge.c", "held.c"} <= uses["advance.c"]
    graphlib.TopologicalSorter(uses).prepare()


@pytest.mark.parametrize("seeds", [40, pytest.param(5000, marks=pytest.mark.long)])
def test_what_leaves_is_what_one_suricata_would_pass_in_order(seeds):
    run = subprocess.run([build("seeded"), "1", str(seeds)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    totals = json.loads(run.stdout)
    common, rare = totals["common"], totals["rare"]
    assert not [name for name, count in common.items() if count <= seeds], "hardly ever reached"
    assert not [name for name, count in rare.items() if count == 0], "never reached"
    assert common["spread"] > common["released"] / 10
    assert common["offloaded"] > common["released"] / 10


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
