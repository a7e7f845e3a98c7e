"""The controller's parsers, against seeded mutations and against Scapy."""

import random
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.layers.inet import UDP, fragment
from scapy.layers.l2 import Ether

from fanwall.packets.discovery import parse_discovery
from fanwall.packets.fragments import MAX_BYTES, Reassembly
from fanwall.packets.making import Error, error_about, reset
from fanwall.packets.parsing import Drop, parse_frame
from fanwall.packets.rewriting import translated, translated_error
from tests.controller.harness import HOST_MAC, C, S, ip, tcp
from tests.controller.mutation import mutate, seeds

LINK = Ether(src=HOST_MAC, dst=HOST_MAC)
addresses, ports = st.integers(0, 2**32 - 1), st.integers(0, 65535)


def put_through_everything(frame, reassembly):
    datagram = reassembly.add(0, parse_frame(frame), 0)
    if datagram:
        packet, flow = datagram.packet, datagram.packet.flow
        parse_frame(packet.link + error_about(packet, Error.TOO_BIG, 1))
        if packet.tcp_flags:
            parse_frame(packet.link + reset(packet))
        if packet.is_icmp_error and flow.version == 4:
            translated_error(packet, 1, flow._replace(protocol=6))
        elif flow.version == 4:
            parse_frame(translated(packet, flow._replace(source=1)).frame)
        for piece in datagram.frames(1280):
            parse_frame(piece)
    return datagram


@pytest.mark.parametrize("count", [30_000, pytest.param(1_000_000, marks=pytest.mark.long)])
def test_a_mutated_frame_is_handled_or_refused_by_name(count):
    generator, reassembly, outcomes = random.Random(7), Reassembly(Counter()), Counter()
    frames = [bytes(LINK / packet) for packet in seeds()]
    frames += [frame[:12] + bytes.fromhex("88a8 0064 8100 0005") + frame[12:] for frame in frames]
    for _ in range(count):
        frame = mutate(generator.choice(frames), generator)
        with suppress(Drop):
            parse_discovery(frame)
        try:
            outcomes[bool(put_through_everything(frame, reassembly))] += 1
        except Drop as drop:
            outcomes[str(drop)] += 1
    assert outcomes[True] > count / 4
    assert {"malformed", "bad_length", "bad_flags", "fragment_overlap"} <= outcomes.keys()


@given(addresses, addresses, ports, ports, st.binary(max_size=9), st.sampled_from([UDP, tcp]))
def test_translation_gives_the_checksums_that_scapy_does(source, target, sport, dport, data, kind):
    before = LINK / ip(C, S) / (UDP() if kind is UDP else tcp("A")) / data
    packet = parse_frame(bytes(before))
    flow = packet.flow._replace(
        source=source, destination=target, source_port=sport, destination_port=dport
    )
    after = before.copy()
    after.payload.src, after.payload.dst = (".".join(map(str, n.to_bytes(4))) for n in flow[2:4])
    after.sport, after.dport = sport, dport
    assert translated(packet, flow).frame == bytes(after)


@given(st.integers(9, 9000), st.integers(12, 200), st.randoms())
def test_fragments_in_any_order_give_back_the_same_fragments(size, units, generator):
    whole = LINK / ip(C, S) / UDP() / generator.randbytes(size)
    pieces = [bytes(piece) for piece in fragment(whole, units * 8)]
    reassembly = Reassembly(Counter())
    *early, last = (
        reassembly.add(0, parse_frame(piece), 0) for piece in generator.sample(pieces, len(pieces))
    )
    assert not any(early)
    assert (last.packet.frame, last.frames()) == (bytes(whole), pieces)


def test_unfinished_datagrams_give_way_to_new_ones():
    events = Counter()
    reassembly = Reassembly(events)
    first, second = map(bytes, fragment(LINK / ip(C, S) / UDP() / bytes(2000), 1480))
    places = range(2 * MAX_BYTES // 1500)
    for place in places:
        reassembly.add(place, parse_frame(first), 0)
    assert events["fragments_unfinished"] > len(places) / 2
    assert reassembly.add(places[-1], parse_frame(second), 0)
    assert reassembly.add(places[-2], parse_frame(second), 60) is None
