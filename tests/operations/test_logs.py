"""The controller's EVE log, and how it joins with Suricata's alerts."""

import json
import os
import socket
import subprocess
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest
from scapy.layers.inet import ICMP, UDP
from scapy.layers.inet6 import ICMPv6EchoRequest

from fanwall.errors import FanwallError
from fanwall.log_file import KEPT_FILES, LogFile
from fanwall_lab.waiting import wait_until
from tests.controller.harness import C6, S6, C, D, N, S, Talk, ip, policy, tcp
from tests.operations.test_commands import INBOUND, PUBLISH, published
from tests.operations.test_metrics import value


def logged(wall, kind, **fields):
    path = Path(wall.call("status")["log"]["path"])

    def matching():
        records = map(json.loads, path.read_bytes().split(b"\n")[:-1])
        return [r for r in records if (fields | {"event_type": kind}).items() <= r.items()]

    return wait_until(matching, what=f"a {kind} record with {fields}")


def test_a_session_is_logged_with_inside_addresses_and_final_counters(wall, fanwall):
    wall.commit(policy(INBOUND, nat=(PUBLISH,)))
    talk = published(wall).open()
    talk.client_says(tcp("PA", 1001, 5001) / b"NOTED")
    talk.server_says(tcp("A", 5001, 1006))
    wall.commit(policy())  # ends it, and nothing has asked for its counters
    (record,) = logged(wall, "flow", src_port=talk.client_port)
    assert (record["src_ip"], record["dest_ip"], record["dest_port"]) == (S, D, 8080)
    assert (record["flow"]["pkts_toserver"], record["flow"]["pkts_toclient"]) == (3, 2)
    assert record["fanwall"]["before_nat"]["dest_ip"] == N
    assert (record["fanwall"]["ended"], record["fanwall"]["home"]) == ("policy", "ids1")

    (alert,) = logged(wall, "alert", community_id=record["community_id"])
    assert (alert["host"], alert["alert"]["signature_id"]) == ("ids1", 2)
    apart = [datetime.strptime(r["timestamp"], "%Y-%m-%dT%H:%M:%S.%f%z") for r in (alert, record)]
    assert apart == sorted(apart)
    assert alert["community_id"] in fanwall("alerts", "--last", 1)
    (found,) = fanwall.json("sessions", "--community-id", alert["community_id"])
    assert found["source_port"] == talk.client_port


def test_a_closed_session_is_logged_once_with_all_its_packets(wall):
    talk = Talk(wall).open()
    talk.close()
    (record,) = logged(wall, "flow", src_port=talk.client_port)
    assert (record["flow"]["pkts_toserver"], record["flow"]["pkts_toclient"]) == (4, 2)
    assert (record["flow"]["state"], record["fanwall"]["after_nat"]["src_ip"]) == ("closed", N)


@pytest.mark.parametrize(
    "packet",
    [
        ip(C, S) / UDP(sport=40001, dport=9),
        ip(C6, S6) / UDP(sport=40002, dport=9),
        ip("10.0.0.77", S) / ICMP(id=7),
        ip(C6, S6) / ICMPv6EchoRequest(id=7),
        ip("10.0.0.78", "9.9.9.9") / ICMP(id=8),
    ],
    ids=lambda packet: packet.summary(),
)
def test_community_ids_are_those_of_suricata(wall, fanwall, packet):
    wall.commit(policy(action="inspect", nat=()))
    known = len(wall.call("alerts"))
    wall.send("lan", packet / b"FORBIDDEN")
    alert = wait_until(lambda: wall.call("alerts")[known:], what="the alert")[0]
    assert alert["community_id"] == wall.sessions()[0]["community_id"]
    wait_until(lambda: "Suricata dropped" in fanwall("why", *why_words(packet)))


def why_words(packet):
    if UDP in packet:
        return "udp", packet.src, f"[{packet.dst}]:9"
    return "ping", packet.src, packet.dst


def test_a_denial_is_logged_if_its_rule_asks(wall):
    wall.commit(policy('{name: "no \\"ssh\\"", service: tcp/22, action: deny, log: true}'))
    wall.drops("denied", "lan", ip(C, S) / tcp("S", sport=41000, dport=22))
    (record,) = logged(wall, "drop", src_port=41000)
    assert record["fanwall"] == {"rule": 'no "ssh"', "action": "deny", "from": "inside"}


def test_a_log_that_cannot_be_written_stops_no_traffic_and_is_reported(wall, fanwall):
    path = Path(wall.call("status")["log"]["path"])
    path.unlink()
    os.mkfifo(path)  # opening it hangs, like a dead disk
    try:
        for _ in range(3):
            Talk(wall).open()
            wall.call("sessions", kill=True)
    finally:
        stuck = path.rename(path.with_name("stuck"))
        path.mkdir()
        os.close(os.open(stuck, os.O_RDONLY | os.O_NONBLOCK))
    wait_until(lambda: "records lost; FAILING" in fanwall("status"))
    path.rmdir()
    talk = Talk(wall).open()
    wall.call("sessions", kill=True)
    wait_until(path.exists)
    logged(wall, "flow", src_port=talk.client_port)
    wait_until(lambda: "FAILING" not in fanwall("status"))


def test_the_log_rotates_and_keeps_its_latest_records(tmp_path):
    lines = [b"%099d\n" % number for number in range(100)]
    for line in lines:
        with closing(LogFile(tmp_path / "eve.json", rotate_at=1000)) as log:
            log.add(line)
    files = sorted(tmp_path.iterdir(), reverse=True)
    assert len(files) == KEPT_FILES + 1
    assert b"".join(file.read_bytes() for file in files) == b"".join(lines[-10 * KEPT_FILES :])


def test_a_full_disk_costs_whole_records_and_counts_them(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", tmp_path], check=True)
    try:
        (filler := tmp_path / "filler").write_bytes(bytes(60 << 10))
        with closing(LogFile(tmp_path / "eve.json", rotate_at=1 << 20)) as log:
            log.add(b"first\n")
            wait_until(lambda: log.path.stat().st_size)
            log.add(b"x" * 5000 + b"\n")
            wait_until(lambda: log.status()["error"])
            assert (log.status()["lost"], log.status()["error"]) == (1, "No space left on device")
            filler.unlink()
            log.add(b"last\n")
        assert log.path.read_bytes() == b"first\nlast\n"
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_a_wrong_log_directory_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FanwallError, match="choose another --log-dir"):
        LogFile(tmp_path / "file/eve.json", 1000)


def test_the_log_goes_to_syslog_too_and_a_dead_collector_is_shown(wall, fanwall, tmp_path):
    firewall, path = wall.firewall, tmp_path / "log"
    settings = firewall.settings
    firewall.settings = replace(settings, controller_options=("--syslog", str(path)))
    try:
        firewall.start_controller()
        firewall.wait_ready()
        Talk(wall).exchange_datagrams()
        wall.call("sessions", kill=True)
        failing = f"syslog      {path}; FAILING: No such file or directory; 1 waiting"
        wait_until(lambda: failing in fanwall("status"))
        assert value(wall, "fanwall_syslog_failing") == 1
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as collector:
            collector.bind(str(path))
            collector.settimeout(10)
            message = collector.recv(9000)
        assert message.split(b": ", 1)[1] in (firewall.logs / "eve.json").read_bytes().splitlines()
    finally:
        firewall.settings = settings
        firewall.start_controller()
        firewall.wait_ready()
