"""A neighbour sends the same frames to the firewall and to a Linux router, and compares."""

import select
import socket
import time
from contextlib import ExitStack
from itertools import count

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_RR, fragment
from scapy.layers.inet6 import (
    ICMPv6EchoRequest,
    ICMPv6MLQuery2,
    ICMPv6MLReport2,
    ICMPv6ND_NS,
    ICMPv6ND_RA,
    ICMPv6ND_RS,
    ICMPv6NDOptPrefixInfo,
    ICMPv6NDOptSrcLLAddr,
    IPv6,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
    RouterAlert,
    fragment6,
)
from scapy.layers.l2 import ARP, Ether

from fanwall.errors import FanwallError
from fanwall.stack.client import end_stack
from fanwall_lab.firewall import Settings
from fanwall_lab.namespaces import Namespace, add_veth
from fanwall_lab.rig import rig
from fanwall_lab.waiting import wait_until

MAC, HOST_MAC, EVERYONE = "02:00:00:00:00:01", "02:00:00:00:00:aa", "ff:ff:ff:ff:ff:ff"
OWN, OWN6, OWN_LINK, ANYCAST = "10.0.0.1", "2001:db8::1", "fe80::ff:fe00:1", "2001:db8::"
HOST, HOST6, HOST_LINK = "10.0.0.2", "2001:db8::2", "fe80::2"
POLICY = f"""
interfaces:
  lan: {{port: 1, zone: inside, mac: "{MAC}", addresses: [{OWN}/24, "{OWN6}/64"]}}
rules:
  - {{name: all, to: self, action: allow}}
"""
_numbers = count(1)


def frame(packet, to=MAC):
    if IPv6 in packet and packet[IPv6].dst.startswith("ff"):
        to = "33:33:" + socket.inet_pton(socket.AF_INET6, packet[IPv6].dst)[12:].hex(":")
    return bytes(Ether(src=HOST_MAC, dst=to) / packet)


def arp(source, sought, to=EVERYONE, op=1):
    return [frame(ARP(op=op, hwsrc=HOST_MAC, psrc=source, pdst=sought), to)]


def solicit(source, sought, to=None):
    group = "ff02::1:ff" + socket.inet_pton(socket.AF_INET6, sought)[13:].hex(":", 2)
    asking = IPv6(src=source, dst=to or group, hlim=255) / ICMPv6ND_NS(tgt=sought)
    return [frame(asking if source == "::" else asking / ICMPv6NDOptSrcLLAddr(lladdr=HOST_MAC))]


def ping(to, data=b"", **fields):
    return IP(src=HOST, dst=to, **fields) / ICMP(id=next(_numbers)) / data


def ping6(source, to, *between, data=b""):
    packet = IPv6(src=source, dst=to)
    for header in (*between, ICMPv6EchoRequest(id=next(_numbers), data=data)):
        packet /= header
    return packet


def query(to, group="::"):
    alert = IPv6ExtHdrHopByHop(options=[RouterAlert()])
    return [
        frame(IPv6(src=HOST_LINK, dst=to, hlim=1) / alert / ICMPv6MLQuery2(mrd=1, mladdr=group))
    ]


