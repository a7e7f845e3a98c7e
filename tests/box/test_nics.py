"""Which NICs `fanwall up` takes, and how it gives them back."""

import os
import signal
import socket
from contextlib import closing

import pytest

from fanwall.errors import FanwallError
from fanwall.policy import parse_policy
from fanwall_box.layout import choose_nics
from fanwall_box.takeover import Takeover
from fanwall_lab.waiting import wait_until
from tests.box.machine import Machine, ip

WIRE = """
interfaces:
  left: {port: 1, device: eth1, zone: one, wire_to: right}
  right: {port: 2, zone: other}
rules: [{action: allow}]
"""


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as machine:
        machine.policy.parent.mkdir()
        machine.policy.write_text(WIRE)
        yield machine


def chosen(machine, *devices, force=False):
    with machine.box.entered():
        nics = choose_nics(parse_policy(WIRE, "wire.yaml"), devices, force)
    return {port: nic.name for port, nic in nics.items()}


def test_the_command_line_names_nics_and_wins(machine):
    ip(machine.box, "link property add dev eth1 altname enp1s0")
    assert chosen(machine, "right=eth2") == {1: "eth1", 2: "eth2"}
    assert chosen(machine, "2=enp1s0", "left=eth2") == {1: "eth2", 2: "eth1"}


def test_a_wrong_name_is_an_error_that_lists_the_nics(machine):
    listing = r"; this machine has eth0 \(in use\), eth1, eth2"
    for devices, message in (
        ([], f'wire.yaml:4: "right" has no NIC; .* --device right=NIC{listing}'),
        (["right=eth9"], f'wire.yaml:4: there is no NIC "eth9"{listing}'),
        (["right=lo"], f'"lo" is not an Ethernet NIC{listing}'),
        (["right=eth1"], "eth1 is already port"),
        (["rigth=eth2"], 'unknown interface or port "rigth"; use "right"'),
        (["eth2"], "write it like left=eth1"),
        (["right=-x"], "is not a NIC's name"),
        (["right=eth2", "2=eth1"], "port 2 already has eth2"),
    ):
        with pytest.raises(FanwallError, match=message):
            chosen(machine, *devices)


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("address add 10.9.0.1/24 dev eth2", "has the address 10.9.0.1"),
        ("address add fd00::1/64 dev eth2", "has the address fd00::1"),
        ("route add ::/0 via fe80::1 dev eth2 table 7", "has a default route"),
        ("route add 10.9.0.0/16 dev eth2", "has the route to 10.9.0.0/16"),
        ("route replace default nexthop dev eth0 nexthop dev eth2", "has a default route"),
        (
            "link add br0 type bridge; link set eth2 master br0; address add 10.9.0.1/24 dev br0",
            "is a member of br0, which has the address 10.9.0.1",
        ),
        (
            "link add top link eth2 type macvlan; link add br0 type bridge;"
            " link set top master br0; address add 10.9.0.1/24 dev br0",
            "carries top, which is a member of br0, which has the address 10.9.0.1",
        ),
    ],
)
def test_a_nic_that_the_machine_uses_is_taken_only_by_force(machine, setup, cause):
    ip(machine.box, f"link set eth2 up; {setup}")
    with pytest.raises(FanwallError, match=f"wire.yaml:4: eth2 {cause}, .* give --force"):
        chosen(machine, "right=eth2")
    assert chosen(machine, "right=eth2", force=True)[2] == "eth2"


def test_a_login_over_a_link_local_address_counts_as_use(machine):
    ip(machine.box, "link set eth2 up; address add fe80::1/64 dev eth2")
    ip(machine.far[2], "address add fe80::2/64 dev eth0")
    assert chosen(machine, "right=eth2")[2] == "eth2"
    with machine.box.entered():
        sshd = socket.create_server(("::", 22), family=socket.AF_INET6)
    with machine.far[2].entered():
        login = socket.create_connection(("fe80::1%eth0", 22), timeout=20)
    with sshd, login, sshd.accept()[0], pytest.raises(FanwallError, match="TCP connection with"):
        chosen(machine, "right=eth2")


def test_a_forced_nic_gets_back_its_addresses_routes_and_filters(machine, tmp_path):
    ip(
        machine.box,
        "address add 192.0.2.11/24 dev eth0 label eth0:1 valid_lft 900 preferred_lft 900;"
        "address add 2001:db8::1/64 dev eth0; route add ::/0 via 2001:db8::2 metric 7;"
        "route add 10.8.0.1 dev eth0 proto dhcp;"
        "route add 10.9.0.0/16 via 10.8.0.1 table 5 mtu 1400;"
        "neighbour add 192.0.2.1 lladdr 02:00:00:00:00:01 dev eth0",
    )
    machine.sh("""
        tc qdisc add dev eth0 clsact
        tc filter add dev eth0 ingress pref 9 bpf direct-action bytecode '1,6 0 0 0'
    """)
    wait_until(lambda: "fe80" in machine.sh("ip address show eth0"))
    before = machine.settings()
    with machine.box.entered(), closing(Takeover(tmp_path / "nics.json")) as takeover:
        takeover.take({"eth0": 9000, "eth1": 1500})
        assert "inet" not in machine.sh("ip address show eth0")
    machine.assert_settings_are(before)


def test_a_start_that_fails_says_why_and_leaves_all_as_it_was(machine):
    wait_until(lambda: "fe80" in machine.sh("ip address show eth0"))
    before = machine.settings()
    assert "eth0 has a default route" in machine.refusal("--device right=eth0")
    said = machine.refusal("--device right=eth2 --metrics nowhere")
    assert 'controller exited with status 1:\n  "nowhere" is not HOST:PORT' in said
    machine.assert_settings_are(before)
    wait_until(lambda: not machine.terminal.processes(), 20, "every part to end")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_during_the_start_leaves_all_as_it_was(machine, number):
    wait_until(lambda: "fe80" in machine.sh("ip address show eth0"))
    before = machine.settings()
    machine.up = machine.start("--device right=eth2")
    machine.up.wait_for_output("starting with")
    machine.stop(number)
    machine.assert_settings_are(before)


@pytest.mark.long
def test_the_other_ports_work_while_a_nic_is_unplugged(machine):
    def states():
        return [port["state"] for port in machine.status().get("ports", {}).values()]

    machine.bring_up("--device right=eth2 --servers 0")
    ip(machine.box, "link delete eth2")
    os.kill(machine.pid("switch"), signal.SIGKILL)
    wait_until(lambda: machine.pid("switch") and states() == ["up", "missing"], 60)
    machine.plug(2)
    wait_until(lambda: states() == ["up", "up"], 60)
    ip(machine.far[1], "address add 10.0.0.1/24 dev eth0")
    ip(machine.far[2], "address add 10.0.0.2/24 dev eth0")
    machine.far[1].run("ping", "-c", 1, "-w", 20, "10.0.0.2")
    machine.stop()
    assert "clsact" not in machine.sh("tc qdisc")
