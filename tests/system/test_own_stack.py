"""The firewall's own stack, with real programs in it and real hosts around it."""

import json
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.l2 import ARP, Ether

from fanwall.errors import FanwallError
from fanwall.stack.client import Keeper
from fanwall.system import run
from fanwall_lab import firewall
from fanwall_lab.firewall import FANWALL
from fanwall_lab.lab import running_lab
from fanwall_lab.processes import Process
from fanwall_lab.switches import SwitchKind
from fanwall_lab.topology import LabSettings
from fanwall_lab.waiting import wait_until
from fanwall_lab.web import Page, download, start_origin
from tests.support.labs import MB, WEBSITE, counted, lab_for
from tests.support.unprivileged import UNPRIVILEGED, open_directory

LAN, LAN6, WAN, WEBSITE6 = "10.0.1.1", "2001:db8:1::1", "198.51.100.1", "2001:db8:e::10"
POLICY = f"""
interfaces:
  lan: {{port: 1, vlan: 10, zone: inside, addresses: [{LAN}/24, "{LAN6}/64"]}}
  guests: {{port: 2, zone: guests, addresses: 10.8.0.1/16}}
  wan: {{port: 3, zone: outside, addresses: [{WAN}/24, "2001:db8:f::1/64"]}}
routes:
  - {{to: 0.0.0.0/0, via: 198.51.100.2}}
  - {{to: "::/0", via: "2001:db8:f::2"}}
rules:
  - {{name: manage, from: [inside, guests], to: self, service: [http, tcp/7, udp/9], action: allow}}
  - {{name: anywhere, from: [inside, guests], action: allow}}
nat:
  - {{to: outside, masquerade: true}}
"""


def inside(lab, *command):
    return [
        "env",
        f"FANWALL_RUN_DIR={lab.firewall.run_directory}",
        *FANWALL,
        "exec",
        "--",
        *command,
    ]


def stack_socket(lab, family=socket.AF_INET, kind=socket.SOCK_STREAM):
    with closing(Keeper(lab.firewall.run_directory / "stack.sock")) as keeper:
        opened = keeper.open_socket(family, kind, 0)
    opened.settimeout(10)
    return opened


def connect(host, address, port, seconds=10):
    with host.namespace.entered():
        return socket.create_connection((address, port), seconds)


def is_denied(lab, host, address, port):
    def denials():
        status = lab.firewall.call("sync")
        return status["packets"]["policy"] + status["controller"].get("denied", 0)

    before = denials()
    with pytest.raises(OSError):
        connect(host, address, port, 0.3)
    return denials() > before


def pings(host, address):
    with suppress(FanwallError):
        return host.run("ping", "-n", "-c1", "-W1", address)


def commit(lab, text):
    lab.firewall.call("commit", path=str(lab.firewall.settings.policy_file), text=text)


@pytest.fixture(scope="module")
def lab(switch_kind, tmp_path_factory):
    policy = tmp_path_factory.mktemp("policy") / "policy.yaml"
    policy.write_text(POLICY)
    with lab_for(policy, switch_kind, tmp_path_factory) as lab:
        start_origin(lab.hosts["wan"])
        command = inside(lab, sys.executable, "-m", "fanwall_lab.origin", "80")
        with Process("the stack's web server", command, policy.with_name("web.log")):
            wait_until(lambda: ":80 " in run(*inside(lab, "ss", "-ltn")))
            yield lab
        assert "fault" not in lab.firewall.status()["controller"]


