"""Every drop has its cause, and what Suricata cannot parse or has forgotten goes on or is reset."""

import json
import os
import signal
import struct
import time

import pytest
from scapy.layers.inet import IP, TCP, fragment
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import GRE, Ether
from scapy.layers.snmp import SNMP, SNMPget

from fanwall.headers import CONSTANTS, Spread
from fanwall_controller.inspection.server_reports import CAUSES
from tests.agent.bed import MTU, running_bed
from tests.agent.talk import ACK, CLIENT, FILLER, FIN, ONE_ADOPTION, RST, SERVER, SYN, URG, Tcp, Udp

WARY_SECONDS = 2  # a home that was given up adopts no session from helpers for 1.5 s
SIP_HEADERS = b"Via: SIP/2.0/UDP a.example\r\nCall-ID: 1\r\nContent-Length: 0\r\n\r\n"
REGISTER = b"REGISTER sip:a.example SIP/2.0\r\n" + SIP_HEADERS
INVITE = b"INVITE sip:phone@a.example SIP/2.0\r\n" + SIP_HEADERS
SIP_OK = b"SIP/2.0 200 OK\r\n" + SIP_HEADERS
FORBIDDEN = b"GET /forbidden HTTP/1.1\r\nHost: a\r\n\r\n"
BAD_CHUNK = b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n-1\r\n\r\n"


def causes(gained):
    return {cause: gained[cause] for cause in CAUSES if gained[cause]}


def resets(slot):
    """The sender, and the sequence number, of each RST that left."""
    packets = [(shim, Ether(frame)) for shim, frame in slot.released]
    segments = [(shim, each[TCP]) for shim, each in packets if not shim["slow"]]
    return [(shim["reply"], segment.seq) for shim, segment in segments if segment.flags.R]


def left(slot, payload):
    return any(payload in frame for _, frame in slot.released)


@pytest.mark.parametrize("wrong_by", [-1, -60_000, 1, 2**31])
def test_the_home_answers_a_syn_cookie_for_its_client_and_the_session_can_still_spread(
    bed, wrong_by
):
    talk = Tcp(bed)
    talk.send(CLIENT, flags=SYN)
    scales, talk.scales = talk.scales, None
    with bed.counting() as gained:
        talk.stray(SERVER, flags=SYN | ACK, seq=777, ack=wrong_by)
    assert causes(gained) == {"stream_error": 1}
    assert resets(talk.slot) == [(CLIENT, (talk.next[CLIENT] + wrong_by) % 2**32)]
    assert Ether(talk.slot.released[-1][1])[TCP].flags == "R"

    talk.scales = scales
    talk.next[CLIENT] -= 1
    with bed.counting() as gained:
        talk.open().reach_tail()
    assert (causes(gained), talk.slot.spreads) == ({}, True)
    proper = Tcp(bed).open().reach_tail()
    assert talk.slot.session_flags == proper.slot.session_flags


def test_the_home_resets_an_older_connection_that_the_server_still_has(bed):
    talk = Tcp(bed)
    talk.send(CLIENT, flags=SYN)
    challenge = talk.stray(SERVER, seq=777, ack=-60_000)
    bed.settle()
    has_passed = talk.slot.released[-1][1] == challenge  # then the client answers it
    assert has_passed or resets(talk.slot) == [(CLIENT, (talk.next[CLIENT] - 60_000) % 2**32)]


def test_a_wrong_syn_ack_draws_no_reset_once_the_session_is_answered(bed):
    talk = Tcp(bed).open()
    with bed.counting() as gained:
        talk.stray(SERVER, flags=SYN | ACK, seq=777, ack=-5)
    assert (causes(gained), resets(talk.slot)) == ({"stream_error": 1}, [])


def test_a_rule_that_raises_no_alert_is_named(bed):
    talk = Tcp(bed).open()
    with bed.counting() as gained:
        talk.stray(CLIENT, b"HUSH")
    report = bed.report(talk.slot)
    assert talk.alerts == []
    assert causes(gained) == report.drops == {"signature": 1}
    assert report.signatures == [51]


