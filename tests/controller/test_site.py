"""What the controller and a real server tell each other, and what follows for traffic."""

import json
import os
import signal
import time
from contextlib import closing, contextmanager

import pytest
from scapy.layers.inet import UDP

from fanwall_controller.telemetry import server_report
from fanwall_controller.telemetry.alert_view import alert_line
from fanwall_inspect.suricata.settings import read_settings
from fanwall_inspect.suricata.site_settings import parse_size
from fanwall_lab.firewall import Settings
from fanwall_lab.rig import rig
from fanwall_lab.waiting import wait_until
from tests.controller.harness import C6, S6, Harness, Talk, policy, tcp
from tests.support.disks import SmallDisk

SIGNATURES = """\
alert udp $HOME_NET any -> $EXTERNAL_NET any (msg:"outbound"; content:"OUTBOUND"; sid:1;)
alert tcp any any -> any any (msg:"misspelled"; contnet:"a"; sid:2;)
drop udp any any -> any any (msg:"forbidden"; content:"FORBIDDEN"; sid:3;)
alert tcp any any -> any any (content:"FIRST"; flowbits:set,first; noalert; sid:4;)
alert tcp any any -> any any (content:"SECOND"; flowbits:isset,first; sid:5;)
alert udp any any -> any any (flow:to_client; content:"ANSWER"; sid:6;)
"""
HASTY = [
    f"--set=flow-timeouts.{protocol}.{prefix}{state}=1"
    for protocol in ("tcp", "udp")
    for prefix in ("", "emergency-")
    for state in ("new", "established")
]
INSPECT = policy(action="inspect")
PATIENCE = 60


@contextmanager
def inspecting(switch_kind, directory, *server_options):
    (directory / "policy.yaml").write_text(INSPECT)
    (directory / "test.rules").write_text(SIGNATURES)
    settings = Settings(
        policy_file=directory / "policy.yaml",
        switch=switch_kind,
        signatures=directory / "test.rules",
        profile="standard",
        server_options=server_options,
    )
    with rig(settings, directory) as running, closing(Harness(running)) as wall:
        yield wall


