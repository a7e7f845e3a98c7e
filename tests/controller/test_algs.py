"""What FTP and TFTP may open, packet by packet."""

import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.l2 import Ether

from fanwall.packets.edited_stream import EditedStream
from fanwall.packets.ftp import Dialogue
from fanwall.packets.parsing import parse_frame
from fanwall.packets.rewriting import transport_is_intact
from tests.controller.harness import C, D, N, S, Talk, policy, tcp

NOTHING_ELSE = "{from: [inside, left], action: deny}"


def only(service, action="allow"):
    return policy(f"{{from: [inside, left], service: {service}, action: {action}}}", NOTHING_ELSE)


def numbers(address, port):
    return f"{address.replace('.', ',')},{port >> 8},{port & 255}"


def announce(wall, talk, line, seq=1001):
    """Sends a command, and returns the segment that the server gets."""
    wall.send(talk.near, talk.from_client(tcp("PA", seq, 5001) / line.encode()))
    return wall.receive(talk.far)


def port_in(segment):
    *address, high, low = re.findall(r"\d+", segment.load.decode())
    assert ".".join(address) == N
    return int(high) << 8 | int(low)


def syn(source, destination, port, source_port=20):
    return IP(src=source, dst=destination) / tcp("S", sport=source_port, dport=port)


def test_port_expects_one_connection_from_the_server_alone(wall, action):
    wall.commit(only("ftp", action))
    talk = Talk(wall, port=21).open()
    port = port_in(announce(wall, talk, f"PORT {numbers(C, 5000)}\r\n"))
    wall.drops("policy", "wan", syn("198.51.100.11", N, port), syn(S, N, port - 1))
    data = Talk(wall, S, C, 5000, 20, "wan", "lan", seen_as=None, dialled=(N, port)).open()
    wall.drops("policy", "wan", syn(S, N, port, source_port=2020))
    wall.commit(only("[ftp, ssh]", action))
    data.exchange_data()
    wall.commit(only("tcp/21", action))
    assert len(wall.sessions()) == 1


def test_a_longer_command_shifts_the_numbers_both_ways_and_is_repeated_alike(wall):
    wall.commit(only("ftp"))
    talk, line = Talk(wall, port=21).open(), f"PORT {numbers(C, 1025)}\r\n"
    sent = announce(wall, talk, line)
    assert len(sent.load) > len(line)
    again = announce(wall, talk, line + "LIST\r\n")
    assert (again.seq, again.load) == (1001, sent.load + b"LIST\r\n")
    wall.send("wan", talk.from_server(tcp("A", 5001, 1001 + len(again.load))))
    assert wall.receive("lan").ack == 1001 + len(line) + 6


@pytest.mark.parametrize(
    "line",
    [
        f"PORT {numbers(D, 5000)}\r\n",
        f"EPRT |1|{D}|5000|\r\n",
        f"PORT {numbers(C, 22)}\r\n",
        f"NOOP PORT {numbers(C, 5000)}\r\n",
    ],
)
def test_a_third_host_a_low_port_or_a_quotation_opens_nothing(wall, line):
    wall.commit(policy("{from: inside, service: ftp, action: allow}", NOTHING_ELSE, nat=()))
    talk = Talk(wall, port=21, seen_as=None).open()
    assert announce(wall, talk, line).load == line.encode()
    wall.drops("policy", "wan", syn(S, D, 5000), syn(S, C, 5000), syn(S, C, 22))


def test_a_segment_boundary_is_no_start_of_a_line(wall):
    wall.commit(only("ftp"))
    talk, line = Talk(wall, port=21).open(), f"PORT {numbers(C, 5000)}\r\n"
    announce(wall, talk, "POST ")
    assert announce(wall, talk, line, seq=1006).load == line.encode()
    wall.drops("ftp_out_of_order", "lan", talk.from_client(tcp("PA", 2000, 5001) / line.encode()))


def test_a_rule_for_the_port_alone_expects_nothing(wall):
    wall.commit(only("tcp/21"))
    line = f"PORT {numbers(C, 5000)}\r\n"
    assert announce(wall, Talk(wall, port=21).open(), line).load == line.encode()


