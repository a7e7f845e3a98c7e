"""`to: self`, `via`, `device`, `disabled` and the built-in services, as the loader reads them."""

import re

import pytest

from fanwall.policy import values
from fanwall.policy.service_names import SERVICE_NAMES
from tests.policy.sample import errors, rule_for, site
from tests.support.shared import ROOT

EVERY_ZONE = {"inside", "dmz", "outside"}
ZONE_NAMED_SELF = """
interfaces:
  a: {port: 1, zone: self, addresses: 10.0.1.1/24}
  b: {port: 2, zone: other, addresses: 10.0.2.1/24}
"""


@pytest.mark.parametrize(
    ("to", "zones", "to_self"),
    [
        ("self", set(), True),
        ("(self)", set(), True),
        ("[self, dmz]", {"dmz"}, True),
        ("[any, self]", None, True),
        ("[any, self, not dmz]", {"inside", "outside"}, True),
        ("any", None, False),
        ("not dmz", {"inside", "outside"}, False),
        ("not self", EVERY_ZONE, False),
        ("[self, dmz, not self]", {"dmz"}, False),
    ],
)
def test_only_the_word_self_opens_the_stack(to, zones, to_self):
    selector = site(f"rules: [{{to: {to}, action: allow}}]").rules[0].selector
    assert (selector.to_zones, selector.to_self) == (zones, to_self)


def test_zone_named_self_keeps_its_meaning():
    policy = site(
        ZONE_NAMED_SELF
        + "rules: [{from: self, to: self, action: inspect}, {to: (self), action: allow}]\n"
        + "nat: [{to: self, masquerade: true}]"
    )
    zone, stack = (rule.selector for rule in policy.rules)
    assert (zone.from_zones, zone.to_zones, zone.to_self) == ({"self"}, {"self"}, False)
    assert (stack.to_zones, stack.to_self) == (set(), True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rules: [{from: self, action: allow}]", "needs no rule"),
        ("rules: [{to: slef, action: allow}]", 'use "self"'),
        ("rules: [{to: self, action: inspect}]", "allow, deny or reject, not inspect$"),
        ("rules: [{to: [self, dmz], action: monitor}]", "give self a rule of its own"),
        ("rules: [{to: self, action: allow, stateless: true}]", "takes no stateless"),
        ("rules: [{to: self, action: allow, rate_limit: 1mbit}]", "takes no rate_limit"),
        ("rules: [{to: self, action: allow, via: wan}]", "takes no via"),
        ("nat: [{to: self, masquerade: true}]", "never translated"),
        ("nat: [{from: self, masquerade: true}]", "never translated"),
        ("rules: [{action: allow, via: wam}]", 'unknown interface "wam"; use "wan"'),
        ("rules: [{action: allow, via: 198.51.100.2}]", "name the interface of an uplink"),
        ("rules: [{action: allow, via: [wan, wan]}]", "twice"),
        ("rules: [{action: deny, via: wan}]", "remove via"),
        ("rules: [{action: allow, via: wan, stateless: true}]", "via needs sessions"),
        ("rules: [{action: allow, to: dmx, disabled: true}]", 'use "dmz"'),
        ("rules: [{action: allow, disabled: maybe}]", "neither true nor false"),
        ("nat: [{pool: 10.1, disabled: true}]", "not an IP address"),
        ("rules: [{action: allow, service: [ftp, not tcp]}]", "matches nothing"),
        ("rules: [{action: allow, service: htps}]", 'use "https"'),
        ("rules: [{action: allow, service: SSH}]\nservices: {ssh: tcp/2222}", 'use "ssh"'),
    ],
)
def test_mistake_is_named_with_its_line(text, message):
    (error,) = errors(text)
    assert re.match(rf"site\.yaml:1: .*{message}", error)


def test_via_keeps_its_order_and_takes_no_wire():
    assert site("rules: [{via: [wan, dmz], action: inspect}]").rules[0].via == ("wan", "dmz")
    (error,) = errors("""
        interfaces: {a: {port: 1, zone: a, wire_to: b}, b: {port: 2, zone: b}}
        rules: [{via: b, action: allow}]
    """)
    assert "is on a wire" in error


