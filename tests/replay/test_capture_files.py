"""However a capture was saved, the same frames come out of it."""

import gzip
import os
import random
import struct
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_NOP, defragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt, IPv6ExtHdrFragment, defragment6
from scapy.layers.l2 import Dot1Q, Ether
from scapy.utils import wrpcap, wrpcapng

from fanwall.errors import FanwallError
from fanwall.packets.parsing import parse_leniently as parse
from fanwall.packets.rewriting import pseudo_header_sum, translated, with_translated_quote
from fanwall_replay import parsing
from fanwall_replay.capture import Capture
from fanwall_replay.ends import ends_of, flow_with, quoted, swapped
from fanwall_replay.offload import Checksums, Cutter
from fanwall_replay.pcap import open_capture

LINK = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
V4, V6 = IP(src="10.0.0.2", dst="192.0.2.9"), IPv6(src="2001:db8::2", dst="2001:db8:9::9")
PACKETS = [
    LINK / V4 / TCP(flags="S", options=[("MSS", 1000)]),
    LINK / V4 / TCP(flags="PA") / b"odd length",
    LINK / V6 / TCP(flags="PA") / b"over IPv6",
    LINK / V4 / UDP() / b"datagram",
    LINK / V6 / UDP() / b"datagram",
]
FRAMES = [bytes(packet) for packet in PACKETS]
THOROUGH = settings(max_examples=300)


def pcap(records, link_type=1, order="<", magic=0xA1B2C3D4, snap=262144):
    header = struct.pack(f"{order}IHHiIII", magic, 2, 4, 0, 0, snap, link_type)
    return header + b"".join(
        struct.pack(f"{order}IIII", 7, 0, len(data[:snap]), len(data)) + data[:snap]
        for data in records
    )


def load(tmp_path, content):
    path = tmp_path / "in.pcap"
    path.write_bytes(content)
    with open_capture(path) as file:
        return [captured.frame for captured in Capture(file)]


def pcapng(tmp_path):
    wrpcapng(str(tmp_path / "made"), PACKETS)
    return (tmp_path / "made").read_bytes()


FORMATS = {
    "pcap": lambda _: pcap(FRAMES),
    "big-endian": lambda _: pcap(FRAMES, order=">"),
    "nanoseconds": lambda _: pcap(FRAMES, magic=0xA1B23C4D),
    "pcapng": pcapng,
    "gzipped pcap": lambda _: gzip.compress(pcap(FRAMES)),
    "gzipped pcapng": lambda tmp_path: gzip.compress(pcapng(tmp_path)),
    "cooked": lambda _: pcap([bytes(14) + frame[12:] for frame in FRAMES], 113),
    "cooked v2": lambda _: pcap([frame[12:14] + bytes(18) + frame[14:] for frame in FRAMES], 276),
    "raw IP": lambda _: pcap([frame[14:] for frame in FRAMES], 101),
    "BSD loopback": lambda _: pcap([b"\2\0\0\0" + frame[14:] for frame in FRAMES], 0),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_packets(tmp_path, name):
    frames = load(tmp_path, FORMATS[name](tmp_path))
    assert [frame[12:] for frame in frames] == [frame[12:] for frame in FRAMES]


def test_a_pipe_can_be_read_twice(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[pcap(FRAMES)]).start()
    with open_capture(tmp_path / "pipe") as file:
        assert [captured.frame for captured in Capture(file)] == FRAMES


def test_timestamps_are_kept(tmp_path):
    packet = PACKETS[0].copy()
    packet.time = 1_700_000_000.25
    wrpcap(str(tmp_path / "in.pcap"), [packet], nano=True)
    with open_capture(tmp_path / "in.pcap") as file:
        assert [captured.time for captured in Capture(file)] == [1_700_000_000_250_000]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pcap(FRAMES)[:-3], "truncated: the file ends before packet 5 does.*the 4 whole ones"),
        (pcap(FRAMES)[:30], "truncated: the file ends before packet 1 does"),
        (b"", "truncated"),
        (gzip.compress(pcap(FRAMES))[:-12], "truncated: its gzip stream ends early"),
        (gzip.compress(pcap(FRAMES))[:-8] + bytes(8), "gzip stream is damaged"),
        (pcap(FRAMES, snap=60), "snapshot length cut 4 bytes off packet 2.*-s 0"),
        (pcap(FRAMES, 105), "link type is 802.11"),
        (b"interfaces:\n  lan: {port: 1, zone: inside}\n", "cannot read it as pcap or pcapng"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, content, message):
    with pytest.raises(FanwallError, match=rf"in\.pcap: .*{message}"):
        load(tmp_path, content)


