"""The example branch: a DHCP uplink, and a DHCP server that follows commits and survives faults."""

import json
import os
import select
import signal
import socket
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from scapy.layers.dhcp import BOOTP, DHCP
from scapy.layers.inet import IP, UDP, Ether

from fanwall.errors import FanwallError
from fanwall_lab import firewall as parts
from fanwall_lab.dhcp import given_addresses, start_server
from fanwall_lab.lab import running_lab
from fanwall_lab.processes import descendants
from fanwall_lab.topology import LabSettings
from fanwall_lab.waiting import wait_until
from fanwall_lab.web import Page, download, start_origin
from tests.stack.test_stack import UNPRIVILEGED
from tests.support.labs import WEBSITE, lab_for
from tests.support.shared import ROOT

TEXT = (ROOT / "examples/branch.yaml").read_text().replace("action: inspect", "action: allow")
LEASED = "100.64.0.100"


@pytest.fixture(scope="module")
def lab(switch_kind, tmp_path_factory):
    policy = tmp_path_factory.mktemp("policy") / "branch.yaml"
    policy.write_text(TEXT)
    with lab_for(policy, switch_kind, tmp_path_factory, servers=0, dhcp=True) as lab:
        for host in lab.hosts.values():
            start_origin(host)
        yield lab


def commit(lab, text):
    return lab.firewall.call("commit", path=str(lab.firewall.settings.policy_file), text=text)


@contextmanager
def committed(lab, old, new):
    assert old in TEXT
    commit(lab, TEXT.replace(old, new))
    try:
        yield
    finally:
        lab.firewall.call("rollback")


def running(lab, program):
    """The ids of the controller's programs of that name."""
    found = []
    for pid in descendants(lab.firewall.controller.pid):
        with suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text().strip() == program:
                found.append(pid)
    return found


def problems(lab):
    return "\n".join(problem["message"] for problem in lab.firewall.status()["problems"])


def uplink(lab):
    return lab.firewall.call("leases")["uplinks"][0]


def renew_uplink(lab):
    os.kill(wait_until(lambda: running(lab, "busybox"))[0], signal.SIGUSR1)


def renew_until(lab, condition):
    """A request may meet dnsmasq's restart, or the policy from before it."""

    def renewed():
        os.kill(lab.hosts["lan"].dhcp_client.pid, signal.SIGUSR1)
        with suppress(FanwallError):
            return wait_until(condition, 4)

    wait_until(renewed)


@contextmanager
def conversation(lab):
    """Gives a function that asks over one connection, and returns the source that was seen."""
    with lab.hosts["lan"].namespace.entered():
        connection = socket.create_connection((WEBSITE, 80), timeout=10)

    def ask():
        connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
        return connection.recv(4096).split(b"X-Client: ")[1].split()[0].decode()

    with connection:
        yield ask


@contextmanager
def offering(lab, *options):
    """Replaces the server on the uplink's link, and has the firewall ask it."""
    wan = lab.hosts["wan"]

    def serve(*options):
        wan.dhcp_server.stop()
        wan.dhcp_server = start_server(wan, *options)
        renew_uplink(lab)

    serve(*options)
    try:
        yield
    finally:
        serve(f"--dhcp-range={LEASED},{LEASED},1h", f"--dhcp-option=6,{WEBSITE}")
        wait_until(lambda: uplink(lab)["address"] == f"{LEASED}/24" and not problems(lab))


def test_masquerade_and_a_port_forward_use_the_leased_address(lab):
    assert uplink(lab)["router"] == "100.64.0.1"
    assert download(lab.hosts["lan"], Page(WEBSITE)).seen_from == LEASED
    assert download(lab.hosts["wan"], Page(LEASED)).seen_from == "100.64.0.1"
    assert problems(lab) == ""


def test_the_programs_run_without_root_and_serve_no_dns(lab):
    for program in ("dnsmasq", "busybox"):
        (pid,) = running(lab, program)
        assert "\nUid:\t0\t" not in Path(f"/proc/{pid}/status").read_text()
    for table in ("udp", "tcp", "udp6", "tcp6"):
        assert ":0035 " not in Path(f"/proc/{pid}/net/{table}").read_text()