def test_disabled_rule_is_skipped_and_renames_no_other():
    policy = site("rules: [{action: deny, disabled: true}, {action: allow, disabled: false}]")
    assert rule_for(policy, "ping 10.0.1.2 10.0.2.2") == "rule-2"
    assert [rule.id for rule in policy.rules] == [1]


def test_disabled_nat_rule_clashes_with_no_other():
    mapping = "one_to_one: {inside: 10.0.2.%d, outside: 198.51.100.8}"
    kept = f"{{{mapping % 8}}}"
    disabled = f"{{{mapping % 9}, disabled: true}}, {{masquerade: true, disabled: true}}"
    assert site(f"nat: [{kept}, {disabled}]") == site(f"nat: [{kept}]")


def test_own_service_names_win_over_the_built_in_ones():
    policy = site("""
        services: {ssh: tcp/2222, admin: [ssh, rdp], http: [http, tcp/8080]}
        rules:
          - {name: admin, service: admin, action: allow}
          - {name: web, service: [http, HTTPS], action: allow}
    """)
    expected = {22: None, 2222: "admin", 3389: "admin", 80: "web", 8080: "web", 443: "web"}
    assert {n: rule_for(policy, f"tcp 10.0.1.2 10.0.2.2:{n}") for n in expected} == expected
    assert rule_for(policy, "udp 10.0.1.2 10.0.2.2:443") == "web"


@pytest.mark.parametrize(
    ("service", "groups", "has_ftp", "has_tftp"),
    [
        ("FTP", "", True, False),
        ("[files, any]", "files: [ftp, tftp]", True, True),
        ("[files, not tcp/21]", "files: [ftp, tftp]", False, True),
        ("ftp", "ftp: [ftp, tcp/2121]", True, False),
        ("ftp", "ftp: tcp/21", False, False),
        ("[tcp/21, udp/69]", "", False, False),
        ("any", "", False, False),
        ("not ssh", "", False, False),
    ],
)
def test_only_the_built_in_name_brings_an_alg(service, groups, has_ftp, has_tftp):
    (rule,) = site(f"rules: [{{service: {service}, action: allow}}]\nservices: {{{groups}}}").rules
    assert (rule.selector.has_alg(6, 21), rule.selector.has_alg(17, 69)) == (has_ftp, has_tftp)
    assert rule.selector.services[-1][1] < 1 << 24


def test_built_in_services_hide_no_older_word_and_are_in_the_reference():
    assert not SERVICE_NAMES.keys() & {*values.PROTOCOLS, "ping", "any", "proto"}
    page = (ROOT / "docs/policy.md").read_text()
    for name in SERVICE_NAMES:
        assert values.service(name)
        assert f"`{name}`" in page


def trunk(first, second, server="{port: 9}"):
    return f"""
        interfaces:
          a: {{port: 1, vlan: 10, zone: a, addresses: 10.0.1.1/24, {first}}}
          b: {{zone: b, vlan: 20, addresses: 10.0.2.1/24, {second}}}
        inspection: {{servers: {{ids1: {server}}}}}
    """


@pytest.mark.parametrize("second", ["port: 1", "port: 1, device: eth1"])
def test_ports_name_their_devices(second):
    policy = site(trunk("device: eth1", second, "{port: 9, device: enp3s0f1.7}"))
    assert policy.devices == {1: "eth1", 9: "enp3s0f1.7"}


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("port: 1, device: eth2", 'port 1 is already device "eth1"'),
        ("port: 2, device: eth1", 'device "eth1" is already port 1'),
        ("port: 2, device: [eth2, eth3]", "must be one value"),
        ("port: 2, device: enp0s31f6abcdefg", "up to 15 bytes"),
        *(
            (f'port: 2, device: "{name}"', "not a NIC's name")
            for name in ("", "..", "-h", "a/b", "a b", "eth0:1", "eth%d")
        ),
    ],
)
def test_bad_device_is_refused(second, message):
    (error,) = errors(trunk("device: eth1", second))
    assert re.match(rf"site\.yaml:3: .*{message}", error)
