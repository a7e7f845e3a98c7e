import pytest

from fanwall.policy import load_policy, parse_policy
from fanwall_lab.layout import INTERNET, plan_hosts
from tests.support.labs import OFFICE, WIRE


def hosts(policy):
    return {
        host.name: [str(address) for address in (*host.addresses, *host.beyond)]
        for host in plan_hosts(policy)
    }


def lan_host(addresses, routes="[]"):
    text = f"""
interfaces:
  lan: {{port: 1, zone: inside, addresses: {addresses}}}
routes: {routes}
rules: [{{name: all, action: allow}}]
"""
    return hosts(parse_policy(text, "test.yaml"))["lan"]


def test_each_host_has_the_address_after_the_firewalls():
    office = hosts(load_policy(OFFICE))
    assert office["lan"] == ["10.0.1.2/24", "2001:db8:1::2/64"]
    assert office["dmz"] == ["10.0.2.2/24"]


def test_the_default_gateway_stands_for_the_internet():
    assert {"203.0.113.10", "2001:db8:e::10"} <= set(hosts(load_policy(OFFICE))["wan"])


def test_hosts_on_a_wire_share_a_network():
    assert hosts(load_policy(WIRE)) == {
        "near": ["10.0.0.1/16", "2001:db8::1/64"],
        "far": ["10.0.0.2/16", "2001:db8::2/64"],
    }


@pytest.mark.parametrize(
    ("firewall", "host"),
    [
        ("[10.0.1.254/24]", ["10.0.1.253/24"]),
        ("[10.0.1.2/30]", ["10.0.1.1/30"]),
        ("[10.0.1.1/31]", ["10.0.1.0/31"]),
        ("[10.0.1.1/24, 10.0.1.2/24]", ["10.0.1.3/24"]),
    ],
)
def test_a_host_takes_the_nearest_free_address(firewall, host):
    assert lan_host(firewall) == host


def test_a_host_is_also_the_gateway_and_what_lies_behind_it():
    routes = "[{to: 10.9.0.0/16, via: 10.0.1.99}]"
    assert lan_host("[10.0.1.1/24]", routes) == ["10.0.1.2/24", "10.0.1.99/24", "10.9.0.1"]


UPLINKS = """
interfaces:
  isp1: {port: 1, zone: outside, addresses: [198.51.100.1/24, "2001:db8:f::1/64"]}
  isp2: {port: 2, zone: outside, addresses: [dhcp, "2001:db8:d::1/64"]}
  lan: {port: 3, zone: inside, addresses: 10.0.1.1/24, dhcp: {relay: 10.0.2.7}}
  dmz: {port: 4, zone: dmz, addresses: 10.0.2.1/24}
routes:
  - {to: 0.0.0.0/0, via: 198.51.100.2, probe: 192.0.2.77}
  - {to: 0.0.0.0/0, via: dhcp, metric: 20}
  - {to: "::/0", via: "2001:db8:f::2", probe: "2001:db8:f::2"}
  - {to: "::/0", via: "2001:db8:d::2", metric: 5, probe: "2001:db8:77::7"}
  - {to: 10.9.0.0/16, via: 10.0.1.2, probe: 10.9.9.9}
nat: [{interface: isp2, forward_to: 10.0.2.50}]
"""


def test_every_uplink_answers_for_the_same_internet_and_probes():
    planned = {host.name: set(map(str, host.beyond)) for host in plan_hosts(parse_policy(UPLINKS))}
    internet = {*map(str, INTERNET), "192.0.2.77", "2001:db8:77::7"}
    assert planned == {
        "isp1": internet,
        "isp2": internet,
        "lan": {"10.9.0.1", "10.9.9.9"},
        "dmz": {"10.0.2.7", "10.0.2.50"},
    }
