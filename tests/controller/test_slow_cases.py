"""ICMP errors, fragments, options and neighbours: what passes by way of the controller."""

import pytest
from scapy.layers.inet import ICMP, IP, UDP, IPOption_EOL, IPOption_LSRR, IPOption_NOP, fragment
from scapy.layers.inet6 import (
    ICMPv6EchoReply,
    ICMPv6EchoRequest,
    ICMPv6ND_NA,
    ICMPv6ND_NS,
    ICMPv6NDOptSrcLLAddr,
    ICMPv6PacketTooBig,
    IPv6,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
    IPv6ExtHdrRouting,
    fragment6,
)
from scapy.layers.l2 import ARP, Ether
from scapy.packet import Raw

from fanwall_lab.waiting import wait_until
from ptf_tests.harness.packets import forwarded, mac_text
from tests.controller.harness import (
    C6,
    HOST_MAC,
    NETWORK,
    S6,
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
from tests.controller.test_nat_cases import INBOUND, forward

FULL_SEGMENT = tcp("A", 1001, 5001) / bytes(1460)


def too_big(source, destination, quoted, length=548):
    return ip(source, destination) / ICMP(type=3, code=4, nexthopmtu=1400) / bytes(quoted)[:length]


@pytest.mark.parametrize("length", [548, 28], ids=["pmtu-nat", "icmp-short-quote"])
def test_error_through_source_nat(wall, action, length):
    talk = Talk(wall, seen_port=None)
    Talk(wall, D, client_port=talk.client_port).open()  # so that the port changes too
    sent = talk.open().client_says(FULL_SEGMENT, flags="DF")
    wall.send("wan", too_big(R, N, sent, length))
    own = forwarded(talk.from_client(FULL_SEGMENT, flags="DF"))
    wall.expect("lan", forwarded(too_big(R, C, own, length)))
    talk.server_says(tcp("A", 5001, 2461))


def test_error_through_destination_nat_hides_the_inside(wall, action):
    wall.commit(policy(INBOUND.replace("allow", action), nat=[forward("tcp/80", f"{D}:8080")]))
    talk = Talk(wall, S, D, 8080, near="wan", far="lan", seen_as=None, dialled=(N, 80)).open()
    sent = talk.client_says(FULL_SEGMENT)
    wall.send("lan", too_big("10.0.0.254", S, sent))
    wall.expect("wan", forwarded(too_big(N, S, forwarded(talk.from_client(FULL_SEGMENT)))))
    answer = tcp("A", 5001, 2461) / bytes(1460)
    wall.send("wan", too_big(R, N, talk.server_says(answer)))
    wall.expect("lan", forwarded(too_big(R, D, forwarded(talk.from_server(answer)))))


def test_error_about_a_ping_restores_its_id(wall):
    for host in (D, C):
        wall.send("lan", ip(host, S) / ICMP(id=7))
        sent = wall.receive("wan")
    wall.send("wan", ip(R, N) / ICMP(type=11) / bytes(sent))
    own = forwarded(ip(C, S) / ICMP(id=7))
    wall.expect("lan", forwarded(ip(R, C) / ICMP(type=11) / bytes(own)))


def test_ipv6_error_reaches_its_session(wall, action):
    sent = Talk(wall, C6, S6, seen_as=None).open().client_says(FULL_SEGMENT)
    error = ip("2001:db8:2::99", C6) / ICMPv6PacketTooBig(mtu=1400) / bytes(sent)[:1000]
    wall.send("wan", error)
    wall.expect("lan", forwarded(error))


def test_icmp_unrelated(wall):
    talk = Talk(wall).open()
    unmapped = forwarded(talk.from_client(FULL_SEGMENT), src=N, sport=9)
    mapped = talk.at_server(talk.from_client(FULL_SEGMENT))
    redirect = ip(R, N) / ICMP(type=5) / bytes(mapped)[:28]
    wall.drops("icmp_unrelated", "wan", too_big(R, N, unmapped), too_big(R, D, mapped), redirect)
    assert len(wall.sessions()) == 1


@pytest.mark.parametrize(("client", "server"), [(C, S), (C6, S6)])
def test_traceroute_sees_the_firewall(wall, action, client, server):
    probe = Talk(wall, client, server, port=33434).from_client(UDP())
    probe.setfieldval("ttl" if client == C else "hlim", 1)
    wall.send("lan", probe)
    found = wall.receive("lan")
    assert (found.src, found.type) == (("10.0.0.1", 11) if client == C else ("2001:db8:1::1", 3))
    assert bytes(found).endswith(bytes(probe))


def test_a_narrow_link_reports_its_mtu_or_fragments(wall, action):
    talk = Talk(wall, server="203.0.113.2", far="narrow", seen_as="203.0.113.1")
    talk.client_says(UDP() / bytes(1252), flags="DF")
    wall.send("lan", talk.from_client(UDP() / bytes(1253), flags="DF"))
    found = wall.receive("lan")
    assert (found[ICMP].type, found[ICMP].code, found.nexthopmtu) == (3, 4, 1280)
    large = talk.from_client(UDP() / bytes(3000))
    wall.send("lan", large)
    wall.expect("narrow", *fragment(talk.at_server(large), 1256))
    wall.send("lan", ip(C6, "2001:db8:3::2") / UDP() / bytes(1233))
    assert wall.receive("lan")[ICMPv6PacketTooBig].mtu == 1280


def test_the_firewall_answers_ping_where_the_policy_permits(wall):
    wall.send("lan", *fragment(ip(C, "10.0.0.1") / ICMP(id=7) / bytes(2000), 1480))
    assert bytes(wall.receive("lan").payload) == bytes(ICMP(type=0, id=7) / bytes(2000))
    wall.send("lan", ip(C6, "2001:db8:1::1") / ICMPv6EchoRequest(id=7))
    reply = ip("2001:db8:1::1", C6) / ICMPv6EchoReply(id=7)
    assert bytes(wall.receive("lan"))[4:] == bytes(reply)[4:]  # but for its flow label
    wall.drops("policy", "wan", ip(S, N) / ICMP())


def test_reject_answers_a_datagram_with_an_error(wall):
    wall.commit(policy("{service: udp/69, action: reject}"))
    wall.send("lan", ip(C, S) / UDP(dport=69))
    found = wall.receive("lan")
    assert (found.dst, found[ICMP].type, found[ICMP].code) == (C, 3, 13)


@pytest.mark.parametrize("order", [1, -1], ids=["fragment-nat", "fragment-reorder"])
def test_fragments(wall, action, order):
    talk = Talk(wall)
    out, back = talk.from_client(UDP() / bytes(3000)), talk.from_server(UDP() / bytes(3000))
    wall.send("lan", *fragment(out, 1480)[::order])
    wall.expect("wan", *fragment(talk.at_server(out), 1480))
    wall.send("wan", *fragment(back, 1480)[::order])
    wall.expect("lan", *fragment(talk.at_client(back), 1480))
    denied = Talk(wall, port=23).from_client(UDP() / bytes(3000))
    wall.drops("denied", "lan", *fragment(denied, 1480)[::order], times=1)


def test_a_payload_across_fragments_is_inspected_whole(wall):
    wall.commit(policy(action="inspect"))
    bad = Talk(wall).from_client(UDP() / (bytes(1468) + b"FORBIDDEN" + bytes(1500)))
    before = wall.call("status")["servers"]["ids1"]["dropped"]
    wall.send("lan", *fragment(bad, 1480))
    wait_until(lambda: wall.call("status")["servers"]["ids1"]["dropped"] > before)
    Talk(wall).exchange_datagrams()  # and no fragment came out before it


def test_overlapping_fragments_are_dropped(wall):
    whole = Talk(wall).from_client(UDP() / bytes(3000), id=77)
    first, second, third = fragment(whole, 1480)
    overlap = fragment(whole, 1000)[1]
    wall.drops("fragment_overlap", "lan", first, overlap, second, third, times=3)


def test_ipv6_fragments(wall, action):
    def pieces(source, destination, ports, hops=64):
        udp = UDP(sport=ports[0], dport=ports[1]) / bytes(2000)
        return fragment6(ip(source, destination, hlim=hops) / IPv6ExtHdrFragment(id=9) / udp, 1280)

    port = Talk(wall).client_port
    wall.send("lan", *pieces(C6, S6, (port, 443)))
    wall.expect("wan", *pieces(C6, S6, (port, 443), 63))
    wall.send("wan", *pieces(S6, C6, (443, port))[::-1])
    wall.expect("lan", *pieces(S6, C6, (443, port), 63))
    wall.drops("denied", "lan", *pieces(C6, S6, (port, 23)), times=1)


def test_ip_options(wall, action):
    options = [IPOption_NOP()] * 3 + [IPOption_EOL()]
    talk = Talk(wall)
    talk.client_says(tcp("S", 1000), options=options)
    talk.server_says(tcp("SA", 5000, 1001), options=options)
    talk.client_says(tcp("A", 1001, 5001))
    talk.exchange_data()
    wall.drops("denied", "lan", Talk(wall, port=23).from_client(tcp("S"), options=options))
    routed = Talk(wall).from_client(tcp("S"), options=[IPOption_LSRR(routers=[R])])
    wall.drops("source_route", "lan", routed)


def test_options_do_not_get_a_session_past_the_handshake_or_its_end(wall):
    wall.commit(policy().replace("timeouts:", "timeouts:\n  tcp_opening: 2"))
    options = [IPOption_NOP()] * 4
    honest, blind = Talk(wall), Talk(wall)
    with wall.counting("ended_half_open"):
        for talk, ack in ((honest, 0x70000001), (blind, 1)):
            talk.client_says(tcp("S", 1000), options=options)
            talk.server_says(tcp("SA", 0x70000000, 1001), options=options)
            talk.client_says(tcp("A", 1001, ack), options=options)
    assert wall.states() == ["established"]
    with wall.counting("ended_closed"):
        honest.client_says(tcp("FA", 1001, 0x70000001), options=options)
        honest.server_says(tcp("FA", 0x70000001, 1002), options=options)


def behind_authentication(segment):
    authentication = bytes([6, 4]) + bytes(22)
    return ip(C6, S6, nh=51) / (authentication + bytes(ip(C6, S6) / segment)[40:])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda segment: ip(C6, S6) / IPv6ExtHdrHopByHop() / segment,
        lambda segment: ip(C6, S6) / IPv6ExtHdrDestOpt() / segment,
        lambda segment: ip(C6, S6) / IPv6ExtHdrHopByHop() / IPv6ExtHdrDestOpt() / segment,
        behind_authentication,
    ],
    ids=["hop-by-hop", "destination", "both", "authentication"],
)
def test_ipv6_extension_headers(wall, action, wrap):
    allowed = wrap(tcp("S", sport=Talk(wall).client_port, dport=443))
    wall.send("lan", allowed)
    wall.expect("wan", forwarded(allowed))
    wall.drops("denied", "lan", wrap(tcp("S", dport=23)))


