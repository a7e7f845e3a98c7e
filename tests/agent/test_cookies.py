"""A real server's answers to the switch's CHALLENGEs."""

from collections import Counter
from itertools import count

import pytest
from scapy.layers.inet import IP, TCP, UDP, Ether
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Dot1AD, Dot1Q

from fanwall.headers import Kind, add_shim
from tests.agent.talk import CLIENT, Tcp

CLIENT_MAC, SERVER_MAC = "02:00:00:00:00:01", "02:00:00:00:00:02"
INTERFACE = 3
OUTCOMES = "challenged", "proofs", "bad_proofs", "vouched", "unfit", "unanswered"
TAGS = [(), (Dot1Q(vlan=7, prio=5),), (Dot1AD(vlan=9), Dot1Q(vlan=7))]

_hosts = count(1)


def new_client(version=4, tags=()):
    """The headers up to IP of an address that no other test has proved."""
    link, number = Ether(src=CLIENT_MAC, dst=SERVER_MAC), next(_hosts)
    for tag in tags:
        link /= tag
    if version == 4:
        return link / IP(src=f"100.64.{number // 256}.{number % 256}", dst="198.51.100.2")
    return link / IPv6(src=f"2001:db8::{number:x}", dst="2001:db8:1::2")


def challenge(bed, *packets):
    """Returns what the counters gained, and the answers."""

    def counts():
        return Counter({name: bed.heartbeat[name] for name in OUTCOMES})

    before, bed.answers = counts(), []
    for packet in packets:
        bed.send(add_shim(bytes(packet), kind=Kind.CHALLENGE, interface=INTERFACE))
    bed.until(lambda: (counts() - before).total() == len(packets))
    return counts() - before, bed.answers


def proof_of(answer):
    """The RST with which a host meets a wrong acknowledgement."""
    packet = Ether(answer)
    ip, tcp = packet[TCP].underlayer, packet[TCP]
    packet.src, packet.dst, ip.src, ip.dst = packet.dst, packet.src, ip.dst, ip.src
    ip.remove_payload()
    return packet / TCP(sport=tcp.dport, dport=tcp.sport, flags="R", seq=tcp.ack)


def test_a_cookie_goes_back_the_way_that_its_syn_came(bed):
    syns = [new_client(version, tags) / TCP(seq=5) for version in (4, 6) for tags in TAGS]
    gained, answers = challenge(bed, *syns)

    assert gained == {"challenged": len(syns)}
    for syn, (shim, frame) in zip(syns, answers, strict=True):
        assert (shim["kind"], shim["interface"], shim["back"]) == (Kind.COOKIE, INTERFACE, 1)
        assert len(frame) == len(syn)
        assert Ether(frame)[TCP].flags == "SA"
        reset = proof_of(frame)
        assert (5 - reset[TCP].seq) % 2**32 < 2**16
        link_bytes = len(syn) - len(syn[TCP].underlayer)
        assert bytes(reset)[:link_bytes] == bytes(syn)[:link_bytes]


@pytest.mark.parametrize("server", ["bed", "cramped"])
def test_a_syn_passes_unchanged_once_its_source_has_answered(server, request):
    """The second server has two workers, each with its own key and table."""
    bed = request.getfixturevalue(server)
    clients = [new_client(version, tags) for version in (4, 6) for tags in TAGS for _ in range(8)]
    _, answers = challenge(bed, *(client / TCP(sport=1000) for client in clients))
    assert challenge(bed, *(proof_of(frame) for _, frame in answers)) == ({"proofs": 48}, [])

    syns = [bytes(client / TCP(sport=2000, flags="SEC") / b"early data") for client in clients]
    gained, answers = challenge(bed, *syns)
    assert gained == {"vouched": 48}
    assert sorted(frame for _, frame in answers) == sorted(syns)
    assert {(shim["kind"], shim["back"]) for shim, _ in answers} == {(Kind.PROVEN, 0)}


def test_a_wrong_reset_proves_nothing(bed):
    syn = new_client() / TCP()
    _, [(_, cookie)] = challenge(bed, syn)
    wrong = proof_of(cookie)
    wrong[TCP].seq ^= 1
    assert challenge(bed, wrong, syn)[0] == {"bad_proofs": 1, "challenged": 1}


def test_nothing_answers_a_damaged_segment_or_a_group_of_hosts(bed):
    link = Ether(src=CLIENT_MAC, dst=SERVER_MAC)
    unfit = [
        new_client() / TCP(chksum=1),
        *(new_client() / TCP(flags=flags) for flags in ("SA", "SR", "SF", "RA", "")),
        new_client() / UDP(),
        bytes(new_client() / TCP())[:-1],
        Ether(src="ff:ff:ff:ff:ff:ff", dst=SERVER_MAC) / new_client().payload / TCP(),
        *(link / IP(src=each, dst="10.0.0.1") / TCP() for each in ("224.0.0.1", "0.0.0.0")),
        link / IP(src="10.0.0.1", dst="255.255.255.255") / TCP(),
        *(link / IPv6(src=each, dst="2001:db8::1") / TCP() for each in ("ff02::1", "::")),
    ]
    assert challenge(bed, *unfit) == ({"unfit": len(unfit)}, [])


def test_a_flood_that_overruns_its_ring_costs_inspection_no_packet(bed):
    talk, syn = Tcp(bed).open(), bytes(new_client() / TCP())
    bed.settle()
    before = bed.heartbeat
    with bed.frozen("agents"):
        for _ in range(5000):
            bed.send(add_shim(syn, kind=Kind.CHALLENGE))
        talk.exchange(CLIENT)
    bed.settle()
    bed.until(lambda: sum(bed.heartbeat[name] - before[name] for name in OUTCOMES) == 5000)
    assert talk.slot.missing == []
    assert bed.heartbeat["unanswered"] > before["unanswered"]
    assert bed.heartbeat["overruns"] == before["overruns"]
