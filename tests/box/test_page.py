"""Follows docs/one-box.md, and then ill-treats the box. The tests share it, and run in order."""

import json
import os
import random
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from ipaddress import IPv6Address, ip_address, ip_network
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from fanwall.errors import FanwallError
from fanwall_lab.waiting import wait_until
from tests.box.machine import MANAGED_AT, Machine, ip
from tests.support.labs import DROP_SID, DROPPED
from tests.support.shared import ROOT

pytestmark = pytest.mark.not_quick

PAGE = (ROOT / "docs/one-box.md").read_text()
LISTENERS = (sys.executable, Path(__file__).with_name("listeners.py"))
LISTENING = (22, 179, 8080)
SCANNED = ",".join(map(str, (*LISTENING, 53, 67, 68, 546, 547, 9464)))
WEBSITE = {4: "203.0.113.10", 6: "2001:db8:ffff::10"}
WAN, LAN = 1, 2
FIREWALL = {WAN: ("198.51.100.1", "2001:db8:f::1"), LAN: ("10.0.1.1", "2001:db8:1::1")}
MANAGED_AT_6 = "2001:db8:aaaa::10"


def follow(machine, heading):
    """Runs the commands of one section of the page, and returns their output."""
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    assert blocks
    output = ""
    for block in blocks:
        for piece in re.split(r"^(systemctl .*)\n", block, flags=re.MULTILINE):
            if piece.startswith("systemctl "):
                output += machine.systemctl(piece.removeprefix("systemctl ")) or ""
            else:
                output += machine.sh(piece)
    return output


def link(namespace, name):
    return json.loads(namespace.run("ip", "-json", "address", "show", name))[0]


def link_local(mac):
    a, b, c, *rest = bytes.fromhex(mac.replace(":", ""))
    return str(IPv6Address(b"\xfe\x80" + bytes([*bytes(6), a ^ 2, b, c, 0xFF, 0xFE, *rest])))


def open_ports(host, targets, ports=SCANNED):
    """What nmap finds, as (address, "22/tcp"). Where it gets no answer, a port is not open."""

    def nmap(version, kind):
        addresses = [each for each in targets if ip_address(each).version == version]
        if not addresses:
            return set()
        report = host.run(
            *("nmap", f"-{version}", kind, "-p", ports, "-e", "eth0", "-n", "-Pn", "-oG", "-"),
            *("--disable-arp-ping", "--send-ip", "--min-rate", 2000, "--max-retries", 1),
            *("--initial-rtt-timeout", "100ms", "--max-rtt-timeout", "100ms", *addresses),
            timeout=900,
        )
        assert f"({len(addresses)} host" in report
        return {
            (address, "/".join(port))
            for address, listed in re.findall(r"Host: (\S+).*Ports: (.*)", report)
            for port in re.findall(r"(\d+)/open/(\w+)", listed)
        }

    with ThreadPoolExecutor() as threads:
        return set().union(*threads.map(nmap, (4, 4, 6, 6), ("-sS", "-sU") * 2))


def scan(edge, *, to_nic, ports=SCANNED):
    """Scans from each zone. With `to_nic`, frames go to the NIC's MAC and not to the firewall's."""

    def from_side(side):
        host, nic = edge.far[side], link(edge.box, f"eth{side}")["address"]
        twin = link_local(edge.macs[side])
        targets = [*FIREWALL[WAN], *FIREWALL[LAN], twin, link_local(nic), MANAGED_AT, MANAGED_AT_6]
        with ExitStack() as undo:
            for target in (*FIREWALL[side], twin, link_local(nic)):
                mac = nic if to_nic or target == link_local(nic) else edge.macs[side]
                ip(host, f"neighbour replace {target} lladdr {mac} dev eth0")
                undo.callback(ip, host, f"neighbour delete {target} dev eth0")
            return open_ports(host, targets, ports)

    with ThreadPoolExecutor() as threads:
        return dict(zip(FIREWALL, threads.map(from_side, FIREWALL), strict=True))


def visits(listeners):
    return set(re.findall(r"visit by (.*)", listeners.output()))


