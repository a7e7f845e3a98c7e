"""The `pair` section, and which member a firewall takes itself for."""

from dataclasses import replace

import pytest

from fanwall.policy import PolicyError, parse_policy
from fanwall.policy.load_pair import as_member
from fanwall_controller.config.membership import for_this_member, remember
from fanwall_controller.p4runtime.context import REPLAY, Options

SITE = """
interfaces:
  lan: {port: 1, zone: inside, addresses: 10.0.1.1/24}
  wan: {port: 2, zone: outside, addresses: dhcp}
"""
OPTIONS = Options(cpu_port=510, session_rate=1)


def paired(members="{b: 127.0.0.1, a: 192.0.2.77:99}", site=SITE):
    return parse_policy(f"{site}pair:\n  members: {members}\n  key: pair.pem\n", "p.yaml", "/etc")


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("FANWALL_STATE_DIR", str(tmp_path))


def test_a_firewall_is_the_member_whose_address_its_machine_has():
    pair = for_this_member(paired(), OPTIONS).pair
    assert (pair.own.name, pair.peer.host, pair.peer.port) == ("b", "192.0.2.77", 99)
    assert str(pair.key) == "pair.pem"


def test_members_share_every_address_but_their_macs(monkeypatch):
    first = as_member(paired(), 0)
    monkeypatch.setattr("fanwall.policy.load_network.machine_identity", lambda: "another")
    second = as_member(paired(), 1)
    for name, interface in first.interfaces.items():
        assert interface.mac != second.interfaces[name].mac
        assert interface.link_local == second.interfaces[name].link_local
    assert second.routes[0].interface == second.interfaces["lan"]
    assert second.interfaces["lan"].link_local == parse_policy(SITE).interfaces["lan"].link_local


def test_a_machine_that_has_lost_its_address_is_still_the_same_member():
    policy = paired("{a: 192.0.2.77, b: 192.0.2.78}")
    with pytest.raises(PolicyError, match=r"p\.yaml:5: .*neither of the members' addresses"):
        for_this_member(policy, OPTIONS)
    remember(as_member(policy, 1).pair)
    assert for_this_member(policy, OPTIONS).pair.own.name == "b"


def test_a_machine_with_both_addresses_must_be_told():
    policy = paired("{a: 127.0.0.1, b: 127.0.0.2}")
    with pytest.raises(PolicyError, match="--member"):
        for_this_member(policy, OPTIONS)
    with pytest.raises(PolicyError, match="neither a nor b"):
        for_this_member(policy, replace(OPTIONS, member="c"))
    assert for_this_member(policy, replace(OPTIONS, member="b")).pair.own.name == "b"


def test_a_replay_runs_alone():
    assert for_this_member(paired(), replace(OPTIONS, timing=REPLAY)).pair is None


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ("{a: 192.0.2.1}", "two members"),
        ("{a: 192.0.2.1, b: 192.0.2.2, c: 192.0.2.3}", "two members"),
        ("[192.0.2.1, 192.0.2.2]", '"key: value" pairs'),
        ("{a: 192.0.2.1, b: 192.0.2.1}", "give each its own"),
        ("{a: 192.0.2.1, b: '2001:db8::1'}", "mix IPv4 and IPv6"),
        ("{a: 192.0.2.1, b: 10.0.1.1}", 'shared, as the address of "lan"'),
        ("{a: 192.0.2.1, b: 0.0.0.0}", "cannot connect"),
        ("{a: 192.0.2.1, b: fw2.example.org}", "not an IP address"),
    ],
)
def test_bad_members_are_refused_with_their_line(members, cause):
    with pytest.raises(PolicyError, match=rf"p\.yaml:6: .*{cause}"):
        paired(members)


def test_a_wire_is_refused_by_name():
    wire = "  left: {port: 3, zone: l, wire_to: right}\n  right: {port: 4, zone: r}\n"
    with pytest.raises(PolicyError, match=r'"left" is on a wire.*loop'):
        paired(site=SITE + wire)
