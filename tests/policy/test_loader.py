import json
import re

import jsonschema
import pytest
import yaml

from fanwall.errors import FanwallError
from fanwall.policy import PolicyError, load_policy, parse_policy, schema, values
from fanwall.policy.check import check
from tests.policy.sample import OFFICE, errors, rule_for, site
from tests.support.shared import ROOT

EXAMPLES = sorted((ROOT / "examples").glob("*.yaml"))
LAN = "{port: 1, zone: a, addresses: 10.0.1.1/24}"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example_is_clean_and_meets_the_schema(path):
    report = check(path, "standard")
    assert (report.errors, report.warnings) == ([], [])
    jsonschema.validate(yaml.safe_load(path.read_text()), json.loads(json.dumps(schema.POLICY)))


@pytest.mark.parametrize("rule", [{"acton": "allow"}, {"action": "permit"}, {"name": "x"}])
def test_schema_refuses_a_bad_rule(rule):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"interfaces": {}, "rules": [rule]}, schema.POLICY)


def test_reference_covers_every_key_and_its_examples_load():
    page = (ROOT / "docs/policy.md").read_text()
    sections = [each for each in vars(schema).values() if isinstance(each, dict)]
    for section in (schema.PROFILE, schema.DOMAIN_FILE, schema.DROP, schema.EXCEPTION):
        sections.remove(section)  # profiles have a page of their own
    keys = {key for each in sections for key in each.get("properties", ())}
    assert {key for key in keys if f"`{key}`" not in page} == set()
    assert len(parse_policy("".join(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL))).rules) > 3


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1 comment": lambda text: text.replace("small", "café").encode("latin-1"),
    "capitals": lambda text: re.sub(
        r"tcp|udp|deny|drop|true", lambda m: m[0].upper(), text
    ).encode(),
    "document markers": lambda text: f"---\n{text}\n...\n".encode(),
    "trailing marker": lambda text: f"{text}\n---\n".encode(),
    "json": lambda text: json.dumps(yaml.safe_load(text)).encode(),
    "block style": lambda text: yaml.dump(yaml.safe_load(text), sort_keys=False).encode(),
    "commas": lambda text: text.replace("[tcp/80, tcp/443]", "tcp/80, tcp/443").encode(),
    "netmask": lambda text: text.replace("/24", "/255.255.255.0").encode(),
    "no-break spaces": lambda text: text.replace("  ", "\xa0\xa0").encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_means_the_same_however_it_is_saved(form, tmp_path):
    path = tmp_path / "office.yaml"
    path.write_bytes(SAVED_AS[form](OFFICE.read_text()))
    assert load_policy(path) == load_policy(OFFICE)


def test_yaml_does_not_type_values():
    policy = site("""
        interfaces:
          on: {port: 010, zone: no, addresses: 10.0.1.1/24, mac: 12:34:56:12:34:56}
          1e3: {port: 2, zone: 1.10, addresses: 1:2:3:4:5:6:7:8/64}
        rules:
          - {name: 007, from: no, service: tcp/022, action: allow}
    """)
    assert (policy.interfaces["on"].port, policy.interfaces["on"].mac) == (10, 0x123456123456)
    assert list(policy.zones) == ["no", "1.10"]
    assert rule_for(policy, "tcp 10.0.1.2 10.0.1.9:22") == "007"


