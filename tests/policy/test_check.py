import json
import re

import pytest
from typer.testing import CliRunner

from fanwall.errors import FanwallError
from fanwall.policy.lint import warnings
from fanwall_cli.commands.policy import app
from tests.policy.large_policies import large_policy
from tests.policy.sample import LINK_ENTRIES, OFFICE, SITE, site

FORWARD = 'nat: [{destination: 198.51.100.1, service: tcp/80, forward_to: "10.0.2.2:8080"}]\n'


def fanwall(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def found(*rules, more=""):
    lines = [f"  - {{name: r{n}, {rule}}}" for n, rule in enumerate(rules, 1)]
    return [str(each) for each in warnings(site("\n".join(["rules:", *lines, more])))]


def test_a_rule_inside_an_earlier_one_is_shadowed():
    assert found("service: tcp, action: allow", "service: tcp/23, action: deny") == [
        'site.yaml:3: rule "r2" is shadowed by "r1" (line 2); move it up or remove it'
    ]


def test_several_rules_can_shadow_one_between_them():
    halves = "source: 10.0.1.0/25, action: deny", "source: 10.0.1.128/25, action: deny"
    (warning,) = found(*halves, "source: 10.0.1.0/24, action: allow")
    assert '"r3" is shadowed by "r1" (line 2), "r2" (line 3)' in warning
    assert found(*halves, "source: 10.0.1.0-10.0.2.0, action: allow") == []


def test_a_zone_shadows_the_addresses_that_route_to_it():
    (warning,) = found("to: dmz, action: deny", "destination: 10.0.2.2, action: allow")
    assert '"r2" is shadowed' in warning
    assert found("to: dmz, action: deny", "destination: 10.0.2.1, action: allow") == []


def test_a_schedule_shadows_only_itself():
    schedule = "schedules: {day: {hours: 08:00-18:00}}"
    assert found("schedule: day, action: allow", "action: deny", more=schedule) == []
    assert (
        len(found("schedule: day, action: allow", "schedule: day, action: deny", more=schedule))
        == 1
    )


def test_a_destination_outside_the_rules_zone_never_matches():
    (warning,) = found("to: dmz, destination: 10.0.1.5, action: allow")
    assert 'never matches: no route or wire takes its destination to "dmz"' in warning


def test_a_source_outside_the_rules_zone_matches_only_where_sources_go_unchecked():
    rule = "from: inside, source: 10.0.2.2, action: deny"
    assert "its source does not route back" in found(rule)[0]
    assert found(rule, more="zones: {inside: {check_source: no}}") == []


def test_a_rule_that_names_the_outside_address_is_told_the_inside_one():
    rule, forward = found("destination: 198.51.100.1, service: tcp/80, action: allow", more=FORWARD)
    assert "name 10.0.2.2 port 8080 instead" in rule
    assert forward.startswith("site.yaml:3: no rule permits this forward to 10.0.2.2 port 8080")


def test_a_forward_is_permitted_if_any_client_gets_through():
    partner = "source: 192.0.2.7, to: dmz, service: tcp/8080, action: allow"
    assert found(partner, "action: deny", more=FORWARD) == []
    assert "no rule permits" in found("to: dmz, action: deny", partner, more=FORWARD)[1]


def test_nat_rules_shadow_each_other_too():
    nat = "nat:\n  - {to: outside, masquerade: true}\n  - {to: outside, pool: 198.51.100.9}"
    assert found(more=nat) == [
        "site.yaml:4: this NAT rule is shadowed by line 3; move it up or remove it"
    ]


def test_inspecting_with_no_server_is_pointed_out():
    assert "there are no servers" in found("action: inspect")[0]


def test_check_exits_1_with_file_line_and_cause(tmp_path):
    path = tmp_path / "office.yaml"
    path.write_text(OFFICE.read_text().replace("to: dmz, service", "to: dmx, service"))
    result = fanwall("check", path)
    assert result.exit_code == 1
    assert result.stderr.startswith(f'{path}:29: unknown zone "dmx"; use "dmz"')
    assert json.loads(fanwall("check", path, "--json").stdout)["errors"][0]["line"] == 29


def test_warnings_fail_only_a_strict_check(tmp_path):
    path = tmp_path / "p.yaml"
    path.write_text("rules: [{action: allow}, {action: deny}]" + SITE)
    assert fanwall("check", path).exit_code == 0
    result = fanwall("check", path, "--strict")
    assert result.exit_code == 1 and ":1: warning: rule" in result.stderr


def test_2502_rules_fit_the_standard_profile_with_an_entry_each(tmp_path):
    (tmp_path / "p.yaml").write_text(large_policy())
    report = json.loads(
        fanwall("check", tmp_path / "p.yaml", "--profile", "standard", "--json").stdout
    )
    assert report["ok"] and report["tables"]["rules"]["needed"] == 2502 + LINK_ENTRIES


def test_check_names_the_table_that_overflows_and_the_profile_that_fits(tmp_path):
    path = tmp_path / "p.yaml"
    path.write_text(large_policy(2))
    result = fanwall("check", path, "--profile", "standard")
    assert result.exit_code == 1
    assert re.search(
        r"p\.yaml:\d{5}: does not fit the switch: table rules needs 5,00\d", result.stderr
    )
    result = fanwall("check", path)
    assert result.exit_code == 0 and "--profile large" in result.stderr


def test_block_lists_are_checked_and_explained(tmp_path):
    path = tmp_path / "p.yaml"
    path.write_text("block_lists: feed.txt\nrules: [{action: allow}]" + SITE)
    assert "feed.txt: cannot read it" in fanwall("check", path).stderr
    (tmp_path / "feed.txt").write_text("")
    assert "warning: is empty" in fanwall("check", path).stderr
    (tmp_path / "feed.txt").write_text("10.0.2.0/23\n")
    assert 'blocks 10.0.2.0/24, the network of "dmz"' in fanwall("check", path).stderr
    answer = json.loads(fanwall("explain", path, "ping", "10.0.1.2", "10.0.2.2", "--json").stdout)
    assert (answer["action"], answer["reason"]) == ("deny", "block_list")


def test_explain_shows_the_rule_and_the_translation():
    result = fanwall(
        "explain", OFFICE, "--from", "outside", "TCP", "192.0.2.7:4000", "198.51.100.1:80"
    )
    assert result.stdout.replace(str(OFFICE), "office.yaml").splitlines() == [
        "action:      inspect",
        "rule:        publish-web (office.yaml:28)",
        "path:        outside (wan) -> dmz (dmz)",
        "source:      192.0.2.7:4000",
        "destination: 198.51.100.1:80 -> 10.0.2.2:8080 (office.yaml:33)",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--from insde tcp 10.0.1.2:1 10.0.2.2:1", 'use "inside"'),
        ("tcp 10.0.1.2 10.0.2.2", "needs a port"),
        ("tcp 10.0.1.2:1 [2001:db8::1]:1", "both be IPv4"),
        ("tpc 10.0.1.2:1 10.0.2.2:1", "unknown protocol"),
        ("tcp host:1 10.0.2.2:1", "not an IP address"),
        ("--at noon tcp 10.0.1.2:1 10.0.2.2:1", "not a date"),
    ],
)
def test_explain_names_a_bad_argument(words, message):
    with pytest.raises(FanwallError, match=message):
        fanwall("explain", OFFICE, *words.split())


