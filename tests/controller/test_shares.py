"""One host cannot use up the NAT ports, and what is over is soon given back."""

import time

import pytest
from scapy.layers.inet import UDP

from fanwall.flows import Flow
from fanwall.policy.decision import SourceChoice
from fanwall.policy.model import SourceNatKind
from fanwall.program.pipeline import Pipeline
from fanwall_controller.sessions.nat import Mappings, reserved_ports
from fanwall_lab.waiting import wait_until
from tests.controller.harness import C6, S6, C, D, S, Talk, ip, policy

ROOMY = "{new_sessions: 99999, new_sessions_per_source: 99999}"


def burst(wall, talk, count):
    """Sends first packets from that many ports, and returns what became of them."""
    before = wall.counts()
    frame = wall.frame(talk.near, talk.from_client(UDP(chksum=0)))
    for start in range(1, count + 1, 32):
        ports = range(start, min(start + 32, count + 1))
        wall.send(talk.near, *(frame[:-8] + port.to_bytes(2) + frame[-6:] for port in ports))
        wait_until(lambda: (wall.counts() - before)["new_session"] == ports[-1])  # noqa: B023
    counts = wall.counts() - before
    for _ in range(counts["opened"]):
        wall.receive_frame(talk.far)
    return counts


def masquerade(ports):
    nat = f"{{to: outside, masquerade: true, ports: 30000-{30000 + ports - 1}}}"
    return policy("{from: guests, action: allow}", nat=[nat], more=f"zones: {{inside: {ROOMY}}}")


def test_one_host_leaves_others_some_ports_to_its_resolver(wall):
    wall.commit(masquerade(64))
    counts = burst(wall, Talk(wall, C, port=53), 80)
    assert 48 <= counts["opened"] <= 48 + 4
    assert counts["source_ports"] == 80 - counts["opened"]
    for host in range(3, 15):
        Talk(wall, f"10.0.0.{host}", port=53).exchange_datagrams()
    Talk(wall, C, "198.51.100.11", port=53).exchange_datagrams()


def test_many_hosts_of_one_zone_leave_another_zone_some_ports(wall):
    wall.commit(masquerade(512))
    refused = sum(
        burst(wall, Talk(wall, f"10.0.0.{host}", port=53), 32)["source_ports"]
        for host in range(2, 20)
    )
    assert refused >= 18 * 32 - 512
    for _ in range(16):
        Talk(wall, "10.0.30.2", port=53, near="thirty").exchange_datagrams()


def test_two_hosts_leave_a_third_some_of_their_zones_sessions(wall):
    wall.commit(policy(more="zones: {inside: {sessions: 40}}"))
    assert [burst(wall, Talk(wall, host), 30)["opened"] for host in (C, D)] == [20, 10]
    Talk(wall, "10.0.0.4").exchange_datagrams()


def test_two_zones_leave_a_third_some_of_the_table(wall):
    greedy = ROOMY.replace("}", ", sessions_per_source: 99999}")
    rule = "{from: [outside, right], action: allow}"
    wall.commit(policy(rule, more=f"zones: {{left: {greedy}, right: {greedy}}}"))
    room = wall.call("status")["capacity"] // 8  # of IPv6
    wall.fill(Talk(wall, C6, S6, near="left", far="right"), room * 3 // 4)
    second = Talk(wall, S6, "2001:db8:1::9", near="right", far="left")
    wall.fill(second, room // 4 * 3 // 4)
    wall.drops("zone_sessions", "right", second.from_client(UDP()))
    Talk(wall, "2001:db8:1::3", S6, seen_as=None).exchange_datagrams()


def test_answered_queries_end_within_seconds_and_other_sessions_stay(wall):
    answered = [Talk(wall, port=port).exchange_datagrams() for port in (53, 123, 161)]
    both_kinds = Talk(wall, port=53).exchange_datagrams().exchange_datagrams()
    unanswered, half_answered = Talk(wall, port=53), Talk(wall, port=53).exchange_datagrams()
    for talk in (unanswered, half_answered):
        talk.client_says(UDP() / b"query")
    tunnel = Talk(wall, port=53)
    for _ in range(10):
        tunnel.exchange_datagrams()
    peers = Talk(wall, server=S, port=123, client_port=123).exchange_datagrams()
    staying = [unanswered, half_answered, tunnel, peers, Talk(wall).exchange_datagrams()]

    def open_ports():
        return {session["source_port"] for session in wall.sessions()}

    ending = {talk.client_port for talk in (*answered, both_kinds)}
    wait_until(lambda: not ending & open_ports(), 30)  # a quarter of the timeout for other UDP
    assert open_ports() == {talk.client_port for talk in staying}
    for talk in staying:
        talk.server_says(UDP() / b"late")


@pytest.mark.long
def test_a_stated_timeout_for_dns_holds_after_the_answer(wall):
    wall.commit(policy().replace("services: {", "services: {udp/53: 1m, "))
    talk = Talk(wall, port=53).exchange_datagrams()
    time.sleep(10)
    talk.server_says(UDP() / b"late")


@pytest.mark.long
def test_with_the_default_ports_a_host_that_asks_without_end_leaves_some():
    mappings, choice = Mappings(), SourceChoice(SourceNatKind.MASQUERADE, ((9, 9),), None, 0)
    taken = set()

    def ask(host, port, held):
        inside = Flow(4, 17, host, 8, port, 53)
        reserved = reserved_ports(inside, choice, held, len(taken))
        outside = mappings.choose(inside, choice, lambda flow: flow not in taken, reserved)
        if outside:
            mappings.hold(*inside[1:3], inside.source_port, outside.source, outside.source_port)
            taken.add(outside)
        return outside is not None

    for port in range(65536):  # the reserved ones first, while it may still have them
        ask(1, port, len(taken))
    assert len(taken) <= 64512 * 13 // 16
    assert all(ask(2, 40000 + held, held) for held in range(80))


@pytest.mark.long
def test_a_host_with_endless_addresses_leaves_other_interfaces_room_for_neighbours(wall):
    wall.commit(policy("{from: inside, action: allow, stateless: true}", nat=()))
    room, before = Pipeline.load().size("neighbours6"), wall.counts()
    delivered = 0

    def all_dealt_with():
        nonlocal delivered
        delivered += len(wall.drain())
        return delivered + (wall.counts() - before)["shed_unresolved"] == sent

    for sent in range(32, room + 1, 32):
        hosts = (f"2001:db8:2::1:{n:x}" for n in range(sent - 32, sent))
        wall.send("lan", *(ip(C6, host) / UDP() for host in hosts))
        wait_until(all_dealt_with)
    assert room * 7 // 8 < delivered <= room * 15 // 16
    wall.send("lan", ip(C6, "2001:db8:3::77") / UDP())
    assert wall.receive("narrow").dst == "2001:db8:3::77"
    wall.firewall.start_switch()  # the tests that follow need the room
    wall.firewall.start_controller()
    wall.firewall.wait_ready()
