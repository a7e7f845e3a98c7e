"""What the controller writes for dnsmasq and udhcpc, and what it reads from them."""

import time
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Interface

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.layers.inet6 import ICMPv6ND_RA, ICMPv6NDOptPrefixInfo, ICMPv6NDOptRDNSS
from scapy.layers.l2 import Ether

from fanwall.errors import FanwallError
from fanwall.policy import parse_policy
from fanwall.policy.leases import Lease, with_example_leases
from fanwall.system import find_program, run
from fanwall_cli.commands.leases import _lines
from fanwall_controller.config.uplink_leases import UplinkLeases
from fanwall_controller.dhcp.dnsmasq_config import configuration
from fanwall_controller.dhcp.lease_file import parse_leases
from fanwall_controller.dhcp.needs import check_commit
from fanwall_controller.dhcp.udhcpc import parse_report
from fanwall_controller.dhcp.withdrawals import Withdrawals, advertised, withdrawing

TEXT = """
interfaces:
  wan: {port: 1, zone: outside, addresses: dhcp}
  a-löng.name-for-a-link:
    port: 2
    zone: inside
    mtu: 1400
    addresses: [10.0.0.1/16, 10.1.0.1/24, "2001:db8:1::1/64", "2001:db8:2::1/64"]
    dhcp:
      range: 10.0.1.0-10.0.200.255
      fixed: {"02:00:00:00:00:01": 10.1.0.5}
      domain: 1.example
      ntp: 10.0.0.2
    router_advertisements: {dns: ["2001:db8:1::53", "2001:db8:2::53"]}
  guests: {port: 3, zone: guests, addresses: 10.3.0.1/24, dhcp: {relay: [10.0.0.2, 192.0.2.9]}}
"""
POLICY = parse_policy(TEXT)


@pytest.mark.not_quick
def test_dnsmasq_accepts_a_configuration_with_every_key(tmp_path):
    (tmp_path / "conf").write_text(text := configuration(POLICY, [IPv4Address("192.0.2.53")]))
    run(find_program("dnsmasq", "dnsmasq-base"), "--test", f"--conf-file={tmp_path}/conf")
    assert "port=0\n" in text
    assert int(text.split("dhcp-lease-max=")[1].split()[0]) > 200 * 256


def test_leases_are_short_until_the_uplink_has_had_its_chance_to_name_resolvers():
    assert ",255.255.0.0,120\n" in configuration(POLICY, [])
    assert ",255.255.0.0,43200\n" in configuration(with_example_leases(POLICY), [])


def test_a_commit_that_needs_a_missing_program_names_its_package(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name, path: None)
    with pytest.raises(FanwallError, match=r"dnsmasq is not installed; .* package dnsmasq-base"):
        check_commit(None, POLICY)


def test_only_whole_and_current_leases_are_listed_and_a_name_stays_text():
    later = int(time.time()) + 100
    text = (
        f"{later} 02:00:00:00:00:02 10.0.1.10 \x1b[2Jevil\u2028 *\n"
        f"{later} 02:00:00:00:00:01 10.1.0.5 * 01:02\n"
        f"{later} 02:00:00:00:00:03 10.0.1.9 first *\n"
        "5 02:00:00:00:00:04 10.0.1.11 expired *\n"
        f"{later} 02:00:00:00:00:05 10.7.0.1 elsewhere *\n"
        "duid 00:01\n"
        f"{later} 02:00:00:00:00:06 10.0.1.12 cut *"
    )
    leases = list(parse_leases(text, POLICY, time.time()))
    assert [(each["address"], each["hostname"], each["fixed"]) for each in leases] == [
        ("10.0.1.9", "first", False),
        ("10.0.1.10", "\x1b[2Jevil\u2028", False),
        ("10.1.0.5", None, True),
    ]
    assert all(line.isprintable() for line in _lines({"clients": leases, "uplinks": []}))


words = st.sampled_from(["", "*", "10.0.1.9", "255.0.255.0", "0.0.0.0", "-1", "9" * 400, "3600"])
words |= st.text(max_size=5)


@given(st.lists(st.lists(words, min_size=4, max_size=6)))
def test_no_line_of_either_program_breaks_its_parser(lines):
    text = "".join(" ".join(line) + "\n" for line in lines)
    list(_lines({"clients": list(parse_leases(text, POLICY, 0)), "uplinks": []}))
    for line in lines:
        with suppress(FanwallError):
            assert parse_report("|".join(["leased", *line]), 0).expires > 0


def test_a_report_becomes_a_lease():
    report = "leased|192.0.2.7|255.255.255.0|192.0.2.1 192.0.2.2|600|127.0.0.1 192.0.2.53"
    own, router, dns = IPv4Interface("192.0.2.7/24"), "192.0.2.1", "192.0.2.53"
    assert parse_report(report, 5) == Lease(own, IPv4Address(router), (IPv4Address(dns),), 605)
    with pytest.raises(FanwallError, match=r"0\.0\.0\.255 is not a netmask"):
        parse_report("leased|192.0.2.7|0.0.0.255|192.0.2.1|600|", 0)


def test_an_uplinks_lease_outlasts_a_restart_unless_it_has_expired(tmp_path):
    good = parse_report("leased|192.0.2.7|255.255.255.0|192.0.2.1|600|192.0.2.53", time.time())
    UplinkLeases(tmp_path).become({"wan": good, "lte": parse_report("leased|10.0.0.1||||", 0)})
    assert UplinkLeases(tmp_path).held == {"wan": good}


@pytest.mark.parametrize(
    "damage", ["", "[1]", '{"wan": {}}', "[[1, 2, 3, [-4], [5], [6]]]", "\xff"]
)
def test_damaged_files_do_not_stop_a_start(tmp_path, damage):
    file = UplinkLeases(tmp_path).file
    file.parent.mkdir()
    file.write_text(damage, encoding="latin-1")
    assert UplinkLeases(tmp_path).held == {}
    assert not Withdrawals(file).follow(POLICY)


def test_a_withdrawal_names_only_what_is_gone_and_keeps_the_router():
    after = parse_policy(TEXT.replace(', "2001:db8:2::1/64"', "").replace(', "2001:db8:2::53"', ""))
    (old,) = advertised(POLICY)
    assert list(withdrawing(old, [old])) == []
    (frame,) = map(Ether, withdrawing(old, advertised(after)))
    prefix, dns = frame[ICMPv6NDOptPrefixInfo], frame[ICMPv6NDOptRDNSS]
    assert frame[ICMPv6ND_RA].routerlifetime > 0
    assert (prefix.prefix, prefix.validlifetime, prefix.preferredlifetime) == ("2001:db8:2::", 0, 0)
    assert (dns.dns, dns.lifetime) == (["2001:db8:2::53"], 0)


def test_what_was_advertised_before_a_restart_is_withdrawn_after_it(tmp_path):
    assert not Withdrawals(tmp_path / "file").follow(POLICY)
    assert Withdrawals(tmp_path / "file").follow(parse_policy(TEXT.replace("2::1/", "3::1/")))
