"""Real captures raise the alerts that one Suricata raises, and the same packets pass."""

import json
import re
import subprocess
from itertools import count

import pytest

from fanwall.packets.parsing import parse_leniently
from fanwall.packets.rewriting import translated
from fanwall_lab.firewall import FANWALL
from fanwall_replay.capture import Capture
from fanwall_replay.pcap import open_capture
from tests.equivalence import compare
from tests.support.shared import shared
from tests.support.traffic import read_frames

CAPTURES = sorted(shared("captures").glob("*.pcap"))
SHALLOW_DEPTH = 256
SHALLOW = (f"stream.reassembly.depth={SHALLOW_DEPTH}",)


def frames_apart(path, number):
    """Some captures hold the same conversations, so each gets addresses of its own."""
    with open_capture(path) as file:
        for _, _, packet in Capture(file):
            source, destination = (address ^ number << 8 for address in packet.flow[2:4])
            flow = packet.flow._replace(source=source, destination=destination)
            yield translated(packet, flow).frame


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    """All the captures and all their rules, for one start of the firewall. Sids count 1000 each."""
    rules = tmp_path_factory.mktemp("captures") / "all.rules"
    frames, texts = [], []
    for number, path in enumerate(CAPTURES, 1):
        frames += frames_apart(path, number)
        sids = count(1000 * number)
        text = path.with_suffix(".rules").read_text()
        texts.append(re.sub(r"sid:\s*\d+", lambda _, sids=sids: f"sid:{next(sids)}", text))
    rules.write_text("\n".join(texts))
    return frames, [rules]


def test_every_capture_raises_the_alerts_of_its_rules(together, tmp_path):
    frames, rules = together
    expected = compare.one_suricata(frames, rules, tmp_path / "one")
    found, _ = compare.fanwall(frames, rules, tmp_path / "fanwall", servers=2)
    compare.assert_same(frames, expected, found)
    assert found.forwarded == expected.forwarded
    assert {sid // 1000 for sid in found.sids} == set(range(1, len(CAPTURES) + 1))


def test_captures_that_spread_under_a_shallow_depth_raise_the_same_alerts(together, tmp_path):
    frames, rules = together
    expected = compare.one_suricata(frames, rules, tmp_path / "one", SHALLOW)
    found, summary = compare.fanwall(frames, rules, tmp_path / "fanwall", SHALLOW, window=1)
    compare.assert_same(frames, expected, found)
    assert summary.spread >= 20
    # Suricata knows the protocol of every UDP flow here, so none of those has a tail.
    segments = [frame for frame in frames if parse_leniently(frame).is_tcp]
    compare.assert_offloaded(summary, compare.tail_packets(segments, SHALLOW_DEPTH))


@pytest.mark.long
@pytest.mark.parametrize("capture", CAPTURES, ids=lambda path: path.stem)
def test_the_command_on_each_capture_under_its_own_rules_alone(capture, tmp_path):
    rules, frames = capture.with_suffix(".rules"), read_frames(capture)
    expected = compare.one_suricata(frames, [rules], tmp_path / "one")
    command = [*FANWALL, "replay", compare.WIRE, capture, "--signatures", rules, "--out", tmp_path]
    subprocess.run(command, check=True)

    assert compare.alerts(tmp_path / "eve.json") == expected.alerts
    assert expected.alerts
    assert read_frames(tmp_path / "forwarded.pcap") == expected.forwarded
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["forwarded"] == len(expected.forwarded)
