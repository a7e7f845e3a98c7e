"""Address translation, and the life of its sessions."""

import time

import pytest
from scapy.layers.inet import ICMP, UDP
from scapy.layers.l2 import ARP, Ether

from fanwall.program.pipeline import Pipeline
from fanwall_lab.waiting import wait_until
from ptf_tests.harness.packets import forwarded, mac_text
from tests.controller.harness import (
    C6,
    HOST_MAC,
    MASQUERADE,
    S6,
    SHORT_PORT,
    SHORT_SECONDS,
    C,
    D,
    N,
    R,
    S,
    Talk,
    ip,
    policy,
    tcp,
)

INBOUND = "{name: inbound, from: outside, to: inside, action: allow}"
ROOMY = """zones:
  inside: {sessions: 99999, sessions_per_source: 99999,
           new_sessions: 99999, new_sessions_per_source: 99999}
"""


def forward(service, target):
    return f'{{destination: {N}, service: {service}, forward_to: "{target}"}}'


def test_echo_id(wall, action):
    pings = [(C, 7), (D, 7), (C, 8)]
    outside_ids = []
    for host, ident in pings:
        request = ip(host, S) / ICMP(id=ident) / b"ping"
        wall.send("lan", request)
        found = wall.receive("wan")
        assert bytes(found) == bytes(forwarded(request, src=N, id=found[ICMP].id))
        outside_ids.append(found[ICMP].id)
    assert len(set(outside_ids)) == 3
    for (host, ident), outside_id in zip(pings, outside_ids, strict=True):
        reply = ip(S, N) / ICMP(type=0, id=outside_id) / b"ping"
        wall.send("wan", reply)
        wall.expect("lan", forwarded(reply, dst=host, id=ident))
    wall.drops("policy", "wan", ip(S, N) / ICMP(id=outside_ids[0]))  # a request is no reply


@pytest.mark.parametrize("only_port", [False, True])
def test_a_closed_connections_port_is_held_down_unless_there_is_no_other(wall, only_port):
    first = Talk(wall)
    if only_port:
        wall.commit(policy(nat=[f"{{to: outside, masquerade: true, ports: {first.client_port}}}"]))
    first.open().close()
    wait_until(lambda: not wall.sessions())
    other = Talk(wall, D, client_port=first.client_port).open()
    assert (other.seen_port == first.seen_port) == only_port
    wall.call("sessions", kill=True)
    elsewhere = Talk(wall, D, port=80, client_port=first.client_port).open()
    assert elsewhere.seen_port == first.seen_port


def test_udp_zero_checksum(wall, action):
    talk = Talk(wall)
    assert talk.client_says(UDP(chksum=0) / b"ping")[UDP].chksum == 0
    talk.server_says(UDP(chksum=0) / b"pong")


def test_hairpin(wall):
    wall.commit(policy(nat=[MASQUERADE, forward("tcp/8443", f"{D}:443")]))
    Talk(wall, server=D, far="lan", dialled=(N, 8443)).open().exchange_data()


def test_port_forward(wall, action):
    wall.commit(policy(INBOUND.replace("allow", action), nat=[forward("tcp/80", f"{D}:8080")]))
    talk = Talk(wall, S, D, 8080, near="wan", far="lan", seen_as=None, dialled=(N, 80))
    talk.open().exchange_data()
    talk.close(1005, 5005)
    talk.open(client_seq=900000)  # the switch has translated this SYN before it finds it is new


def test_one_to_one_keeps_ports_both_ways_and_answers_arp(wall):
    wall.commit(policy(INBOUND, nat=[f"{{one_to_one: {{inside: {D}, outside: 192.0.2.9}}}}"]))
    out = Talk(wall, D, client_port=53, seen_as="192.0.2.9").exchange_datagrams()
    assert out.seen_port == 53
    Talk(wall, S, D, 22, near="wan", far="lan", seen_as=None, dialled=("192.0.2.9", 22)).open()
    asked = Ether(src=HOST_MAC, dst="ff:ff:ff:ff:ff:ff") / ARP(hwsrc=HOST_MAC, psrc=R)
    for address in ("192.0.2.10", "192.0.2.9"):
        asked.pdst = address
        wall.send("wan", bytes(asked))
    answer = Ether(wall.receive_frame("wan"))
    assert (answer.psrc, answer.hwsrc) == ("192.0.2.9", mac_text(wall.policy.interfaces["wan"].mac))


