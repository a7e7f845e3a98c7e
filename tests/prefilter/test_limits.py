"""The prefilter on rules and payloads that are wrong, odd or made to be slow."""

import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanwall.errors import FanwallError
from fanwall.flows import TCP, Flow
from fanwall.signatures.syntax import Header, parse_rule
from fanwall_inspect.agent.matcher import Matcher, Suspicion, Tuple, build
from fanwall_inspect.prefilter.compiler import compile_prefilter
from fanwall_inspect.prefilter.layout import Program
from fanwall_inspect.rules.placement import Match
from fanwall_inspect.suricata.settings import Settings
from tests.prefilter import rules

ENDS = Tuple.of(Flow(4, TCP, 1, 2, 80, 40000))
TCP_HEADER = Header("tcp")


def match(options, header=TCP_HEADER, *, is_conditional=False):
    rule = parse_rule(f"alert {header} ({options};)")
    return Match(header, rule.options if rule else (), is_conditional)


def compiled(*filters, variables=()):
    return compile_prefilter(filters, (), (), Settings(dict(variables)), 1)


def verdict(payload, *filters):
    with Matcher(compiled(*filters)) as matcher:
        return matcher.suspects(ENDS, payload)


@pytest.mark.parametrize(
    "options",
    [
        'content:"a"; content:"a"; within:700; content:"a"; within:700; isdataat:!0,relative',
        r'pcre:"/^(a|a?)+[^a]/"',
        'pcre:"/a/"; pcre:"/a*[^a]/R"',
    ],
)
def test_a_payload_that_takes_too_much_work_is_a_suspect(options):
    assert verdict(b"a" * 1448, match(options)) == Suspicion(0, undecided=True)
    assert verdict(b"", match(options)) is None


def test_regular_expressions_are_free_only_where_suricata_would_run_them_too():
    costly = [f'content:"a"; pcre:"/a{number}/"' for number in range(1000)]

    assert verdict(b"a" * 1448, *map(match, costly)) is None
    assert verdict(b"a" * 1448, *(match(each, is_conditional=True) for each in costly)).undecided


@pytest.mark.parametrize(
    "options",
    [
        'content:"|6|"',
        'content:!"a"; depth:010',
        'pcre:"/(/"',
        'pcre:"/b/Z"',
        "byte_test:1,~,0,0",
        'byte_jump:1,0,sideways; content:!"a"; distance:0',
        "isdataat:unset",
        "entropy:value 7-8",
        "dsize:1kb",
    ],
)
def test_what_the_prefilter_cannot_read_counts_as_a_match(options):
    assert verdict(b"aaa", match(options)) is not None


@pytest.mark.parametrize("source", ["$UNSET", "$LOOP", "[10.0.0.1", "!![1.1.1.1]", "1.1.1.1-::1"])
def test_an_address_that_it_cannot_read_stands_for_all(source):
    header = Header("tcp", source)
    program = compiled(Match(header), variables={"vars.address-groups.LOOP": "[$LOOP]"}.items())

    with Matcher(program) as matcher:
        assert matcher.suspects(ENDS, b"a") is not None


def test_rules_with_many_different_port_lists_share_a_scanner():
    rng = random.Random(1)
    lists = [rng.sample(range(1, 2000), 200) for _ in range(100)]
    headers = [Header("tcp", destination_port=str(ports)) for ports in lists]
    program = compiled(*(match(f'content:"<{n}>"', each) for n, each in enumerate(headers)))

    assert Program.from_buffer_copy(program).scanners == 1
    with Matcher(program) as matcher:
        for port in range(1, 2000):
            suspicion = matcher.suspects(Tuple.of(Flow(4, TCP, 1, 2, 80, port)), b"<7>")
            assert (suspicion is not None) == (port in lists[7])


def test_a_fault_in_the_compiler_is_an_error_that_a_server_survives():
    with pytest.raises(FanwallError, match="its compiler failed: UnicodeEncodeError"):
        compiled(match('content:"\ud800"'))  # no rule file can hold this


@settings(max_examples=300)
@given(st.randoms(use_true_random=True), st.text(max_size=4), st.binary(max_size=40))
def test_no_damage_to_a_rule_stops_the_compiler_or_the_prefilter(rng, noise, payload):
    def damaged(text):
        at = rng.randrange(len(text))
        return (
            text[:at] + rng.choice((noise, "-", "9" * 30, ",", '"')) + text[at + rng.randrange(3) :]
        )

    header = Header("tcp", damaged("[10.0.0.0/8,!::1]"), damaged("[1:9,!5]"))
    filters = [match(damaged(rules.keywords(rng))) for _ in range(4)]

    with Matcher(compiled(*filters, Match(header))) as matcher:
        suspicion = matcher.suspects(ENDS, payload)

    assert suspicion is None or suspicion.rule <= len(filters)


@pytest.mark.parametrize(
    "limit", ["-runs=150000", pytest.param("-max_total_time=600", marks=pytest.mark.long)]
)
def test_fuzzing_payloads_finds_no_fault(limit, tmp_path):
    if not shutil.which("clang"):
        pytest.skip("needs clang, for libFuzzer")
    rng = random.Random(1)
    headers = [Header("udp", destination_port=str(number % 1024)) for number in range(3200)]
    (tmp_path / "program").write_bytes(compiled(*(match(rules.keywords(rng), h) for h in headers)))
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    for port in range(1024):
        (corpus / str(port)).write_bytes(port.to_bytes(2) + rules.payload(rng))
    flags = ("-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all", "-O1")
    fuzzer = build([Path(__file__).with_name("fuzzed.c")], flags=flags, compiler="clang")

    run = subprocess.run(
        [fuzzer, limit, "-seed=1", "-max_len=2000", f"-artifact_prefix={tmp_path}/", corpus],
        env=os.environ | {"PREFILTER": str(tmp_path / "program")},
        capture_output=True,
        text=True,
        errors="replace",
    )

    assert run.returncode == 0, run.stderr[-3000:]