def test_what_follows_a_dropped_session_was_blocked_earlier_and_is_not_reset(bed):
    talk = Tcp(bed).open()
    with bed.counting() as gained:
        talk.exchange(CLIENT, b"FATAL")
        talk.exchange(SERVER)
    report = bed.report(talk.slot)
    assert causes(gained) == {"signature": 1, "blocked_earlier": 3}
    assert list(report.drops.items()) == [("signature", 1), ("blocked_earlier", 3)]
    assert (report.signatures, report.reset, resets(talk.slot)) == ([3], False, [])
    assert bed.reports.of(talk.slot.number, talk.slot.epoch).stay == "blocked"


@pytest.mark.parametrize(
    ("cause", "frame"),
    [
        ("bad_checksum", lambda talk: talk.segment(CLIENT, b"a")[:-1] + b"b"),
        ("malformed", lambda talk: talk.segment(CLIENT, b"a")[:-1]),
        ("oversize", lambda talk: talk.segment(CLIENT, bytes(MTU - 40))),
        ("stream_error", lambda talk: talk.segment(CLIENT, b"a", clock=-10_000)),
    ],
)
def test_a_packet_that_is_unfit_is_named_and_blocks_nothing(bed, cause, frame):
    talk = Tcp(bed).open()
    with bed.counting() as gained:
        talk.dispatch(CLIENT, frame(talk))
    assert causes(gained) == bed.report(talk.slot).drops == {cause: 1}
    assert not talk.slot.blocked


def test_a_monitored_copy_is_counted_apart(bed):
    talk = Udp(bed)
    with bed.counting() as gained:
        talk.send(CLIENT, b"LONE", copy=1)
    assert (causes(gained), bed.report(talk.slot).signatures) == ({"monitored": 1}, [12])


def test_a_flood_of_drops_loses_no_cause(cramped):
    talks = [Udp(cramped) for _ in range(4)]
    with cramped.counting() as gained:
        for _ in range(5):
            for talk in talks * 100:
                talk.send(CLIENT, b"LONE")
            cramped.settle()
    assert causes(gained) == {"signature": 2000}
    assert [cramped.report(talk.slot).drops for talk in talks] == [{"signature": 500}] * 4


@pytest.mark.parametrize("kind", [{}, {"version": 6, "vlan": 7, "outer_tags": [(0x88A8, 9)]}])
def test_a_phone_takes_calls_and_the_rules_still_run(bed, kind):
    talk = Udp(bed, port=5060, **kind)
    with bed.counting() as gained:
        talk.send(CLIENT, REGISTER)
        talk.send(SERVER, SIP_OK)
        talk.send(SERVER, INVITE + b"WATCH")
        talk.send(CLIENT, SIP_OK)
        talk.send(CLIENT, b"\r\n\r\n")
        talk.send(SERVER, INVITE + b"LONE")
        talk.send(CLIENT, REGISTER.replace(b"REGISTER", b"OPTIONS"))
    assert [frame[-4:] for frame in talk.slot.missing] == [b"LONE"]
    assert (sorted(talk.alerts), causes(gained)) == ([11, 12, 53], {"signature": 1})


@pytest.mark.parametrize("inner", [0, 21, 22])
def test_a_parser_error_under_two_vlan_tags_costs_no_other_session_its_state(bed, inner):
    """Suricata never clears a third tag's id, and would look up every later flow under it."""
    other = Tcp(bed).open()
    other.exchange(CLIENT, b"ONE-")
    phone = Udp(bed, port=5060, outer_tags=[(0x88A8, 9), (0x8100, inner)])
    phone.send(CLIENT, REGISTER)
    phone.send(SERVER, SIP_OK)
    phone.send(SERVER, INVITE + b"WATCH")
    bed.settle()
    other.exchange(CLIENT, b"TWO")
    bed.settle()
    assert (phone.alerts, phone.slot.missing, other.alerts) == ([11], [], [6])


