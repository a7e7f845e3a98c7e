"""TCP as real hosts and blind attackers speak it."""

import random
import struct
import time

import pytest

from fanwall_lab.waiting import wait_until
from tests.controller.harness import (
    C6,
    CLOSING_SECONDS,
    S6,
    SHORT_PORT,
    SHORT_SECONDS,
    Talk,
    policy,
    tcp,
)


def outlast_closing():
    time.sleep(CLOSING_SECONDS * 1.5)


def alerts_of(wall, talk, sid):
    return [
        alert
        for alert in wall.firewall.alerts()
        if alert["alert"]["signature_id"] == sid
        and talk.client_port in (alert["src_port"], alert["dest_port"])
    ]


def wait_for_alert(wall, talk, sid):
    return wait_until(lambda: alerts_of(wall, talk, sid), what=f"alert {sid}")[0]


@pytest.mark.parametrize(
    "place",
    [
        {},
        {"client": C6, "server": S6, "seen_as": None},
        {"near": "left", "far": "right", "seen_as": None},
    ],
    ids=["nat", "ipv6", "wire"],
)
def test_connection_opens_carries_data_and_closes(wall, action, place):
    talk = Talk(wall, **place).open()
    talk.exchange_data()
    talk.close(1005, 5005)
    wait_until(lambda: not wall.sessions(), what="the closed session to end")


@pytest.mark.parametrize("ending", ["fin", "rst"])
def test_port_reuse(wall, ending):
    wall.commit(policy().replace(f"tcp_closing: {CLOSING_SECONDS}", "tcp_closing: 2"))
    talk = Talk(wall).open()
    talk.close() if ending == "fin" else talk.client_says(tcp("R", 1001))
    with wall.counting("opened"):  # so the policy was asked again
        talk.open(client_seq=900000)
    time.sleep(3)
    talk.exchange_data(client_seq=900001)
    assert len(wall.sessions()) == 1


def test_reverse_reopen(wall):
    unhurried = f"tcp_closing: {CLOSING_SECONDS}", "tcp_closing: 60"
    wall.commit(policy(nat=()).replace(*unhurried))
    talk = Talk(wall, seen_as=None).open()
    talk.close()
    wall.drops("policy", "wan", talk.from_server(tcp("S", 7000)))
    wall.commit(policy("{from: outside, action: allow}", nat=()).replace(*unhurried))
    assert wall.states() == ["closing"]
    turned = Talk(wall, talk.server, talk.client, talk.client_port, 443, "wan", "lan", None)
    turned.open().exchange_data()


def test_challenge_ack(wall):
    talk = Talk(wall).open()
    talk.client_says(tcp("S", 900000))
    talk.server_says(tcp("A", 5001, 1001))
    talk.client_says(tcp("R", 1001))
    talk.open(client_seq=900000).exchange_data(client_seq=900001)


def test_challenge_ack_after_the_session_is_forgotten(wall):
    talk = Talk(wall)
    talk.client_says(tcp("S", 900000))
    talk.server_says(tcp("A", 5001, 1001))
    talk.client_says(tcp("R", 1001))
    talk.open(client_seq=900000).exchange_data(client_seq=900001)


def test_rst_validation(wall):
    talk = Talk(wall).open()
    for seq in (5001 + 2**30, 5101):
        talk.server_says(tcp("R", seq))
        outlast_closing()
        talk.client_says(tcp("A", 1001, 5001) / b"data")
    with wall.counting("ended_closed"):
        talk.server_says(tcp("R", 5001))
    assert wall.sessions() == []


def test_blind_sweep(wall):
    talk = Talk(wall).open()
    numbers = random.Random(1).sample(range(4096), 4096)
    frame = wall.frame("wan", talk.from_server(tcp("A")))

    def forged(flags, seq, ack):
        return frame[:38] + struct.pack("!IIBB", seq, ack, 5 << 4, flags) + frame[48:]

    sweep = [forged((0x10, 0x11, 0x04)[n % 3], n << 20, numbers[n] << 20) for n in range(4096)]
    sweep += [forged(0x10, 0x12345678, 0x12345678), forged(0x04, 0x12345678, 0)]
    for start in range(0, len(sweep), 32):
        wall.send("wan", *sweep[start : start + 32])
        for _ in sweep[start : start + 32]:
            wall.receive_frame("lan")  # the host ignores them
    outlast_closing()
    talk.exchange_data()
    assert "closing" not in wall.states()


def test_half_close(wall, action):
    talk = Talk(wall).open()
    talk.client_says(tcp("FA", 1001, 5001))
    talk.server_says(tcp("A", 5001, 1002))
    for seq in (5001, 5005):
        outlast_closing()
        talk.server_says(tcp("PA", seq, 1002) / b"more")
        talk.client_says(tcp("A", 1002, seq + 4))
    talk.server_says(tcp("FA", 5009, 1002))
    talk.client_says(tcp("A", 1002, 5010))