def test_unparsable_extension_headers_are_dropped(wall):
    cut_short = ip(C6, S6, nh=60) / (bytes([6, 200]) + bytes(26))
    misplaced = ip(C6, S6) / IPv6ExtHdrDestOpt() / IPv6ExtHdrHopByHop() / tcp("S")
    wall.drops("malformed", "lan", cut_short, misplaced)
    wall.drops("source_route", "lan", ip(C6, S6) / IPv6ExtHdrRouting(addresses=[S6]) / tcp("S"))


def test_neighbour_discovery(wall):
    wall.commit(NETWORK)  # no rules, so everything is denied
    link = Ether(src=HOST_MAC, dst="33:33:ff:00:00:01")
    asked = link / ip("fe80::2", "ff02::1:ff00:1", hlim=255) / ICMPv6ND_NS(tgt="2001:db8:1::1")
    wall.send("lan", bytes(asked / ICMPv6NDOptSrcLLAddr(lladdr=HOST_MAC)))
    answer = Ether(wall.receive_frame("lan"))
    assert (answer[IPv6].dst, answer.hlim) == ("fe80::2", 255)
    assert (answer[ICMPv6ND_NA].tgt, answer.S) == ("2001:db8:1::1", True)
    assert answer.lladdr == mac_text(wall.policy.interfaces["lan"].mac)
    wall.drops("neighbour", "lan", ip(C6, S6, hlim=255) / ICMPv6ND_NA(tgt=C6))
    wall.drops("malformed", "lan", ip(C6, S6, hlim=64) / ICMPv6ND_NS(tgt=S6))
    assert wall.sessions() == []


