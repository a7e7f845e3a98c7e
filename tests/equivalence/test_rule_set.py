"""Payloads made from the Emerging Threats Open rules, planted in heads, tails and between them."""

import random

import pytest

from tests.equivalence import compare
from tests.equivalence.planting import planted_sessions
from tests.equivalence.stories import SETTINGS
from tests.support.traffic import interleave


def run_both(rules, directory):
    """Returns the outcome, and the share of the packets in tails that were spread."""
    rng = random.Random(3)
    sessions, tail_frames = planted_sessions(rules.read_text(), rng)
    frames = interleave(rng, sessions, at_once=8)
    expected = compare.one_suricata(frames, [rules], directory / "one", SETTINGS)
    found, summary = compare.fanwall(frames, [rules], directory / "fanwall", SETTINGS, window=32)
    compare.assert_same(frames, expected, found)
    print(
        f"{found.alerts.total()} alerts from {len(found.sids)} rules in {len(frames)} packets; "
        f"{summary.spread} of {tail_frames} tail packets spread"
    )
    return found, summary.spread / tail_frames


def test_a_sample_of_the_rules(et_open, tmp_path):
    sample = tmp_path / "sample.rules"
    sample.write_text("\n".join(random.Random(1).sample(et_open.read_text().splitlines(), 1000)))
    found, spread = run_both(sample, tmp_path)
    assert len(found.sids) >= 50
    assert spread >= 0.5


@pytest.mark.long
def test_the_whole_rule_set(et_open, tmp_path):
    found, spread = run_both(et_open, tmp_path)
    assert found.alerts.total() >= 5000
    assert len(found.sids) >= 2000
    assert spread >= 0.5
