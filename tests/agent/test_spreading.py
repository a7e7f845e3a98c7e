"""What skips the home Suricata, and what must not."""

import random

import pytest
from scapy.layers.dns import DNS, DNSQR

from fanwall.headers import Spread
from tests.agent.bed import DEPTH, MTU
from tests.agent.talk import ACK, CLIENT, FILLER, FIN, RST, SERVER, SYN, URG, Tcp, Udp

KINDS = {
    "ipv4": {},
    "ipv6": {"version": 6},
    "vlan": {"vlan": 7},
    "qinq": {"outer_tags": [(0x88A8, 100)], "vlan": 7},
}


def bulk(talk, side=CLIENT, packets=100):
    for _ in range(packets):
        talk.exchange(side)


def test_a_head_stays_home_and_is_reassembled(bed):
    with bed.counting() as gained:
        talk = Tcp(bed).open()
        for payload in (FILLER, *[b"..."] * 40, b"ONE-", b"TWO"):
            talk.exchange(CLIENT, payload)
            bed.catch_up(talk.slot)
    assert talk.alerts == [6]
    assert gained["inspected"] == len(talk.slot.sent)
    assert not talk.slot.spreads


def test_a_segment_that_suricata_drops_unread_does_not_end_the_head_of_ssh(bed):
    """The key exchange never ends, and each encryption test gets a stale test packet."""
    bed.set_spread(Spread.AUTO)
    talk = Tcp(bed).open()
    for side in (CLIENT, SERVER):
        talk.exchange(side, b"SSH-2.0-Sample\r\n")
    talk.exchange(CLIENT, (30000).to_bytes(4) + b"\x04\x02")
    for sent in range(2, 1100):
        if sent % 512 == 0:
            talk.stray(CLIENT, b"..", clock=-10_000)
        else:
            talk.exchange(CLIENT, b"..")
            bed.catch_up(talk.slot)
    bed.set_spread(Spread.ALWAYS)
    for payload in (*[b".."] * 300, b"ONE-", b"TWO"):
        talk.exchange(CLIENT, payload)
        bed.catch_up(talk.slot)
    assert len(talk.slot.missing) == 2
    assert not talk.slot.spreads
    assert 6 in talk.alerts


@pytest.mark.parametrize("side", [CLIENT, SERVER])
@pytest.mark.parametrize("kind", KINDS)
def test_a_tail_skips_home_but_for_its_suspects(bed, kind, side):
    talk = Tcp(bed, **KINDS[kind]).open().reach_tail(side)
    with bed.counting() as gained:
        bulk(talk, side)
        talk.exchange(side, b"..WATCH..")
        bulk(talk, side)
    assert talk.alerts == [1]
    assert talk.slot.missing == []
    assert gained["suspect"] == 1
    assert gained["spread"] + gained["late"] == 200
    assert gained["spread"] > 100


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_udp_flow_spreads(bed, kind):
    talk = Udp(bed, **KINDS[kind]).reach_tail()
    with bed.counting() as gained:
        bulk(talk)
        talk.send(CLIENT, b"WATCH")
        talk.send(CLIENT, b"LONE")
        bulk(talk)
    assert talk.alerts == [11, 12]
    assert [frame[-4:] for frame in talk.slot.missing] == [b"LONE"]
    assert gained["spread"] > 100


def test_a_udp_flow_that_suricata_parses_stays_home(bed):
    talk = Udp(bed, port=53)
    for name in [*["other.example"] * 30, "watched.example"]:
        talk.send(CLIENT, bytes(DNS(qd=DNSQR(qname=name))))
        bed.catch_up(talk.slot)
    assert talk.alerts == [14]
    assert not talk.slot.spreads


@pytest.mark.parametrize("outer", [[], [(0x88A8, 100)], [(0x9100, 100)], [(0x8100, 0)]], ids=str)
def test_jumbo_frames_spread(bed, outer):
    talk = Tcp(bed, vlan=7, outer_tags=outer).open().reach_tail()
    with bed.counting() as gained:
        for payload in (b".", b"WATCH", b"."):
            talk.exchange(CLIENT, payload.rjust(MTU - 52, b"."))
    assert (talk.alerts, talk.slot.missing) == ([1], [])
    assert gained["spread"] + gained["late"] == 2


def test_home_keeps_a_window_that_is_not_scaled(bed):
    talk = Tcp(bed, scales=None, timestamps=False).open().reach_tail()
    for _ in range(8):
        bulk(talk, packets=100)
        bed.catch_up(talk.slot)
    talk.exchange(CLIENT, b"WATCH")
    for side, flags in ((CLIENT, FIN | ACK), (SERVER, FIN | ACK), (CLIENT, ACK)):
        talk.send(side, flags=flags)
    bed.settle()
    assert (talk.alerts, talk.slot.missing) == ([1], [])


