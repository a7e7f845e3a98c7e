"""`check` warns of a rule that cannot work, and of none that can."""

import re

import pytest

from fanwall.policy.lint import warnings
from tests.policy.sample import SITE, site
from tests.policy.test_check import fanwall, found

NAT = "nat: [{to: outside, masquerade: true}]\n"
NO_IPV6_ROUTE = "routes: [{to: 0.0.0.0/0, via: 198.51.100.2}]\n"
BLACKHOLE = "routes: [{to: 0.0.0.0/0, via: 198.51.100.2}, {to: 10.0.0.0/8, blackhole: true}]\n"
ENDED = "schedules: {move: {end: 2001-01-01}}\n"


def uplinks(zone="outside", second="{to: 0.0.0.0/0, via: 192.0.2.2, metric: 9}", first=""):
    return f"""
interfaces:
  lan: {{port: 1, zone: inside, addresses: 203.0.113.1/24}}
  isp1: {{port: 2, zone: outside, addresses: 198.51.100.1/24}}
  isp2: {{port: 3, zone: {zone}, addresses: 192.0.2.1/24}}
routes: [{{to: 0.0.0.0/0, via: 198.51.100.2, {first}}}, {second}]
"""


@pytest.mark.parametrize(
    ("rule", "more", "words"),
    [
        ("schedule: move", ENDED, 'never matches: schedule "move" ended at 2001-01-02'),
        ("destination: 10.0.1.1, service: ssh", "", 'opens nothing: .* needs "to: self"'),
        ("destination: 224.0.0.5, service: ospf", "", 'opens nothing: .* needs "to: self"'),
        ("to: self, destination: 10.0.1.2", "", "none of the firewall's own addresses"),
        ("to: self, from: inside, source: 10.0.2.2", "", "source does not route back"),
        ("to: dmz, service: [bgp, ospf]", "", 'permits ospf, .* "to: self"'),
        ("service: vrrp", "", 'permits vrrp, .* "to: self"'),
        ('destination: "2001:db8:9::/48"', NO_IPV6_ROUTE, "no IPv6 route leads"),
        ('destination: "2001:db8:9::/48"', uplinks(), "IPv6, which no interface routes"),
        ('destination: "2001:db8:1::2", service: icmp', "", "all IPv6; write ping or icmp6"),
        ("destination: 10.9.0.0/16", BLACKHOLE, "routed to a blackhole"),
        ("service: tcp/443, source_port: 443", "", "a TCP client picks its own"),
        ("from: inside, to: outside", "", 'private addresses of "inside" out with no NAT'),
        ("from: [inside, dmz]", NAT.replace("{", "{from: inside, "), 'of "dmz" out with no NAT'),
        ("via: isp2", uplinks(second=""), 'never leaves by "isp2": no route'),
        ("via: isp2", uplinks("backup"), 'the best route\'s zone, which is not "backup"'),
        ("via: isp2, to: inside", uplinks(), 'never leaves by "isp2"'),
    ],
)
def test_a_rule_that_cannot_work_is_told_why(rule, more, words):
    (warning,) = found(f"{rule}, action: allow", more=more)
    assert re.match(f'site.yaml:2: rule "r1" .*{words}', warning), warning


@pytest.mark.parametrize(
    ("rule", "more"),
    [
        ("schedule: move", ENDED.replace("2001", "2999")),
        ("destination: 10.0.1.1, service: ping", ""),
        ("to: self, service: ospf, destination: 224.0.0.5", ""),
        ('to: self, from: dmz, source: "fe80::/10"', ""),
        ("to: dmz, service: not ssh", ""),
        ("service: udp/123, source_port: 123", ""),
        ("from: inside, to: outside", NAT),
        ("from: inside, to: outside", NAT.replace("true", "false")),
        ("from: inside, to: outside, destination: 172.16.0.0/12", ""),
        ("from: inside, to: outside", uplinks()),
        ("via: [isp2, isp1]", uplinks()),
        ("to: backup, destination: 8.8.8.8", uplinks("backup")),
        ("from: backup, source: 8.8.8.8", uplinks("backup")),
        (
            "to: outside, destination: 8.8.8.8",
            uplinks("partner", "{to: 8.8.0.0/16, via: 192.0.2.2, probe: 8.8.4.4}"),
        ),
    ],
)
def test_a_rule_that_can_work_gets_no_warning(rule, more):
    assert found(f"{rule}, action: allow", more=more) == []


