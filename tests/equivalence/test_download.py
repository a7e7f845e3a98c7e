"""A 10 MB download under stock settings, with payloads planted in its tail."""

import random

import pytest

from tests.equivalence import compare
from tests.support.traffic import CLIENT, SERVER, Connection

SIZE = 10_000_000
HEAD = 1 << 20
SERVERS = 4
RULES = """
alert tcp any any -> any any (msg:"asked"; content:"GET /big.iso"; flowbits:set,big; sid:1;)
alert tcp any any -> any any (msg:"planted"; flow:to_client; content:"PLANTED-PAYLOAD"; sid:2;)
drop tcp any any -> any any (msg:"harmful"; flowbits:isset,big; content:"HARMFUL-PAYLOAD"; sid:3;)
alert tcp any any -> any any (msg:"across segments"; content:"SPLIT-IN-THE-HEAD"; sid:4;)
"""


@pytest.fixture(scope="module")
def download(tmp_path_factory):
    """The download's frames, its rules, and one Suricata's outcome."""
    rng = random.Random(10)
    body = bytearray(b"HTTP/1.1 200 OK\r\nContent-Length: 9999955\r\n\r\n".ljust(SIZE))
    body[45:] = rng.randbytes(SIZE - 45)
    segments = rng.sample(range(HEAD // 1460 + 10, SIZE // 1460), 25)
    plants = [b"PLANTED-PAYLOAD"] * 20 + [b"HARMFUL-PAYLOAD"] * 5
    places = [1460 * segment + rng.randrange(1400) for segment in segments]
    for place, plant in [*zip(places, plants, strict=True), (1460 * 9 - 5, b"SPLIT-IN-THE-HEAD")]:
        body[place : place + len(plant)] = plant
    tcp = Connection(("10.0.0.2", 40000), ("198.51.100.7", 80)).open()
    tcp.send(CLIENT, b"GET /big.iso HTTP/1.1\r\nHost: example.org\r\n\r\n")
    frames = tcp.send(SERVER, bytes(body)).close().frames

    directory = tmp_path_factory.mktemp("download")
    rules = directory / "download.rules"
    rules.write_text(RULES)
    return frames, [rules], compare.one_suricata(frames, [rules], directory / "one")


def test_a_spread_download_raises_the_same_alerts_and_loses_the_same_packets(download, tmp_path):
    frames, rules, expected = download
    found, summary = compare.fanwall(frames, rules, tmp_path / "fanwall", servers=SERVERS)

    compare.assert_same(frames, expected, found)
    assert found.forwarded == expected.forwarded
    assert {alert[0]: n for alert, n in found.alerts.items() if alert[0] in (2, 3)} == {2: 20, 3: 5}
    assert summary.drops == {"inspection": 5}
    assert summary.spread > 0.9 * (SIZE - HEAD) / 1460
    assert all(summary.helped.values())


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
