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
from scapy.layers.inet import IP, TCP, Ether
from scapy.layers.inet6 import IPv6

from fanwall import native
from fanwall.headers import Kind, add_shim
from fanwall_inspect import prefilter
from fanwall_inspect.agent.build import DIRECTORY, logic_sources
from fanwall_inspect.agent.header import c_header

HERE = Path(__file__).parent
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1")
MODELLED = native.DIRECTORY / "ring.h", Path(prefilter.__file__).with_name("prefilter.h")


def build(entry, *flags, compiler=None):
    world = sorted((HERE / "world").glob("*.[ch]"))
    return native.build(
        f"agent-{entry}",
        [*MODELLED, *logic_sources(), *world, HERE / f"{entry}.c"],
        generated={"headers.h": c_header()},
        flags=[*SANITIZERS, "-DWAITS=8", *flags],
        compiler=compiler,
    )


def cookie_checks():
    parts = "cookies", "proven", "siphash", "packet", "probe", "checksum"
    sources = [each for each in logic_sources() if each.suffix == ".h" or each.stem in parts]
    sources += [HERE / "world/world.h", HERE / "world/memory_ring.c", HERE / "cookie_checks.c"]
    return native.build(
        "agent-cookies",
        [*MODELLED, *sources],
        generated={"headers.h": c_header()},
        flags=SANITIZERS,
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
    "check",
    [
        "only_the_cookie_proves",
        "guesses_rarely_hold",
        "the_key_changes",
        "a_proof_runs_out",
        "the_oldest_proofs_give_way",
        "forged_syns_leave_nothing",
    ],
)
def test_cookies(check):
    run = subprocess.run([cookie_checks(), check], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize("length", [0, 7, 8, 44])
def test_siphash_agrees_with_openssl(length):
    chance = random.Random(length)
    key, text = chance.randbytes(16), chance.randbytes(length)
    options = "-macopt", f"hexkey:{key.hex()}", "-macopt", "size:8", "-binary"
    theirs = subprocess.check_output(["openssl", "mac", *options, "SIPHASH"], input=text)
    assert subprocess.check_output([cookie_checks(), "hash"], input=key + text) == theirs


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
    for version, ip in ((4, IP()), (6, IPv6(src="2001:db8::1", dst="2001:db8::2"))):
        syn = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / ip / TCP()
        (corpus / f"syn{version}").write_bytes(b"\1" + add_shim(bytes(syn), kind=Kind.CHALLENGE))
    fuzzer = build("fuzzed", "-fsanitize=fuzzer", compiler="clang")
    command = [fuzzer, limit, "-seed=1", f"-artifact_prefix={tmp_path}/", corpus]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert run.returncode == 0, run.stderr[-3000:]
    print(run.stderr[-300:])