BOGONS = "0.0.0.0/8\n10.0.0.0/8\n224.0.0.0/3\nfe80::/10\n"
WIRE = "interfaces: {a: {port: 1, zone: near, wire_to: b}, b: {port: 2, zone: far}}\n"


def with_bogons(tmp_path, network):
    (tmp_path / "feed.txt").write_text(BOGONS)
    (tmp_path / "p.yaml").write_text("block_lists: feed.txt\nrules: [{action: allow}]\n" + network)
    return tmp_path / "p.yaml"


def test_check_says_what_bogons_stop_on_a_wire_and_what_they_spare(tmp_path):
    said = fanwall("check", with_bogons(tmp_path, WIRE)).stderr
    assert "blocks 10.0.0.0/8 on the wire too" in said and "under home_networks" in said
    assert "blocks multicast on the wire, but for that of the link" in said
    said = fanwall("check", with_bogons(tmp_path, WIRE + "home_networks: 10.7.0.0/16")).stderr
    assert "own 10.7.0.0/16, left unblocked" in said and "10.0.0.0/8" not in said
    said = fanwall("check", with_bogons(tmp_path, SITE)).stderr
    assert "own 10.0.1.0/24, 10.0.2.0/24, left unblocked" in said and "blocks" not in said


def test_the_entries_for_the_link_are_counted(tmp_path):
    tables = json.loads(fanwall("check", with_bogons(tmp_path, WIRE), "--json").stdout)["tables"]
    # Among the destinations: 224.0.0.0/24 and 255.255.255.255, and ff02::/16.
    assert [tables[f"blocked_sources{version}"]["needed"] for version in (4, 6)] == [3 + 2, 1 + 1]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("udp 0.0.0.0:68 255.255.255.255:67", "rule"),
        ("vrrp 192.0.2.1 224.0.0.18", "rule"),
        ("udp [fe80::1]:547 [fe80::2]:546", "rule"),
        ("udp 0.0.0.0:68 192.0.2.1:67", "block_list"),
        ("vrrp 10.0.0.1 224.0.0.18", "block_list"),
        ("udp 192.0.2.1:5000 239.1.1.1:5000", "block_list"),
    ],
)
def test_explain_knows_what_bogons_stop(tmp_path, words, reason):
    path = with_bogons(tmp_path, WIRE)
    result = fanwall("explain", path, "--from", "near", *words.split(), "--json")
    assert json.loads(result.stdout)["reason"] == reason


def test_explain_names_a_protocol_that_nat_cannot_carry(tmp_path):
    path = tmp_path / "p.yaml"
    path.write_text("rules: [{action: allow}]\nnat: [{to: outside, masquerade: true}]" + SITE)
    said = fanwall("explain", path, "ah", "10.0.1.2", "198.51.100.7").stdout
    assert "deny" in said and "NAT would break its checksum" in said
    assert "allow" in fanwall("explain", path, "ah", "10.0.1.2", "10.0.2.2").stdout
    said = fanwall("explain", path, "sctp", "10.0.1.2:5001", "198.51.100.7:2905").stdout
    assert "allow" in said and "10.0.1.2:5001 -> 198.51.100.1" in said
