"""Each trap is compared separately, but they all share one run."""

from collections import Counter, defaultdict
from ipaddress import ip_address
from itertools import count
from types import SimpleNamespace

import pytest

from fanwall.packets.parsing import parse_leniently
from tests.equivalence import compare, stories
from tests.equivalence.traps import SETTINGS, STRICTER, TRAPS, Scene

NUMBERS = {name: number for number, name in enumerate(TRAPS | STRICTER, 1)}


def by_scene(outcome):
    parts = defaultdict(lambda: compare.Outcome(Counter(), []))
    for alert, times in outcome.alerts.items():
        parts[ip_address(alert[3]).packed[-2]].alerts[alert] = times
    for frame in outcome.forwarded:
        parts[parse_leniently(frame).flow.source >> 8 & 0xFF].forwarded.append(frame)
    return parts


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("traps")
    scenes, lines = {}, []
    for name, (rules, build, _) in (TRAPS | STRICTER).items():
        scene = Scene(NUMBERS[name])
        scenes[scene.number] = build(scene)
        for sid, rule in zip(count(10 * scene.number), rules):
            lines.append(f"{rule.replace('PORT', str(scene.port))[:-1]} sid:{sid};)")
    rules = directory / "traps.rules"
    rules.write_text("\n".join(lines))
    frames = [frame for frames in scenes.values() for frame in frames]
    settings = (*stories.SETTINGS, *SETTINGS)
    expected = compare.one_suricata(frames, [rules], directory / "one", settings)
    options = {"window": 8, "servers": 6}
    found, summary = compare.fanwall(frames, [rules], directory / "fanwall", settings, **options)
    return SimpleNamespace(
        scenes=scenes, expected=by_scene(expected), found=by_scene(found), summary=summary
    )


@pytest.mark.parametrize("name", TRAPS)
def test_the_trap_changes_nothing(run, name):
    number = NUMBERS[name]
    compare.assert_same(run.scenes[number], run.expected[number], run.found[number])
    assert bool(run.expected[number].alerts) == TRAPS[name][2]


@pytest.mark.parametrize("name", STRICTER)
def test_where_fanwall_differs_it_lets_nothing_through(run, name):
    number = NUMBERS[name]
    lines = compare.differences(run.scenes[number], run.expected[number], run.found[number])
    assert lines, "it no longer differs: make it a trap, and update docs/inspection.md"
    assert not any(line.startswith("let through") for line in lines)
    assert b"<mark>" not in b"".join(run.found[number].forwarded).lower()


def test_the_traps_were_spread(run):
    assert run.summary.spread > 0.25 * run.summary.packets
    frames = [frame for frames in run.scenes.values() for frame in frames]
    compare.assert_offloaded(run.summary, compare.tail_packets(frames, stories.DEPTH))
