"""Two uplinks with probes, and real FRR on both sides of BGP and OSPF."""

import asyncio
import json
import random
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress
from ipaddress import ip_network

import pytest

from fanwall.system import run
from fanwall_lab.firewall import switch_interface
from fanwall_lab.switches import SwitchKind
from fanwall_lab.waiting import wait_until
from tests.controller.test_restarts import read_routes
from tests.support.frr import Frr, in_stack
from tests.support.labs import WEBSITE, counted, lab_for

POLICY = """
interfaces:
  isp1: {port: 1, zone: outside, addresses: [198.51.100.1/24, "2001:db8:f::1/64"]}
  isp2: {port: 2, zone: outside, addresses: [192.0.2.1/29, "2001:db8:e::1/64"]}
  lan: {port: 3, zone: inside, addresses: [10.0.1.1/24, "2001:db8:1::1/64"]}
  core: {port: 4, zone: core, addresses: [10.0.2.1/24, "2001:db8:2::1/64"]}
routes:
  - {to: 0.0.0.0/0, via: 198.51.100.2, probe: 203.0.113.10}
  - {to: 0.0.0.0/0, via: 192.0.2.2, metric: 10}
  - {to: "::/0", via: "2001:db8:e::2", probe: "2001:db8:99::1"}
  - {to: 100.64.1.0/24, via: 198.51.100.2, metric: 30}
  - {to: 10.0.0.0/8, blackhole: true}
rules:
  - {name: bgp, from: outside, to: self, service: bgp, action: allow}
  - {name: ospf, from: core, to: self, service: ospf, action: allow}
  - {name: ping, to: self, service: ping, action: allow}
  - {name: out, from: inside, to: outside, action: allow}
  - {name: to-core, from: inside, to: core, service: udp/7001, action: allow}
nat:
  - {to: outside, masquerade: true}
"""
ISP1, ISP2, LAN = "198.51.100.1", "192.0.2.1", "10.0.1.2"
ANYWHERE, TO_CORE = 7000, 7001  # ports: only the second is permitted to the core
PAST_A_PROBES_PATIENCE = 2.5  # seconds
ECHO_REQUEST = bytes.fromhex("0800f7ff00000000")
OUR_BGP = """
router bgp 64500
 bgp router-id 198.51.100.1
 no bgp ebgp-requires-policy
 timers bgp 1 30
 neighbor 198.51.100.2 remote-as 64496
 neighbor 198.51.100.2 timers connect 1
 neighbor 192.0.2.2 remote-as 64496
 neighbor 192.0.2.2 timers connect 1
 neighbor 2001:db8:f::2 remote-as 64496
 neighbor 2001:db8:f::2 timers connect 1
 address-family ipv4 unicast
  no neighbor 2001:db8:f::2 activate
  network 10.0.0.0/8
 address-family ipv6 unicast
  neighbor 2001:db8:f::2 activate
"""
OSPF = """
interface {device}
 ip ospf area 0
 ip ospf network point-to-point
 ip ospf dead-interval minimal hello-multiplier 4
router ospf
 ospf router-id {address}
 timers throttle lsa all 0
 timers lsa min-arrival 0
 {more}
"""


def their_bgp(address, ours, ours6=None):
    ipv6 = f"""
 neighbor {ours6} remote-as 64500
 neighbor {ours6} passive
 address-family ipv4 unicast
  no neighbor {ours6} activate
 address-family ipv6 unicast
  neighbor {ours6} activate
  redistribute kernel route-map ANNOUNCED
"""
    return f"""
ip prefix-list ANNOUNCED permit 0.0.0.0/0 ge 8
ipv6 prefix-list ANNOUNCED permit ::/0 ge 8
route-map ANNOUNCED permit 1
 match ip address prefix-list ANNOUNCED
route-map ANNOUNCED permit 2
 match ipv6 address prefix-list ANNOUNCED
router bgp 64496
 bgp router-id {address}
 no bgp ebgp-requires-policy
 coalesce-time 0
 neighbor {ours} remote-as 64500
 address-family ipv4 unicast
  redistribute kernel route-map ANNOUNCED
 exit-address-family
{ipv6 if ours6 else ""}"""