def test_anchors_and_merge_keys_fill_in_a_rule():
    policy = site("""
        rules:
          - &web {name: web, from: inside, service: tcp/80, action: allow}
          - {<<: *web, name: tls, service: tcp/443}
    """)
    assert rule_for(policy, "tcp 10.0.1.2 192.0.2.1:443") == "tls"
    assert rule_for(policy, "tcp 10.0.2.2 192.0.2.1:443") is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("to: dmx", r'unknown zone "dmx"; use "dmz"'),
        ("servce: ping", r'unknown key "servce" in a rule; use "service"'),
        ("action: deny", r'"action" repeats line 2'),
        ("source: ", r"source is empty"),
        ("source: []", r"source is empty"),
        ("source: ~", r"source is empty"),
        ('source: ""', r'"" is not an IP address'),
        ("to: ", r"to is empty"),
        ("source: !lan ", r'"!lan" as a tag; to negate, write "not NAME"'),
        ("source: not any", r"matches nothing"),
        ("source: 10.0.1.5/24", r"write 10.0.1.0/24 for the network or 10.0.1.5 for the host"),
        ("source: 010.0.1.5", r"leading zeros"),
        ("source: 10.1", r"not an IP address"),
        ("source: 10.0.1.9-10.0.1.1", r"runs backwards"),
        ("source: 10.0.1.1-9", r"write both ends"),
        ("source: 10.0.0.0/0.0.0.255", r"not a netmask"),
        ("source: staff", r'unknown address "staff"; declare it under addresses'),
        ('source: 10.0.1.2, destination: "2001:db8::1"', r"share no IP version"),
        ("service: 22", r"write tcp/22 or udp/22"),
        ("service: tcp/22:22", r"write a range like 1000-2000"),
        ("service: tcp/65536", r"not a port from 0 to 65535"),
        ("service: tcp/0x16", r"not a port"),
        ("service: tcp/٢٢", r"not a port"),
        ("service: tcp/80,443", r"put a list in \[brackets\]"),
        ("service: sctp/80", r"write sctp alone"),
        ("service: ping, source_port: 53", r"needs a TCP or UDP service"),
        ("log: maybe", r"neither true nor false"),
        ("schedule: nights", r"declare it under schedules"),
        ("express_after: 1MB", r"goes with action inspect"),
        ("rate_limit: 1000000", r"write 10Mbit/s"),
        ("rate_limit: 10MB", r"write 10Mbit/s"),
        ("stateless: true, rate_limit: 1mbit", r"rate_limit needs sessions"),
        (r'name: "a\e[2Jb"', r'bad name "a\\x1b\[2Jb"'),
    ],
)
def test_mistake_in_a_rule_is_named_with_its_line(keys, message):
    (error,) = errors(f"rules:\n  - {{action: allow, {keys}}}")
    assert re.match(rf"site\.yaml:2: .*{message}", error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rules:\n  - {name: x}", r'a rule needs "action"'),
        ("rules:\n  - {action: drop}", r"use allow, inspect, monitor, deny, reject"),
        ("rules:\n  - {action: inspect, stateless: yes}", r"stateless goes with action allow"),
        ("rules:\n  - {action: deny, rate_limit: 5mbit}", r"remove rate_limit"),
        ("rules: [{name: a, action: deny},\n {name: a, action: deny}]", r"line 1 also has a rule"),
        ("rules: []\nrules: []", r'"rules" repeats line 1'),
        ("rules:\n\t- {action: deny}", r"indent with spaces"),
        ("# a comment\nrules: {action: deny}", r"must be a list"),
        ("addresses:\n  a: [a]", r"contains itself"),
        ("addresses:\n  any: 10.0.0.1", r"rename the group"),
        ("addresses:\n  10.0.0.1: 10.0.0.2", r"rename the group"),
        ("addresses:\n  a: [2001:db8:: ]", r"put it in quotes"),
        ("zones:\n  insid: {sessions: 5}", r'use "inside"'),
        ("zones:\n  inside: {sessions: 0}", r"from 1 to"),
        ("timeouts:\n  udp: 0", r"use 1s or more"),
        ("timeouts:\n  udp: 1:30", r"write 90s"),
        ("schedules:\n  a: {hours: 9-5}", r"08:00-18:00"),
        ("schedules:\n  a: {timezone: ../../etc/passwd}", r"unknown timezone"),
        ("schedules:\n  a: {start: 01/02/2030}", r"2030-01-31"),
        ("routes:\n  - {to: 0.0.0.0/0, via: 192.0.2.1}", r"not on any interface's network"),
        ("routes:\n  - {to: 0.0.0.0/0, via: 10.0.1.1}", r"firewall's own address"),
        ("routes:\n  - {to: 10.0.2.0/24, via: 10.0.1.2}", r'already reached by "dmz"'),
        ('routes:\n  - {to: "::/0", via: "fe80::1"}', r'add "interface"'),
        ("routes:\n  - {to: 224.0.1.0/24, via: 10.0.1.2}", r"never routed"),
        ("nat:\n  - {from: inside}", r"exactly one of"),
        ("nat:\n  - {pool: '2001:db8::/120'}", r"only IPv4"),
        ("nat:\n  - {forward_to: 10.0.2.2}", r'needs "destination"'),
        ("nat:\n  - {destination: 198.51.100.1, forward_to: '10.0.2.2:80'}", r"TCP or UDP"),
        ("nat:\n  - {destination: 198.51.100.1, forward_to: 127.0.0.1}", r"no route leads"),
        ("nat:\n  - one_to_one: {inside: 10.0.2.8/30, outside: 198.51.100.8}", r"equal size"),
        ("inspection:\n  servers: {a: {port: 3}}", r'port 3 is taken by "wan"'),
        ("inspection:\n  on_failure: open", r"use drop, pass"),
        ("interfaces:\n  a: {port: 1, zone: a}", r'needs "addresses" to route, or "wire_to"'),
        ("interfaces:\n  a: {port: 1, zone: a, addresses: 10.0.1.1}", r"10.0.1.1/24"),
        ("interfaces:\n  a: {port: 1, zone: a, addresses: 10.0.1.0/24}", r"not a host's"),
        ("interfaces:\n  a: {port: 510, zone: a, addresses: 10.0.1.1/24}", r"from 0 to 509"),
        ("interfaces:\n  a: {port: 1, zone: a, wire_to: a}", r"wired to itself"),
        (f"interfaces:\n  ../a: {LAN}", r"bad name"),
        (f"interfaces: {{a: {LAN},\n b: {LAN.replace('1.1', '2.1')}}}", r"its own vlan"),
        (f"interfaces: {{a: {LAN},\n b: {LAN.replace('port: 1', 'port: 2')}}}", r'already on "a"'),
    ],
)
def test_mistake_elsewhere_is_named_with_its_line(text, message):
    (error,) = errors(text)
    assert re.match(rf"site\.yaml:2: .*{message}", error)


