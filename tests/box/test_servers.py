"""A box with several local servers and a remote one, as systemd would see it."""

import os
import signal
import socket
import time

import pytest

from fanwall_lab.firewall import LAB_RULES, server_command
from fanwall_lab.waiting import wait_until
from tests.box.machine import Machine, ip

pytestmark = pytest.mark.long

POLICY = """
interfaces:
  left: {port: 1, device: eth1, zone: one, wire_to: right}
  right: {port: 2, device: eth2, zone: other}
rules: [{action: inspect}]
inspection:
  servers:
    far: {port: 3, device: eth3}
    near: {port: 4}
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    directory = tmp_path_factory.mktemp("box")
    with Machine(directory, nics=4) as machine:
        machine.policy.parent.mkdir()
        machine.policy.write_text(POLICY)
        ip(machine.far[3], "link set eth0 mtu 9064")
        command = server_command([LAB_RULES], directory / "far", 9000)
        machine.enter_context(machine.far[3].start("far", command, directory / "far.log"))
        with machine.box.entered():
            systemd = machine.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        systemd.bind("\0systemd")
        systemd.settimeout(180)
        machine.up = machine.start("--servers 2", {"NOTIFY_SOCKET": "@systemd"})
        assert systemd.recv(100) == b"READY=1"
        yield machine
        machine.stop()


def test_local_and_remote_servers_work_together_and_share_the_memory(machine):
    machine.wait_working()
    servers = machine.status()["servers"]
    assert servers.keys() == {"far", "near", "ids3"}
    caps = {name: each["report"]["memcaps"] for name, each in servers.items()}
    assert caps["near"]["stream.reassembly.memcap"] < caps["far"]["stream.reassembly.memcap"]


def test_a_larger_mtu_restarts_one_server_at_a_time(machine):
    before = {name: machine.pid(name) for name in ("near", "ids3")}
    machine.policy.write_text(f"mtu: 9000\n{POLICY}")
    machine.systemctl("reload fanwall-up")
    wait_until(lambda: all(machine.pid(name) != pid for name, pid in before.items()), 120)
    between = machine.up.output().partition("restarting near for an MTU")[2]
    assert "near: INFO ready" in between.partition("restarting ids3")[0]
    machine.wait_working()
    for side in (1, 2):
        ip(machine.far[side], f"link set eth0 mtu 9000; address add 10.0.0.{side}/24 dev eth0")
    machine.far[1].run("ping", "-c", 1, "-w", 30, "-s", 8972, "-M", "do", "10.0.0.2")


def test_a_part_that_keeps_dying_is_restarted_ever_later(machine):
    for _ in range(4):
        os.kill(killed := machine.pid("near"), signal.SIGKILL)
        began = time.monotonic()
        wait_until(lambda killed=killed: machine.pid("near") not in (killed, None))
    assert time.monotonic() - began >= 1
    for pause in (0, 0.25, 0.5, 1):
        assert f"near died of signal 9; restarting it in {pause} s" in machine.up.output()
