"""Frames on a wire that are more, or less, than IP behind one tag."""

import pytest
from scapy.layers.inet import ICMP, UDP, fragment
from scapy.layers.l2 import Dot1AD, Dot1Q, Ether

from fanwall.packets.parsing import parse_frame
from fanwall.policy import parse_policy
from fanwall_controller.sessions.recovery import Recovery
from fanwall_controller.sessions.rows import rows_of
from fanwall_controller.sessions.session import ESTABLISHED, Session, Views, keys_of
from tests.controller.harness import HOST_MAC, C, S, Talk, ip, policy, tcp
from tests.controller.test_tcp_cases import wait_for_alert

STACKS = ["88a8 0064", "88a8 0064 8100 0005", "8100 0064 8100 0005", "9100 a000 8100 0005"]


def tagged(wall, tags, packet):
    frame = wall.frame("left", packet)
    return frame[:12] + bytes.fromhex(tags) + frame[12:]


def crosses(wall, frame, inlet="left", outlet="right"):
    wall.send(inlet, frame)
    assert wall.receive_frame(outlet).hex() == frame.hex()


def on_the_wire(wall, **fields):
    return Talk(wall, near="left", far="right", seen_as=None, **fields)


@pytest.mark.parametrize(
    "start",
    [
        "0180c2000000 0200000000aa 0026 424203",
        "01000ccccccd 0200000000aa 8100 e005 0032 aaaa03 00000c 010b",
        "0180c2000003 0200000000aa 888e 0101",
    ],
    ids=["STP", "PVST+", "EAPOL"],
)
def test_a_links_control_frames_cross_both_ways(wall, start):
    frame = bytes.fromhex(start).ljust(64, b"\0")
    with wall.counting("link_control", 2):
        crosses(wall, frame)
        crosses(wall, frame, "right", "left")


def test_stacked_tags_cross_with_their_fragments_and_errors(wall, action):
    for tags in STACKS:
        talk = on_the_wire(wall)
        question = talk.from_client(UDP() / b"ping")
        crosses(wall, tagged(wall, tags, question))
        crosses(wall, tagged(wall, tags, talk.from_server(UDP() / b"pong")), "right", "left")
        pieces = [tagged(wall, tags, p) for p in fragment(talk.from_client(UDP() / bytes(99)), 64)]
        wall.send("left", *pieces)
        assert [wall.receive_frame("right") for _ in pieces] == pieces
        error = ip(talk.server, talk.client) / ICMP(type=3, code=3) / bytes(question)
        crosses(wall, tagged(wall, tags, error), "right", "left")
    assert len(wall.sessions()) == len(STACKS)


def test_stacked_tags_hide_nothing_from_suricata(wall):
    wall.commit(policy(action="inspect"))
    for tags in STACKS:
        talk = on_the_wire(wall)
        crosses(wall, tagged(wall, tags, talk.from_client(UDP() / b"harmless")))
        wall.send("left", tagged(wall, tags, talk.from_client(UDP() / b"FORBIDDEN")))
        assert wait_for_alert(wall, talk, 4)["alert"]["action"] == "blocked"


def test_sessions_may_differ_only_in_the_inner_tag(wall, action):
    talk = on_the_wire(wall)
    syn = talk.from_client(tcp("S", 1000))
    crosses(wall, tagged(wall, "88a8 0064 8100 0005", syn))
    answer = talk.from_server(tcp("SA", 5000, 1001))
    for other in ("88a8 0064 8100 0006", "88a8 0064", "8100 0005"):
        wall.drops("policy", "right", tagged(wall, other, answer))
    crosses(wall, tagged(wall, "88a8 0064 8100 0006", syn))
    for inner in ("0005", "0006"):
        crosses(wall, tagged(wall, f"88a8 0064 8100 {inner}", answer), "right", "left")
    assert len(wall.sessions()) == 2


def test_a_new_controller_finds_both_tags_in_the_switchs_entries():
    network = parse_policy(policy())
    left, right = network.interfaces["left"], network.interfaces["right"]
    packet = parse_frame(
        bytes(
            Ether(src=HOST_MAC, dst=HOST_MAC) / Dot1AD(vlan=100) / Dot1Q(vlan=5) / ip(C, S) / UDP()
        )
    )
    views = Views(packet.flow, packet.flow, packet.flow)
    keys = keys_of(left, right, packet.vlan, views)
    session = Session(keys, left, right, network.rules[-1], 0, 0, ESTABLISHED, 1, 1)
    matches, egress, _ = rows_of(session)
    recovery = Recovery(network)
    recovery.add(egress + matches)
    assert [found.vlans for found in recovery.sessions] == [[100, 5]]


def test_a_rejection_comes_back_with_both_tags(wall):
    wall.commit(policy("{service: tcp/443, action: reject}"))
    talk = on_the_wire(wall)
    wall.send("left", tagged(wall, STACKS[1], talk.from_client(tcp("S", 1000))))
    assert wall.receive_frame("left")[12:22] == bytes.fromhex(STACKS[1] + "0800")
