"""A 10 MB download under stock settings, with payloads planted in its tail."""

import random
from itertools import pairwise

import pytest

from fanwall.headers import CONSTANTS
from tests.equivalence import compare
from tests.equivalence.compare import SERVERS
from tests.support.traffic import CLIENT, SERVER, Connection

SIZE = 10_000_000
HEAD = 1 << 20
STRIPE_PACKETS = 1 << CONSTANTS["STRIPE_BITS"]
TAIL_SEGMENTS = range(HEAD // 1460 + 10, SIZE // 1460)
RULES = """
alert tcp any any -> any any (msg:"asked"; content:"GET /big.iso"; flowbits:set,big; sid:1;)
alert tcp any any -> any any (msg:"planted"; flow:to_client; content:"PLANTED-PAYLOAD"; sid:2;)
drop tcp any any -> any any (msg:"harmful"; flowbits:isset,big; content:"HARMFUL-PAYLOAD"; sid:3;)
alert tcp any any -> any any (msg:"across segments"; content:"SPLIT-IN-THE-HEAD"; sid:4;)
"""


def make_download(directory, rng, segments, plants):
    """The download's frames, its rules, and one Suricata's outcome."""
    body = bytearray(b"HTTP/1.1 200 OK\r\nContent-Length: 9999955\r\n\r\n".ljust(SIZE))
    body[45:] = rng.randbytes(SIZE - 45)
    places = [1460 * segment + rng.randrange(1400) for segment in segments]
    for place, plant in [*zip(places, plants, strict=True), (1460 * 9 - 5, b"SPLIT-IN-THE-HEAD")]:
        body[place : place + len(plant)] = plant
    tcp = Connection(("10.0.0.2", 40000), ("198.51.100.7", 80)).open()
    tcp.send(CLIENT, b"GET /big.iso HTTP/1.1\r\nHost: example.org\r\n\r\n")
    frames = tcp.send(SERVER, bytes(body)).close().frames

    rules = directory / "download.rules"
    rules.write_text(RULES)
    return frames, [rules], compare.one_suricata(frames, [rules], directory / "one")


@pytest.fixture(scope="module")
def download(tmp_path_factory):
    rng = random.Random(10)
    plants = [b"PLANTED-PAYLOAD"] * 20 + [b"HARMFUL-PAYLOAD"] * 5
    segments = rng.sample(TAIL_SEGMENTS, len(plants))
    return make_download(tmp_path_factory.mktemp("download"), rng, segments, plants)


def tail_packets(frames):
    return len(frames) * (SIZE - HEAD) // SIZE


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_spread_download_raises_the_same_alerts_and_loses_the_same_packets(
    download, tmp_path, workers
):
    frames, rules, expected = download
    found, summary = compare.fanwall(frames, rules, tmp_path / "fanwall", workers=workers)

    compare.assert_same(frames, expected, found)
    assert found.forwarded == expected.forwarded
    assert {alert[0]: n for alert, n in found.alerts.items() if alert[0] in (2, 3)} == {2: 20, 3: 5}
    assert summary.drops == {"inspection": 5}
    assert summary.spread > 0.9 * (SIZE - HEAD) / 1460
    assert all(summary.helped.values())
    compare.assert_offloaded(summary, tail_packets(frames))


def test_a_download_with_a_suspect_in_every_stripe_is_exact(tmp_path):
    # ACKs take tags too, so a stripe has fewer segments than tags.
    segments = TAIL_SEGMENTS[:: STRIPE_PACKETS // 3]
    plants = [(b"PLANTED-PAYLOAD", b"HARMFUL-PAYLOAD")[n % 7 == 6] for n in range(len(segments))]
    frames, rules, expected = make_download(tmp_path, random.Random(11), segments, plants)
    suspects = [number for number, frame in enumerate(frames) if b"-PAYLOAD" in frame]
    assert max(after - before for before, after in pairwise(suspects)) <= STRIPE_PACKETS

    found, summary = compare.fanwall(frames, rules, tmp_path / "fanwall")

    compare.assert_same(frames, expected, found)
    assert found.forwarded == expected.forwarded
    assert sum(n for alert, n in found.alerts.items() if alert[0] in (2, 3)) == len(plants)
    compare.assert_offloaded(summary, tail_packets(frames))


@pytest.mark.long
def test_a_monitored_download_raises_the_same_alerts_and_loses_nothing(download, tmp_path):
    frames, rules, expected = download
    policy = tmp_path / "monitor.yaml"
    policy.write_text(compare.WIRE.read_text().replace("action: inspect", "action: monitor"))
    found, summary = compare.fanwall(frames, rules, tmp_path / "fanwall", policy=policy)

    assert found.forwarded == frames
    assert found.alerts == {
        (sid, "allowed", *flow): n for (sid, _, *flow), n in expected.alerts.items()
    }
    compare.assert_offloaded(summary, tail_packets(frames))


def test_the_comparison_catches_per_packet_round_robin(download, tmp_path):
    """Each packet goes to the next of four Suricatas, which are told to pick sessions up."""
    frames, rules, expected = download
    lenient = ("stream.midstream=true", "stream.midstream-policy=ignore", "stream.drop-invalid=no")
    dealt = compare.Outcome(compare.Counter(), [])
    for turn in range(SERVERS):
        share = compare.one_suricata(frames[turn::SERVERS], rules, tmp_path / str(turn), lenient)
        dealt.alerts += share.alerts
        dealt.forwarded += share.forwarded

    report = "\n".join(compare.differences(frames, expected, dealt))
    assert "lost 1 x (4, " in report
    assert "let through frame" in report