def test_all_errors_come_at_once_and_none_follows_from_another():
    found = errors("""
        addresses:
          broken: [10.0.0.300]
        rules:
          - {source: broken, action: allow}
          - {from: insde, action: alow}
        mtu: 5
    """)
    assert [line.split(":")[1] for line in found] == ["2", "5", "5", "6"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", r':1: a policy needs "interfaces"'),
        (b"# only a comment\n", r':1: a policy needs "interfaces"'),
        (b"just words", r':1: a policy must be "key: value" pairs'),
        ("interfaces:".encode("utf-16"), r":1: .*save it as UTF-8"),
        (b"a: 1\n---\nb: 2\n", r":2: a second document"),
        (b"a: *b", r":1: unknown alias"),
        (b"a: &a [*a]", r":1: unknown alias"),
        (b"[" * 100_000, r":1: .*nest"),
        (b"[" * 17, r":1: nested more than 16 deep"),
        (b"#" * (17 << 20), r":1: .*limit, 16 MiB"),
        (b"rules: [" + b"a," * 32_001 + b"]\ninterfaces: {a: " + LAN.encode() + b"}", "is 32,000"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_file_that_is_no_policy_is_refused(content, message, tmp_path):
    (tmp_path / "p.yaml").write_bytes(content)
    with pytest.raises(PolicyError, match=message):
        load_policy(tmp_path / "p.yaml")


def test_alias_bomb_is_refused():
    levels = [f"  g{n}: &g{n} [{', '.join([f'*g{n - 1}'] * 9)}]" for n in range(1, 30)]
    (error,) = errors("\n".join(["addresses:", "  g0: &g0 [10.0.0.1]", *levels]))
    assert "more than 2,000,000 values" in error


def test_groups_that_double_at_each_level_cost_nothing():
    levels = [f"  g{n}: [g{n - 1}, g{n - 1}]" for n in range(1, 200)]
    policy = site(
        "\n".join(
            ["addresses:", "  g0: 10.0.1.2", *levels, "rules: [{source: g199, action: allow}]"]
        )
    )
    assert rule_for(policy, "ping 10.0.1.2 10.0.2.2") == "rule-1"


def test_very_deep_nesting_is_an_error_and_no_crash():
    levels = [f"  g{n}: [g{n + 1}]" for n in range(1000)]
    assert (
        "nested more than 32 deep" in errors("\n".join(["addresses:", *levels, "  g1000: any"]))[0]
    )


@pytest.mark.parametrize(
    ("text", "bytes_a_second"),
    [("10mbit", 1_250_000), ("1.5 Gbit/s", 187_500_000), ("8Mbps", 10**6), ("8MB/s", 8 * 10**6)],
)
def test_bandwidth_tells_bits_from_bytes(text, bytes_a_second):
    assert values.bandwidth(text) == bytes_a_second


def test_timeouts_by_service_come_before_those_by_protocol():
    timeouts = site("""
        services: {dns: [udp/53, tcp/53]}
        timeouts: {udp: 5m, tcp_opening: 7, services: {dns: 10s, tcp/22: 1d}}
    """).timeouts
    assert [timeouts.idle(*each) for each in ((17, 53), (17, 54), (6, 22), (6, 23), (47, 0))] == [
        *(10, 300, 86400, 7440, 600)
    ]
    assert timeouts.tcp_opening == 7


def test_default_limits_leave_room_for_other_zones_and_sources():
    zones = site("zones: {dmz: {sessions: 100}}").zones
    assert zones["inside"].limits.within(1000, 4000, 3) == (750, 3000, 375, 1500)
    assert zones["dmz"].limits.within(1000, 4000, 3) == (750, 100, 375, 50)


def test_ids_and_macs_outlast_a_reordering():
    def numbered(names, ids=None):
        lines = [
            f"  {n}: {{port: {ord(n)}, zone: {n}, addresses: 10.{ord(n)}.0.1/24}}" for n in names
        ]
        servers = ", ".join(f"s{n}: {{port: {ord(n) + 100}}}" for n in names)
        return site(
            "\n".join(["interfaces:", *lines, f"inspection: {{servers: {{{servers}}}}}"]), ids
        )

    old = numbered("abc")
    new = numbered("dca", old.ids)
    assert new.ids["zones"] == new.ids["interfaces"] == {"d": 4, "c": 3, "a": 1}
    assert new.ids["servers"] == {"sd": 4, "sc": 3, "sa": 1}
    assert new.interfaces["a"] == old.interfaces["a"]
    assert [server.id for server in new.with_servers(5).servers] == [4, 3, 1, 2, 5]


def test_with_servers_cuts_or_extends_the_list():
    office = load_policy(OFFICE)
    assert office.with_servers(2).servers == office.servers[:2]
    added = office.with_servers(6).servers[4:]
    assert [(each.name, each.id, each.port) for each in added] == [("ids5", 5, 15), ("ids6", 6, 16)]
    with pytest.raises(FanwallError, match="0 to 32"):
        office.with_servers(33)
