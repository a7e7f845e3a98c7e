"""Through NAT, each protocol is translated correctly or dropped by name."""

import pytest
from scapy.layers.inet import ICMP, IP
from scapy.layers.sctp import SCTP, SCTPChunkInit, SCTPChunkInitAck

from ptf_tests.harness.packets import forwarded
from tests.controller.harness import C6, MASQUERADE, S6, C, D, N, S, Talk, ip, policy

INBOUND = "{name: inbound, from: outside, to: inside, action: allow}"
MAPPED = "192.0.2.9"
ONE_TO_ONE = f"{{one_to_one: {{inside: {D}, outside: {MAPPED}}}}}"
TUNNELS = {"ipip": 4, "6in4": 41, "gre": 47, "esp": 50, "l2tp": 115}
COVERING_ADDRESSES = {"dccp": 33, "ah": 51, "udp-lite": 136, "hip": 139}
EXPERIMENTAL = 253
BODY = bytes(range(1, 41))


def raw(source, destination, protocol, body=BODY):
    return ip(source, destination, **{"nh" if ":" in source else "proto": protocol}) / body


def each_of(protocols):
    return pytest.mark.parametrize("protocol", protocols.values(), ids=protocols)


def test_each_sctp_association_gets_its_own_answer_and_a_stranger_none(wall, action):
    talks = [Talk(wall, C, port=2905, client_port=5001), Talk(wall, D, port=2905, client_port=5002)]
    for talk in talks:
        talk.client_says(SCTP() / SCTPChunkInit(init_tag=1))
        assert talk.seen_port == talk.client_port  # its checksum covers the ports
    for talk in talks:
        talk.server_says(SCTP(tag=1) / SCTPChunkInitAck(init_tag=2))
    wall.drops("policy", "wan", ip(S, N) / SCTP(sport=2905, dport=2905) / SCTPChunkInit())


def test_a_second_host_with_the_same_sctp_ports_is_refused(wall):
    first = Talk(wall, C, port=2905, client_port=2905)
    first.client_says(SCTP() / SCTPChunkInit())
    second = Talk(wall, D, port=2905, client_port=2905)
    wall.drops("nat_exhausted", "lan", second.from_client(SCTP() / SCTPChunkInit()))
    Talk(wall, D, "198.51.100.11", port=2905, client_port=2905).client_says(SCTP())
    first.server_says(SCTP() / SCTPChunkInitAck())


def test_an_error_about_an_sctp_packet_reaches_the_host_that_sent_it(wall):
    talks = [Talk(wall, host, port=2905) for host in (C, D)]
    sent = [talk.client_says(SCTP() / SCTPChunkInit()) for talk in talks]
    wall.send("wan", ip(S, N) / ICMP(type=3, code=4, nexthopmtu=1400) / bytes(sent[1])[:28])
    error = wall.receive("lan")
    assert (error.dst, IP(bytes(error)[28:]).src) == (D, D)


@each_of({"sctp": 132, "dccp": 33, "udp-lite": 136})
def test_without_nat_a_session_admits_only_its_own_ports(wall, protocol):
    def ports(source, destination):
        return source.to_bytes(2) + destination.to_bytes(2) + BODY

    out, back = raw(C6, S6, protocol, ports(5001, 9)), raw(S6, C6, protocol, ports(9, 5001))
    wall.send("lan", out)
    wall.expect("wan", forwarded(out))
    wall.send("wan", back)
    wall.expect("lan", forwarded(back))
    wall.drops("policy", "wan", raw(S6, C6, protocol, ports(9, 22)))


@each_of(TUNNELS)
def test_one_host_at_a_time_has_a_tunnel_to_a_server(wall, protocol):
    for host, server in ((C, S), (D, "198.51.100.11")):
        wall.send("lan", raw(host, server, protocol))
        wall.expect("wan", forwarded(raw(host, server, protocol), src=N))
    wall.drops("nat_exhausted", "lan", raw(D, S, protocol))
    wall.send("wan", raw(S, N, protocol))
    wall.expect("lan", forwarded(raw(S, N, protocol), dst=C))


def test_a_protocol_whose_checksum_covers_the_addresses_crosses_no_kind_of_nat(wall):
    forward = f"{{destination: {N}, forward_to: {C}}}"
    wall.commit(policy(INBOUND, nat=[MASQUERADE, ONE_TO_ONE, forward]))
    for protocol in COVERING_ADDRESSES.values():
        wall.drops("nat_protocol", "lan", raw(C, S, protocol), raw(D, S, protocol))
        wall.drops("nat_protocol", "wan", raw(S, N, protocol), raw(S, MAPPED, protocol))


@pytest.mark.parametrize(
    "payload",
    [IP(proto=EXPERIMENTAL) / BODY, IP() / ICMP(type=9) / BODY, IP() / ICMP(type=40) / BODY],
    ids=["unknown", "router-advertisement", "photuris"],
)
def test_what_has_no_port_or_id_needs_an_address_to_itself(wall, payload):
    wall.commit(policy(nat=[MASQUERADE, ONE_TO_ONE]))
    shared, mapped = payload.copy(), payload.copy()
    shared.src, shared.dst, mapped.src, mapped.dst = C, S, D, S
    wall.drops("nat_protocol", "lan", shared)
    wall.send("lan", mapped)
    wall.expect("wan", forwarded(mapped, src=MAPPED))


def test_timestamp_requests_are_told_apart_by_id(wall):
    def stamp(kind, ident):
        return ICMP(type=kind, id=ident, ts_ori=1, ts_rx=2, ts_tx=3)

    seen = []
    for host in (C, D):
        wall.send("lan", ip(host, S) / stamp(13, 7))
        seen.append(wall.receive("wan")[ICMP].id)
    for host, ident in zip((C, D), seen, strict=True):
        wall.send("wan", ip(S, N) / stamp(14, ident))
        wall.expect("lan", forwarded(ip(S, host) / stamp(14, 7)))
