"""Everyday programs, from a host on a VLAN, through NAT and Suricata."""

import hashlib
import re
import socket
from pathlib import Path

import pytest

from fanwall.system import run
from fanwall_lab.namespaces import Namespace, add_veth
from fanwall_lab.waiting import wait_until
from fanwall_lab.web import Page, download, start_origin
from tests.support.labs import MB, counted, lab_for

SITE = Path(__file__).with_name("site.yaml")
WAN = {4: "198.51.100.2", 6: "2001:db8:f::2"}
STAFF_OUTSIDE = {4: "198.51.100.1", 6: "2001:db8:1::2"}
FIREWALL = {4: "10.0.1.1", 6: "2001:db8:1::1"}
REMOTE = {4: "192.0.2.2", 6: "2001:db8:9::2"}

pytestmark = pytest.mark.parametrize("version", [4, 6], ids=["ipv4", "ipv6"])


@pytest.fixture(scope="module")
def lab(switch_kind, tmp_path_factory):
    with lab_for(SITE, switch_kind, tmp_path_factory, spread="always") as lab:
        start_origin(lab.hosts["wan"])
        yield lab


@pytest.fixture(scope="module")
def remote(lab):
    """A host that `wan` routes to, over a link of 1,280 bytes."""
    wan = lab.hosts["wan"].namespace
    with Namespace.create() as remote:
        remote.sysctl("ipv6/conf/default/disable_ipv6", 0)
        remote.sysctl("ipv6/conf/default/accept_dad", 0)
        add_veth(wan, "eth1", remote, "eth0", mtu=1280)
        wan.sysctl("ipv4/ip_forward", 1)
        wan.sysctl("ipv6/conf/all/forwarding", 1)
        for version, (router, length) in {4: ("192.0.2.1", 24), 6: ("2001:db8:9::1", 64)}.items():
            wan.run("ip", "address", "add", f"{router}/{length}", "dev", "eth1")
            remote.run("ip", "address", "add", f"{REMOTE[version]}/{length}", "dev", "eth0")
            remote.run("ip", "route", "add", "default", "via", router, "advmss", 1460)
        yield remote


@pytest.fixture
def staff(lab):
    return lab.hosts["staff"]


@pytest.fixture
def wan(lab):
    return lab.hosts["wan"]


def serve(host, port, *command):
    server = host.spawn(command[0], command)
    wait_until(lambda: server.check() or host.run("ss", "-Hltun", f"sport = {port}"))
    return server


def test_curl_with_tls(staff, wan, version, tmp_path):
    key, certificate, file = tmp_path / "key", tmp_path / "certificate", tmp_path / "file"
    curve = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes")
    files = ("-keyout", key, "-out", certificate)
    run("openssl", "req", "-x509", *curve, *files, "-subj", "/CN=wan", timeout=120)
    file.write_text("".join(f"{number}\n" for number in range(500_000)))
    web_server = ("openssl", "s_server", "-WWW", "-port", 443, "-key", key, "-cert", certificate)
    with serve(wan, 443, "env", f"--chdir={tmp_path}", *web_server):
        got = staff.run("curl", f"-sS{version}", "--cacert", certificate, "https://wan/file")
    assert hashlib.sha256(got.encode()).digest() == hashlib.sha256(file.read_bytes()).digest()


def test_ssh(staff, wan, version, tmp_path):
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "id", timeout=120)
    run("dropbearkey", "-t", "ed25519", "-f", tmp_path / "host", timeout=120)
    # Dropbear looks only in root's home, so this host gets an account list of its own.
    (tmp_path / ".ssh").mkdir(mode=0o700)
    (tmp_path / ".ssh/authorized_keys").write_text((tmp_path / "id.pub").read_text())
    (tmp_path / "passwd").write_text(f"root:x:0:0::{tmp_path}:/bin/sh\n")
    private = ("unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/passwd && exec "$@"')
    server = ("dropbear", "-FEs", "-r", tmp_path / "host", "-P", tmp_path / "pid")
    options = ("-F", "none", "-oBatchMode=yes", "-oStrictHostKeyChecking=no")
    with serve(wan, 22, *private, tmp_path / "passwd", *server):
        said = staff.run(
            *("ssh", f"-{version}", *options, f"-oUserKnownHostsFile={tmp_path / 'known'}"),
            *("-i", tmp_path / "id", "root@wan", "echo $SSH_CLIENT; wc -c"),
            stdin="x" * 3 * MB,
        )
    assert (said.split()[0], said.split()[-1]) == (STAFF_OUTSIDE[version], str(3 * MB))


def test_dig_with_a_fragmented_answer(lab, staff, wan, version):
    texts = [letter * 250 for letter in "abcdefghijkl"]
    server = ("dnsmasq", "--no-daemon", "--conf-file=", "--no-resolv", "--edns-packet-max=4096")
    before = counted(lab, "slow")
    with serve(wan, 53, *server, f"--txt-record=big.example,{','.join(texts)}"):
        said = staff.run(
            "dig", f"@{WAN[version]}", "+bufsize=4096", "+ignore", "big.example", "TXT"
        )
    assert all(text in said for text in texts)
    assert counted(lab, "slow") >= before + 3


def test_ping_with_4000_bytes(staff, version):
    assert "3 received" in staff.run("ping", "-c3", "-i0.1", "-s4000", WAN[version])


@pytest.mark.parametrize("probes", ["--udp", "--icmp", "--tcp"])
def test_traceroute_shows_every_hop(staff, remote, version, probes):
    said = staff.run("traceroute", "-n", "-q1", "-N1", "-m4", probes, REMOTE[version])
    hops = re.findall(r"^ *\d+ +(\S+)", said, re.MULTILINE)
    assert hops == [FIREWALL[version], WAN[version], REMOTE[version]]


def path_mtu(host, address):
    return re.findall(r"mtu (\d+)", host.run("ip", "route", "get", address))


def udp_socket(host, family):
    with host.namespace.entered():
        made = socket.socket(family, socket.SOCK_DGRAM)
    made.settimeout(10)
    return made


def test_a_download_across_the_firewalls_own_narrow_link(lab, wan, version):
    tunnel = lab.hosts["tunnel"]
    # As a host behind the tunnel would, it asks for segments that do not fit.
    [router] = (router for router in tunnel.plan.routers if router.version == version)
    tunnel.run("ip", "route", "add", WAN[version], "via", router, "advmss", 1460)
    page = Page(WAN[version], 3 * MB)
    got = download(tunnel, page)
    assert got.sha256 == page.sha256()
    assert path_mtu(wan, got.seen_from) == []  # the firewall has clamped its MSS
    # Nothing clamps a datagram, so its sender must be told.
    family = socket.AF_INET if version == 4 else socket.AF_INET6
    with udp_socket(wan, family) as server, udp_socket(tunnel, family) as client:
        server.bind((WAN[version], 5000))
        client.sendto(b"?", server.getsockname())
        server.sendto(bytes(1400), server.recvfrom(1)[1])
        wait_until(lambda: path_mtu(wan, got.seen_from) == ["1280"])


def test_a_download_across_a_distant_narrow_link(staff, remote, version, tmp_path):
    page = Page(STAFF_OUTSIDE[version], 3 * MB, port=8080)
    with start_origin(staff, page.port):
        remote.run("curl", "-sSg", "--noproxy", "*", "-m30", "-o", tmp_path / "got", page.url)
    assert hashlib.sha256((tmp_path / "got").read_bytes()).hexdigest() == page.sha256()
    assert path_mtu(staff, REMOTE[version]) == ["1280"]
