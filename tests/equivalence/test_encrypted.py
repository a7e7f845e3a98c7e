"""Long TLS and SSH sessions, whose payloads stock Suricata stops reading after the handshake."""

import random
from functools import partial
from types import SimpleNamespace

import pytest

from fanwall_inspect.suricata.program import series
from tests.equivalence import compare, protocols
from tests.support.traffic import Connection

SEGMENT = 500
DEPTH = 200 * 1024
BULK_PACKETS = 3000
RULES = """
drop tcp-pkt any any -> any any (msg:"harmful"; content:"HARMFUL-PAYLOAD"; sid:1;)
alert tls any any -> any any (msg:"name"; tls.sni; content:"example.org"; sid:2;)
alert ssh any any -> any any (msg:"software"; ssh.software; content:"Sample"; sid:3;)
alert tcp any any -> any any (msg:"closing"; flags:F+; sid:4;)
"""
DROP_CLOSING = "drop tcp any any -> any any (flags:F+; sid:5;)"


@pytest.fixture(params=["alone", pytest.param("spread", marks=pytest.mark.long)])
def replay(request, tmp_path):
    return partial(run_both, directory=tmp_path, spread=request.param == "spread")


def run_both(dialogue, *settings, directory, spread, extra_rules="", packets=BULK_PACKETS):
    """Returns how many packets were dropped, and the share that Suricata or a prefilter judged."""
    rng = random.Random(1)

    def bulk(share=1):
        pieces = [rng.randbytes(SEGMENT) for _ in range(int(share**3 * packets))]
        pieces[-20] = b"HARMFUL-PAYLOAD" * 2
        return b"".join(pieces)

    tcp = Connection(("10.0.0.2", 40000), ("198.51.100.7", 443), mss=SEGMENT).open()
    for side, data in dialogue(SimpleNamespace(rng=rng, bulk=bulk)):
        tcp.send(side, data)
    frames = tcp.close().frames
    (rules := directory / "encrypted.rules").write_text(RULES + extra_rules)
    settings = (f"stream.reassembly.depth={DEPTH}", *settings)

    expected = compare.one_suricata(frames, [rules], directory / "one", settings)
    options = {} if spread else {"servers": 1, "spread": "auto"}
    found, summary = compare.fanwall(frames, [rules], directory / "fanwall", settings, **options)

    compare.assert_same(frames, expected, found)
    assert 4 in found.sids
    if spread:
        compare.assert_offloaded(summary, len(frames) - 2 * DEPTH // SEGMENT)
    judged = summary.inspected + summary.cleared
    return len(frames) - len(found.forwarded), judged / packets


@pytest.mark.parametrize("dialogue", [protocols.tls, protocols.ssh])
def test_an_encrypted_tail_needs_no_verdict(dialogue, tmp_path):
    # A home tests for encryption every 512 packets of a head, and SSH's tail is found only then.
    # The exact number depends on how many packets pass while a probe waits for its answer.
    dropped, judged = run_both(dialogue, directory=tmp_path, spread=False, packets=3 * BULK_PACKETS)
    assert dropped == 0
    assert judged < 0.5


@pytest.mark.long
@pytest.mark.parametrize("dialogue", [protocols.tls, protocols.ssh])
def test_a_payload_in_a_spread_encrypted_tail_passes_as_in_one_suricata(dialogue, tmp_path):
    dropped, _ = run_both(dialogue, directory=tmp_path, spread=True)
    assert dropped == 0


@pytest.mark.parametrize(
    ("dialogue", "settings"),
    [
        (protocols.stalled_tls, []),
        (protocols.tls, ["app-layer.protocols.tls.encryption-handling=full"]),
    ],
)
def test_tls_that_suricata_still_reads_is_still_inspected(dialogue, settings, replay):
    dropped, judged = replay(dialogue, *settings)
    assert dropped > 0
    assert judged > 1


def test_nothing_is_spared_where_suricata_may_pass_single_packets_unread(replay):
    _, judged = replay(protocols.tls, "app-layer.error-policy=pass-packet")
    assert judged > 1


needs_8 = pytest.mark.skipif(series() < 8, reason="Suricata 7 behaves otherwise")


@needs_8
@pytest.mark.parametrize("dialogue", [protocols.tls, protocols.ssh])
def test_a_session_that_suricata_is_told_to_bypass_still_meets_the_rules(dialogue, replay):
    bypass = f"app-layer.protocols.{dialogue.__name__}.encryption-handling=bypass"
    dropped, _ = replay(dialogue, bypass, extra_rules=DROP_CLOSING)
    assert dropped > 0


@needs_8
def test_tls_is_still_read_where_a_rule_runs_before_flow_tracking(replay):
    rules = """
    alert ip:pre_flow any any -> any 9 (ttl:1; sid:5;)
    drop tcp-pkt any any -> any any (pcre:"/HARMFUL/"; sid:6;)
    """
    dropped, judged = replay(protocols.tls, extra_rules=rules)
    assert dropped > 0
    assert judged > 1