@pytest.fixture(scope="module")
def edge(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("box")) as machine:
        box, wan = machine.box, machine.far[WAN]
        ip(wan, "address add 198.51.100.2/24 dev eth0; address add 2001:db8:f::2/64 dev eth0")
        ip(wan, "; ".join(f"address add {address} dev lo" for address in WEBSITE.values()))
        ip(wan, "route add default via 198.51.100.1; route add ::/0 via 2001:db8:f::1")
        # The machine forwards, as one with containers does, and its eth2 is up and has IPv6.
        box.sysctl("ipv4/ip_forward", 1)
        box.run("ethtool", "-K", "eth2", "gro", "on")
        ip(box, f"link set eth2 up; address add {MANAGED_AT_6}/64 dev eth0")
        own = link_local(link(box, "eth2")["address"])
        wait_until(lambda: link(box, "eth2")["addr_info"] and link(box, "eth0")["addr_info"][2:])

        def listen(name):
            process = box.start(name, [*LISTENERS, *LISTENING], machine.directory / f"{name}.log")
            process.wait_for_output("listening")
            return process

        with listen("exposed"):
            expected = {(own, "22/tcp"), (own, "22/udp")}
            wait_until(lambda: open_ports(machine.far[LAN], [own], "22") == expected, what="a find")
        machine.listeners = machine.enter_context(listen("listeners"))
        machine.before = machine.settings()
        follow(machine, "Write the policy")
        machine.first_output = follow(machine, "Start it")
        twins = json.loads(machine.sh("fanwall exec -- ip -json link"))
        macs = {twin["ifname"]: twin["address"] for twin in twins}
        machine.macs = {WAN: macs["wan"], LAN: macs["lan"]}
        yield machine


@pytest.fixture(scope="module")
def laptop(edge):
    """A host on the LAN, which knows nothing but what DHCP and router advertisements tell it."""
    host, script = edge.far[LAN], edge.directory / "bound"
    script.write_text(
        '#!/bin/sh\n[ "$1" = bound ] || exit 0\nip address add "$ip/$mask" dev eth0\n'
        'ip route add default via "$router"\necho "resolver $dns"\n'
    )
    script.chmod(0o755)
    ip(host, "link set eth0 down; link set eth0 up")
    said = host.run("busybox", "udhcpc", "-fqn", "-i", "eth0", "-t", 30, "-T", 1, "-s", script)

    def addresses():
        every = link(host, "eth0")["addr_info"]
        return [ip_address(each["local"]) for each in every if each["scope"] == "global"]

    wait_until(lambda: len(addresses()) == 2, what="an IPv6 address")
    return SimpleNamespace(said=said, addresses=addresses())


@contextmanager
def connection(edge, version=4):
    """Both ends of a TCP connection from the LAN to the internet."""
    family = socket.AF_INET if version == 4 else socket.AF_INET6
    with edge.far[WAN].entered():
        listener = socket.create_server((WEBSITE[version], 0), family=family)
    with listener:
        with edge.far[LAN].entered():
            client = socket.create_connection(listener.getsockname()[:2], timeout=90)
        with client, listener.accept()[0] as server:
            server.settimeout(90)
            yield client, server


def carry(ends, size=2_000_000):
    """Sends `size` bytes each way, in writes so large that the senders leave segmenting to TSO."""
    for sender, receiver in (ends, ends[::-1]):
        data = random.randbytes(size)
        with ThreadPoolExecutor() as threads, receiver.makefile("rb") as stream:
            threads.submit(sender.sendall, data)
            assert stream.read(size) == data


def assert_inspects(edge):
    def alerts():
        return edge.sh("fanwall alerts").count(str(DROP_SID))

    before = alerts()
    with connection(edge) as (client, server):
        client.sendall(DROPPED)
        wait_until(lambda: alerts() > before, what="the alert")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.recv(100)


def test_a_host_on_the_lan_gets_its_addresses(edge, laptop):
    v4, v6 = laptop.addresses
    assert "PROBLEM" not in edge.first_output
    assert ip_address("10.0.1.100") <= v4 <= ip_address("10.0.1.199")
    assert v6 in ip_network("2001:db8:1::/64")
    assert "resolver 198.51.100.53" in laptop.said
    wait_until(lambda: str(v4) in edge.sh("fanwall leases"), what="the lease")
    edge.far[LAN].run("ping", "-c", 1, "-w", 20, FIREWALL[LAN][0])


@pytest.mark.parametrize("version", [4, 6])
def test_tcp_flows_both_ways_with_the_hosts_offloads_on(edge, laptop, version):
    for side in FIREWALL:
        assert "tcp-segmentation-offload: on" in edge.far[side].run("ethtool", "-k", "eth0")
    with connection(edge, version) as ends:
        carry(ends, 8_000_000)
        seen_from = ends[1].getpeername()[0]
    assert seen_from == (FIREWALL[WAN][0] if version == 4 else str(laptop.addresses[1]))
    for port in edge.status()["ports"].values():
        assert (port["losses"]["merged"], port["losses"]["unfinished_checksum"]) == (0, 0)


def test_no_tcp_port_on_the_box_lets_an_account_control_the_switch(edge):
    listening = {int(port) for port in re.findall(r":(\d+) ", edge.sh("ss -Hltn"))}
    assert listening == {*LISTENING, urlsplit(edge.status()["metrics"]).port}


def test_a_signature_stops_a_connection(edge, laptop):
    assert_inspects(edge)


def test_a_second_one_is_refused_and_disturbs_nothing(edge, laptop):
    assert "`fanwall up` is already running" in edge.refusal()
    elsewhere = {"FANWALL_RUN_DIR": str(edge.directory / "other")}
    assert f"another `fanwall up`, process {edge.up.pid}, has eth1" in edge.refusal(env=elsewhere)
    with connection(edge) as ends:
        carry(ends, 1000)


