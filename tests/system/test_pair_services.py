"""What DHCP, probes and FRR keep across a pair's failover."""

import signal
import time
from dataclasses import replace

import pytest

from fanwall.system import run
from fanwall_lab.dhcp import given_addresses
from fanwall_lab.processes import send_signal
from fanwall_lab.waiting import wait_until
from tests.support.frr import Frr, in_stack
from tests.support.labs import WEBSITE, lab_for
from tests.system.pairs import PATIENCE, Call, await_roles, killed, members, running
from tests.system.test_routing import their_bgp

pytestmark = pytest.mark.long

POLICY = """
interfaces:
  isp1: {port: 1, zone: outside, addresses: [198.51.100.1/24]}
  isp2: {port: 2, zone: outside, addresses: [dhcp]}
  lan:
    port: 3
    zone: inside
    addresses: [10.0.1.1/24, "2001:db8:1::1/64"]
    dhcp: {range: 10.0.1.100-10.0.1.199}
    router_advertisements: true
routes:
  - {to: 203.0.113.0/24, via: 198.51.100.2, probe: 203.0.113.10}
rules:
  - {name: bgp, from: outside, to: self, service: bgp, action: allow}
  - {name: ping, to: self, service: ping, action: allow}
  - {name: out, from: inside, to: outside, action: allow}
nat:
  - {to: outside, masquerade: true}
"""
OUR_BGP = """
router bgp 64500
 bgp router-id 198.51.100.1
 no bgp ebgp-requires-policy
 no bgp network import-check
 bgp graceful-restart
 bgp graceful-restart preserve-fw-state
 neighbor 198.51.100.2 remote-as 64496
 network 10.0.0.0/8
"""
LEARNED, BEYOND = "192.0.2.0/24", "192.0.2.9"


@pytest.fixture(scope="module")
def lab(switch_kind, tmp_path_factory):
    policy = tmp_path_factory.mktemp("policy") / "services.yaml"
    policy.write_text(POLICY)
    with lab_for(policy, switch_kind, tmp_path_factory, pair=True, servers=0, dhcp=True) as lab:
        yield lab


def states(firewall, to):
    return [route["state"] for route in firewall.call("routes", to=to) if route["to"] == to]


def test_dnsmasq_moves_and_hosts_and_the_uplink_keep_their_leases(lab):
    active, standby = members(lab)
    leaving, heir, lan = lab.pair[active], lab.pair[standby], lab.hosts["lan"]

    def held(firewall):
        leases = firewall.call("leases")
        return [each["address"] for each in (*leases["clients"], *leases["uplinks"])]

    def acknowledgements():
        return lan.dhcp_client.output().count("obtained")

    def routers():
        return [
            line.split()[2] for line in lan.run("ip", "-6", "route", "show", "default").splitlines()
        ]

    addresses, leases, router = given_addresses(lan.pid), held(leaving), routers()
    assert running(leaving, "dnsmasq") and not running(heir, "dnsmasq")
    with Call(lab, "100.64.0.1", far="isp2") as call:
        leaving.call("failover")
        call.talk()
        wait_until(lambda: running(heir, "dnsmasq") and not running(leaving, "dnsmasq"), PATIENCE)
        before = acknowledgements()

        def renews():
            send_signal([lan.dhcp_client.pid], signal.SIGUSR1)
            time.sleep(0.5)
            return acknowledgements() > before

        wait_until(renews, PATIENCE, "a renewal")
        wait_until(lambda: held(heir) == leases, PATIENCE, "the same leases")
        assert (given_addresses(lan.pid), routers()) == (addresses, router)
        lan.run("ping", "-c1", "-w30", f"{router[0]}%eth0")
        call.talk()


def test_a_withdrawn_next_hop_stays_so_until_it_answers_the_new_active(lab):
    active, standby = members(lab)
    heir, to = lab.pair[standby], "203.0.113.0/24"
    lab.hosts["isp1"].run("ip", "address", "delete", f"{WEBSITE}/32", "dev", "lo")
    try:
        wait_until(lambda: heir.status()["routes"]["problems"], PATIENCE, "the withdrawal's copy")
        withdrawn = states(heir, to)
        assert withdrawn != ["active"]
        lab.pair[active].call("failover")
        for _ in range(30):
            assert states(heir, to) == withdrawn
            time.sleep(0.1)
    finally:
        lab.hosts["isp1"].run("ip", "address", "add", f"{WEBSITE}/32", "dev", "lo")
    wait_until(lambda: states(heir, to) == ["active"], PATIENCE, "the route's return")


def test_with_graceful_restart_neither_end_of_bgp_loses_a_route(lab, tmp_path):
    active, standby = members(lab)
    isp1, heir = lab.hosts["isp1"], lab.pair[standby]
    isp1.run("ip", "route", "add", "blackhole", LEARNED)
    isp1.run("ip", "address", "add", BEYOND, "dev", "lo")

    def frr(name):
        return Frr.in_stack(tmp_path / name, replace(lab, firewall=lab.pair[name]), bgpd=OUR_BGP)

    def is_announced():
        return isp1.run("ip", "route", "show", "10.0.0.0/8", "protocol", "bgp")

    def heir_has_learned():
        assert states(heir, LEARNED) == ["active"]
        assert is_announced()
        return run(*in_stack(replace(lab, firewall=heir), "ip", "route", "show", LEARNED))

    theirs = their_bgp("198.51.100.2", "198.51.100.1")
    with Frr.on_host(tmp_path / "isp1", isp1, bgpd=theirs), frr(active), frr(standby):
        wait_until(lambda: states(heir, LEARNED), PATIENCE, "the route's copy")
        wait_until(is_announced, PATIENCE, "our route")
        assert not heir_has_learned()
        with Call(lab, BEYOND, far="isp1") as call:
            call.await_copy(heir)
            with killed(lab, active):
                await_roles(lab, **{standby: "active"})
                call.talk()
                wait_until(heir_has_learned, PATIENCE, "BGP to come up")
                call.talk()
                isp1.run("ip", "route", "delete", LEARNED)
                wait_until(lambda: not states(heir, LEARNED), PATIENCE, "the route to go")
                assert is_announced()