@pytest.fixture(scope="module")
def lab(switch_kind, tmp_path_factory):
    policy = tmp_path_factory.mktemp("policy") / "routing.yaml"
    policy.write_text(POLICY)
    with lab_for(policy, switch_kind, tmp_path_factory, servers=0) as lab:
        yield lab


def ip(lab, *lines):
    """Runs commands of `ip` in the stack."""
    return run(*in_stack(lab, "ip", "-batch", "-"), stdin="\n".join(lines) + "\n")


def routes(lab, to=None, **filters):
    found = lab.firewall.call("routes", to=to, **filters)
    return [route for route in found if to is None or route["to"] == to]


def ways(lab, to, state="active"):
    return sorted(route["interface"] or "blackhole" for route in routes(lab, to, state=state))


def await_ways(lab, to, *expected):
    def has_them():
        return ways(lab, to) == list(expected) and not lab.firewall.status()["routes"]["pending"]

    wait_until(has_them, 30, f"{to} by {expected}")


def udp_socket(host, address):
    with host.namespace.entered():
        return socket.socket(
            socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM
        )


@contextmanager
def talking(lab, address, far, port=ANYWHERE):
    """Yields a function that sends a datagram there and back, and returns its source as seen."""
    lab.hosts[far].run("ip", "address", "replace", address, "dev", "lo")
    client, server = udp_socket(lab.hosts["lan"], address), udp_socket(lab.hosts[far], address)
    with client, server:
        server.bind((address, port))

        def exchange(timeout=10):
            client.settimeout(timeout)
            server.settimeout(timeout)
            client.sendto(b"hello", (address, port))
            data, source = server.recvfrom(100)
            server.sendto(data, source)
            assert client.recv(100) == b"hello"
            return source[0]

        yield exchange


def seen_as(lab, address, far, port=ANYWHERE):
    with talking(lab, address, far, port) as exchange:
        return exchange()


def assert_dropped(lab, address, reason, port=ANYWHERE):
    """By the switch itself."""
    before = counted(lab, reason)
    with udp_socket(lab.hosts["lan"], address) as client:
        client.sendto(b"hello", (address, port))
    wait_until(lambda: counted(lab, reason) > before, 10, reason)


def restart_controller(lab):
    lab.firewall.controller.signal_all(signal.SIGKILL)
    lab.firewall.start_controller()
    lab.firewall.wait_ready()


def withdrawals(lab):
    return lab.firewall.status()["controller"].get("next_hop_withdrawn", 0)


def test_a_silent_uplink_is_withdrawn_stays_so_through_a_restart_and_returns(lab):
    assert seen_as(lab, WEBSITE, "isp1") == ISP1
    ip(lab, "route add 203.0.113.0/24 via 198.51.100.2 protocol bgp")
    await_ways(lab, "203.0.113.0/24", "isp1")
    lab.hosts["isp1"].go_silent()
    try:
        await_ways(lab, "0.0.0.0/0", "isp2")
        assert ways(lab, "203.0.113.0/24", "withdrawn") == ["isp1"]
        assert seen_as(lab, WEBSITE, "isp2") == ISP2
        (problem,) = lab.firewall.status()["routes"]["problems"]
        assert problem == (
            "next hop 198.51.100.2 on isp1 is withdrawn: 203.0.113.10 does not answer its probe"
        )
        wait_until(lambda: "dev isp2" in ip(lab, "route get 100.99.0.1"), 10, "the stack to follow")
        assert "dev isp1" in ip(lab, f"route get 100.99.0.1 from {ISP1}")
        restart_controller(lab)
        assert ways(lab, "0.0.0.0/0") == ["isp2"] and ways(lab, "203.0.113.0/24") == []
    finally:
        lab.hosts["isp1"].come_back()
    await_ways(lab, "0.0.0.0/0", "isp1")
    assert seen_as(lab, WEBSITE, "isp1") == ISP1 and ways(lab, "203.0.113.0/24") == ["isp1"]
    ip(lab, "route delete 203.0.113.0/24")


