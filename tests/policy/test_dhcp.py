"""The keys for DHCP and router advertisements, and what a lease does to a policy."""

import re
from ipaddress import IPv4Address, IPv4Interface, ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanwall.policy import PolicyError, make_plan, parse_policy
from fanwall.policy.explain import explain, find_ingress, parse_flow
from fanwall.policy.leases import Lease, awaits_lease, example_leases, refusal, with_leases
from fanwall.policy.lint import warnings
from fanwall.policy.model import DhcpServer
from tests.support.shared import ROOT

SITE = """
interfaces:
  wan: {port: 1, zone: outside, addresses: WAN}
  lan: {port: 2, zone: inside, addresses: [10.0.1.1/24, "2001:db8:1::1/64"], LAN}
  dmz: {port: 3, zone: dmz, addresses: [10.0.2.1/24, "2001:db8:2::1/80"], DMZ}
  lte: {port: 4, zone: outside, addresses: LTE}
routes: [{to: 10.9.0.0/16, via: 10.0.1.9}, {to: 192.168.0.0/16, blackhole: true}, ROUTES]
rules: [{name: all, action: allow}]
nat: [{to: outside, masquerade: true}, NAT]
"""


def site(lan="", dmz="", wan="dhcp", lte="192.0.2.1/29", routes="", nat=""):
    text = SITE
    for mark, value in {
        "LAN": lan,
        "DMZ": dmz,
        "WAN": wan,
        "LTE": lte,
        "ROUTES": routes,
        "NAT": nat,
    }.items():
        text = text.replace(mark, value)
    return parse_policy(text, "site.yaml")


def number(address):
    return int(ip_address(address))


def lease(address="198.51.100.7/24", router="198.51.100.1"):
    return Lease(IPv4Interface(address), router and IPv4Address(router))


def story(policy, source, destination, place=None):
    flow = parse_flow("tcp", source, destination)
    return "\n".join(explain(policy, find_ingress(policy, place, flow), flow, 0).as_lines())


def test_a_server_has_what_was_written():
    lan = site(
        """router_advertisements: true, dhcp: {range: [10.0.1.10-10.0.1.19, 10.0.1.64/27],
        dns: [10.0.2.3, "2001:db8:2::3", 10.0.2.2], lease: 1h, domain: Example.ORG., ntp: 10.0.2.4,
        fixed: {"02-00-00-00-00-0A": 10.0.1.9}}"""
    ).interfaces["lan"]
    base = number("10.0.1.0")
    assert lan.dhcp == DhcpServer(
        ranges=((base + 10, base + 19), (base + 64, base + 95)),
        dns=(number("10.0.2.3"), number("10.0.2.2")),
        lease=3600,
        domain="example.org",
        ntp=(number("10.0.2.4"),),
        fixed=((0x02000000000A, base + 9),),
    )
    assert lan.advertised_dns == (number("2001:db8:2::3"),)