@pytest.fixture
def in_the_stack(edge):
    command = ["fanwall", "exec", "--", *LISTENERS, *LISTENING]
    with edge.box.start("stack", command, edge.directory / "stack.log", edge.env) as listeners:
        listeners.wait_for_output("listening")
        yield listeners


def commit(edge, old, new):
    changed = edge.directory / "changed.yaml"
    assert old in edge.policy.read_text()
    changed.write_text(edge.policy.read_text().replace(old, new))
    return edge.sh(f"fanwall commit {changed}")


@pytest.mark.parametrize("ports", [SCANNED, pytest.param("1-10000", marks=pytest.mark.long)])
def test_a_scan_finds_only_what_the_policy_permits(edge, laptop, in_the_stack, ports):
    rule = "{from: outside, to: self, destination: 198.51.100.1, service: bgp, action: allow}"
    commit(edge, "rules:\n", f"rules:\n  - {rule}\n")
    permitted = {(FIREWALL[WAN][0], "179/tcp")}
    wait_until(lambda: open_ports(edge.far[WAN], [FIREWALL[WAN][0]], "179") == permitted)
    for to_nic in (False, True):
        found = scan(edge, to_nic=to_nic, ports=ports)
        assert found[WAN] <= permitted
        assert {port for _, port in found[LAN]} <= {"67/udp"}
    assert visits(in_the_stack) | visits(edge.listeners) == set()  # a SYN scan completes nothing


def test_a_scan_finds_nothing_while_the_switch_is_dead(edge, laptop, in_the_stack):
    switch = edge.pid("switch")
    os.kill(edge.up.pid, signal.SIGSTOP)
    try:
        os.kill(switch, signal.SIGKILL)
        assert scan(edge, to_nic=True) == {WAN: set(), LAN: set()}
    finally:
        os.kill(edge.up.pid, signal.SIGCONT)
    assert visits(in_the_stack) | visits(edge.listeners) == set()
    wait_until(lambda: edge.pid("switch") not in (switch, None))
    edge.wait_working()


@pytest.mark.parametrize("part", ["switch", "controller", "ids1", "suricata"])
def test_a_killed_part_is_restarted_and_an_open_connection_goes_on(edge, laptop, part):
    def pid():
        return (
            next(iter(edge.server_state()["suricata"]), None)
            if part == "suricata"
            else edge.pid(part)
        )

    with connection(edge) as ends:
        carry(ends, 100_000)
        os.kill(killed := pid(), signal.SIGKILL)
        wait_until(lambda: pid() not in (killed, None), 60, f"a new {part}")
        wait_until(lambda: edge.server_state()["pid"] == edge.pid("ids1"), 60)
        wait_until(lambda: edge.server_state()["ready"], 60)
        edge.wait_working()
        carry(ends)
    assert_inspects(edge)
    if part != "suricata":  # its server restarts it
        assert re.search(
            rf"PROBLEM +{part} died of signal 9 .* restarted", edge.sh("fanwall status")
        )


def test_dhcp_still_serves_after_all_that(edge, laptop):
    edge.far[LAN].run(
        "busybox", "udhcpc", "-fqn", "-i", "eth0", "-t", 30, "-T", 1, "-s", "/bin/true"
    )
    assert str(laptop.addresses[0]) in edge.sh("fanwall leases")


def test_a_commit_cannot_move_a_port_to_another_nic(edge):
    with pytest.raises(FanwallError, match=r'changed.yaml:\d: "lan" names the device "eth0", but'):
        commit(edge, "device: eth2", "device: eth0")


@pytest.mark.long
def test_a_reload_raises_the_mtu_and_reads_the_signatures(edge, laptop):
    follow(edge, "Change it")
    wait_until(lambda: edge.server_state()["reloads"], 60, "the server to reload")
    server = edge.pid("ids1")
    edge.policy.write_text(f"mtu: 9000\n{edge.policy.read_text()}")
    follow(edge, "Change it")
    for side in FIREWALL:
        ip(edge.far[side], "link set eth0 mtu 9000")
    wait_until(lambda: edge.pid("ids1") != server, what="the server to restart")
    with connection(edge) as ends:
        carry(ends)
        assert ends[0].getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) > 8000


def test_killed_it_leaves_nothing_open_and_the_next_one_puts_all_back(edge, laptop):
    edge.stop(signal.SIGKILL)
    assert scan(edge, to_nic=True) == {WAN: set(), LAN: set()}
    assert visits(edge.listeners) == set()
    edge.bring_up()
    with connection(edge) as ends:
        carry(ends, 100_000)
    assert edge.settings() != edge.before
    edge.stop()
    edge.assert_settings_are(edge.before)