# What the neighbour sends, and how many frames it gets back.
CASES = {
    "ARP": (arp(HOST, OWN), 1),
    "ARP by unicast": (arp(HOST, OWN, MAC), 1),
    "ARP probe": (arp("0.0.0.0", OWN), 1),
    "ARP for another host": (arp(HOST, "10.0.0.3"), 0),
    "ARP that claims our address": (arp(OWN, OWN), 0),
    "ARP from our address": (arp(OWN, HOST), 0),
    "ND": (solicit(HOST6, OWN6), 1),
    "ND by unicast": (solicit(HOST6, OWN6, OWN6), 1),
    "ND for link-local": (solicit(HOST_LINK, OWN_LINK), 1),
    "ND for anycast": (solicit(HOST6, ANYCAST), 1),
    "ND for another host": (solicit(HOST6, "2001:db8::3"), 0),
    "DAD": (solicit("::", OWN6), 1),
    "DAD for link-local": (solicit("::", OWN_LINK), 1),
    "router solicitation": ([frame(IPv6(src=HOST_LINK, dst="ff02::2") / ICMPv6ND_RS())], 0),
    "router advertisement": (
        [
            frame(
                IPv6(src=HOST_LINK, dst="ff02::1")
                / ICMPv6ND_RA()
                / ICMPv6NDOptPrefixInfo(prefix="2001:db8:9::")
            )
        ],
        0,
    ),
    "MLD query": (query("ff02::1"), 1),
    "MLD query for one group": (query("ff02::2", "ff02::2"), 1),
    "ping": ([frame(ping(OWN, b"data", tos=0x28))], 1),
    "ping on its last hop": ([frame(ping(OWN, ttl=1))], 1),
    "ping that records its route": (
        [frame(ping(OWN, options=IPOption_RR(routers=["0.0.0.0"] * 4)))],
        1,
    ),
    "ping in fragments": ([frame(each) for each in fragment(ping(OWN, bytes(2000)), 600)], 2),
    "ping to broadcast": ([frame(ping("10.0.0.255"), EVERYONE)], 0),
    "ping6": ([frame(ping6(HOST6, OWN6))], 1),
    "ping6 to link-local": ([frame(ping6(HOST_LINK, OWN_LINK))], 1),
    "ping6 from link-local": ([frame(ping6(HOST_LINK, OWN6))], 1),
    "ping6 to link-local from afar": ([frame(ping6(HOST6, OWN_LINK))], 1),
    "ping6 to all nodes": ([frame(ping6(HOST_LINK, "ff02::1"))], 1),
    "ping6 to all routers": ([frame(ping6(HOST_LINK, "ff02::2"))], 1),
    "ping6 to a solicited-node group": ([frame(ping6(HOST_LINK, "ff02::1:ff00:1"))], 1),
    "ping6 to anycast": ([frame(ping6(HOST6, ANYCAST))], 1),
    "ping6 with options": ([frame(ping6(HOST6, OWN6, IPv6ExtHdrDestOpt()))], 1),
    "ping6 in fragments": (
        [
            frame(each)
            for each in fragment6(ping6(HOST6, OWN6, IPv6ExtHdrFragment(), data=bytes(2000)), 1280)
        ],
        2,
    ),
    "ping6 to all nodes in fragments": (
        [
            frame(each)
            for each in fragment6(
                ping6(HOST_LINK, "ff02::1", IPv6ExtHdrFragment(), data=bytes(2000)), 1280
            )
        ],
        2,
    ),
    "closed TCP port": ([frame(IP(src=HOST, dst=OWN) / TCP(dport=81))], 1),
    "closed UDP port": ([frame(IP(src=HOST, dst=OWN) / UDP(dport=33434))], 1),
    "closed UDP port over IPv6": ([frame(IPv6(src=HOST6, dst=OWN6) / UDP(dport=33434))], 1),
    "closed UDP port on link-local": (
        [frame(IPv6(src=HOST_LINK, dst=OWN_LINK) / UDP(dport=33434))],
        1,
    ),
    "unknown protocol": ([frame(IP(src=HOST, dst=OWN, proto=253) / b"data")], 1),
}


def groups_in(seen):
    """Scapy takes each record of an MLD report for the payload of the one before."""
    first = seen.records if ICMPv6MLReport2 in seen else []
    return {(each.rtype, each.dst) for record in first for each in record.iterpayloads()}


def comparable(data):
    """A frame, less what Linux draws at random."""
    seen = Ether(data)
    if IP in seen:
        seen[IP].id = seen[IP].chksum = 0
    if IPv6 in seen:
        seen[IPv6].fl = 0
    if IPv6ExtHdrFragment in seen:
        seen[IPv6ExtHdrFragment].id = 0
    if ICMPv6MLReport2 in seen:
        return seen[IPv6].src, groups_in(seen)
    return repr(seen)


