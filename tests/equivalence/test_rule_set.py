"""Payloads made from the Emerging Threats Open rules, planted in heads, tails and between them."""

import random
from collections import Counter

import pytest

from tests.equivalence import compare, stories
from tests.equivalence.planting import TIMES_IN_A_TAIL, planted_sessions, sure_to_match
from tests.support.traffic import interleave

# Planted bytes cause parser errors, which by default end a session before its tail. Ignoring them
# lets every payload reach the rules; the default policy is what users run.
POLICIES = {"default": (), "ignore": ("app-layer.error-policy=ignore",)}
each_policy = pytest.mark.parametrize("policy", POLICIES)


def run_both(rules, directory, policy):
    settings = (*stories.SETTINGS, *POLICIES[policy])
    rng = random.Random(3)
    sessions, tail_frames = planted_sessions(rules.read_text(), rng)
    frames = interleave(rng, sessions, at_once=8)
    expected = compare.one_suricata(frames, [rules], directory / "one", settings)
    # One Suricata drops a UDP flow after a parser error, and fanwall carries it on by design.
    if len(kept := compare.without_unparsable_udp(frames, expected)) < len(frames):
        print(f"{len(frames) - len(kept)} datagrams are left out for parser errors")
        frames = kept
        expected = compare.one_suricata(frames, [rules], directory / "again", settings)
    found, summary = compare.fanwall(frames, [rules], directory / "fanwall", settings, window=32)
    compare.assert_same(frames, expected, found)
    print(
        f"{found.alerts.total()} alerts from {len(found.sids)} rules in {len(frames)} packets; "
        f"{summary.spread} of {tail_frames} tail packets spread, {summary.cleared} cleared"
    )
    # Agreement shows nothing unless rules matched in tails, and most of those tails were spread.
    times = Counter(sid for sid, *_ in found.alerts.elements())
    sure = sure_to_match(rules.read_text())
    assert sure
    assert {sid for sid in sure if times[sid] < TIMES_IN_A_TAIL} == set()
    assert summary.spread >= tail_frames / 2
    assert summary.cleared >= tail_frames / 2
    compare.assert_offloaded(summary, tail_frames)
    return found


@each_policy
def test_a_sample_of_the_rules(et_open, tmp_path, policy):
    sample = tmp_path / "sample.rules"
    sample.write_text("\n".join(random.Random(1).sample(et_open.read_text().splitlines(), 1000)))
    run_both(sample, tmp_path, policy)


@pytest.mark.long
@each_policy
def test_the_whole_rule_set(et_open, tmp_path, policy):
    found = run_both(et_open, tmp_path, policy)

    assert found.alerts.total() >= 6000
    assert len(found.sids) >= 2000