def test_a_sender_keeps_its_port_and_one_mapping(wall):
    first = Talk(wall).exchange_datagrams()
    assert first.seen_port == first.client_port
    rivals = [Talk(wall, D, f"198.51.100.{n}", client_port=first.client_port) for n in (20, 21, 10)]
    seen = {rival.exchange_datagrams().seen_port for rival in rivals}
    assert len(seen) == 1 and seen != {first.seen_port}
    first.exchange_datagrams()


def test_other_protocols_are_translated_by_address(wall, action):
    out, back = ip(C, S, proto=50) / bytes(24), ip(S, N, proto=50) / bytes(24)
    wall.send("lan", out)
    wall.expect("wan", forwarded(out, src=N))
    wall.drops("nat_exhausted", "lan", ip(D, S, proto=50) / bytes(24))
    wall.send("wan", back)
    wall.expect("lan", forwarded(back, dst=C))


def test_dns_race(wall, action):
    talk = Talk(wall, port=5353)
    queries = [talk.from_client(UDP() / kind) for kind in (b"A", b"AAAA")]
    wall.send("lan", *queries)
    assert {bytes(wall.receive("wan")) for _ in queries} == {
        bytes(talk.at_server(query)) for query in queries
    }
    talk.server_says(UDP() / b"AAAA")
    talk.server_says(UDP() / b"A")
    assert len(wall.sessions()) == 1


def test_busy_never_expires(wall):
    stream, datagrams = Talk(wall, port=SHORT_PORT).open(), Talk(wall, port=SHORT_PORT)
    with wall.counting("opened"):
        for _ in range(3 * SHORT_SECONDS):
            time.sleep(1)
            stopped = time.monotonic()
            stream.client_says(tcp("A", 1001, 5001))
            datagrams.client_says(UDP() / b"tick")
    wait_until(lambda: len(wall.sessions()) < 2)
    assert time.monotonic() - stopped >= SHORT_SECONDS
    wait_until(lambda: not wall.sessions())
    wall.drops("policy", "wan", datagrams.from_server(UDP()))


def test_policy_change(wall, action):
    https, ssh = Talk(wall).open(), Talk(wall, port=22).open()
    report = wall.commit(policy("{service: tcp/443, action: deny}", action=action))
    assert [session["destination_port"] for session in report["sessions"]] == [443]
    wall.drops("policy", "lan", https.from_client(tcp("PA", 1001, 5001) / b"data"))
    wall.drops("policy", "wan", https.from_server(tcp("PA", 5001, 1001) / b"data"))
    wall.drops("policy", "lan", https.from_client(tcp("S", 900000)))
    ssh.exchange_data()


def test_nat_rule_change(wall):
    for host in (D, C):
        wall.commit(policy(INBOUND, nat=[forward("udp/5000", host)]))
        Talk(wall, S, host, 5000, 4000, "wan", "lan", None, dialled=(N, 5000)).exchange_datagrams()


@pytest.mark.parametrize(
    ("place", "capacity"),
    [
        pytest.param({"client": C6, "server": S6}, "sessions6", id="ipv6"),
        pytest.param({}, "sessions4", id="ipv4", marks=pytest.mark.long),
    ],
)
def test_table_full(wall, place, capacity):
    wall.commit(policy(nat=(), more=ROOMY).replace("timeouts:", "timeouts:\n  udp: 1h"))
    old, late = Talk(wall, seen_as=None, **place).open(), Talk(wall, seen_as=None, **place)
    wall.fill(old, Pipeline.load().size(capacity) // 2 - 1)
    wall.drops("table_full", "lan", late.from_client(tcp("S", 1000)))
    old.exchange_data()
    with wall.counting("ended_closed"):
        old.close(1005, 5005)
    late.open()


def test_port_exhaustion(wall):
    wall.commit(policy(nat=["{from: inside, to: outside, pool: 192.0.2.9, ports: 3000-3003}"]))
    talks = [Talk(wall, port=53, seen_as="192.0.2.9") for _ in range(4)]
    assert {talk.exchange_datagrams().seen_port for talk in talks} == {3000, 3001, 3002, 3003}
    fifth = Talk(wall, port=53, seen_as="192.0.2.9")
    wall.drops("nat_exhausted", "lan", fifth.from_client(UDP()))
    for talk in talks:
        talk.exchange_datagrams()
    Talk(wall, port=123, seen_as="192.0.2.9").exchange_datagrams()  # elsewhere, a port is shared

    def only_the_first_has_expired():
        for talk in talks[1:]:
            talk.exchange_datagrams()
        return talks[0].client_port not in {session["source_port"] for session in wall.sessions()}

    wall.commit(wall.text.replace(f"udp/{SHORT_PORT}", "udp/53"))
    wait_until(only_the_first_has_expired)
    assert fifth.exchange_datagrams().seen_port == talks[0].seen_port