class Neighbour:
    def __init__(self, cable):
        self._cable = cable

    def send(self, frames):
        for each in frames:
            self._cable.send(each)

    def receive(self, seconds=10):
        """The next frame, other than a question about us. None if none comes."""
        deadline = time.monotonic() + seconds
        while select.select([self._cable], [], [], max(deadline - time.monotonic(), 0))[0]:
            data, address = self._cable.recvfrom(65536)
            seen = Ether(data)
            asks = ARP in seen and seen.op == 1 and seen.pdst != seen.psrc
            asks |= ICMPv6ND_NS in seen and seen[IPv6].src != "::"
            if address[2] != socket.PACKET_OUTGOING and not asks:
                return data
        return None

    def until_quiet(self):
        """Linux repeats a report within a second."""
        return [Ether(data) for data in iter(lambda: self.receive(1.5), None)]

    def ask(self, frames, answers):
        self.send([*arp(HOST, OWN), *solicit(HOST6, OWN6), *solicit(HOST_LINK, OWN_LINK)])
        assert all(self.receive() for _ in range(3))
        self.send(frames)
        got = [comparable(data) for _ in range(answers) if (data := self.receive(3))]
        self.send(arp("10.0.0.99", OWN))  # whatever comes before its answer is one too many
        while (
            Ether(data := self.receive()).fields.get("type") != 0x806
            or Ether(data).pdst != "10.0.0.99"
        ):
            got.append(comparable(data))
        return got


@pytest.fixture(scope="module")
def routers(switch_kind, tmp_path_factory):
    directory = tmp_path_factory.mktemp("router")
    (directory / "policy.yaml").write_text(POLICY)
    with ExitStack() as stack:
        linux, far = (stack.enter_context(Namespace.create()) for _ in range(2))
        add_veth(linux, "lan", far, "cable")
        cable = stack.enter_context(far.packet_socket("cable"))
        linux.run("ip", "link", "set", "lan", "down", "address", MAC)
        linux.sysctl("ipv4/ip_forward", 1)
        linux.sysctl("ipv6/conf/all/forwarding", 1)
        linux.sysctl("ipv6/conf/lan/disable_ipv6", 0)
        for address in (f"{OWN}/24", f"{OWN6}/64"):
            linux.run("ip", "address", "add", address, "dev", "lan")
        linux.run("ip", "link", "set", "lan", "up")
        settings = Settings(policy_file=directory / "policy.yaml", switch=switch_kind)
        running = stack.enter_context(rig(settings, directory))
        wait_until(lambda: not linux.run("ip", "address", "show", "tentative"))
        both = Neighbour(running.interface("lan")), Neighbour(cable)
        yield running.firewall, both, [neighbour.until_quiet() for neighbour in both]


def test_it_joins_the_same_groups_and_checks_the_same_addresses(routers):
    def said(frames):
        groups = {group for seen in frames for _, group in groups_in(seen)}
        return groups, {seen.tgt for seen in frames if ICMPv6ND_NS in seen}

    ours, linux = map(said, routers[2])
    assert "ff02::2" in linux[0] and linux[1] == {OWN6, OWN_LINK}
    assert ours == linux


@pytest.mark.parametrize("case", CASES)
def test_it_answers_the_same(routers, case):
    frames, answers = CASES[case]
    ours, linux = (neighbour.ask(frames, answers) for neighbour in routers[1])
    assert len(linux) == answers
    assert ours == linux


def test_without_a_stack_it_answers_by_itself_and_says_what_is_missing(routers):
    firewall, both, _ = routers
    firewall.controller.stop()
    end_stack(firewall.run_directory)
    (firewall.run_directory / "stack.sock").mkdir()  # so no keeper can start
    firewall.start_controller()
    firewall.wait_ready()
    for case in ("ARP", "ND", "DAD", "ping on its last hop", "ping6"):
        ours, linux = (neighbour.ask(*CASES[case]) for neighbour in both)
        assert ours == linux, case
    lack = 'policy.yaml:5: rule "all" needs the firewall\'s own stack, and there is none: '
    (problem,) = firewall.status()["problems"]
    assert lack in problem["message"]
    path = str(firewall.settings.policy_file)
    with pytest.raises(FanwallError, match=lack):
        firewall.call("commit", path=path, text=POLICY + "pickup: 1s")
    firewall.call("commit", path=path, text=POLICY.replace("to: self,", "to: self, service: ping,"))
    assert firewall.status()["problems"] == []