def test_out_of_window(wall):
    talk = Talk(wall).open()
    talk.client_says(tcp("A", 1001 + 2**30, 5001) / b"stray")
    talk.server_says(tcp("A", 5001 + 2**30, 1001) / b"stray")
    talk.exchange_data()


def test_sessionless_leak(wall):
    talk = Talk(wall)
    wall.drops("no_session", "lan", talk.from_client(tcp("FA")), talk.from_client(tcp("R")))
    wall.drops("bad_flags", "lan", talk.from_client(tcp("FPU")))
    assert wall.sessions() == []


@pytest.mark.parametrize("server_scales", [True, False])
def test_window_scale(wall, action, server_scales):
    scale = [("WScale", 7), ("NOP", None)]
    talk = Talk(wall).open(options=scale, server_options=scale if server_scales else [])
    talk.server_says(tcp("A", 5001, 1001, window=1024))
    for seq in range(1001, 101_001, 5000):
        talk.client_says(tcp("A", seq, 5001) / bytes(5000))
    if action == "inspect":  # the switch has no use for windows, but Suricata has
        talk.server_says(tcp("A", 5001, 1001, window=1024) / b"NOTED")
        wait_for_alert(wall, talk, 2)
        assert bool(alerts_of(wall, talk, 5)) != server_scales


def test_syn_retransmit(wall, action):
    talk = Talk(wall)
    for pause in (0, 0.3, 0.6):
        time.sleep(pause)
        talk.client_says(tcp("S", 1000))
    for _ in range(2):
        talk.server_says(tcp("SA", 5000, 1001))
    talk.client_says(tcp("A", 1001, 5001))
    assert len(wall.sessions()) == 1


def test_data_retransmit(wall, action):
    talk = Talk(wall).open()
    for _ in range(2):
        talk.client_says(tcp("PA", 1001, 5001) / bytes(100))
        talk.server_says(tcp("A", 5001, 1101))


def test_keep_alive(wall):
    talk = Talk(wall, port=SHORT_PORT).open()
    for probe in range(6):
        time.sleep(SHORT_SECONDS / 2)
        talk.client_says(tcp("A", 1000, 5001) / bytes(probe % 2))
        talk.server_says(tcp("A", 5001, 1001))
    assert wall.states() == ["established"]


def test_ecn_syn(wall, action):
    talk = Talk(wall)
    talk.client_says(tcp("SEC", 1000))
    talk.server_says(tcp("SAE", 5000, 1001))
    talk.client_says(tcp("A", 1001, 5001))
    talk.client_says(tcp("A", 1001, 5001) / b"ect0", tos=2)
    talk.client_says(tcp("A", 1005, 5001) / b"ce", tos=3)


@pytest.mark.parametrize("acknowledged", [1101, 1001])
def test_fast_open(wall, action, acknowledged):
    talk = Talk(wall)
    data = b"NOTED".ljust(100)
    talk.client_says(tcp("S", 1000, options=[(34, bytes(8)), ("NOP", 0), ("NOP", 0)]) / data)
    if action == "inspect":
        wait_for_alert(wall, talk, 2)
    talk.server_says(tcp("SA", 5000, acknowledged))
    talk.client_says(tcp("A", acknowledged, 5001) / data[acknowledged - 1001 :])
    talk.exchange_data(client_seq=1101)


def test_simultaneous_open(wall):
    wall.commit(policy().replace("timeouts:", "timeouts:\n  tcp_opening: 2"))
    talk = Talk(wall)
    talk.client_says(tcp("S", 1000))
    talk.server_says(tcp("S", 5000))
    talk.client_says(tcp("SA", 1000, 5001))
    talk.server_says(tcp("SA", 5000, 1001))
    talk.exchange_data()
    wait_until(lambda: wall.states() == ["established"])


def test_ethernet_padding(wall, action):
    talk = Talk(wall).open()
    ack = talk.from_client(tcp("A", 1001, 5001))
    for padding in (bytes(6), b"\xaa" * 6):
        wall.send("lan", wall.frame("lan", ack) + padding)
        assert wall.receive_frame("wan")[14:54] == bytes(talk.at_server(ack))
    talk.exchange_data()


def test_close_after_bulk(wall):
    talk = Talk(wall).open()
    size, window = 8000, 25
    frame = wall.frame("lan", talk.from_client(tcp("A", 0, 5001) / bytes(size)))
    end = 1001 + 100_000_000
    for start in range(1001, end, size * window):
        seqs = range(start, start + size * window, size)
        wall.send("lan", *(frame[:38] + seq.to_bytes(4) + frame[42:] for seq in seqs))
        assert [int.from_bytes(wall.receive_frame("wan")[38:42]) for _ in seqs] == list(seqs)
        if start + size * window < end:  # the FIN follows data that is not yet acknowledged
            talk.server_says(tcp("A", 5001, start + size * window))
    with wall.counting("ended_closed"):
        talk.close(client_seq=end)