def test_a_fragmented_invite_gets_through_when_it_is_repeated(bed):
    talk = Udp(bed, port=5060)
    talk.send(CLIENT, REGISTER)
    talk.send(SERVER, SIP_OK)
    datagram = (8 + len(INVITE) + 5).to_bytes(2) + bytes(2) + INVITE + b"WATCH"
    packet = Ether(talk.frame(SERVER, datagram))
    for packet[IP].id, expected in enumerate([{"parser_error": 1}, {}]):
        with bed.counting() as gained:
            for piece in fragment(packet, 48):
                talk.dispatch(SERVER, bytes(piece), slow=1)
        assert causes(gained) == expected
    assert talk.alerts == [11]


@pytest.mark.parametrize(
    ("port", "first"),
    [
        (123, b"\x23" + bytes(47)),
        (161, bytes(SNMP(PDU=SNMPget()))),
        (69, b"\0\1file\0octet\0"),
        (500, bytes(range(1, 9)) + bytes(8) + b"\0\x20\x22\x08" + bytes(4) + (28).to_bytes(4)),
    ],
    ids=["ntp", "snmp", "tftp", "ike"],
)
def test_no_udp_parser_ends_a_flow(bed, port, first):
    talk = Udp(bed, port=port)
    talk.send(CLIENT, first)
    talk.send(CLIENT, b"\xffWATCH")
    talk.send(CLIENT, first)
    bed.settle()
    assert (talk.alerts, talk.slot.missing) == ([11], [])


def test_a_datagram_that_no_parser_takes_meets_the_ip_only_rules(bed):
    talk = Udp(bed, port=5060)
    talk.addresses[CLIENT] = bytes([10, 0, 0, 66])
    talk.send(CLIENT, REGISTER[:40])
    talk.send(CLIENT, b"\r\n\r\n")
    bed.settle()
    assert talk.slot.released == []


@pytest.mark.parametrize("in_fragments", [False, True])
def test_a_malformed_request_resets_its_connection_and_switches_off_no_rule(bed, in_fragments):
    talk = Tcp(bed, port=80).open()
    start = list(talk.next)
    with bed.frozen("suricata"):  # so that the request is already on its way to Suricata
        for piece in fragment(Ether(talk.segment(CLIENT, BAD_CHUNK)), 48 if in_fragments else 999):
            talk.dispatch(CLIENT, bytes(piece), slow=int(in_fragments))
        talk.next[CLIENT] += len(BAD_CHUNK)
        talk.send(CLIENT, FORBIDDEN)
    report = bed.report(talk.slot)
    assert not left(talk.slot, FORBIDDEN)
    assert (report.drops, report.reset) == ({"parser_error": 1, "blocked_earlier": 1}, True)
    assert resets(talk.slot)[0] == (SERVER, start[SERVER])


def test_a_reset_has_the_numbers_that_each_end_expects_and_frees_the_ports(bed):
    talk = Tcp(bed, port=80, version=6, vlan=7).open()
    talk.stray(CLIENT, BAD_CHUNK)
    bed.settle()
    assert resets(talk.slot) == [(SERVER, talk.next[SERVER]), (CLIENT, talk.next[CLIENT])]
    assert [shim["back"] for shim, _ in talk.slot.released[-2:]] == [1, 0]

    again = Tcp(bed, port=80, version=6, vlan=7)
    again.ports, again.next = talk.ports, [5000, 7000]
    again.open().exchange()
    bed.settle()
    assert again.slot.missing == []


def test_a_malformed_request_in_a_tunnel_blocks_that_connection_alone(bed):
    tunnel = bed.new_slot()

    class Tunnelled(Tcp):
        def dispatch(self, side, frame, **fields):
            ends = ["192.0.2.1", "192.0.2.2"]
            outer = Ether(frame[:14]) / IP(src=ends[side], dst=ends[not side]) / GRE(proto=0x800)
            return self.bed.dispatch(tunnel, bytes(outer / frame[14:]), reply=side)

    bad, good = Tunnelled(bed, port=80).open(), Tunnelled(bed, port=80).open()
    with bed.counting() as gained:
        bad.send(CLIENT, BAD_CHUNK)
        bad.send(CLIENT, FORBIDDEN)
        good.exchange(CLIENT, b"GET /fine HTTP/1.1\r\nHost: a\r\n\r\n")
    assert (left(tunnel, FORBIDDEN), left(tunnel, b"/fine")) == (False, True)
    assert causes(gained) == {"parser_error": 1, "blocked_earlier": 1}