@pytest.mark.parametrize("address", [LAN, LAN6, WAN])
def test_a_rule_to_self_opens_a_service(lab, address):
    page = Page(address, MB // 4)
    assert download(lab.hosts["lan"], page).sha256 == page.sha256()


def test_it_is_closed_to_a_zone_that_no_rule_names(lab):
    assert is_denied(lab, lab.hosts["wan"], WAN, 80)
    assert is_denied(lab, lab.hosts["wan"], "2001:db8:f::1", 80)


def test_a_rule_without_to_permits_ping_and_nothing_more(lab):
    lan = lab.hosts["lan"]
    with stack_socket(lab) as server:
        server.bind(("", 22))
        server.listen()
        for address in (LAN, LAN6):
            wait_until(lambda address=address: pings(lan, address))
        with pytest.raises(OSError):
            connect(lan, LAN, 22, 0.5)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(("address", "seen"), [(WEBSITE, WAN), (WEBSITE6, "2001:db8:f::1")])
def test_its_own_connections_get_replies_with_no_rule(lab, address, seen):
    page = Page(address, MB // 4)
    shown = run(
        *inside(lab, "curl", "-gsSf", "--noproxy", "*", "-m20", "-o/dev/null", "-D-", page.url)
    )
    assert seen in shown
    run(*inside(lab, "ping", "-n", "-c1", "-w10", address))


def test_its_own_port_and_a_masqueraded_one_do_not_clash(lab):
    lan, wan = lab.hosts["lan"], lab.hosts["wan"]
    with wan.namespace.entered():
        server = socket.socket(type=socket.SOCK_DGRAM)
    with lan.namespace.entered():
        client = socket.socket(type=socket.SOCK_DGRAM)
    with server, client, stack_socket(lab, kind=socket.SOCK_DGRAM) as own:
        server.bind((WEBSITE, 4000))
        server.settimeout(10)
        client.settimeout(10)
        own.sendto(b"own", (WEBSITE, 4000))
        _, own_end = server.recvfrom(9)
        client.bind(("", own_end[1]))
        client.sendto(b"client", (WEBSITE, 4000))
        _, client_end = server.recvfrom(9)
        server.sendto(b"to own", own_end)
        server.sendto(b"to client", client_end)
        assert (own.recv(9), client.recv(9)) == (b"to own", b"to client")


def test_an_address_that_a_daemon_adds_is_answered_and_served(lab):
    run(*inside(lab, "ip", "address", "add", "10.0.1.254/24", "dev", "lan"))
    wait_until(lambda: pings(lab.hosts["lan"], "10.0.1.254"))
    assert download(lab.hosts["lan"], Page("10.0.1.254", 10)).size == 10


def test_a_new_mac_address_is_announced(lab):
    lan, mac = lab.hosts["lan"], "02:00:00:00:00:77"
    for address in (LAN, LAN6):
        wait_until(lambda address=address: pings(lan, address))

    def known():
        shown = json.loads(lan.run("ip", "-json", "neighbour"))
        return {each.get("lladdr") for each in shown if each["dst"] in (LAN, LAN6)}

    before = known()
    commit(lab, POLICY.replace("vlan: 10,", f'vlan: 10, mac: "{mac}",'))
    try:
        wait_until(lambda: known() == {mac}, 10)
    finally:
        commit(lab, POLICY)
    wait_until(lambda: known() == before, 10)


def test_a_sender_learns_that_a_host_does_not_answer(lab):
    with pytest.raises(OSError, match="No route to host"):
        connect(lab.hosts["lan"], "10.8.0.99", 80, 20)


def test_a_connection_outlasts_a_crash_of_the_controller(lab):
    with stack_socket(lab) as server:
        server.bind(("", 7))
        server.listen()
        with connect(lab.hosts["lan"], LAN, 7, 30) as client, server.accept()[0] as served:
            lab.firewall.controller.signal_all(signal.SIGKILL)
            client.sendall(b"while down")
            lab.firewall.start_controller()
            lab.firewall.wait_ready()
            served.settimeout(30)
            assert served.recv(99) == b"while down"
            served.sendall(b"after")
            assert client.recv(99) == b"after"


def flood(host, frames, rate):
    start, burst = time.monotonic(), max(rate // 200, 1)
    with host.namespace.packet_socket("eth0") as raw:
        for number, frame in enumerate(frames):
            if number % burst == 0:
                time.sleep(max(start + number / rate - time.monotonic(), 0))
            raw.send(frame)


def test_forged_neighbours_take_only_a_share_of_linuxs_table(lab):
    guests = lab.hosts["guests"]
    link = Ether(dst=guests.plan.interface.mac.to_bytes(6), src=guests.MAC())
    forged = IP(src="10.8.200.0/23", dst="10.8.0.1") / ICMP()
    flood(guests, [bytes(link / each) for each in list(forged)[:300]], 300)
    assert lab.firewall.call("sync")["controller"]["stack_crowded"] > 0
    assert len(run(*inside(lab, "ip", "neighbour", "show", "10.8.200.0/23")).splitlines()) <= 200
    assert pings(lab.hosts["lan"], LAN)


def test_a_flood_at_the_stack_stalls_nothing_else(lab, switch_kind):
    lan, guests = lab.hosts["lan"], lab.hosts["guests"]
    link = Ether(dst=guests.plan.interface.mac.to_bytes(6), src=guests.MAC())
    to_us = link / IP(src=guests.address(), dst="10.8.0.1")
    frames = [
        bytes(frame)
        for n in range(256)
        for frame in (to_us / ICMP(), to_us / UDP(dport=9), to_us / TCP(sport=2000 + n, dport=80))
    ]
    asking = bytes(link / ARP(hwsrc=guests.MAC(), psrc="10.8.0.0", pdst="10.8.0.1"))
    frames = [
        frame
        for n in range(256, 10_256)
        for frame in (*frames[n % 256 * 3 :][:3], asking[:30] + n.to_bytes(2) + asking[32:])
    ]
    before = counted(lab, "punt_rate") + counted(lab, "source_limit")
    ping = lan.spawn("ping", ["ping", "-n", "-i0.01", "-c300", WEBSITE])
    ping.wait_for_output("bytes from")
    with ThreadPoolExecutor() as pool:
        flooding = pool.submit(flood, guests, frames, 12_000)
        while not flooding.done():
            for address in (WEBSITE, LAN):
                connect(lan, address, 80).close()
        flooding.result()
    if switch_kind is SwitchKind.EMBEDDED:  # a busy BMv2 loses the excess before its meters
        assert counted(lab, "punt_rate") + counted(lab, "source_limit") > before
    ping.wait(30)
    assert "300 packets transmitted, 300 received" in ping.output()
    assert len(json.loads(run(*inside(lab, "ip", "-json", "neighbour")))) < 800


@pytest.mark.long
def test_a_controller_without_root_has_a_stack_with_routes_and_dhcp(switch_kind, monkeypatch):
    as_root = firewall.controller_command
    monkeypatch.setattr(
        firewall, "controller_command", lambda *words: [*UNPRIVILEGED, *as_root(*words)]
    )
    with open_directory() as directory:
        policy = directory / "policy.yaml"
        policy.write_text(POLICY.replace("/16}", "/16, dhcp: {range: 10.8.1.1-10.8.1.9}}"))
        with running_lab(LabSettings(policy_file=policy, switch=switch_kind), directory) as lab:
            assert (directory / "stack.sock").stat().st_uid == 65534
            run(*inside(lab, "ping", "-n", "-c1", "-w10", WEBSITE))
            lab.hosts["guests"].run("udhcpc", "-fqn", "-t10", "-T1", "-ieth0", "-s/bin/true")
            assert lab.firewall.status()["problems"] == []
