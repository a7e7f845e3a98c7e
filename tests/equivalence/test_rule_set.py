"""Payloads made from the Emerging Threats Open rules, planted in heads, tails and between them."""

import random
from collections import Counter

import pytest

from tests.equivalence import compare, stories
from tests.equivalence.planting import TIMES_IN_A_TAIL, planted_sessions, sure_to_match
from tests.support.traffic import interleave

# Planted bytes upset parsers. By default one Suricata then drops a UDP flow, and fanwall does not.
SETTINGS = (*stories.SETTINGS, "app-layer.error-policy=ignore")


def run_both(rules, directory):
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
    # Agreement shows nothing unless rules matched in tails, and most of those tails were spread.
    times = Counter(sid for sid, *_ in found.alerts.elements())
    sure = sure_to_match(rules.read_text())
    assert sure
    assert {sid for sid in sure if times[sid] < TIMES_IN_A_TAIL} == set()
    assert summary.spread >= tail_frames / 2


def test_a_sample_of_the_rules(et_open, tmp_path):
    sample = tmp_path / "sample.rules"
    sample.write_text("\n".join(random.Random(1).sample(et_open.read_text().splitlines(), 1000)))
    run_both(sample, tmp_path)


@pytest.mark.long
def test_the_whole_rule_set(et_open, tmp_path):
    run_both(et_open, tmp_path)
