"""What `explain` says of the firewall's own stack, and of the choice among routes."""

import pytest

from fanwall.policy.explain import explain, find_ingress, parse_flow
from fanwall.policy.routing_table import Fault
from tests.policy.sample import site

EDGE = """
routes:
  - {to: 0.0.0.0/0, via: 198.51.100.2, probe: 203.0.113.10}
  - {to: 0.0.0.0/0, via: 192.0.2.2, metric: 20}
  - {to: 10.0.0.0/8, blackhole: true}
interfaces:
  lan: {port: 1, zone: inside, addresses: [10.0.1.1/24, "2001:db8:1::1/64"]}
  isp1: {port: 2, zone: outside, addresses: 198.51.100.1/24}
  isp2: {port: 3, zone: outside, addresses: 192.0.2.1/24}
rules:
  - {name: backups, service: rsync, via: isp2, action: allow}
  - {name: out, from: inside, action: allow}
  - {name: admin, to: self, service: [ssh, ospf], action: allow}
nat:
  - {source: 10.0.1.9, to: outside, pool: 198.51.100.9}
"""


def explained(words, place=None, policy=None):
    policy, flow = policy or site(EDGE), parse_flow(*words.split())
    return explain(policy, find_ingress(policy, place, flow), flow, 0)


@pytest.mark.parametrize(
    ("words", "place", "expected"),
    [
        ("tcp 10.0.1.2 10.0.1.1:22", None, ("allow", "rule", "admin", True)),
        ("ping 10.0.1.2 10.0.1.1", None, ("allow", "rule", "out", True)),
        ("tcp 10.0.1.2 10.0.1.1:80", None, ("deny", "closed", None, True)),
        ("tcp 8.8.8.8 192.0.2.1:80", None, ("deny", "default", None, True)),
        ("ospf fe80::7 ff02::5", "lan", ("allow", "rule", "admin", True)),
        ("igmp 10.0.1.2 224.0.0.22", None, ("allow", "rule", "(group membership)", True)),
        ("tcp 192.0.2.1 8.8.8.8:179", None, ("allow", "rule", "(from self)", False)),
        ("tcp 192.0.2.1 8.8.8.8:179", "isp2", ("deny", "spoofed", None, False)),
        ("tcp 10.0.1.2 10.9.9.9:80", None, ("deny", "blackhole", None, False)),
        ("tcp 10.0.1.2 127.0.0.1:80", None, ("deny", "no_route", None, False)),
    ],
)
def test_verdict(words, place, expected):
    answer = explained(words, place).as_json()
    assert tuple(answer[key] for key in ("action", "reason", "rule", "to_self")) == expected


def test_it_names_the_uplink_and_why_it_was_chosen():
    assert list(explained("tcp 10.0.1.2 8.8.8.8:873").as_lines())[2:5] == [
        "path:        inside (lan) -> outside (isp2)",
        "route:       0.0.0.0/0 via 192.0.2.2 on isp2 (site.yaml:3)",
        "             chosen by the rule's via: isp2",
    ]


def test_it_names_a_withdrawn_route_and_a_nat_address_that_the_other_uplink_cannot_use():
    policy = site(EDGE)
    table, first = policy.routing_table, policy.route(4, 0x08080808)
    table.update({}, {first.watched: Fault.PROBE})
    assert list(explained("tcp 10.0.1.2 8.8.8.8:80", policy=policy).as_lines())[3:5] == [
        "route:       0.0.0.0/0 via 192.0.2.2 on isp2 (site.yaml:3)",
        "withdrawn:   0.0.0.0/0 via 198.51.100.2 on isp1 (site.yaml:2): its probe gets no answer",
    ]
    answer = explained("tcp 10.0.1.9 8.8.8.8:80", policy=policy).as_json()
    assert (answer["action"], answer["reason"]) == ("deny", "nat_uplink")
    assert [(each["interface"], each["fault"]) for each in answer["withdrawn"]] == [
        ("isp1", "probe")
    ]
