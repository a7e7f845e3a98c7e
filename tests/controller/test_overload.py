"""When the controller cannot keep up, a flood delays only its own zone, or its own source."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ipaddress import IPv4Address

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether
from scapy.utils import checksum

from fanwall_lab.caps import Caps
from fanwall_lab.switches import SwitchKind
from fanwall_lab.waiting import wait_until
from tests.controller.conftest import start_wall
from tests.controller.harness import C, D, S, Talk, ip, policy, tcp

FLOOD = 3000
INBOUND = "{name: inbound, from: outside, to: inside, action: allow}"
UNMETERED = "{new_sessions: 99999, new_sessions_per_source: 99999}"
FORGED = int(IPv4Address("100.64.0.0"))
SOURCE, CHECKSUM, SOURCE_PORT = slice(26, 30), slice(24, 26), slice(34, 36)


def forged_syns(wall, count):
    frame = bytearray(wall.frame("wan", ip(S, D) / tcp("S")))
    for number in range(count):
        frame[SOURCE], frame[CHECKSUM] = (FORGED + number).to_bytes(4), bytes(2)
        frame[CHECKSUM] = checksum(bytes(frame[14:34])).to_bytes(2)
        yield bytes(frame)


def datagrams_from_one_host(wall, count):
    frame = bytearray(wall.frame("lan", ip(D, S) / UDP(dport=9, chksum=0)))
    for port in range(20000, 20000 + count):
        frame[SOURCE_PORT] = port.to_bytes(2)
        yield bytes(frame)


def send_at(rate, wall, name, frames):
    start = time.monotonic()
    for number, frame in enumerate(frames):
        if number % 20 == 0:
            time.sleep(max(start + number / rate - time.monotonic(), 0))
        wall.send(name, frame)


@contextmanager
def frozen(process):
    os.kill(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)


@pytest.mark.parametrize(
    ("name", "flood"), [("wan", forged_syns), ("lan", datagrams_from_one_host)]
)
def test_a_first_packet_does_not_wait_behind_the_backlog_of_others(wall, switch_kind, name, flood):
    if switch_kind is not SwitchKind.EMBEDDED:
        pytest.skip("BMv2 loses a burst in queues that it does not count")
    wall.commit(policy(INBOUND, more=f"zones: {{inside: {UNMETERED}, outside: {UNMETERED}}}"))
    latecomer, before = Talk(wall, C), wall.counts()
    with frozen(wall.firewall.controller):
        send_at(20_000, wall, name, flood(wall, FLOOD))
        wall.send("lan", latecomer.from_client(tcp("S")))

    def handled():
        counts = wall.counts() - before
        return counts["new_session"] == counts["opened"] + counts["overload"] and counts

    counts = wait_until(handled)
    punted, frames = (
        counts["new_session"],
        wall.collect(counts["opened"] - counts["shed_unresolved"]),
    )
    left = [frame[SOURCE_PORT.stop : SOURCE_PORT.stop + 2] for _, frame in frames]
    # First come, first served would make it the last of all.
    assert left.index(latecomer.port.to_bytes(2)) < punted / 2


@pytest.fixture
def own_wall(switch_kind, tmp_path):
    yield from start_wall(switch_kind, tmp_path, controller_options=("--session-rate", "4000"))


@pytest.mark.long
@pytest.mark.parametrize("share", [0.3, 0.04])
def test_connections_open_while_a_flood_outruns_a_capped_controller(own_wall, share):
    wall, seconds, tries = own_wall, 35, 70  # long enough for the flood's sessions to be ending
    wall.commit(policy(INBOUND))
    Talk(wall).exchange_datagrams()  # the router is known
    frames, opened = list(forged_syns(wall, FLOOD * seconds)), set()
    with Caps() as caps, ThreadPoolExecutor(1) as pool:
        caps.set_process("controller", wall.firewall.controller.pid, share)
        try:
            flooding = pool.submit(send_at, FLOOD, wall, "wan", frames)
            for port in range(1, tries + 1):
                wall.send("lan", Talk(wall, port=1000 + port).from_client(tcp("S")))
                time.sleep((seconds - 5) / tries)
            flooding.result()
            opened = {Ether(frame)[IP].dport for name, frame in wall.drain() if name == "wan"}
            status = wall.call("status")
        finally:
            wall.firewall.controller.stop()  # a cgroup that holds a process cannot be removed
    assert opened >= set(range(1001, 1001 + tries))
    if share < 0.1:  # 13 µs for each packet of the flood: the switch must drop most of it
        assert status["packets"]["punt_rate"] > status["zones"]["outside"]["overload"] > 0
    assert status["zones"]["inside"]["overload"] == 0