def test_a_wire_passes_link_protocols_under_any_policy(wall):
    wall.commit(NETWORK)
    link = Ether(src=HOST_MAC, dst="01:80:c2:00:00:02")
    for frame in (
        link / ARP(psrc=C, pdst=D, hwsrc=HOST_MAC),
        link / ip("fe80::2", "ff02::1:ff00:1", hlim=255) / ICMPv6ND_NS(tgt=S6),
        Ether(src=HOST_MAC, dst=link.dst, type=0x8809) / Raw(bytes(110)),
        Ether(src=HOST_MAC, dst=link.dst, type=0x88CC) / Raw(bytes(46)),
    ):
        wall.send("right", bytes(frame))
        assert wall.receive_frame("left") == bytes(frame)


def test_packets_wait_for_a_neighbour_in_order(wall, action):
    wall.answers_neighbours = False
    host = f"192.0.2.{100 + (action == 'inspect')}"
    talk = Talk(wall, server=host)
    packets = [talk.from_client(UDP() / bytes([n])) for n in range(5)]
    wall.send("lan", packets[0])
    asked = Ether(wall.receive_frame("wan"))
    wall.answers_neighbours = True
    assert (asked.pdst, asked.psrc) == (host, N)
    wall.send("lan", *packets[1:])
    wall.expect("wan", *map(talk.at_server, packets))  # once it has asked again


@pytest.mark.parametrize(
    ("reason", "packet"),
    [
        ("land", ip(C, C) / tcp("S")),
        ("land", ip(C6, C6) / tcp("S")),
        ("bad_flags", ip(C, S) / tcp("SF")),
        ("bad_flags", ip(C, S, options=[IPOption_NOP()] * 4) / tcp("SR")),
        ("bad_length", ip(C, S) / tcp("S", dataofs=8)),
        ("bad_length", ip(C, S, len=900) / tcp("S")),
        ("bad_length", ip(C, S) / UDP(len=4)),
        ("bad_checksum", IP(src=C, dst=S, chksum=1) / tcp("S")),
        ("spoofed", ip(S, "198.51.100.11") / tcp("S")),
        ("spoofed", ip(S, "198.51.100.11", options=[IPOption_NOP()] * 4) / tcp("S")),
        ("spoofed", ip("127.0.0.1", S) / tcp("S")),
    ],
)
def test_screens(wall, reason, packet):
    wall.drops(reason, "lan", packet)
    assert wall.sessions() == []
