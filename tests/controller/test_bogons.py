"""A feed of bogons stops forged addresses, and not what a link or the site itself needs."""

import pytest
from scapy.layers.inet import UDP, IPOption_Router_Alert
from scapy.layers.inet6 import (
    ICMPv6MLReport2,
    ICMPv6ND_NA,
    ICMPv6ND_NS,
    ICMPv6ND_RA,
    ICMPv6NDOptSrcLLAddr,
    IPv6ExtHdrHopByHop,
    RouterAlert,
)
from scapy.layers.l2 import Ether

from tests.controller.harness import C6, HOST_MAC, S6, C, N, S, Talk, ip, policy
from tests.controller.test_changes import block

LINK_BOGONS = "0.0.0.0/8\n224.0.0.0/3\n::/8\nfe80::/10\nff00::/8\n"
ANSWERS = "{from: right, action: allow}"
ROUTER, HOST = "fe80::1", "fe80::2"

LINK_TRAFFIC = {
    "DHCP discover": ip("0.0.0.0", "255.255.255.255") / UDP(sport=68, dport=67),
    "DHCP offer": ip("10.0.0.9", "255.255.255.255") / UDP(sport=67, dport=68),
    "VRRP": ip(C, "224.0.0.18", proto=112, ttl=255) / bytes(20),
    "OSPF": ip(C, "224.0.0.5", proto=89, ttl=1) / bytes(44),
    "IGMP": ip("0.0.0.0", "224.0.0.1", proto=2, options=IPOption_Router_Alert()) / bytes(8),
    "DHCPv6 solicit": ip(HOST, "ff02::1:2") / UDP(sport=546, dport=547),
    "DHCPv6 reply": ip(ROUTER, HOST) / UDP(sport=547, dport=546),
    "OSPFv3": ip(ROUTER, "ff02::5", nh=89) / bytes(36),
    "DAD": ip("::", "ff02::1:ff00:2") / ICMPv6ND_NS(tgt=C6),
    "advertisement": ip(ROUTER, "ff02::1") / ICMPv6ND_RA(),
    "advertisement to one host": ip(ROUTER, C6) / ICMPv6ND_RA(),
    "neighbour's answer": ip(ROUTER, C6) / ICMPv6ND_NA(tgt=ROUTER),
    "MLD": ip("::", "ff02::16") / IPv6ExtHdrHopByHop(options=RouterAlert()) / ICMPv6MLReport2(),
}
FORGED = [
    ip(source, destination) / UDP(sport=68, dport=67)
    for source, destination in [
        ("0.0.0.0", C),
        ("0.1.2.3", "255.255.255.255"),
        ("224.0.0.18", C),
        ("255.255.255.255", C),
        ("240.0.0.1", "224.0.0.18"),
        (C, "240.0.0.1"),
        (C, "0.0.0.0"),
        ("::", C6),
        ("::1", "ff02::1"),
        (HOST, C6),
        ("ff02::1", C6),
    ]
]


@pytest.fixture
def feed(wall, tmp_path):
    def commit(text, *rules, more=""):
        (tmp_path / "bogons.txt").write_text(text)
        wall.commit(policy(*rules, more=f"block_lists: {tmp_path / 'bogons.txt'}\n{more}"))

    return commit


def crosses(wall, packet):
    wall.send("left", packet)
    wall.expect("right", packet)


def test_link_traffic_crosses_a_wire(wall, feed):
    feed(LINK_BOGONS)
    for packet in LINK_TRAFFIC.values():
        crosses(wall, packet)


@pytest.mark.parametrize("stateless", ["true", "false"])
def test_forged_addresses_do_not(wall, feed, stateless):
    feed(LINK_BOGONS, f"{{from: left, action: allow, stateless: {stateless}}}")
    wall.drops("block_list", "left", *FORGED)


def test_link_traffic_still_needs_a_rule(wall, feed):
    feed(LINK_BOGONS)
    wall.drops("policy", "right", LINK_TRAFFIC["DHCP discover"])


def test_a_new_feed_ends_no_session_of_link_traffic(wall, feed):
    crosses(wall, LINK_TRAFFIC["VRRP"])
    crosses(wall, FORGED[0])
    feed(LINK_BOGONS)
    assert [session["destination"] for session in wall.sessions()] == ["224.0.0.18"]


@pytest.mark.parametrize(
    ("address", "name"), [(ROUTER, "advertisement"), ("224.0.0.18", "VRRP"), (C, "OSPF")]
)
def test_an_entry_for_one_neighbour_or_group_is_meant(wall, feed, address, name):
    feed(LINK_BOGONS)
    block(wall, "add", address)
    try:
        wall.drops("block_list", "left", LINK_TRAFFIC[name])
    finally:
        wall.commit(policy())
        block(wall, "remove", address)


def test_nothing_stays_behind_when_the_feed_goes_after_a_restart(wall, feed):
    feed(LINK_BOGONS)
    wall.firewall.start_controller()
    wall.firewall.wait_ready()
    crosses(wall, LINK_TRAFFIC["DHCPv6 reply"])
    wall.drops("block_list", "left", *FORGED)
    wall.commit(policy())
    for packet in FORGED:
        crosses(wall, packet)


def test_neighbours_are_found_on_a_routed_interface(wall, feed):
    feed(LINK_BOGONS)
    Talk(wall, "2001:db8:1::77", "2001:db8:2::77", seen_as=None).exchange_datagrams()
    block(wall, "add", S6)
    try:
        asking = ip(S6, "2001:db8:2::1") / ICMPv6ND_NS(tgt="2001:db8:2::1")
        wall.send("wan", asking / ICMPv6NDOptSrcLLAddr(lladdr=HOST_MAC))
        assert ICMPv6ND_NA in Ether(wall.receive_frame("wan"))
    finally:
        block(wall, "remove", S6)


def test_a_feed_with_the_private_ranges_spares_the_sites_own_networks(wall, feed):
    feed(f"10.0.0.0/8\n{N}\n", ANSWERS, more="home_networks: 10.7.0.0/16")
    Talk(wall).exchange_datagrams()
    Talk(wall, "10.7.0.2", near="left", far="right", seen_as=None).exchange_datagrams()
    wall.drops("block_list", "lan", ip(C, "10.9.9.9") / UDP())
    wall.drops("block_list", "right", ip("10.9.9.9", "10.7.0.2") / UDP())
    wall.drops("spoofed", "wan", ip("10.0.0.3", C) / UDP())


def test_a_feed_that_names_an_inside_network_blocks_it(wall, feed):
    feed("10.0.0.0/23\n")
    wall.drops("block_list", "lan", ip(C, S) / UDP())
