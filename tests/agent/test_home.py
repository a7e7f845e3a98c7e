"""What a home does with single packets, and with more than it can hold."""

import re

import pytest
from scapy.layers.inet import ICMP, IP, TCP, fragment
from scapy.layers.l2 import Ether

from fanwall.headers import Spread
from tests.agent.talk import CLIENT, FILLER, SERVER, Tcp, Udp


def flipped(frame, at):
    changed = bytearray(frame)
    changed[at] ^= 1
    return bytes(changed)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda frame: flipped(frame, -1), id="payload"),
        pytest.param(lambda frame: flipped(frame, 24), id="ip-checksum"),
        pytest.param(lambda frame: frame[:-1], id="cut-short"),
        pytest.param(lambda frame: flipped(frame, 12), id="not-ip"),
    ],
)
def test_a_damaged_segment_cannot_stand_in_for_the_real_one(bed, damage):
    talk = Tcp(bed).open()
    decoy = damage(talk.segment(CLIENT, b"harmless"))
    talk.dispatch(CLIENT, decoy)
    talk.exchange(CLIENT, b"..WATCH.")
    bed.settle()
    assert (talk.alerts, talk.slot.missing) == ([1], [decoy])


def test_nor_can_one_in_fragments(bed):
    talk = Tcp(bed).open()
    for piece in fragment(Ether(flipped(talk.segment(CLIENT, b"harmless"), -1)), 16):
        talk.dispatch(CLIENT, bytes(piece), slow=1)
    talk.exchange(CLIENT, b"..WATCH.")
    bed.settle()
    assert talk.alerts == [1]


def test_a_mark_from_a_data_port_is_dropped(bed):
    rules = (bed.directory / "config/home-probes.rules").read_text()
    mark = bytes.fromhex(re.search(r'^pass tcp .*content:"\|(.*)\|"', rules, re.MULTILINE)[1])
    talk = Tcp(bed).open()
    forged = talk.stray(CLIENT, b"LONE", options=b"\0" + mark)
    tunnelled = bytes(Ether() / IP(src="10.0.0.2", dst="198.51.100.2") / Ether(forged)[IP])
    tunnel = bed.new_slot()
    bed.dispatch(tunnel, tunnelled)
    bed.settle()
    assert (talk.slot.missing, tunnel.missing) == ([forged], [tunnelled])


def test_fragments_in_a_tail_go_home(bed):
    talk = Tcp(bed).open().reach_tail()
    for piece in fragment(Ether(talk.segment(CLIENT, b"......WATCH.....")), 8):
        talk.dispatch(CLIENT, bytes(piece), slow=1)
    bed.settle()
    assert (talk.alerts, talk.slot.missing) == ([1], [])
    assert talk.slot.released[-1][0]["slow"]


def test_an_icmp_error_does_not_disturb_its_session(bed):
    talk = Tcp(bed).open().reach_tail()
    quoted = talk.segment(CLIENT)[14:42]
    error = Ether() / IP(src="198.51.100.1", dst="10.0.0.2") / ICMP(type=3, code=4) / quoted
    with bed.counting() as gained:
        talk.dispatch(SERVER, bytes(error), slow=1)
        talk.exchange()
    assert talk.slot.missing == []
    assert gained["spread"] + gained["late"] == 1


def test_a_retransmission_that_differs_leaves_with_the_first_bytes(bed):
    talk = Tcp(bed).open()
    first = talk.stray(CLIENT, b"harmless")
    talk.stray(CLIENT, b"..WATCH.")
    bed.settle()
    assert [frame for _, frame in talk.slot.released[-2:]] == [first, first]


def test_reject_resets_both_ends(bed):
    talk = Tcp(bed).open()
    offender = Ether(talk.stray(CLIENT, b"REJECT"))
    bed.settle()
    resets = {
        (shim["reply"], shim["back"], packet.src, packet[TCP].sport, packet[TCP].flags.R)
        for shim, frame in talk.slot.released[4:]
        for packet in [Ether(frame)]
    }
    assert resets == {
        (1, 1, offender.dst, talk.ports[SERVER], True),
        (0, 0, offender.src, talk.ports[CLIENT], True),
    }


def test_reject_answers_udp_through_the_controller(bed):
    talk = Udp(bed)
    talk.send(CLIENT, b"REJECT")
    bed.settle()
    [(shim, frame)] = talk.slot.released
    assert (shim["reply"], shim["back"], shim["slow"], Ether(frame)[ICMP].type) == (1, 1, 1, 3)


@pytest.mark.parametrize("epochs", [1, 0], ids=["new-epoch", "same-epoch"])
def test_a_slot_used_again_starts_afresh(bed, epochs):
    slot = Tcp(bed).open().reach_tail().slot
    slot.epoch += epochs
    if epochs:
        slot.session_flags = 0
    with bed.counting() as gained:
        talk = Tcp(bed, slot=slot).open()
        talk.exchange(CLIENT, b"ONE-")
        talk.exchange(CLIENT, b"TWO")
    assert (talk.alerts, slot.missing, gained["spread"]) == ([6], [], 0)


def test_a_flood_is_shed_and_a_short_session_overtakes_it(bed):
    bed.set_spread(Spread.NEVER)  # so that the flood stays in the queue for Suricata
    flood, short = Udp(bed), Udp(bed)
    with bed.counting() as gained, bed.frozen("suricata"):
        datagram = flood.frame(CLIENT, b"\0\x09\0\0.")
        for _ in range(10):
            for _ in range(1000):
                flood.dispatch(CLIENT, datagram)
            bed.await_receipt()
        short.send(CLIENT, FILLER)
        bed.await_receipt()
        assert bed.heartbeat["held"] < 8200
    assert gained["shed"] == len(flood.slot.missing) > 1800
    assert short.slot.missing == []
    assert bed.release_order[-gained["released"] :].index(short.slot.number) < 200