def test_an_expectation_ends_with_its_control_connection(wall):
    wall.commit(only("ftp"))
    port = port_in(announce(wall, Talk(wall, port=21).open(), f"PORT {numbers(C, 5000)}\r\n"))
    wall.call("sessions", kill=True)
    before = wall.counts()
    wall.send("wan", syn(S, N, port))
    assert wall.strays() == []
    assert (wall.counts() - before)["opened"] == 0


def test_a_control_connection_is_not_idle_during_its_transfer(wall):
    wall.commit(only("ftp").replace("services: {", "services: {tcp/21: 1, "))
    talk = Talk(wall, port=21).open()
    port = port_in(announce(wall, talk, f"PORT {numbers(C, 5000)}\r\n"))
    data = Talk(wall, S, C, 5000, 20, "wan", "lan", seen_as=None, dialled=(N, port)).open()
    for _ in range(2):
        with wall.counting("ended_idle"):
            Talk(wall, port=21).open()
    assert len(wall.sessions()) == 2
    with wall.counting("ended_idle"):
        data.close()


def test_ftp_crosses_a_wire(wall, action):
    wall.commit(only("ftp", action))
    wired = {"near": "left", "far": "right", "seen_as": None}
    announce(wall, Talk(wall, port=21, **wired).open(), f"PORT {numbers(C, 5000)}\r\n")
    wall.send("right", syn(S, C, 5000))
    wall.expect("left", syn(S, C, 5000))


def test_each_tftp_request_expects_one_answer_from_a_new_port(wall):
    wall.commit(only("tftp"))
    talk = Talk(wall, port=69)
    for server_port in (4000, 4001):
        talk.client_says(UDP() / b"\0\1file\0octet\0")
        answer = IP(src=S, dst=N) / UDP(sport=server_port, dport=talk.seen_port) / b"\0\3\0\1"
        wall.send("wan", answer)
        assert wall.receive("lan")[UDP].dport == talk.client_port
    answer[UDP].sport = 4002
    wall.drops("policy", "wan", answer)


def segment(seq, data=b"", **fields):
    transport = TCP(seq=seq % 2**32, flags="A", **fields)
    return parse_frame(
        bytes(
            Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
            / IP(src=C, dst=S)
            / transport
            / data
        )
    )


@given(
    st.integers(2**32 - 80, 2**32 - 1),
    st.lists(
        st.tuples(st.integers(1, 9), st.integers(1, 9), st.binary(min_size=1, max_size=12)),
        min_size=1,
        max_size=5,
    ),
    st.lists(st.integers(0, 100), max_size=6),
)
def test_any_cutting_of_an_edited_stream_gives_the_same_bytes(first, edits, cuts):
    original, wanted, stream, at = bytes(range(100)), b"", EditedStream(), 0
    stream.next = first
    for gap, length, text in edits:
        wanted += original[at : at + gap] + text
        stream.edit(first + at + gap, first + at + gap + length, text)
        at += gap + length
    wanted += original[at:]
    got, edges = b"", sorted({0, 100, *cuts})
    for start, end in pairwise(edges):
        sent = stream.sent(segment(first + start, original[start:end]))
        assert transport_is_intact(sent)
        assert IP(sent.ip).seq == (first + len(got)) % 2**32
        got += sent.data
    assert got == wanted
    end = (first + len(wanted)) % 2**32
    answer = IP(stream.answered(segment(0, ack=end, options=[("SAck", (first, end))])).ip)
    assert answer.ack == (first + 100) % 2**32
    assert answer[TCP].options[0] == ("SAck", (first, answer.ack))


_PIECES = [b"PORT ", b"EPRT ", b"PASV", b"227 ", b"229 (", b"\r\n", b"|", b"|1|", b"|2|::1", b")"]
_PIECES += [b"1,2,3,4,5,6", b"999,", b"1.2.3.4", b"|||5000|", b"70000", b"x" * 600, b"\xff"]


@given(st.lists(st.tuples(st.booleans(), st.lists(st.sampled_from(_PIECES)).map(b"".join))))
def test_announcements_do_not_depend_on_how_the_bytes_are_cut(turns):
    whole, cut = Dialogue(), Dialogue()
    for from_server, data in turns:
        at_once = [found[2:] for found in whole.read(from_server, data)]
        pieces = (data[at : at + 3] for at in range(0, len(data), 3))
        assert [found[2:] for piece in pieces for found in cut.read(from_server, piece)] == at_once
        assert all(0 <= port <= 0xFFFF for _, _, port, _ in at_once)
