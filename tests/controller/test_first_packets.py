"""A new flow's later packets must not overtake those that the controller holds."""

import time
from itertools import count

import pytest
from scapy.layers.inet import UDP
from scapy.layers.l2 import Ether

from fanwall.headers import CONSTANTS
from fanwall_lab.switches import SwitchKind
from fanwall_lab.waiting import wait_until
from tests.controller.harness import C6, S6, N, Talk, policy, tcp
from tests.controller.test_tcp_cases import wait_for_alert

# The faults that these tests look for showed in most flows, so five flows seldom miss one.
FLOWS, DATAGRAMS = 5, 20
OVERLOAD = ("punt_rate", "source_limit", "shed_held", "overload")
_new_hosts = count(200)


def numbered(wall, name, packet):
    """Copies of a datagram that end in their numbers. Its checksum must be off."""
    frame = wall.frame(name, packet)
    return [frame[:-1] + bytes([number]) for number in range(DATAGRAMS)]


def stream(wall, name, frames):
    for frame in frames:
        wall.send(name, frame)
        time.sleep(0.001)


def order_of_arrival(wall, talk):
    stream(wall, talk.near, numbered(wall, talk.near, talk.from_client(UDP(chksum=0) / bytes(32))))
    return [wall.receive_frame(talk.far)[-1] for _ in range(DATAGRAMS)]


def assert_in_order(wall, talks):
    assert [order_of_arrival(wall, talk) for talk in talks] == [list(range(DATAGRAMS))] * FLOWS


def test_a_new_flow_arrives_in_order(wall, action):
    assert_in_order(wall, (Talk(wall) for _ in range(FLOWS)))


def test_a_new_flow_to_an_unknown_neighbour_arrives_in_order(wall, action):
    assert_in_order(wall, (Talk(wall, server=f"192.0.2.{next(_new_hosts)}") for _ in range(FLOWS)))


def test_a_new_flow_to_a_forwarded_port_arrives_in_order(wall):
    forward = f'{{destination: {N}, service: udp/53, forward_to: "10.0.20.2:5353"}}'
    wall.commit(policy("{service: udp/5353, action: allow}", nat=(forward,)))
    ends = {"client": "198.51.100.7", "near": "wan", "far": "twenty", "dialled": (N, 53)}
    assert_in_order(wall, (Talk(wall, **ends) for _ in range(FLOWS)))


def test_two_sides_that_start_at_once_are_each_in_order(wall):
    wall.commit(policy("{from: right, action: allow}"))
    for _ in range(FLOWS):
        talk = Talk(wall, near="left", far="right", seen_as=None)
        forth = numbered(wall, "left", talk.from_client(UDP(chksum=0) / bytes(32)))
        back = numbered(wall, "right", talk.from_server(UDP(chksum=0) / bytes(32)))
        for one, other in zip(forth, back, strict=True):
            wall.send("left", one)
            stream(wall, "right", [other])
        found = wall.collect(2 * DATAGRAMS)
        assert [frame for name, frame in found if name == "right"] == forth
        assert [frame for name, frame in found if name == "left"] == back


@pytest.mark.parametrize("ends", [{}, {"client": C6, "server": S6, "seen_as": None}])
def test_a_flow_that_pauses_leaves_the_controller(wall, ends):
    talk = Talk(wall, **ends)
    talk.client_says(UDP() / b"first")
    before = wall.counts()
    talk.exchange_datagrams()
    assert (wall.counts() - before).keys() & {"held", "new_session", "express"} == {"express"}


def test_each_packet_of_a_first_burst_is_passed_or_counted(wall, switch_kind):
    if switch_kind is not SwitchKind.EMBEDDED:
        pytest.skip("BMv2 loses a burst in queues that it does not count")
    talk, copies = Talk(wall), 2 * CONSTANTS["HOLD_CREDIT"]
    before = wall.counts()
    wall.send("lan", *[wall.frame("lan", talk.from_client(UDP() / bytes(32)))] * copies)

    def since():
        return wall.counts() - before

    def accounted_for():
        counts = since()
        return counts["express"] + sum(counts[cause] for cause in OVERLOAD) == copies

    wait_until(accounted_for, 20, "every copy to be passed or counted")
    assert since()["held"] <= CONSTANTS["HOLD_CREDIT"]
    wall.collect(since()["express"])


def test_a_flow_to_a_silent_host_is_still_inspected(wall):
    wall.commit(policy(action="inspect"))
    wall.answers_neighbours = False
    talk = Talk(wall, server=f"192.0.2.{next(_new_hosts)}")
    wall.send("lan", talk.from_client(UDP() / b"FORBIDDEN"))
    wait_for_alert(wall, talk, 4)
    wall.answers_neighbours = True
    assert {Ether(frame).pdst for _, frame in wall.drain()} == {talk.server}


def test_data_in_a_syn_needs_no_hold(wall):
    before = wall.counts()
    talk = Talk(wall)
    talk.client_says(tcp("S", 1000, options=[("TFO", (1, 2))]) / b"GET")
    talk.server_says(tcp("SA", 5000, 1004))
    talk.server_says(tcp("PA", 5001, 1004) / b"early")
    assert (wall.counts() - before)["held"] == 0