def test_a_renewal_ends_no_session(lab):
    with conversation(lab) as ask:
        assert ask() == LEASED
        before = uplink(lab)["expires"]
        renew_uplink(lab)
        wait_until(lambda: uplink(lab)["expires"] > before)
        assert ask() == LEASED


def test_a_killed_dnsmasq_is_reported_and_restarted(lab):
    (old,) = running(lab, "dnsmasq")
    os.kill(old, signal.SIGKILL)
    wait_until(lambda: set(running(lab, "dnsmasq")) - {old})
    assert "dnsmasq is not running" in lab.firewall.controller.output()
    assert lab.firewall.status()["controller"]["dhcp_restarts"] == 1


def test_a_killed_controller_leaves_no_program_and_loses_no_lease_or_session(lab):
    firewall = lab.firewall
    clients = firewall.call("leases")["clients"]
    assert [each["hostname"] for each in clients] == ["lan"]
    old = [os.pidfd_open(pid) for name in ("dnsmasq", "busybox") for pid in running(lab, name)]
    assert len(old) == 2
    with conversation(lab) as ask:
        assert ask() == LEASED
        os.kill(firewall.controller.pid, signal.SIGKILL)
        for ended in old:
            assert select.select([ended], [], [], 30)[0]
            os.close(ended)
        lab.hosts["wan"].dhcp_server.signal_all(signal.SIGSTOP)  # so only the file has the lease
        try:
            firewall.start_controller()
            firewall.wait_ready()
            assert ask() == LEASED
            assert download(lab.hosts["lan"], Page(WEBSITE)).seen_from == LEASED
            before = uplink(lab)["expires"]
        finally:
            lab.hosts["wan"].dhcp_server.signal_all(signal.SIGCONT)
        wait_until(lambda: uplink(lab)["expires"] > before)
        assert ask() == LEASED
    assert len(wait_until(lambda: running(lab, "dnsmasq"))) == 1
    assert firewall.call("leases")["clients"] == clients


def test_a_commit_and_a_rollback_change_what_a_client_is_given(lab):
    lan = lab.hosts["lan"]

    config = lab.firewall.directory / "state/dhcp/dnsmasq.conf"
    mac = json.loads(lan.run("ip", "-json", "link", "show", "eth0"))[0]["address"]
    with committed(lab, '"02:00:00:00:01:02": 10.0.1.2', f'"{mac}": 10.0.1.77'):
        wait_until(lambda: "10.0.1.77" in config.read_text() and running(lab, "dnsmasq"))
        renew_until(lab, lambda: given_addresses(lan.pid).get(4) == "10.0.1.77/24")
        assert [each["fixed"] for each in lab.firewall.call("leases")["clients"]] == [True]
    wait_until(lambda: "10.0.1.77" not in config.read_text())


def test_a_prefix_and_then_the_router_are_withdrawn_by_a_commit(lab):
    lan = lab.hosts["lan"]

    def default_route():
        return lan.run("ip", "-6", "route", "show", "default")

    assert given_addresses(lan.pid)[6].startswith("2001:db8:1:")
    try:
        commit(lab, TEXT.replace("2001:db8:1::1/64", "2001:db8:2::1/64"))
        wait_until(lambda: not given_addresses(lan.pid).get(6, "").startswith("2001:db8:1:"))
        assert default_route()
        commit(lab, TEXT.replace("router_advertisements: true", ""))
        wait_until(lambda: not default_route() and 6 not in given_addresses(lan.pid))
    finally:
        commit(lab, TEXT)


def test_a_commit_may_not_take_the_uplinks_network(lab):
    with pytest.raises(FanwallError, match=r'"wan" would lose its lease .* reached by "lan"'):
        commit(lab, TEXT.replace("[10.0.1.1/24,", "[10.0.1.1/24, 100.64.0.9/28,"))