def send_reliably(talk, side, payload):
    """As TCP would: a segment is repeated, twice at most, until it has left."""
    for _ in range(3):
        talk.clock += 1
        frame = talk.stray(side, payload)
        talk.bed.settle()
        if talk.slot.released[-1][1] == frame:
            talk.next[side] += len(payload)
            talk.send(not side)
            return True
    return False


def test_a_phone_takes_calls_over_tcp(bed):
    talk = Tcp(bed, port=5060).open()
    messages = [REGISTER, SIP_OK, b"\r\n\r\n", INVITE, SIP_OK]
    assert all(send_reliably(talk, turn % 2, each) for turn, each in enumerate(messages))
    assert not send_reliably(talk, SERVER, INVITE + b"FATAL")
    assert resets(talk.slot) == []


def test_http_does_not_outlive_its_parser_by_passing_for_sip(bed):
    talk = Tcp(bed, port=5060).open()
    assert send_reliably(talk, CLIENT, b"GET / HTTP/1.1\r\nHost: a SIP/2.0\r\n\r\n")
    assert not send_reliably(talk, CLIENT, BAD_CHUNK)
    assert bed.report(talk.slot).reset


def test_an_upload_that_moves_in_its_middle_goes_on_under_the_stream_rules(cramped):
    body = json.dumps([{"key": n} for n in range(10_000)], separators=(",", ":")).encode()
    talk = Tcp(cramped, port=80).open()
    talk.exchange(CLIENT, b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 120000\r\n\r\n")
    cramped.settle()
    talk.next[CLIENT] += 60_000
    talk.slot.session_flags += ONE_ADOPTION
    for start in range(0, 60_000, 1000):
        talk.exchange(CLIENT, body[start : start + 1000])
    cramped.settle()
    assert send_reliably(talk, SERVER, b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
    assert send_reliably(talk, CLIENT, b"ONE-") and send_reliably(talk, CLIENT, b"TWO")
    assert not send_reliably(talk, CLIENT, b"FATAL")
    report = cramped.report(talk.slot)
    assert ({*talk.alerts}, report.reset) == ({6, 3}, False)
    assert report.drops == {"parser_error": 1, "signature": 1, "blocked_earlier": 2}


def test_a_flow_that_suricata_has_forgotten_goes_on_unless_it_was_blocked(cramped):
    talks = client, server, blocked = [Tcp(cramped).open() for _ in range(3)]
    fragmented = Tcp(cramped).open()
    blocked.send(CLIENT, b"", flags=FIN | ACK)  # so that no probe can show it to be blocked
    blocked.send(SERVER, b"FATAL")
    cramped.settle()
    time.sleep(3.5)
    with cramped.counting() as gained:
        for talk, side in ((client, CLIENT), (server, SERVER), (blocked, SERVER)):
            talk.exchange(side)
            talk.exchange(CLIENT, b"ONE-")
            talk.exchange(CLIENT, b"TWO")
    assert [talk.alerts for talk in talks] == [[6], [6], [3]]
    assert [len(talk.slot.missing) for talk in talks] == [0, 0, 7]
    assert gained["dropped"] == 6

    for piece in fragment(Ether(fragmented.segment(CLIENT, b"LONE" + FILLER[:60])), 48):
        fragmented.dispatch(CLIENT, bytes(piece), slow=1)
    assert cramped.report(fragmented.slot).drops == {"forgotten": 1}


def test_a_session_that_meets_a_memcap_is_reset(cramped):
    talks = [Tcp(cramped).open() for _ in range(8)]
    for _ in range(40):  # nothing is acknowledged, so Suricata must keep it all
        for talk in talks:
            talk.send(CLIENT, FILLER * 8)
        cramped.settle()
    for talk in talks:
        talk.send(CLIENT, FILLER)
    reports = [cramped.report(talk.slot) for talk in talks]
    stopped = [talk for talk, report in zip(talks, reports, strict=True) if report.drops]
    assert {next(iter(each.drops)) for each in reports if each.drops} == {"reassembly_memcap"}
    assert all({side for side, _ in resets(talk.slot)} == {CLIENT, SERVER} for talk in stopped)
    for talk in talks:
        talk.send(CLIENT, flags=0x14)  # frees the memory
    cramped.settle()


@pytest.mark.long
def test_the_stream_memcap_is_named_and_an_evicted_flow_goes_on(tmp_path):
    def server(name, *settings):
        (tmp_path / name).mkdir()
        return running_bed(tmp_path / name, {}, *(w for s in settings for w in ("--set", s)))

    def crowd(bed):
        with bed.counting() as gained:
            for _ in range(40):
                for _ in range(50):
                    Tcp(bed).send(CLIENT, flags=SYN)
                bed.settle()
        return causes(gained)

    stream = "stream.memcap=100kb", "stream.prealloc-sessions=16"
    with server("stream", *stream) as bed:
        assert set(crowd(bed)) == {"stream_memcap"}
    with server("flow", "flow.memcap=100kb", "flow.hash-size=256", "flow.prealloc=16") as bed:
        talk = Tcp(bed).open()
        assert set(crowd(bed)) <= {"flow_memcap"}
        with bed.counting() as gained:
            talk.exchange(CLIENT, b"ONE-")
            talk.exchange(CLIENT, b"TWO")
        assert (talk.alerts, talk.slot.missing, causes(gained)) == ([6], [], {})


@pytest.mark.parametrize("slot", ["another", "the same", "used meanwhile"])
def test_the_ports_of_a_session_that_ended_unclosed_can_be_used_again(bed, slot):
    old = Tcp(bed).open()
    old.exchange()
    bed.settle()
    old.slot.epoch, old.slot.session_flags, old.slot.sent, old.slot.released = 2, 0, [], []
    if slot == "used meanwhile":
        Tcp(bed, slot=old.slot).open()
    new = Tcp(bed, slot=old.slot if slot == "the same" else None)
    new.ports, new.next = old.ports, [5000, 7000]
    new.open().exchange(CLIENT, b"WATCH")
    bed.settle()
    assert (new.alerts, new.slot.missing) == ([1], [])


def reconnect(old, slot=None):
    new = Tcp(old.bed, slot=slot)
    new.ports, new.next = old.ports, [5000, 7000]
    return new


def flags_and_numbers(frame):
    seq, ack, _, flags = struct.unpack_from("!IIBB", frame, 38)
    return flags, seq, ack


def test_a_new_connection_on_a_dropped_ones_ports_ends_it_and_is_inspected_afresh(bed):
    old = Tcp(bed).open()
    delivered = tuple(old.next)
    old.send(CLIENT, b"FATAL")
    assert not bed.report(old.slot).reset
    old.slot.released.clear()
    reconnect(old, old.slot).send(CLIENT, flags=SYN)
    assert bed.report(old.slot).reset
    [(shim, frame)] = old.slot.released
    assert (shim["reply"], *flags_and_numbers(frame)) == (CLIENT, RST | ACK, *delivered)

    new = reconnect(old).open()
    new.exchange(CLIENT, b"WATCH")
    bed.settle()
    assert (new.alerts[-1], new.slot.missing) == (1, [])
    new.send(CLIENT, b"FATAL")
    bed.settle()
    assert (len(new.slot.missing), new.slot.blocked) == (1, True)


def test_a_syn_on_an_open_connection_is_challenged_and_only_a_reset_ends_it(bed):
    old = Tcp(bed).open()
    bed.settle()
    old.slot.released.clear()
    reconnect(old, old.slot).send(CLIENT, flags=SYN)
    assert not bed.report(old.slot).reset
    [(shim, frame)] = old.slot.released
    assert (shim["reply"], *flags_and_numbers(frame)) == (SERVER, ACK, *reversed(old.next))

    old.slot.sent, old.slot.released = [], []
    old.exchange()
    old.send(CLIENT, flags=RST)
    new = reconnect(old).open()
    new.exchange(CLIENT, b"WATCH")
    bed.settle()
    assert (new.alerts, old.slot.missing, new.slot.missing) == ([1], [], [])


def test_the_answer_to_a_challenge_ends_a_connection_though_suricata_rejects_it(bed):
    old = Tcp(bed).open()
    old.send(CLIENT, b"!", flags=URG | ACK)  # the shadow state stops here
    for _ in range(70):
        old.exchange()
    bed.settle()
    old.slot.released.clear()
    reconnect(old, old.slot).send(CLIENT, flags=SYN)
    bed.settle()
    [(_, challenge)] = old.slot.released
    old.next[CLIENT] = flags_and_numbers(challenge)[2]
    old.stray(CLIENT, flags=RST, seq=2**30)
    assert not bed.report(old.slot).reset
    old.send(CLIENT, flags=RST)
    assert bed.report(old.slot).reset

    new = reconnect(old).open()
    new.exchange(CLIENT, b"WATCH")
    bed.settle()
    assert (new.alerts[-1], new.slot.missing) == (1, [])


def test_what_was_given_up_is_never_released(bed):
    talk = Udp(bed).reach_tail()
    bed.settle()
    with bed.counting() as gained:
        with bed.frozen("suricata"):
            for _ in range(150):
                talk.send(CLIENT, b"WATCH")
                talk.send(CLIENT, FILLER)
            bed.await_receipt()  # the packets reach their home only by way of the helper
            bed.give_up()
        time.sleep(WARY_SECONDS)
        talk.slot.session_flags += ONE_ADOPTION
        talk.send(CLIENT, b"later")
    assert causes(gained) == bed.report(talk.slot).drops == {"stale": 300}
    assert (len(talk.slot.missing), talk.slot.released[-1][1][-5:]) == (300, b"later")


def test_what_a_dead_suricata_held_is_named(bed):
    talk = Udp(bed)
    with bed.counting() as gained, bed.frozen("suricata") as pid:
        talk.send(CLIENT, FILLER)
        bed.await_receipt()
        os.kill(pid, signal.SIGKILL)
    assert causes(gained) == bed.report(talk.slot).drops == {"server_restart": 1}


@pytest.mark.parametrize("header", [0, 43, 60, 135, 139, 140])
def test_no_extension_header_unblocks_an_adopted_session(bed, header):
    talk = Tcp(bed, version=6)
    talk.slot.session_flags = CONSTANTS["SESSION_BLOCKED"] | 1 << 13
    talk.send(CLIENT, FILLER)
    plain = Ether(talk.segment(CLIENT, FILLER))
    ip = IPv6(src=plain[IPv6].src, dst=plain[IPv6].dst, nh=header)
    extended = Ether(src=plain.src, dst=plain.dst) / ip / (b"\6" + bytes(7) + bytes(plain[TCP]))
    talk.dispatch(CLIENT, bytes(extended), slow=1)
    talk.send(CLIENT, FILLER)
    bed.settle()
    assert (talk.slot.released, talk.slot.blocked) == ([], True)


def test_a_block_that_the_controller_restored_holds(bed):
    talk = Tcp(bed)
    talk.slot.session_flags = CONSTANTS["SESSION_BLOCKED"]
    talk.send(CLIENT, FILLER)
    assert bed.report(talk.slot).drops == {"blocked_earlier": 1}


def test_each_session_that_stays_home_says_why(bed):
    def many(talk, payload=FILLER):
        for _ in range(40):
            talk.exchange(CLIENT, payload)
            bed.catch_up(talk.slot)
        return talk

    urgent = Tcp(bed).open()
    urgent.send(CLIENT, b"!", flags=ACK | 0x20)
    pinned = Tcp(bed, port=82).open()
    pinned.exchange(CLIENT, b"ARM")
    talks = {
        "head": many(Tcp(bed).open(), b"."),
        "spreading": many(Tcp(bed).open()),
        "rule": many(Tcp(bed, port=81).open()),
        "pinned": many(pinned),
        "parsed": many(Udp(bed, port=5060), REGISTER),
        "irregular": many(urgent),
    }
    assert [bed.report(talk.slot).stay for talk in talks.values()] == list(talks)

    bed.set_spread(Spread.NEVER)
    assert bed.report(many(talks["spreading"]).slot).stay == "spread_off"