def test_home_keeps_its_window_past_4_gib(bed):
    talk = Tcp(bed, scales=(12, 12)).open().reach_tail()
    with bed.counting() as gained:
        for _ in range(100):
            talk.next[CLIENT] += 100_000_000  # as if lost before the switch, then acknowledged
            talk.exchange()
        talk.exchange(CLIENT, b"WATCH")
    assert (talk.alerts, talk.slot.missing) == ([1], [])
    assert gained["spread"] > 50


def test_a_packet_dropped_alone_neither_blocks_nor_stops_spreading(bed):
    talk = Tcp(bed).open().reach_tail()
    dropped = talk.stray(CLIENT, b"LONE")
    bed.settle()
    bed.until(lambda: talk.slot.spreads and not talk.slot.blocked)
    with bed.counting() as gained:
        bulk(talk)
    assert talk.slot.missing == [dropped]
    assert gained["spread"] > 50


def test_dropping_the_session_voids_the_clean_verdicts_behind_it(bed):
    talk = Tcp(bed).open().reach_tail(SERVER)
    passed = len(talk.slot.sent)
    with bed.frozen("suricata"):
        talk.send(CLIENT, b"FATAL")
        bulk(talk, SERVER)
    bed.settle()
    assert talk.slot.missing == [frame for _, frame in talk.slot.sent[passed:]]
    assert talk.slot.blocked


def test_a_session_that_a_rule_passes_is_not_taken_for_a_tail(bed):
    talk = Tcp(bed).open()
    talk.exchange(CLIENT, b"TRUSTED")
    talk.reach_tail()
    assert not talk.slot.spreads


def test_a_session_that_a_rule_matches_without_content_stays_home_unprobed(bed):
    talk = Tcp(bed, port=81).open().reach_tail()
    assert not talk.slot.spreads
    assert talk.alerts == [21] * sum(frame.endswith(FILLER) for _, frame in talk.slot.sent)


def test_a_pin_that_is_set_off_in_a_tail_sees_every_later_packet(bed):
    talk = Tcp(bed, port=82).open().reach_tail()
    assert talk.slot.spreads
    with bed.frozen("suricata"):
        talk.exchange(CLIENT, b"ARM")
        bulk(talk, packets=20)
        talk.exchange(CLIENT, b"WATCH")
        bulk(talk, packets=20)
    bed.settle()
    assert sorted(talk.alerts) == [1, *[23] * 42]
    assert talk.slot.missing == []


def test_spread_never_keeps_tails_home(bed):
    bed.set_spread(Spread.NEVER)
    assert not Tcp(bed).open().reach_tail().slot.spreads


def mischief(talk, chance):
    """Sends a tail in both directions, with odd segments that may raise stream events."""
    talk.open()
    for side in (CLIENT, SERVER) * (DEPTH // len(FILLER) + 20):
        talk.exchange(side)
        talk.bed.catch_up(talk.slot)
    first = len(talk.slot.sent)
    for _ in range(150):
        side = chance.choice([CLIENT, CLIENT, CLIENT, SERVER])
        talk.window = chance.choice([60000, 60000, 20000, 65535])
        talk.exchange(side, chance.choice([FILLER] * 20 + [b"WATCH"]))
        if chance.random() < 0.1:
            distance = chance.choice([1, 2, 500, 1000, 3000, 70000, 10**7, 2**30])
            oddity = chance.choice(
                [
                    *({"seq": -distance}, {"ack": -distance}, {"clock": -distance}),
                    *({"ack": distance}, {"window": 0}, {"seq": 1, "ack": 1, "window": 9}),
                    *({"flags": flags, "seq": 2**30 + 2**29} for flags in (RST, FIN | ACK, SYN)),
                    chance.choice([{"seq": distance}, {"flags": URG | ACK}, {"flags": 0}]),
                ]
            )
            talk.stray(side, FILLER[: chance.choice([0, 1, 1000])], **oddity)
    return first


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 600), marks=pytest.mark.long)])
def test_odd_segments_fare_the_same_spread_as_at_home(bed, seeds):
    skipped = 0
    for seed in seeds:
        outcomes = []
        for spread in (Spread.NEVER, Spread.ALWAYS):
            bed.set_spread(spread)
            chance = random.Random(seed)
            scales = chance.choice([None, (0, 2), (7, 9), (14, 14)])
            talk = Tcp(bed, scales=scales, timestamps=chance.random() < 0.8)
            with bed.counting() as gained:
                first = mischief(talk, chance)
            missing = talk.slot.missing
            tail = [frame for _, frame in talk.slot.sent[first:]]
            outcomes.append((talk.alerts, [i for i, frame in enumerate(tail) if frame in missing]))
            skipped += gained["spread"]
        assert outcomes[0] == outcomes[1], f"seed {seed}"
    assert skipped > 50 * len(seeds)
