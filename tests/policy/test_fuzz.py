"""Whatever the input, the answer is a result or a PolicyError."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanwall.policy import PolicyError, make_plan, parse_policy
from fanwall.policy.block_list import parse_block_list
from fanwall.policy.leases import with_example_leases
from fanwall.policy.lint import warnings
from fanwall.program.pipeline import INSERT, Pipeline
from tests.support.shared import ROOT

REFERENCE = "".join(re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/policy.md").read_text(), re.S))
TEXTS = [REFERENCE, *(path.read_text() for path in sorted((ROOT / "examples").glob("*.yaml")))]
SAMPLES = [re.findall(r"[\w.]+|\s+|.", re.sub(r"#.*", "", text)) for text in TEXTS]
TRAPS = [
    *("", "~", "[]", "{}", "[[a]]", "{a: b}", "&a x", "*a", "<<", "!x", "!%ff", "? ", "|", "\t"),
    *("any", "not any", "not ", "-1", "0", "65536", "9" * 5000, "1e999", "²", "0.0.0.0", "::"),
    *("\0", "\ud800", r'"\ud800"', r'"\0"', "\u2028", "%YAML 9.9\n", "\n---\n", "0001-01-01"),
    *("self", "(self)", "not self", "[any, self]", "ftp", "not ftp", "ospf", "dhcp", "eth0:1"),
    *("x, disabled: true", "allow, via: wan", "1, device: eth1", "0.0.0.0/0, blackhole: true"),
]
words = st.sampled_from(sorted({word for sample in SAMPLES for word in sample}))
edits = st.tuples(st.integers(0, 10_000), words | st.sampled_from(TRAPS) | st.text(max_size=4))
RUNS = [400, pytest.param(30_000, marks=pytest.mark.long)]


def fuzz(examples, *strategies):
    sized = settings(max_examples=examples)
    return lambda test: sized(given(*strategies)(test))()


def assert_located(error, name):
    assert error.problems
    for problem in error.problems:
        assert re.fullmatch(rf"{name}(:\d+)?: .+", str(problem)) and str(problem).isprintable()


@pytest.mark.parametrize("examples", RUNS)
def test_damaged_policy_loads_and_compiles_or_is_refused(examples):
    pipeline = Pipeline.load()

    @fuzz(examples, st.sampled_from(range(len(SAMPLES))), st.lists(edits, min_size=1, max_size=3))
    def _(sample, changes):
        tokens = list(SAMPLES[sample])
        places = [place for place, token in enumerate(tokens) if not token.isspace()]
        for place, replacement in changes:
            tokens[places[place % len(places)]] = replacement
        try:
            policy = parse_policy("".join(tokens))
            warnings(policy)
            entries = make_plan(with_example_leases(policy), 1, 2_000_000_000).entries
        except PolicyError as error:
            assert_located(error, "policy")
        else:
            assert len({(e.table, e.match, e.priority) for e in entries}) == len(entries)
            assert all(pipeline.update(INSERT, each) for each in entries)


@pytest.mark.parametrize("examples", RUNS)
def test_block_list_line_blocks_its_first_address_or_is_refused(examples):
    pieces = st.sampled_from([*' \t,;#/-".:x0', "192.0.2.200", "24", "2001:db8::1", "//", *TRAPS])

    @fuzz(examples, st.lists(pieces, max_size=6))
    def _(tail):
        try:
            blocked = parse_block_list("192.0.2.100" + "".join(tail), "feed")
        except PolicyError as error:
            assert_located(error, "feed")
        else:
            assert blocked.holds(4, 0xC0000264)
