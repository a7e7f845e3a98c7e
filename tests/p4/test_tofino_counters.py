"""The controller reads counters in other ways on a Tofino. Here it is told that it is on one."""

import sys
from contextlib import closing

import pytest
from scapy.layers.inet import UDP

from fanwall_lab import firewall
from fanwall_lab.rig import rig
from fanwall_lab.switches import CPU_PORT, SwitchKind
from fanwall_lab.waiting import wait_until
from tests.controller.wall import Wall, ip

AS_ON_TOFINO = """
from fanwall.cli import main
from fanwall.pipeline import Pipeline
Pipeline.on_tofino = True
main()
"""
POLICY = f"""
interfaces:
  left: {{port: {CPU_PORT - 110}, zone: left, wire_to: right}}
  right: {{port: {CPU_PORT - 109}, zone: right}}
timeouts: {{udp: 2}}
rules:
  - {{name: outbound, from: left, action: allow}}
"""


@pytest.fixture
def wall(tmp_path, monkeypatch):
    monkeypatch.setattr(firewall, "FANWALL", (sys.executable, "-c", AS_ON_TOFINO))
    (policy := tmp_path / "policy.yaml").write_text(POLICY)
    settings = firewall.Settings(
        policy_file=policy, switch=SwitchKind.EMBEDDED, switch_options=("--stratum-subset",)
    )
    with rig(settings, tmp_path) as running, closing(Wall(running)) as wall:
        yield wall


def test_idle_sessions_expire_by_their_counters_and_a_busy_one_stays(wall):
    busy, *idle = (ip("10.0.0.1", "10.0.0.2") / UDP(sport=port, dport=9) for port in (1, 2, 3))
    wall.send("left", busy, *idle)
    wait_until(lambda: len(wall.sessions()) == 3)

    def only_the_busy_one_is_left():
        wall.send("left", busy)
        return len(wall.sessions()) == 1

    wait_until(only_the_busy_one_is_left, 40)
    counts = wall.counts()
    assert (counts["opened"], counts["new_session"]) == (3, 3)
    assert wall.call("status")["rules"]["outbound"] >= 3
