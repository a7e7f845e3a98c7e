"""The controller, on an embedded switch that behaves as Stratum or as bf_switchd."""

import json
import signal
import subprocess
from contextlib import closing, contextmanager

import pytest
from scapy.layers.inet import UDP

from fanwall_lab import firewall
from fanwall_lab.namespaces import Namespace
from fanwall_lab.rig import rig
from fanwall_lab.switches import Switch, SwitchKind
from fanwall_lab.waiting import wait_until
from tests.controller.harness import Harness, Talk
from tests.controller.test_nat_cases import ROOMY

POLICY = """
interfaces:
  left: {port: 1, zone: left, wire_to: right}
  right: {port: 2, zone: right}
timeouts: {udp: 1h}
rules:
  - {name: outbound, from: left, action: allow}
"""
POLICY += ROOMY.replace("inside", "left")


@contextmanager
def wall_on(server, directory):
    (policy := directory / "policy.yaml").write_text(POLICY)
    settings = firewall.Settings(
        policy_file=policy,
        switch=SwitchKind.EMBEDDED,
        profile="standard",
        switch_options=("--behave-as", server),
        controller_options=("--tofino-server", server),
    )
    with rig(settings, directory) as running, closing(Harness(running)) as wall:
        yield wall


def talk(wall, **fields):
    return Talk(wall, near="left", far="right", seen_as=None, **fields)


def counter_syncs(wall):
    log = wall.firewall.logs / "switch.log"
    before = len(log.read_text())
    wall.firewall.switch.signal_all(signal.SIGUSR1)
    wait_until(lambda: log.read_text()[before:].endswith("\n"))
    return json.loads(log.read_text()[before:])["counter_syncs"]


@pytest.mark.parametrize("server", ["switchd", pytest.param("stratum", marks=pytest.mark.long)])
def test_idle_sessions_expire_by_their_counters_and_a_busy_one_stays(server, tmp_path):
    with wall_on(server, tmp_path) as wall:
        busy = talk(wall, port=9).exchange_datagrams()
        wall.fill(talk(wall), 300)
        assert sorted(session["packets"] for session in wall.sessions()) == [1] * 301
        wall.commit(POLICY.replace("1h", "2"))
        wait_until(lambda: busy.exchange_datagrams() and wall.call("status")["sessions"] == 1, 40)
        assert wall.counts()["opened"] == 301
        assert wall.call("status")["rules"]["outbound"] >= 301
        port = wall.call("status")["ports"]["1"]  # only Stratum serves gNMI
        assert port["state"] == {"stratum": "up", "switchd": "unknown"}[server]


def test_stratum_copies_its_counters_once_to_list_sessions_and_once_to_end_them(tmp_path):
    with wall_on("stratum", tmp_path) as wall:
        wall.fill(talk(wall), 600)
        few = talk(wall, port=999)
        for few.client_port in range(1, 21):
            few.client_says(UDP() / b"ping")
        before = counter_syncs(wall)
        assert len(wall.call("sessions", where={"port": "999"})) == 20
        assert counter_syncs(wall) == before + 1
        assert len(wall.call("sessions", kill=True)) == 620
        assert counter_syncs(wall) <= before + 2 + 3  # to list them, and for each page of 250
        assert {ended["packets"] for ended in wall.call("sessions", ended=True)} == {1}


def test_a_program_that_stratum_cannot_load_ends_the_controller_with_its_words(tmp_path):
    (policy := tmp_path / "policy.yaml").write_text(POLICY)
    options = ("--behave-as", "stratum")
    with (
        Namespace.create() as namespace,
        Switch(SwitchKind.EMBEDDED, namespace, {}, tmp_path / "log", options=options) as switch,
    ):
        switch.wait_listening()
        places = (f"FANWALL_RUN_DIR={tmp_path}", f"FANWALL_STATE_DIR={tmp_path}")
        command = ["env", *places, *firewall.FANWALL, "run", policy, "--log-dir", tmp_path]
        with namespace.entered():
            run = subprocess.run(
                [*command, "--p4runtime", switch.address],
                capture_output=True,
                text=True,
                timeout=40,
            )
    assert run.returncode == 1
    assert "the switch refused: the device config is not a BfPipelineConfig" in run.stderr
    assert "cannot reach" not in run.stderr