@pytest.mark.long
def test_neither_a_stall_nor_a_flood_at_the_firewall_withdraws_an_uplink(lab):
    before, shed = withdrawals(lab), counted(lab, "punt_rate")
    lab.firewall.controller.signal_all(signal.SIGSTOP)
    time.sleep(PAST_A_PROBES_PATIENCE)
    lab.firewall.controller.signal_all(signal.SIGCONT)
    with lab.hosts["isp2"].namespace.entered():
        flooder = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)
    with flooder:
        end = time.monotonic() + PAST_A_PROBES_PATIENCE
        while time.monotonic() < end:
            for _ in range(100):
                flooder.sendto(ECHO_REQUEST, (ISP2, 0))
            time.sleep(0.001)
    assert counted(lab, "punt_rate") > shed
    assert withdrawals(lab) == before


def test_an_uplink_whose_link_is_down_is_withdrawn_and_a_last_route_stays(lab, switch_kind):
    if switch_kind is not SwitchKind.EMBEDDED:
        pytest.skip("BMv2 does not report links")

    def set_links(state, *names):
        for name in names:
            port = switch_interface(lab.firewall.settings.policy.interfaces[name].port)
            lab.firewall.namespace.run("ip", "link", "set", port, state)

    set_links("down", "isp1")
    try:
        await_ways(lab, "0.0.0.0/0", "isp2")
        assert routes(lab, "0.0.0.0/0", state="withdrawn")[0]["cause"] == "its link is down"
        set_links("down", "isp2")
        wait_until(lambda: ways(lab, "0.0.0.0/0", "last-resort") == ["isp1"], 10, "a last resort")
    finally:
        set_links("up", "isp1", "isp2")
    await_ways(lab, "0.0.0.0/0", "isp1")


def test_frr_learns_by_bgp_and_ospf_and_the_routes_outlast_a_controller(lab, tmp_path):
    isp1, isp2, core = (lab.hosts[name] for name in ("isp1", "isp2", "core"))
    for host, prefixes in (
        (isp1, ("100.64.0.0/24", "2001:db8:77::/48")),
        (isp2, ("100.64.0.0/24", "100.64.1.0/24")),
        (core, ("10.9.0.0/16",)),
    ):
        for prefix in prefixes:
            host.run("ip", "route", "add", "blackhole", prefix)
    our_ospf = OSPF.format(device="core", address="10.0.2.1", more="")
    its_ospf = OSPF.format(device="eth0", address="10.0.2.2", more="redistribute kernel")
    with (
        Frr.on_host(tmp_path / "1", isp1, bgpd=their_bgp("198.51.100.2", ISP1, "2001:db8:f::1")),
        Frr.on_host(tmp_path / "2", isp2, bgpd=their_bgp("192.0.2.2", ISP2)),
        Frr.on_host(tmp_path / "core", core, ospfd=its_ospf),
        Frr.in_stack(tmp_path / "ours", lab, bgpd=OUR_BGP, ospfd=our_ospf) as ours,
    ):
        await_ways(lab, "100.64.0.0/24", "isp1", "isp2")
        await_ways(lab, "100.64.1.0/24", "isp2")
        assert ways(lab, "100.64.1.0/24", "standby") == ["isp1"]
        await_ways(lab, "2001:db8:77::/48", "isp1")
        await_ways(lab, "10.9.0.0/16", "core")
        (by_link_local,), (by_ospf,) = routes(lab, "2001:db8:77::/48"), routes(lab, "10.9.0.0/16")
        assert by_link_local["via"].startswith("fe80:")
        assert (by_link_local["source"], by_ospf["source"]) == ("bgp", "ospf")
        assert seen_as(lab, "2001:db8:77::1", "isp1") == "2001:db8:1::2"
        assert seen_as(lab, "100.64.1.1", "isp2") == ISP2
        # FRR announces this network only because the policy's blackhole is in the stack.
        wait_until(lambda: "bgp" in isp1.run("ip", "route", "show", "10.0.0.0/8"), 10, "our route")

        isp1.run("ip", "route", "delete", "100.64.0.0/24")
        await_ways(lab, "100.64.0.0/24", "isp2")
        with talking(lab, "100.64.1.1", "isp2") as exchange:
            exchange()
            before = lab.firewall.call("sessions", where={"destination": "100.64.1.1"})
            restart_controller(lab)
            after = lab.firewall.call("sessions", where={"destination": "100.64.1.1"})
            assert {each["id"] for each in after} == {each["id"] for each in before} != set()
            assert exchange() == ISP2
        await_ways(lab, "10.9.0.0/16", "core")
        assert seen_as(lab, "10.9.0.1", "core", TO_CORE) == LAN
        assert_dropped(lab, "10.9.0.1", "policy")
        ours.stop()
        wait_until(lambda: not lab.firewall.status()["routes"]["learned"], 30, "the routes to go")