def test_a_truncated_pcapng_is_called_truncated(tmp_path):
    with pytest.raises(FanwallError, match="truncated: the file ends before packet 5"):
        load(tmp_path, pcapng(tmp_path)[:-9])


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), (".", "Is a directory")])
def test_a_path_that_is_no_file_is_refused(tmp_path, name, cause):
    with pytest.raises(FanwallError, match=cause), open_capture(tmp_path / name):
        pass


def with_checksum(frame, value):
    packet = parse(frame)
    at = len(packet.link) + packet.transport + (16 if packet.is_tcp else 6)
    return frame[:at] + value.to_bytes(2) + frame[at + 2 :]


def as_linux_leaves_it(frame):
    packet = parse(frame)
    return with_checksum(frame, pseudo_header_sum(packet.flow, len(packet.ip) - packet.transport))


def test_checksums_left_to_the_card_are_completed(tmp_path):
    saved = [FRAMES[0], *map(as_linux_leaves_it, FRAMES[1:])]
    assert load(tmp_path, pcap(saved)) == FRAMES


def test_a_sender_with_no_right_checksum_has_them_all_completed(tmp_path):
    assert load(tmp_path, pcap([with_checksum(frame, 0x1234) for frame in FRAMES])) == FRAMES


def test_ip_checksum_and_length_left_to_the_card_are_completed(tmp_path):
    frame = FRAMES[1]
    saved = frame[:16] + bytes(2) + frame[18:24] + bytes(2) + frame[26:]
    assert load(tmp_path, pcap([saved])) == [frame]


def test_a_checksum_that_was_wrong_on_the_wire_stays_wrong(tmp_path):
    saved = [with_checksum(FRAMES[1], 0x1234), FRAMES[0]]
    assert load(tmp_path, pcap(saved)) == saved


def test_a_datagram_without_a_checksum_gets_none(tmp_path):
    saved = [with_checksum(FRAMES[3], 0)]
    assert load(tmp_path, pcap(saved)) == saved


@pytest.mark.parametrize("network", [V4, V6], ids=["IPv4", "IPv6"])
def test_an_oversize_segment_is_cut_as_its_sender_would_have(network):
    data = random.Random(1).randbytes(2500)
    stamp = [("NOP", None), ("NOP", None), ("Timestamp", (1, 2))]

    def segment(start, end, flags):
        ip = network.copy()
        if ip.version == 4:
            ip.id = 1 + start // 988
        tcp = TCP(sport=1, dport=2, seq=(2**32 - 1000 + start) % 2**32, flags=flags, options=stamp)
        return bytes(LINK / Dot1Q(vlan=5) / ip / tcp / data[start:end])

    back = type(network)(src=network.dst, dst=network.src)
    cutter = Cutter()
    answer = LINK / back / TCP(sport=2, dport=1, flags="SA", options=[("NOP", None), ("MSS", 1000)])
    cutter.note_handshake(parse(bytes(answer)))
    assert cutter.cut(parse(segment(0, 2500, "CPFA")), 1500) == [
        segment(0, 988, "CA"),
        segment(988, 1976, "A"),
        segment(1976, 2500, "PFA"),
    ]


def test_a_segment_longer_than_ip_can_state_is_cut(tmp_path):
    data = bytes(100_000)
    (frame,) = load(tmp_path, pcap([bytes(LINK / IP(len=0) / TCP(flags="A", chksum=0)) + data]))
    pieces = Cutter().cut(parse(frame), 1500)
    assert b"".join(Ether(piece).load for piece in pieces) == data
    assert max(map(len, pieces)) == 1514