def test_half_open_sessions_expire_fast_and_established_ones_stay(wall):
    wall.commit(policy().replace("timeouts:", "timeouts:\n  tcp_opening: 1.5"))
    whole, unanswered, blind = Talk(wall).open(), Talk(wall), Talk(wall)
    with wall.counting("ended_half_open", 2):
        unanswered.client_says(tcp("S", 1000))
        blind.client_says(tcp("S", 1000))
        blind.server_says(tcp("SA", 0x70000000, 1001))
        blind.client_says(tcp("A", 1001, 1))  # it never saw the server's number
    assert wall.states() == ["established"]
    whole.exchange_data()


def test_data_before_the_handshake_is_dropped(wall):
    talk = Talk(wall)
    talk.client_says(tcp("S", 1000))
    wall.drops("tcp_state", "lan", talk.from_client(tcp("PA", 1001, 1) / b"early"))
    wall.drops("tcp_state", "wan", talk.from_server(tcp("PA", 5001, 1001) / b"early"))


def test_running_connections_are_picked_up_only_on_request(wall):
    talk = Talk(wall)
    wall.drops("no_session", "lan", talk.from_client(tcp("A", 1001, 5001)))
    wall.commit(policy(more="pickup: 1h"))
    talk.exchange_data()
    wall.drops("policy", "wan", Talk(wall).from_server(tcp("A", 5001, 1001)))
    assert wall.states() == ["established"]


def test_stateless_rule_passes_one_direction_alone(wall):
    wall.commit(policy("{from: inside, to: lab, action: allow, stateless: true}"))
    talk = Talk(wall, server="10.0.20.7", far="twenty", seen_as=None)
    talk.client_says(tcp("A", 1001, 5001) / b"midstream")
    talk.client_says(tcp("FA", 1010, 5001))
    assert wall.sessions() == []


def test_reject_answers_with_a_reset(wall):
    wall.commit(policy("{service: tcp/25, action: reject}"))
    for talk in (
        Talk(wall, port=25, seen_as=None),
        Talk(wall, C6, S6, port=25, seen_as=None),
        Talk(wall, port=25, near="left", seen_as=None),
    ):
        wall.send(talk.near, talk.from_client(tcp("S", 1000)))
        found = wall.receive(talk.near)
        assert bytes(found.payload) == bytes(talk.from_server(tcp("RA", 0, 1001, window=0)).payload)
        assert (found.src, found.dst) == (talk.server, talk.client)
    assert wall.sessions() == []


def test_vlan_tags(wall, action):
    talk = Talk(wall, "10.0.10.2", "10.0.20.2", near="ten", far="twenty", seen_as=None).open()
    talk.client_says(tcp("PA", 1001, 5001) / b"NOTED")
    talk.server_says(tcp("PA", 5001, 1006) / b"ECHOED")
    if action == "inspect":
        assert wait_for_alert(wall, talk, 2)["flow_id"] == wait_for_alert(wall, talk, 3)["flow_id"]
    denied = wall.frame("lan", Talk(wall, port=23).from_client(tcp("S")))
    wall.drops("policy", "lan", denied[:12] + bytes.fromhex("8100 0000") + denied[12:])
    tagged = wall.frame("ten", Talk(wall, "10.0.10.2", port=23).from_client(tcp("S")))
    wall.drops("no_interface", "ten", tagged[:16] + bytes.fromhex("8100 0014") + tagged[16:])


def test_vlan_isolation(wall):
    talk = Talk(wall, "10.0.10.2", "10.0.20.2", near="ten", far="twenty", seen_as=None).open()
    replayed = talk.from_client(tcp("PA", 1001, 5001) / b"data"), talk.from_client(tcp("R", 1001))
    wall.drops("spoofed", "thirty", *replayed)
    talk.exchange_data()
    assert "closing" not in wall.states()


def test_a_wire_keeps_tags_and_gives_each_vlan_its_own_sessions(wall, action):
    talk = Talk(wall, near="left", far="right", seen_as=None)

    def tagged(name, packet, vlan):
        frame = wall.frame(name, packet)
        return frame[:12] + struct.pack("!HH", 0x8100, vlan) + frame[12:]

    syn, answer = talk.from_client(tcp("S", 1000)), talk.from_server(tcp("SA", 5000, 1001))
    wall.send("left", tagged("left", syn, 7))
    assert wall.receive_frame("right") == tagged("left", syn, 7)
    wall.drops("policy", "right", tagged("right", answer, 8))
    wall.send("right", tagged("right", answer, 7))
    assert wall.receive_frame("left") == tagged("right", answer, 7)