def test_a_route_into_another_zone_ends_sessions_and_is_judged_by_that_zones_rules(lab):
    with talking(lab, "100.65.0.1", "isp1") as exchange:
        assert exchange() == ISP1
        ip(lab, "route add 100.65.0.0/24 via 10.0.2.2")
        await_ways(lab, "100.65.0.0/24", "core")
        assert lab.firewall.call("sessions", where={"destination": "100.65.0.1"}) == []
        assert_dropped(lab, "100.65.0.1", "policy")
        assert seen_as(lab, "100.65.0.1", "core", TO_CORE) == LAN
        policy = lab.firewall.settings.policy_file
        lab.firewall.call("commit", path=str(policy), text=POLICY.replace("to-core", "renamed"))
        assert_dropped(lab, "100.65.0.1", "policy")
        ip(lab, "route replace blackhole 100.65.0.0/24")
        await_ways(lab, "100.65.0.0/24", "blackhole")
        ip(lab, "route delete 100.65.0.0/24")
        await_ways(lab, "100.65.0.0/24")
        assert exchange() == ISP1


def test_routes_follow_their_nexthop_objects_though_linux_does_not_say_so(lab):
    ip(
        lab,
        "nexthop add id 9001 via 198.51.100.2 dev isp1",
        "nexthop add id 9002 via 192.0.2.2 dev isp2",
        "nexthop add id 9003 group 9001/9002",
        "route add 100.66.0.0/24 nhid 9003",
        "route add 2001:db8:66::/48 via 2001:db8:f::2",
        "route append 2001:db8:66::/48 via 2001:db8:e::2",
    )
    await_ways(lab, "100.66.0.0/24", "isp1", "isp2")
    await_ways(lab, "2001:db8:66::/48", "isp1", "isp2")
    ip(lab, "route delete 2001:db8:66::/48 via 2001:db8:f::2")
    await_ways(lab, "2001:db8:66::/48", "isp2")
    ip(lab, "nexthop delete id 9001")
    await_ways(lab, "100.66.0.0/24", "isp2")
    ip(lab, "nexthop delete id 9002", "route delete 2001:db8:66::/48")
    await_ways(lab, "100.66.0.0/24")


def test_routes_that_cannot_be_followed_are_refused_until_they_can(lab):
    many = [f"100.67.{n}.0/24 via 10.0.2.{n % 250 + 2}" for n in range(250)]
    many += [f"100.68.{n}.0/24 via 198.51.100.{n + 3}" for n in range(5)]
    hijack = "10.0.1.0/25 via 198.51.100.2"
    ip(lab, *(f"route add {route}" for route in (hijack, *many)))

    def problems():
        return lab.firewall.status()["routes"]["problems"]

    wait_until(lambda: len(problems()) == 2, 10, "two refusals")
    assert problems()[0] == (
        "1 learned route is refused, such as 10.0.1.0/25:"
        ' it would lead part of the network of "lan" to another zone'
    )
    assert "room for 255 routers" in problems()[1] and ways(lab, "100.68.4.0/24") == []
    ip(lab, *(f"route delete {route}" for route in (hijack, *many[:250])))
    await_ways(lab, "100.68.4.0/24", "isp1")
    assert problems() == []
    ip(lab, *(f"route delete {route}" for route in many[250:]))


