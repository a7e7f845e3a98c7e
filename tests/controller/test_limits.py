"""No source, zone or rule can take what the others need."""

import pytest
from scapy.layers.inet import ICMP, UDP

from fanwall.program.pipeline import Pipeline
from fanwall_controller.slow_path.session_rate import SessionRate
from fanwall_lab.waiting import wait_until
from tests.controller.harness import C6, S6, D, Talk, ip, policy


def limited(**limits):
    return policy(more=f"zones: {{inside: {limits}}}")


def other_zone(wall):
    return Talk(wall, near="left", far="right", seen_as=None)


def test_open_sessions_are_limited_by_source_and_by_zone(wall):
    wall.commit(limited(sessions=3, sessions_per_source=2))
    first = Talk(wall).exchange_datagrams()
    Talk(wall).exchange_datagrams()
    wall.drops("source_sessions", "lan", Talk(wall).from_client(UDP()))
    Talk(wall, D).exchange_datagrams()
    wall.drops("zone_sessions", "lan", Talk(wall, D).from_client(UDP()))
    first.exchange_datagrams()
    other_zone(wall).exchange_datagrams()


def test_one_host_cannot_fill_the_smaller_ipv6_table(wall):
    wall.commit(limited(new_sessions=99999, new_sessions_per_source=99999))
    greedy = Talk(wall, C6, S6, seen_as=None)
    wall.fill(greedy, Pipeline.load().size("sessions6") // 2 * 3 // 8)
    wall.drops("source_sessions", "lan", greedy.from_client(UDP()))
    Talk(wall, "2001:db8:1::3", S6, seen_as=None).exchange_datagrams()


@pytest.mark.parametrize(
    "packet", [ip("10.0.0.67", "10.0.0.1") / ICMP(), ip("10.0.0.68", "10.9.9.9", len=900) / UDP()]
)
def test_packets_that_open_nothing_are_throttled_too(wall, packet):
    wall.commit(limited(new_sessions=1000, new_sessions_per_source=2))
    before = wall.counts()
    wait_until(lambda: wall.send("lan", *[packet] * 10) or (wall.counts() - before)["source_limit"])
    wall.strays()


def flood(wall, count, **place):
    wall.send("lan", *(Talk(wall, **place).from_client(UDP()) for _ in range(count)))


def test_the_switch_holds_a_zone_to_its_rate(wall):
    wall.commit(limited(new_sessions=5, new_sessions_per_source=1000))
    before = wall.counts()
    flood(wall, 30)
    other = other_zone(wall).from_client(UDP())
    wall.send("left", other)
    wait_until(lambda: (wall.counts() - before)["punt_rate"] >= 15)
    wait_until(lambda: "left" in {session["from"] for session in wall.sessions()})
    assert 5 < len(wall.strays()) <= 16


def test_the_switch_holds_a_flooding_source_to_its_rate(wall):
    wall.commit(limited(new_sessions=1000, new_sessions_per_source=2))
    before = wall.counts()

    def throttled():
        flood(wall, 10, client="10.0.0.66")
        return (wall.counts() - before)["source_limit"]

    wait_until(throttled)
    wall.strays()
    wall.send("lan", Talk(wall, D).from_client(UDP()))
    wait_until(lambda: D in {session["source"] for session in wall.sessions()})
    wall.strays()


def test_a_rules_rate_limit_spares_other_rules(wall):
    wall.commit(policy("{from: inside, service: udp/9, action: allow, rate_limit: 8kbit/s}"))
    slow, free = Talk(wall, port=9).exchange_datagrams(), Talk(wall).exchange_datagrams()
    before = wall.counts()
    wall.send("lan", *[slow.from_client(UDP() / bytes(8000))] * 20)
    wait_until(lambda: (wall.counts() - before)["rule_rate"] >= 14)
    assert len(wall.strays()) <= 6
    for _ in range(20):
        free.client_says(UDP() / bytes(8000))


def test_the_default_rate_follows_the_cost_of_sessions_and_never_falls_below_its_start():
    estimate = SessionRate(4000, 4000)

    def after(opened, cpu_seconds, overloaded=False):
        estimate.observe(opened, cpu_seconds, 1, overloaded=overloaded)
        return estimate.rate

    assert after(10, 0.0001) == 4000  # too few to judge by
    assert [after(1500, 0.125) for _ in range(3)] == [8000, 12_000, 12_000]
    assert after(0, 0.01) == 12_000
    assert after(7000, 0.5, overloaded=True) == 7000  # it got only half a core
    assert after(0, 1, overloaded=True) == 4000