def test_an_uplink_that_awaits_its_lease_is_judged_as_if_it_had_one():
    network = """
interfaces:
  lan: {port: 1, zone: inside, addresses: 10.0.1.1/24}
  wan: {port: 2, zone: outside, addresses: dhcp}
"""
    out = "from: inside, to: outside, destination: 8.8.8.8, via: wan, action: allow"
    admin = "from: outside, to: self, destination: 203.0.113.9, action: allow"
    assert found(out, admin, more=NAT + network) == []
    assert "with no NAT" in found(out, more=network)[0]
    forward = "nat: [{interface: wan, service: http, forward_to: 10.0.1.2}]"
    assert "no rule permits this forward to 10.0.1.2" in found(admin, more=forward + network)[0]


def test_a_zone_that_peers_may_learn_any_route():
    rule = "to: dmz, destination: 172.16.0.0/12, action: allow"
    assert found(rule, "from: dmz, to: self, service: bgp, action: allow") == []
    assert "never matches" in found(rule, "from: dmz, to: self, service: tcp, action: allow")[0]


def test_vrrp_may_bring_the_stack_another_address():
    rule = "to: self, destination: 10.0.1.254, service: dns, action: allow"
    assert found(rule, "to: self, service: vrrp, action: allow") == []


def test_a_standby_route_into_another_zone_keeps_a_rule_from_being_shadowed():
    rules = "to: outside, action: deny", "destination: 8.8.8.8, action: allow"
    assert "is shadowed" in found(*rules, more=uplinks())[0]
    assert found(*rules, more=uplinks("backup")) == []


@pytest.mark.parametrize(
    ("first", "second", "is_shadowed"),
    [
        ("action: allow", "to: self, service: ssh, action: allow", False),
        ("action: allow", "to: self, service: ping, action: allow", True),
        ("action: deny", "to: self, service: ssh, action: allow", True),
        ("action: deny, disabled: true", "to: self, service: ssh, action: allow", False),
        ("to: not dmz, action: deny", "to: self, service: ssh, action: allow", False),
        ("to: self, action: allow", "to: self, service: ssh, action: deny", True),
        ("to: self, action: allow", "to: [self, dmz], action: allow", False),
        ("to: not self, service: ssh, action: deny", "service: ssh, action: allow", True),
        ("to: not self, action: deny", "action: allow", False),
    ],
)
def test_shadowing_knows_what_opens_the_stack(first, second, is_shadowed):
    assert ["is shadowed" in each for each in found(first, second)] == [True] * is_shadowed


def test_a_denial_that_guards_the_stack_is_not_shadowed():
    rules = "action: allow", "service: ssh, action: deny"
    assert "is shadowed" in found(*rules)[0]
    assert found(*rules, "to: self, action: allow") == []


def test_a_policy_for_one_box_needs_no_servers():
    text = "rules: [{action: inspect}]" + SITE.replace("port: 1,", "port: 1, device: eth1,")
    assert warnings(site(text)) == []


def test_a_zone_named_self_gets_a_note_that_fails_no_check(tmp_path):
    (path := tmp_path / "p.yaml").write_text(SITE.replace("zone: dmz", "zone: self"))
    result = fanwall("check", path, "--strict")
    assert result.exit_code == 0 and ":4: note: " in result.stderr and "(self)" in result.stderr