def test_the_stack_has_the_policys_routes_and_loses_those_that_a_commit_removes(lab):
    more = """routes:
  - {to: 100.70.0.0/16, via: 198.51.100.2}
  - {to: 100.70.0.0/16, via: 100.99.0.1, interface: isp2, onlink: true}
  - {to: 100.71.0.1/32, interface: core, metric: 21}
  - {to: "2001:db8:70::/48", via: "fe80::2", interface: isp1}
  - {to: "2001:db8:70::/48", via: "2001:db8:99::2", interface: isp2, onlink: true}
  - {to: "2001:db8:71::/48", blackhole: true}
"""

    def ours():
        shown = (
            run(*in_stack(lab, "ip", v, "-j", "route", "show", "proto", "102"))
            for v in ("-4", "-6")
        )
        return {route["dst"]: route for text in shown for route in json.loads(text)}

    before, path = ours(), str(lab.firewall.settings.policy_file)
    lab.firewall.call("commit", path=path, text=POLICY.replace("routes:\n", more))
    found = ours()
    for shared in ("100.70.0.0/16", "2001:db8:70::/48"):
        assert [hop["dev"] for hop in found[shared]["nexthops"]] == ["isp1", "isp2"]
    assert (found["100.71.0.1"]["dev"], found["2001:db8:71::/48"]["type"]) == ("core", "blackhole")
    ip(lab, "route delete 100.70.0.0/16")
    wait_until(lambda: ours() == found, 10, "the route to be put back")
    lab.firewall.call("rollback")
    assert ours() == before and lab.firewall.status()["routes"]["problems"] == []


def test_an_address_that_a_daemon_adds_is_the_firewalls_own(lab):
    ip(lab, "address add 10.255.0.1/32 dev lo")
    lab.hosts["lan"].run("ping", "-c1", "-i0.2", "-w20", "10.255.0.1")


def test_the_command_lists_filters_and_counts(lab):
    def listed(*words):
        return run(*in_stack(lab)[:3], "routes", *words)

    assert [line.split() for line in listed("10.0.1.7").splitlines()] == [
        ["TO", "VIA", "INTERFACE", "METRIC", "SOURCE", "PROBE", "STATE"],
        ["0.0.0.0/0", "198.51.100.2", "isp1", "0", "static", WEBSITE, "active"],
        ["0.0.0.0/0", "192.0.2.2", "isp2", "10", "static", "-", "standby"],
        ["10.0.0.0/8", "blackhole", "-", "0", "static", "-", "active"],
        ["10.0.1.0/24", "-", "lan", "0", "connected", "-", "active"],
    ]
    assert json.loads(listed("--summary", "--json", "--state", "standby")) == [
        {"source": "static", "state": "standby", "routes": 1}
    ]


class Chatter(threading.Thread):
    """Keeps one session talking, and opens others, from `with` to its end."""

    def __init__(self, lab):
        super().__init__()
        self._lab, self._is_over = lab, threading.Event()
        self.sent = self.lost = 0
        self.longest_opening = 0.0

    def __enter__(self):
        self.start()
        wait_until(lambda: self.sent, 10, "the first exchange")
        return self

    def __exit__(self, *_):
        self._is_over.set()
        self.join()

    def run(self):
        address, lan = "198.51.100.2", self._lab.hosts["lan"]
        with udp_socket(self._lab.hosts["isp1"], address) as server:
            server.bind((address, ANYWHERE + 2))
            server.settimeout(10)
            with talking(self._lab, "11.0.0.1", "isp1") as exchange:
                while not self._is_over.wait(0.005):
                    try:
                        exchange(timeout=2)
                    except TimeoutError:
                        self.lost += 1
                    self.sent += 1
                    if self.sent % 10 == 0:
                        with udp_socket(lan, address) as client:
                            began = time.monotonic()
                            client.sendto(b"new", server.getsockname())
                            server.recv(100)
                        self.longest_opening = max(self.longest_opening, time.monotonic() - began)


@contextmanager
def timed(what):
    began = time.monotonic()
    yield
    print(f"{what}: {time.monotonic() - began:.2f} s")