@pytest.mark.long
def test_a_new_address_takes_over_masquerade_and_the_forward(lab):
    with offering(lab, "--dhcp-range=100.64.0.50,100.64.0.50,1h"):
        wait_until(lambda: uplink(lab)["address"] == "100.64.0.50/24")
        assert download(lab.hosts["lan"], Page(WEBSITE)).seen_from == "100.64.0.50"
        assert download(lab.hosts["wan"], Page("100.64.0.50")).seen_from == "100.64.0.1"


def test_a_lease_that_would_take_an_inside_network_is_refused_and_the_old_one_stays(lab):
    with offering(lab, f"--dhcp-range={LEASED},{LEASED},1h", "--dhcp-option=3,10.0.1.2"):
        wait_until(lambda: "its router 10.0.1.2 is in 10.0.1.0/24" in problems(lab))
        assert download(lab.hosts["lan"], Page(WEBSITE)).seen_from == LEASED


@pytest.mark.long
def test_a_lease_that_is_not_renewed_ends_and_a_new_one_follows(lab):
    with offering(lab, f"--dhcp-range={LEASED},{LEASED},2m"):
        wait_until(lambda: uplink(lab)["dns"] == [])
        lab.hosts["wan"].dhcp_server.stop()
        wait_until(lambda: "wan has no DHCP lease" in problems(lab), 180)
        assert download(lab.hosts["lan"], Page(WEBSITE), stalls_near=0).error


@pytest.mark.long
def test_a_full_range_is_reported(lab):
    with committed(lab, "10.0.1.100-10.0.1.199", "10.0.1.2"):  # which is another client's
        renew_until(lab, lambda: "client on lan got no address" in problems(lab))


@pytest.mark.long
def test_a_client_that_poses_as_a_relay_gets_no_address_of_another_link(lab):
    other = (
        "  dmz: {port: 1, vlan: 9, zone: dmz, addresses: 10.0.9.1/24, dhcp: {range: 10.0.9.9}}\n"
    )
    mac = bytes.fromhex("020000000099")
    options = [("message-type", "request"), ("requested_addr", "10.0.9.9"), "end"]
    request = bytes(BOOTP(chaddr=mac, giaddr="10.0.9.5") / DHCP(options=options))
    honest = bytes(
        BOOTP(chaddr=mac[:5] + b"\1")
        / DHCP(options=[options[0], ("requested_addr", "10.0.1.150"), "end"])
    )

    def leased():
        return {each["address"] for each in lab.firewall.call("leases")["clients"]}

    def both_are_heard():
        for message in (request, honest):
            packet = Ether(src=mac, dst="ff:ff:ff:ff:ff:ff") / IP(
                src="0.0.0.0", dst="255.255.255.255"
            )
            link.send(bytes(packet / UDP(sport=68, dport=67) / message))
        return "10.0.1.150" in leased()

    with (
        committed(lab, "  lan:\n", other + "  lan:\n"),
        lab.hosts["lan"].namespace.packet_socket("eth0") as link,
    ):
        wait_until(lambda: "10.0.9.9" in lab.firewall.controller.output())
        wait_until(both_are_heard)
        assert "10.0.9.9" not in leased()


@pytest.fixture
def open_path():
    """Unlike tmp_path, any account can reach it."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        yield Path(name)


@pytest.mark.long
def test_a_controller_without_root_serves_and_takes_leases(switch_kind, open_path, monkeypatch):
    command = parts.controller_command
    monkeypatch.setattr(
        parts, "controller_command", lambda *words: [*UNPRIVILEGED, *command(*words)]
    )
    (policy := open_path / "branch.yaml").write_text(TEXT)
    settings = LabSettings(policy_file=policy, switch=switch_kind, servers=0, dhcp=True)
    with running_lab(settings, open_path) as lab:
        start_origin(lab.hosts["wan"])
        assert download(lab.hosts["lan"], Page(WEBSITE)).seen_from == LEASED
        assert len(lab.firewall.call("leases")["clients"]) == 1
        assert (open_path / "state/dhcp/dnsmasq.conf").stat().st_uid != 0
