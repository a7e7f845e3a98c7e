"""Generated long sessions, under rules that depend on every kind of state."""

import os
import random
from pathlib import Path

import pytest

from fanwall.signatures.syntax import parse_rule
from tests.equivalence import compare
from tests.equivalence.stories import SETTINGS, Story
from tests.support.traffic import interleave

FEATURES = Path(__file__).with_name("features.rules")
# Suricata's own rules for odd packets: they alert on any slip in what the agent makes up or skips.
EVENTS = [
    path
    for name in ("stream", "decoder", "app-layer")
    if (path := Path(f"/etc/suricata/rules/{name}-events.rules")).exists()
]
RULES = [FEATURES, *EVENTS]
FIRST_SEED = int(os.environ.get("FANWALL_SEED", 1000))


def run_both(stories, directory, **options):
    frames = interleave(random.Random(0), [story.frames() for story in stories])
    policy = directory / "jumbo.yaml"
    text = compare.WIRE.read_text()
    policy.write_text(
        text.replace("port: 1,", "port: 1, mtu: 9000,").replace("port: 2,", "port: 2, mtu: 9000,")
    )
    expected = compare.one_suricata(frames, RULES, directory / "one", SETTINGS)
    found, summary = compare.fanwall(
        frames, RULES, directory / "fanwall", SETTINGS, policy=policy, **options
    )
    compare.assert_same(frames, expected, found)
    assert summary.oversize_cut == 0
    # Agreement shows little unless it mostly rests on the helpers' verdicts.
    assert summary.spread > sum(story.tail_segments for story in stories) / 2
    compare.assert_offloaded(summary, sum(story.tail_packets for story in stories))
    return found


def test_ordinary_sessions_with_loss_and_retransmission(tmp_path):
    stories = [Story(number, jumbo=True) for number in range(1, 81)]
    found = run_both(stories, tmp_path, window=32)

    rules = filter(None, map(parse_rule, FEATURES.read_text().splitlines()))
    silent = {"pass", "noalert", "flowbits:noalert", "ttl"}
    audible = {
        int(rule.first("sid"))
        for rule in rules
        if silent.isdisjoint({rule.action, *rule.keywords, *(str(o)[:-1] for o in rule.options)})
    }
    assert audible - found.sids == set()


def test_hostile_sessions(tmp_path):
    stories = [Story(number, hostile=True) for number in range(101, 181)]
    run_both(stories, tmp_path, window=32)


@pytest.mark.long
def test_hostile_sessions_on_servers_with_two_workers(tmp_path):
    stories = [Story(number, hostile=True) for number in range(101, 181)]
    run_both(stories, tmp_path, window=32, workers=2)


@pytest.mark.long
@pytest.mark.parametrize("window", [1, 8, 128])
@pytest.mark.parametrize("hostile", [False, True])
def test_many_more_sessions(tmp_path, hostile, window):
    first = FIRST_SEED + 1000 * (2 * window + hostile)
    stories = [Story(first + n, hostile=hostile, jumbo=True) for n in range(300)]
    run_both(stories, tmp_path, window=window)