@pytest.mark.long
@pytest.mark.parametrize("default", ["a default route", "no default route"])
def test_100_000_routes_by_bgp_reach_the_switch_with_no_loss(
    switch_kind, tmp_path_factory, default
):
    """Prints the times in docs/routing.md. With no default route, each takes three entries."""
    count, folder = 100_000, tmp_path_factory.mktemp("routes")
    text = POLICY if default == "a default route" else POLICY.replace("0.0.0.0/0", "11.0.0.0/8")
    text = text.replace(f", probe: {WEBSITE}", ", probe: 198.51.100.2")
    (folder / "policy.yaml").write_text(text)
    rng, networks = random.Random(1), {ip_network("11.0.0.0/24"): None}
    while len(networks) < count:  # of many lengths, and nested, as on the Internet
        length = rng.choices(range(16, 25), (2, 1, 2, 3, 5, 6, 12, 10, 60))[0]
        networks[ip_network((rng.randrange(32 << 24, 96 << 24), length), strict=False)] = None
    prefixes = list(map(str, networks))
    with lab_for(folder / "policy.yaml", switch_kind, tmp_path_factory, servers=0) as lab:

        def await_learned(number):
            def has_all():
                status = lab.firewall.status()["routes"]
                return (status["learned"], status["pending"]) == (number, 0)

            wait_until(has_all, 300, f"{number} routes")

        def announced():
            return json.loads(theirs.vtysh("show bgp ipv4 unicast statistics json"))

        isp1 = lab.hosts["isp1"]
        isp1.run("ip", "-batch", "-", stdin="".join(f"route add blackhole {p}\n" for p in prefixes))
        shut = OUR_BGP.replace(" timers bgp", " neighbor 198.51.100.2 remote-as 64496\n timers bgp")
        shut = shut.replace(" timers bgp", " neighbor 198.51.100.2 shutdown\n timers bgp")
        with (
            Frr.on_host(folder / "1", isp1, bgpd=their_bgp("198.51.100.2", ISP1)) as theirs,
            Frr.in_stack(folder / "ours", lab, bgpd=shut) as ours,
        ):
            wait_until(lambda: announced()["ipv4Unicast"][0]["totalPrefixes"] == count, 300, "FRR")
            with Chatter(lab) as chatter:
                with timed(f"\n{count:,} routes, from `no shutdown`, with {default}"):
                    ours.vtysh("configure", "router bgp", "no neighbor 198.51.100.2 shutdown")
                    await_learned(count)
                with timed("one route withdrawn and announced again by the peer"):
                    isp1.run("ip", "route", "delete", prefixes[-1])
                    await_learned(count - 1)
                    isp1.run("ip", "route", "add", "blackhole", prefixes[-1])
                    await_learned(count)
                with timed("a commit"):
                    lab.firewall.call("commit", path=str(folder / "policy.yaml"), text=f"{text}\n")
                with timed("a listing"):
                    assert len(routes(lab, source="bgp", state="active")) == count
            print(f"lost {chatter.lost} of {chatter.sent}")
            print(f"longest wait of a new session: {chatter.longest_opening:.2f} s")
            assert (chatter.lost, withdrawals(lab)) == (0, 0)
            with timed("a restart of the controller"):
                restart_controller(lab)
            with lab.firewall.namespace.entered():
                entries = asyncio.run(read_routes(lab.firewall.switch.address))
            written = {entry.by_prefix()[0] for entry in entries if entry.action == "via"}
            assert written >= {(int(each.network_address), each.prefixlen) for each in networks}
            assert seen_as(lab, str(ip_network(prefixes[-1])[1]), "isp1") == ISP1
            with timed("all withdrawn"):
                ours.vtysh("configure", "router bgp", "neighbor 198.51.100.2 shutdown")
                await_learned(0)


@pytest.mark.long
def test_new_sessions_leave_a_silent_uplink_and_return(lab):
    """Prints the times in docs/routing.md."""
    ports = iter(range(2000, 30_000))  # a port that was used before would find its old session

    def await_new_sessions_on(far):
        lan = lab.hosts["lan"]
        with udp_socket(lab.hosts[far], WEBSITE) as server:
            server.bind((WEBSITE, ANYWHERE))
            server.settimeout(0.02)
            for _ in range(1500):
                with udp_socket(lan, WEBSITE) as client, suppress(TimeoutError):
                    client.bind(("", next(ports)))
                    client.sendto(b"new", (WEBSITE, ANYWHERE))
                    return server.recv(100)
        raise AssertionError(f"no new session took {far}")

    for _ in range(5):
        time.sleep(random.random())  # fail at any point between two probes
        with timed("failover"):
            lab.hosts["isp1"].go_silent()
            await_new_sessions_on("isp2")
        with timed("return"):
            lab.hosts["isp1"].come_back()
            await_new_sessions_on("isp1")