@pytest.mark.parametrize("network", [V4, V6], ids=["IPv4", "IPv6"])
def test_an_oversize_datagram_is_fragmented(network):
    whole = LINK / network / UDP(sport=1, dport=2) / random.Random(1).randbytes(4000)
    pieces = [Ether(piece) for piece in Cutter().cut(parse(bytes(whole)), 1500)]
    assert len(pieces) == 3
    assert max(map(len, pieces)) <= 1514
    joined = defragment(pieces)[0] if network is V4 else defragment6(pieces)
    assert bytes(joined[UDP]) == bytes(Ether(bytes(whole))[UDP])


def readdress(packet, ends, quoted_ends):
    if quote := quoted(packet):
        packet = with_translated_quote(packet, quote, flow_with(quote, quoted_ends))
    return translated(packet, flow_with(packet, ends)).frame


def test_readdressing_keeps_every_checksum_right():
    def error(inside, port):
        quote = IP(src=inside, dst="192.0.2.9") / UDP(sport=port, dport=53) / b"query"
        return bytes(LINK / IP(src="192.0.2.1", dst=inside) / ICMP(type=3) / bytes(quote))

    before, after = parse(error("10.0.0.2", 5)), parse(error("198.51.100.1", 61000))
    assert readdress(before, ends_of(after), ends_of(quoted(after))) == after.frame


SAMPLES = [
    *FRAMES,
    bytes(LINK / Dot1Q() / IP(options=[IPOption_NOP()] * 4) / TCP() / bytes(1600)),
    bytes(LINK / V6 / IPv6ExtHdrDestOpt() / IPv6ExtHdrFragment(m=1) / UDP() / bytes(1600)),
    bytes(LINK / V6 / UDP() / bytes(1600)),
    bytes(LINK / IP(flags="MF", frag=8000) / bytes(1600)),
    bytes(LINK / V4 / ICMP(type=11) / FRAMES[1][14:42]),
    bytes(LINK / V4 / ICMP()),
]


def damage(data, edits, keep):
    data = bytearray(data)
    for place, value in edits:
        data[place % len(data)] = value
    return bytes(data[:keep])


def edits(reach):
    values = st.sampled_from([0, 1, 6, 17, 44, 0x45, 0x4F, 0xFF]) | st.integers(0, 255)
    return st.lists(st.tuples(st.integers(0, reach), values), max_size=5)


def use_as_replay_does(frame):
    assert parsing.parse(frame) == parse(frame)
    if not (packet := parse(frame)):
        return
    packet = Checksums().complete(packet)
    quote = quoted(packet)
    assert len(readdress(packet, swapped(ends_of(packet)), quote and ends_of(quote))) == len(frame)
    cutter = Cutter()
    cutter.note_handshake(packet)
    if len(packet.ip) > 576:
        assert all(map(parse, cutter.cut(packet, 576)))


@THOROUGH
@given(st.sampled_from(SAMPLES), edits(90), st.none() | st.integers(14, 100))
def test_fuzzed_frames_raise_nothing(frame, changes, keep):
    use_as_replay_does(damage(frame, changes, keep))


def test_the_parsing_shortcut_agrees_whatever_one_byte_is():
    frame = FRAMES[0] + b"padding"
    for place in range(len(frame)):
        assert parsing.parse(frame[:place]) == parse(frame[:place])
        for value in range(256):
            changed = damage(frame, [(place, value)], None)
            assert parsing.parse(changed) == parse(changed)


@pytest.mark.long
def test_a_million_fuzzed_frames_raise_nothing():
    rng = random.Random(1)
    for _ in range(1_000_000):
        values = [0, 1, 6, 17, 44, 0xFF, rng.randrange(256), rng.randrange(256)]
        changes = [(rng.randrange(12, 90), rng.choice(values)) for _ in range(rng.randrange(6))]
        keep = rng.choice([None, None, rng.randrange(14, 100)])
        use_as_replay_does(damage(rng.choice(SAMPLES), changes, keep))


def test_fuzzed_files_are_read_or_refused(tmp_path):
    originals = [make(tmp_path) for make in FORMATS.values()]

    @THOROUGH
    @given(st.sampled_from(originals), edits(700), st.none() | st.integers(0, 700))
    def check(content, changes, keep):
        try:
            frames = load(tmp_path, damage(content, changes, keep))
        except FanwallError as error:
            assert "in.pcap: " in str(error)
        else:
            assert all(len(frame) >= 14 for frame in frames)

    check()