RANGE = "range: 10.0.1.100-10.0.1.199"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"lan": "dhcp: true"}, "or addresses: dhcp to take one"),
        ({"lan": "dhcp: {dns: 10.0.2.2}"}, 'needs "range"'),
        ({"lan": "dhcp: {rnage: 10.0.1.20}"}, 'use "range"'),
        ({"lan": "dhcp: {range: 10.0.1.200-10.0.2.9}"}, "use addresses from 10.0.1.0/24"),
        ({"lan": "dhcp: {range: 10.0.1.1-10.0.1.5}"}, "10.0.1.1, which is the firewall's"),
        ({"lan": "dhcp: {range: 10.0.1.128/25}"}, "10.0.1.255, which is a broadcast"),
        ({"lan": "dhcp: {range: 10.0.1.5-10.0.1.20}"}, "10.0.1.9, which is a route's next"),
        ({"lan": 'dhcp: {range: "2001:db8:1::/120"}'}, "use router_advertisements"),
        (
            {"lan": f"dhcp: {{{RANGE}}}", "nat": "{to: inside, pool: 10.0.1.150}"},
            "10.0.1.150, which is a NAT address",
        ),
        ({"lan": f"dhcp: {{{RANGE}, lease: 30s}}"}, "use 2m or more"),
        ({"lan": f'dhcp: {{{RANGE}, domain: "a\\ndhcp-script=/x"}}'}, "is not a domain"),
        ({"lan": f"dhcp: {{{RANGE}, dns: 127.0.0.53}}"}, "a server that others can reach"),
        ({"lan": f'dhcp: {{{RANGE}, dns: "2001:db8::1"}}'}, "add router_advertisements"),
        ({"lan": 'dhcp: {fixed: {"02:00:00:00:00:01": 10.0.2.5}}'}, "is not within"),
        ({"lan": "dhcp: {fixed: {printer: 10.0.1.5}}"}, "is not a MAC address"),
        (
            {"lan": "dhcp: {fixed: {0200.0000.0001: 10.0.1.5, 0200.0000.0002: 10.0.1.5}}"},
            "10.0.1.5 is listed twice",
        ),
        ({"lan": f"dhcp: {{{RANGE}, relay: 10.0.2.2}}"}, "a relay takes no range"),
        ({"lan": "dhcp: {relay: 10.0.2.1}"}, "that is the firewall itself"),
        ({"lan": "dhcp: {relay: 10.0.1.2}"}, "needs no relay"),
        ({"lan": "dhcp: {relay: 10.7.0.2}", "wan": "198.51.100.1/24"}, "no route leads there"),
        ({"dmz": "router_advertisements: true"}, "only from a /64"),
        ({"lan": "router_advertisements: {dns: 10.0.2.2}"}, "only IPv6"),
        ({"wan": "[dhcp, 198.51.100.1/24]"}, "remove it or the fixed one"),
        ({"wan": "dhcp, dhcp: {relay: 10.0.2.2}"}, "needs a fixed IPv4 address"),
        ({"wan": "[10.0.7.1], dhcp: {relay: 10.0.2.2}"}, "needs its network's prefix length"),
        ({"nat": "{interface: wna, forward_to: 10.0.2.2}"}, 'use "wan"'),
        ({"nat": "{interface: wan, destination: 192.0.2.1, forward_to: 10.0.2.2}"}, "remove it"),
    ],
)
def test_a_mistake_gets_one_error_with_its_fix(change, cause):
    with pytest.raises(PolicyError) as error:
        site(**change)
    (problem,) = error.value.problems
    assert cause in problem.cause
    assert problem.line > 1


def test_a_lease_brings_its_network_a_default_route_masquerade_and_forwards():
    bare = site(nat="{interface: wan, service: http, forward_to: 10.0.2.2}")
    assert bare.route(4, number("203.0.113.10")) is None
    policy = with_leases(bare, {"wan": lease()})
    assert policy.route(4, number("203.0.113.10")).gateway == number("198.51.100.1")
    assert policy.route(4, number("198.51.100.9")).gateway is None
    assert "198.51.100.7" in story(policy, "10.0.1.2:5", "203.0.113.10:80")
    assert "10.0.2.2" in story(policy, "203.0.113.10:5", "198.51.100.7:80")
    assert {route.interface for route in policy.routes} == set(policy.interfaces.values())
    assert policy.interfaces["wan"].mac == bare.interfaces["wan"].mac


def test_a_forward_by_interface_keeps_its_place_and_suits_a_fixed_address_too():
    nat = """{interface: wan, service: http, forward_to: 10.0.2.2},
        {destination: 198.51.100.7, forward_to: 10.0.2.3},
        {interface: lte, forward_to: 10.0.2.4}"""
    policy = with_leases(site(nat=nat), {"wan": lease()})
    assert "10.0.2.2" in story(policy, "203.0.113.10:5", "198.51.100.7:80")
    assert "10.0.2.4" in story(policy, "203.0.113.10:5", "192.0.2.1:80")


def test_routes_via_dhcp_replace_the_default_one():
    policy = with_leases(
        site(routes="{to: 203.0.113.0/24, via: dhcp, metric: 7}"), {"wan": lease()}
    )
    route = policy.route(4, number("203.0.113.10"))
    assert (route.gateway, route.metric) == (number("198.51.100.1"), 7)
    assert policy.route(4, number("198.18.0.1")) is None


