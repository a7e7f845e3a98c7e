from datetime import datetime
from ipaddress import ip_address

import pytest

from fanwall.flows import ip
from fanwall.policy import load_policy, spoofed
from fanwall.policy.explain import explain, parse_flow
from tests.policy.sample import OFFICE, decision, errors, rule_for, site


@pytest.mark.parametrize(
    ("words", "rule"),
    [
        ("tcp 10.0.1.2 192.0.2.7:443", "staff-out"),
        ("tcp 2001:db8:1::2 [2001:db8:9::9]:443", "staff-out"),
        ("tcp 10.0.1.219 192.0.2.7:443", "printers-stay-in"),
        ("tcp 10.0.1.220 192.0.2.7:443", "staff-out"),
        ("tcp 10.0.1.2 10.0.2.2:23", "no-telnet"),
        ("ping 2001:db8:1::2 2001:db8:1::1", "staff-ping"),
        ("icmp/13 10.0.1.2 10.0.1.1", None),
        ("tcp 10.0.1.2 198.51.100.1:443", None),  # the firewall is in no zone
        ("tcp 192.0.2.7 198.51.100.1:80", "publish-web"),
        ("tcp 192.0.2.7 198.51.100.1:8080", None),
        ("gre 10.0.1.2 192.0.2.7", None),
    ],
)
def test_office(words, rule):
    assert rule_for(load_policy(OFFICE), words) == rule


@pytest.mark.parametrize(
    "address",
    ["127.0.0.1", "0.0.0.0", "224.0.0.5", "255.255.255.255", "10.0.2.255", "fe80::1", "::1"],
)
def test_special_addresses_are_neither_sources_nor_destinations(address):
    policy = site("rules: [{action: allow}]")
    special = ip_address(address)
    host = "10.0.1.2" if special.version == 4 else "2001:db8:1::2"
    flow = parse_flow("gre", host, address)
    assert explain(policy, policy.interfaces["lan"], flow, 0).action == "deny"
    for interface in policy.interfaces.values():
        assert spoofed(policy, interface, special.version, int(special))


def test_a_negated_ipv4_network_leaves_all_of_ipv6():
    policy = site("rules: [{name: rest, destination: not 192.0.2.0/24, action: deny}]")
    assert rule_for(policy, "ping 10.0.1.2 192.0.2.1") is None
    assert rule_for(policy, "ping 2001:db8:1::2 2001:db8:9::9") == "rest"


@pytest.mark.parametrize(
    ("moment", "running"),
    [
        ("2030-01-06T21:59+01:00", False),  # a Sunday
        ("2030-01-06T22:00+01:00", True),
        ("2030-01-07T05:59:59+01:00", True),
        ("2030-01-07T06:00+01:00", False),
        ("2030-01-07T22:00+01:00", False),
        ("2030-07-07T22:00+02:00", True),  # summer time, on the last day
        ("2030-07-08T00:00+02:00", False),
    ],
)
def test_schedule_runs_past_midnight_in_its_timezone(moment, running):
    policy = site("""
        schedules:
          nights: {days: Fri-Sun, hours: 22:00-06:00, timezone: Europe/Berlin, end: 2030-07-07}
        rules: [{name: late, schedule: nights, action: allow}, {name: rest, action: deny}]
    """)
    now = datetime.fromisoformat(moment).timestamp()
    assert rule_for(policy, "ping 10.0.1.2 10.0.2.2", now) == ("late" if running else "rest")


NAT = """
    nat:
      - {from: inside, destination: 172.16.0.0/12, masquerade: false}
      - {from: dmz, pool: 198.51.100.32/30, ports: 2000-2999}
      - {to: outside, masquerade: true}
      - one_to_one: {inside: 10.0.2.8/30, outside: 198.51.100.64/30}
      - {destination: 198.51.100.1, service: tcp/8443, forward_to: "10.0.1.3:443"}
"""


@pytest.mark.parametrize(
    ("words", "destination", "source"),
    [
        ("tcp 10.0.1.2 192.0.2.7:80", "192.0.2.7:80", "masquerade 198.51.100.1"),
        ("tcp 10.0.1.2 172.16.0.7:80", "172.16.0.7:80", None),
        ("tcp 2001:db8:1::2 [2001:db8:9::9]:80", "2001:db8:9::9:80", None),
        ("tcp 10.0.2.2 192.0.2.7:80", "192.0.2.7:80", "pool 198.51.100.32"),
        ("tcp 10.0.2.10 192.0.2.7:80", "192.0.2.7:80", "one_to_one 198.51.100.66"),
        ("udp 192.0.2.7 198.51.100.67:53", "10.0.2.11:53", None),
        ("tcp 192.0.2.7 198.51.100.1:8443", "10.0.1.3:443", None),
        ("tcp 10.0.1.2 198.51.100.1:8443", "10.0.1.3:443", "hairpin 198.51.100.1"),
    ],
)
def test_translation(words, destination, source):
    path = decision(site(NAT), words).path
    assert f"{ip_address(path.destination)}:{path.destination_port}" == destination
    assert (path.source and f"{path.source.kind} {ip(4, path.source.addresses[0][0])}") == source


@pytest.mark.parametrize(
    ("keys", "line"), [("from: inside, to: outside", 6), ("service: tcp/443, to: inside", 8)]
)
def test_a_stateless_rule_may_not_skip_nat(keys, line):
    (error,) = errors(f"    rules:\n      - {{{keys}, action: allow, stateless: true}}{NAT}")
    assert error.startswith("site.yaml:2: stateless rule") and f"NAT on line {line};" in error


def test_a_stateless_rule_may_carry_what_is_exempt_from_nat():
    rule = "{from: inside, destination: 172.16.1.0/24, action: allow, stateless: true}"
    assert decision(site(f"    rules: [{rule}]{NAT}"), "gre 10.0.1.2 172.16.1.1").rule.stateless
