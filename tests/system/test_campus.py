"""A campus edge: clients that configure themselves, and two uplinks."""

import re
import socket
import time

import pytest

from fanwall_lab.dhcp import given_addresses
from fanwall_lab.waiting import wait_until
from fanwall_lab.web import Page, download, start_origin
from tests.support.labs import WEBSITE, lab_for
from tests.support.shared import shared

FIRST, SECOND = "198.51.100.1", "192.0.2.1"  # the firewall's address on each uplink


@pytest.fixture(scope="module")
def lab(switch_kind, tmp_path_factory):
    policy = shared("campus.yaml")
    with lab_for(policy, switch_kind, tmp_path_factory, servers=1, dhcp=True) as lab:
        for name in ("isp1", "isp2", "dmz"):
            start_origin(lab.hosts[name])
        yield lab


def test_a_client_is_leased_an_address_and_reaches_the_internet(lab):
    staff = lab.hosts["staff"]
    (lease,) = lab.firewall.call("leases")["clients"]
    assert given_addresses(staff.pid)[4] == f"{lease['address']}/16"
    assert (lease["interface"], lease["hostname"]) == ("staff", "staff")
    assert f"src {lease['address']} " in staff.run("ip", "route", "get", WEBSITE)
    assert download(staff, Page(WEBSITE)).seen_from == FIRST


def test_a_client_on_a_vlan_is_leased_an_address_through_the_relay(lab):
    guests, server = lab.hosts["guests"], lab.hosts["dmz"].dhcp_server
    address = given_addresses(guests.pid)[4].removesuffix("/20")
    assert f"DHCPACK(eth0) {address} " in server.output()
    assert f"via 10.30.0.1 dev eth0 src {address} " in guests.run("ip", "route", "get", WEBSITE)
    assert download(guests, Page(WEBSITE)).seen_from == FIRST


def test_a_client_configures_itself_for_ipv6_and_reaches_the_internet(lab):
    staff = lab.hosts["staff"]
    address = given_addresses(staff.pid)[6].removesuffix("/64")
    assert download(staff, Page("2001:db8:e::10")).seen_from == address
    assert "proto ra" in staff.run("ip", "-6", "route", "show", "default")


@pytest.mark.parametrize(("client", "address"), [("isp1", FIRST), ("isp2", SECOND)])
def test_a_server_published_on_both_uplinks_answers_on_both(lab, client, address):
    # Both hosts have this source, so the answers arrive only if they leave the way it came.
    assert seen_as(lab.hosts[client], address, source="203.0.113.11", patience=10) == "203.0.113.11"


def seen_as(host, server, source="", patience=0.1):
    """The source that the server sees of one new connection, or None if it does not answer."""
    with host.namespace.entered():
        client = socket.socket()
    with client:
        client.settimeout(patience)
        client.bind((source, 0))
        try:
            client.connect((server, 80))
            client.settimeout(10)
            client.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return re.search(rb"X-Client: (\S+)", client.makefile("rb").read())[1].decode()
        except OSError:
            return None


def seconds_until_seen_as(lab, address):
    began = time.monotonic()
    wait_until(lambda: seen_as(lab.hosts["staff"], WEBSITE) == address, what=f"uplink {address}")
    return time.monotonic() - began


@pytest.mark.parametrize("rounds", [1, pytest.param(10, marks=pytest.mark.long)])
def test_new_connections_leave_a_silent_uplink_and_return_to_it(lab, rounds):
    seconds_until_seen_as(lab, FIRST)
    for _ in range(rounds):
        lab.hosts["isp1"].go_silent()
        try:
            away = seconds_until_seen_as(lab, SECOND)
            assert seen_as(lab.hosts["isp2"], SECOND, "203.0.113.11", patience=10)
        finally:
            lab.hosts["isp1"].come_back()
        back = seconds_until_seen_as(lab, FIRST)
        print(f"on the second uplink after {away:.2f} s, and on the first again after {back:.2f} s")