@pytest.mark.parametrize(
    ("address", "router", "cause"),
    [
        ("10.0.1.77/24", "10.0.1.78", 'overlaps 10.0.1.0/24, which is reached by "lan"'),
        ("10.0.1.1/32", "198.51.100.1", "overlaps 10.0.1.0/24"),
        ("10.200.0.5/8", "10.200.0.1", "overlaps"),
        ("10.9.3.5/30", "10.9.3.6", "overlaps 10.9.0.0/16"),
        ("192.0.2.3/24", "192.0.2.254", 'reached by "lte"'),
        ("198.51.100.7/0", "198.51.100.1", "larger than a /8"),
        ("198.51.100.7/1", "198.51.100.1", "larger than a /8"),
        ("198.51.100.255/24", "198.51.100.1", "not a host's address"),
        ("127.0.0.5/8", "127.0.0.1", "not a host's address"),
        ("224.0.0.5/24", "224.0.0.1", "not a host's address"),
        ("255.255.255.7/24", "255.255.255.1", "not a host's address"),
        ("198.51.100.7/24", "198.51.100.7", "cannot be its router"),
        ("198.51.100.7/24", "224.0.0.1", "cannot be its router"),
        ("198.51.100.7/24", "10.0.2.1", "its router 10.0.2.1 is in 10.0.2.0/24"),
    ],
)
def test_an_unfit_lease_changes_nothing_and_has_a_reason(address, router, cause):
    policy = site()
    assert cause in refusal(policy, policy.interfaces["wan"], lease(address, router))
    assert with_leases(policy, {"wan": lease(address, router)}) is policy


@pytest.mark.parametrize(
    ("address", "router"),
    [
        ("192.168.1.20/24", "192.168.1.1"),  # a modem's, inside a blackhole
        ("198.51.100.7/32", "198.18.0.1"),
        ("198.51.100.7/31", "198.51.100.6"),
    ],
)
def test_an_unusual_but_sound_lease_is_used(address, router):
    policy = with_leases(site(), {"wan": lease(address, router)})
    assert policy.route(4, number("203.0.113.10")).gateway == number(router)


def test_a_later_lease_cannot_displace_another_uplinks():
    policy = with_leases(site(lte="dhcp"), {"lte": lease(), "wan": lease("198.51.100.8/25")})
    assert [name for name, each in policy.interfaces.items() if awaits_lease(each)] == ["wan"]


def test_example_leases_avoid_the_sites_networks_and_each_other():
    policy = site(lte="dhcp", routes="{to: 100.64.0.0/23, via: 10.0.1.9}")
    leases = example_leases(policy)
    assert [str(each.address) for each in leases.values()] == ["100.64.2.100/24", "100.64.3.100/24"]


near = st.sampled_from(["10.0.1.0", "10.9.0.0", "192.0.2.0", "0.0.0.0", "198.51.100.0"]).map(number)
addresses = st.integers(0, 2**32 - 1) | st.builds(int.__add__, near, st.integers(0, 600))
BARE = site(nat="{interface: wan, forward_to: 10.0.2.2}")


@given(addresses, st.integers(0, 32), st.none() | addresses)
def test_no_lease_takes_an_inside_network_or_breaks_the_plan(address, length, router):
    offered = Lease(
        IPv4Interface((address, length)), None if router is None else IPv4Address(router)
    )
    policy = with_leases(BARE, {"wan": offered})
    make_plan(policy)
    for zone in ("inside", "dmz"):
        assert policy.routing_table.reached(zone, 4) == BARE.routing_table.reached(zone, 4)


def test_the_manuals_example_loads_without_a_warning():
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/dhcp.md").read_text(), re.DOTALL)
    assert list(warnings(parse_policy(text))) == []


def test_only_a_dhcp_uplinks_default_mac_address_differs_between_machines(monkeypatch):
    text = """
    interfaces:
      wan: {port: 1, zone: outside, addresses: dhcp}
      stated: {port: 2, zone: outside, addresses: dhcp, mac: "02:00:00:00:00:07"}
      lan: {port: 3, zone: inside, addresses: 10.0.0.1/24}
    """

    def macs_on(machine):
        monkeypatch.setattr("fanwall.policy.load_network.machine_identity", lambda: machine)
        return [interface.mac for interface in parse_policy(text).interfaces.values()]

    one, other = macs_on("one"), macs_on("other")
    assert one == macs_on("one")
    assert one[0] != other[0]
    assert one[1:] == other[1:]