@pytest.fixture(scope="module")
def shared(switch_kind, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    options = *HASTY, "--set=stream.reassembly.depth=0"
    with (
        SmallDisk(directory / "servers") as disk,
        inspecting(switch_kind, directory, *options) as wall,
    ):
        wall.disk = disk
        yield wall


@pytest.fixture
def wall(shared):
    if shared.text != INSPECT:
        shared.commit(INSPECT)
    wait_until(lambda: server(shared)["live"] and is_up_to_date(shared), PATIENCE)
    return shared


def server(wall):
    return wall.call("status")["servers"]["ids1"]


def is_up_to_date(wall):
    return (server(wall).get("report") or {}).get("site_in_force", True)


def warnings(wall):
    return "\n".join(server_report.warnings(wall.call("status")["servers"]))


def processes(wall):
    return json.loads((wall.firewall.server_directory("ids1") / "serve.json").read_text())


def alerts(wall, talk, sid, count=1):
    def found():
        mine = [
            alert
            for alert in wall.call("alerts")
            if talk.client_port in (alert.get("src_port"), alert.get("dest_port"))
            and alert["alert"]["signature_id"] == sid
        ]
        return mine if len(mine) >= count else None

    return wait_until(found, 15, f"{count} of sid {sid}")


def test_a_fresh_firewall_counts_none_of_its_own_frames_as_forged(wall):
    assert wall.counts()["forged_shim"] == 0


def test_nor_does_one_whose_switch_restarts_under_a_running_server(wall):
    wall.firewall.controller.stop()
    wall.firewall.start_switch()
    wall.firewall.start_controller()
    wall.firewall.wait_ready()
    assert wall.counts()["forged_shim"] == 0


def test_home_net_is_the_policys_inside_networks(wall):
    talk = Talk(wall, C6, S6, seen_as=None)
    talk.client_says(UDP() / b"OUTBOUND")

    assert len(alerts(wall, talk, 1)) == 1
    assert server(wall)["report"]["home_net"] == {
        "value": "[10.0.0.0/24,10.0.10.0/24,10.0.20.0/24,10.0.30.0/24,2001:db8:1::/64]",
        "source": "policy",
    }


def test_a_running_suricatas_memcaps_follow_the_firewalls_capacity(wall):
    report = server(wall)["report"]
    (config,) = wall.firewall.server_directory("ids1").rglob("home.yaml")

    assert report["sessions"] == report["capacity"] == wall.call("status")["capacity"]
    in_force = parse_size(read_settings(config).get("stream.memcap"))
    assert in_force == report["memcaps"]["stream.memcap"] > parse_size("64mb")


def test_a_commit_changes_home_net_without_a_restart(wall):
    before, losses = processes(wall), wall.counts()["server_lost"]
    talk = Talk(wall, "203.0.113.5", "203.0.113.200", near="left", far="right", seen_as=None)

    wall.commit(policy(action="inspect", more="home_networks: 203.0.113.0/25"))
    wait_until(lambda: is_up_to_date(wall), PATIENCE)
    talk.client_says(UDP() / b"OUTBOUND")

    assert len(alerts(wall, talk, 1)) == 1
    assert processes(wall)["suricata"] == before["suricata"]
    assert processes(wall)["digest"] != before["digest"]
    assert wall.counts()["server_lost"] == losses


def test_status_names_a_skipped_rule_and_why_nothing_spreads(wall):
    assert "test.rules:2: unknown rule keyword 'contnet'" in warnings(wall)
    assert "ids1: no TCP session spreads: stream.reassembly.depth is 0" in warnings(wall)


def test_serve_says_why_nothing_spreads(wall):
    assert "no TCP session spreads" in wall.firewall.servers["ids1"].output()


def idle_for(wall, seconds):
    talk = Talk(wall).open()
    talk.client_says(tcp("PA", 1001, 5001) / b"FIRST")
    talk.server_says(tcp("A", 5001, 1006))
    time.sleep(seconds)
    talk.client_says(tcp("PA", 1006, 5001) / b"SECOND")
    assert alerts(wall, talk, 5)  # so Suricata has kept even the flow's bits


def test_idle_sessions_outlast_the_timeouts_in_suricatas_settings(wall):
    query = Talk(wall)
    query.client_says(UDP() / b"question")

    idle_for(wall, 3)

    query.server_says(UDP() / b"ANSWER")
    assert alerts(wall, query, 6)


def test_a_longer_timeout_restarts_nothing_and_status_says_what_waits(wall):
    before = processes(wall)

    wall.commit(INSPECT.replace("timeouts:\n", "timeouts:\n  tcp_established: 1d\n"))

    wait_until(lambda: "longer timeouts at its next start" in warnings(wall), PATIENCE)
    assert processes(wall) == before


@pytest.mark.long
def test_a_connection_goes_on_after_eleven_minutes_of_silence(switch_kind, tmp_path):
    with inspecting(switch_kind, tmp_path) as wall:
        idle_for(wall, 11 * 60)


def test_an_alert_on_a_monitored_session_says_that_the_packet_was_allowed(wall):
    wall.commit(policy("{name: watch, service: udp/7, action: monitor}", action="inspect"))
    watched, guarded = Talk(wall, port=7), Talk(wall)

    watched.client_says(UDP() / b"FORBIDDEN")
    wall.send("lan", guarded.from_client(UDP() / b"FORBIDDEN"))

    (allowed,), (blocked,) = alerts(wall, watched, 3), alerts(wall, guarded, 3)
    assert (allowed["alert"]["action"], blocked["alert"]["action"]) == ("allowed", "blocked")
    assert allowed["fanwall"]["would_drop"] and "would_drop" not in blocked["fanwall"]
    assert "  allowed, would drop  " in alert_line(allowed)
    log = wall.firewall.logs / "eve.json"
    wait_until(lambda: allowed in map(json.loads, log.read_bytes().split(b"\n")[:-1]))


def test_alerts_reach_the_controller_from_a_full_disk(wall):
    talk = Talk(wall)
    wall.disk.fill()
    try:
        for _ in range(100):
            talk.client_says(UDP() / b"OUTBOUND")
        assert len(alerts(wall, talk, 1, count=100)) == 100
        wait_until(lambda: "cannot write its log: No space left on device" in warnings(wall), 15)
    finally:
        wall.disk.make_room()


def test_a_server_that_pauses_keeps_its_sessions(wall):
    part, losses = wall.firewall.servers["ids1"], wall.counts()["server_lost"]
    talk = Talk(wall).open()

    part.signal_all(signal.SIGSTOP)
    time.sleep(0.55)
    part.signal_all(signal.SIGCONT)

    talk.exchange_data()
    assert wall.counts()["server_lost"] == losses


def test_nor_is_it_blamed_for_a_pause_of_the_whole_machine(wall):
    firewall, losses = wall.firewall, wall.counts()["server_lost"]
    for part in firewall.parts:
        part.signal_all(signal.SIGSTOP)
    time.sleep(1.5)
    for part in (firewall.switch, firewall.controller):
        part.signal_all(signal.SIGCONT)
    time.sleep(0.2)
    firewall.servers["ids1"].signal_all(signal.SIGCONT)

    Talk(wall).exchange_datagrams()
    assert wall.counts()["server_lost"] == losses


def test_an_agents_death_is_announced_and_not_waited_out(wall):
    said = len(wall.firewall.controller.output())

    os.kill(processes(wall)["agents"][0], signal.SIGKILL)

    wait_until(lambda: "ids1 is live" in wall.firewall.controller.output()[said:], PATIENCE)
    assert "fallen silent" not in wall.firewall.controller.output()[said:]


def test_a_server_that_started_without_the_controller_joins_only_with_the_sites_settings(wall):
    firewall, directory = wall.firewall, wall.firewall.server_directory("ids1")
    firewall.controller.stop()
    firewall.stop_server("ids1")
    (directory / "site.json").write_text('{"home_networks": ["192.168.0.0/16"]}')
    firewall.start_server("ids1").wait_for_output("ready", PATIENCE)

    firewall.start_controller()
    firewall.wait_ready()
    wait_until(lambda: all(map(server(wall).get, ("live", "ready", "server"))), PATIENCE)

    talk = Talk(wall, C6, S6, seen_as=None)
    talk.client_says(UDP() / b"OUTBOUND")
    assert alerts(wall, talk, 1)
    assert server(wall)["report"]["flow_timeouts"]["tcp"] > 7440
