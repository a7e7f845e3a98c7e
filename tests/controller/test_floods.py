"""A flood is found by itself, and takes nothing from what it is not aimed at."""

import json
import threading
from contextlib import contextmanager
from ipaddress import ip_address
from itertools import count, cycle, islice, takewhile

import pytest
from scapy.layers.inet import ICMP, TCP, UDP, IPOption_NOP, fragment
from scapy.layers.l2 import Ether
from scapy.utils import checksum

from fanwall_cli.views.status import status_lines
from fanwall_controller.telemetry.metrics import families
from fanwall_lab.waiting import wait_until
from tests.controller.harness import C6, S6, C, D, N, S, ip, policy, tcp
from tests.controller.test_overload import send_at

LIMIT, RATE = 100, 1000
RULES = (
    "{name: inbound, from: outside, to: inside, action: allow}",
    "{name: across, from: right, action: allow}",
    "{name: own, from: outside, to: self, service: tcp/22, action: allow}",
)
FORGED = {4: ip_address("100.64.0.0"), 6: ip_address("2001:db8:2::1:0")}
_ports = count(10000)


@pytest.fixture
def wall(wall):
    limit(wall, new_sessions=LIMIT)
    yield wall
    wall.commit(policy())
    wall.call("sessions", kill=True)
    wait_until(lambda: not wall.strays())


def limit(wall, **limits):
    wall.commit(policy(*RULES, more=f"zones: {{outside: {limits}}}"))


def from_many(wall, transport, destination=D, first=0):
    """Frames from ever new addresses. Only the low 16 bits change, so checksums are patched."""
    version = ip_address(destination).version
    packet = ip(str(FORGED[version]), destination) / transport
    template = wall.frame("wan", packet)
    sums = {4: [24], 6: []}[version]
    if ICMP not in packet:
        sums.append(len(template) - len(packet.payload) + (16 if TCP in packet else 6))
    at = {4: 28, 6: 36}[version]
    for number in range(first + 1, 1 << 16):
        frame = bytearray(template)
        frame[at : at + 2] = low = number.to_bytes(2)
        for place in sums:
            old = int.from_bytes(frame[place : place + 2]) ^ 0xFFFF
            frame[place : place + 2] = checksum(old.to_bytes(2) + low).to_bytes(2)
        yield bytes(frame)


@contextmanager
def flooding(wall, frames, rate=RATE, by="wan"):
    stop = threading.Event()
    frames = takewhile(lambda _: not stop.is_set(), frames)
    sender = threading.Thread(target=send_at, args=(rate, wall, by, frames))
    sender.start()
    try:
        yield
    finally:
        stop.set()
        sender.join()


def floods(wall):
    return {(f["protocol"], f["target"]): f["state"] for f in wall.call("status")["floods"]}


def wait_for(wall, wanted):
    wait_until(lambda: floods(wall) == wanted, 30, f"the floods to be {wanted}")


def await_segment(wall, name, port):
    """The next TCP segment from or to that port, which must leave by that interface."""
    found = []

    def has_left():
        near = ((by, Ether(f)) for by, f in wall.drain() if port.to_bytes(2) in f[34:58])
        found.extend((by, f) for by, f in near if TCP in f and port in (f.sport, f.dport))
        return found

    assert wait_until(has_left)[0][0] == name
    return found[0][1]


def connects_at_once(wall, destination, service=80):
    port = next(_ports)
    wall.send("wan", ip(S, destination) / tcp("S", sport=port, dport=service))
    assert await_segment(wall, "lan", port)[TCP].flags == "S"


def connects_by_cookie(wall, source, destination, near="wan", far="lan"):
    port = next(_ports)
    syn = ip(source, destination) / tcp("S", 1_000_000, sport=port, dport=80)
    wall.send(near, syn)
    cookie = await_segment(wall, near, port)[TCP]
    assert cookie.flags == "SA"
    assert cookie.ack != syn.seq + 1
    wall.send(near, ip(source, destination) / tcp("R", cookie.ack, sport=port, dport=80), syn)
    assert await_segment(wall, far, port).seq == syn.seq


def test_forged_syns_stop_at_the_servers_and_other_targets_are_left_alone(wall):
    frames = list(islice(from_many(wall, tcp("S", dport=80)), 500))
    with flooding(wall, cycle(frames)):  # it repeats itself, and so keeps its sessions alive
        wait_for(wall, {("tcp", f"{D}:80"): "challenging"})
        connects_at_once(wall, C)
        connects_at_once(wall, D, 25)
        wait_until(lambda: all(s["source"] == S for s in wall.sessions()), 20)
        wall.strays()
        before = wall.counts()
        wait_until(lambda: (wall.counts() - before)["challenged"] > len(frames))
        assert {name for name, _ in wall.drain()} == {"wan"}
        assert not (wall.counts() - before).keys() & {"new_session", "rationed", "express"}
        connects_by_cookie(wall, "198.51.100.77", D)

        syn = ip("198.51.100.76", D) / tcp("S", dport=80)
        with_option = ip("198.51.100.76", D, options=[IPOption_NOP()]) / syn[TCP]
        with wall.counting("unproven", 2):
            wall.send("wan", with_option, *fragment(syn / bytes(64), 48))

        news = f"a flood of tcp from outside at {D}:80: each source must prove its address"
        status = wall.call("status")
        assert any(line.startswith(f"FLOOD       {news}") for line in status_lines(status))
        samples = (sample for family in families(status) for sample in family.samples)
        metrics = {s.name: s.value for s in samples if s.labels == {"zone": "outside"}}
        assert metrics["fanwall_floods"] == 1
        assert metrics["fanwall_flood_packets_per_second"] > 0
        why = wall.call("why", protocol="tcp", source=S, destination=f"{D}:80")
        assert any(news in finding for finding in why["findings"])
    assert news in wall.firewall.controller.output()
    records = map(json.loads, (wall.firewall.logs / "eve.json").read_text().splitlines())
    assert news in [r["fanwall"]["message"] for r in records if r["event_type"] == "flood"]


@pytest.mark.parametrize(
    ("transport", "target"), [(UDP(dport=9), ("udp", f"{D}:9")), (ICMP(), ("icmp", D))]
)
def test_a_flood_of_another_protocol_leaves_tcp_its_rate_and_its_sessions(wall, transport, target):
    limit(wall, new_sessions=LIMIT, sessions=160)
    before = wall.counts()
    with flooding(wall, from_many(wall, transport)):
        wait_for(wall, {target: "rationed"})
        wait_until(lambda: (wall.counts() - before)["flood_sessions"])
        for _ in range(10):
            connects_at_once(wall, D)


def test_a_slow_flood_that_fills_its_zone_loses_its_sessions(wall):
    limit(wall, sessions=60)
    with flooding(wall, from_many(wall, tcp("S", dport=80)), rate=LIMIT):
        wait_for(wall, {("tcp", f"{D}:80"): "challenging"})
        wait_until(lambda: len(wall.sessions()) <= 30, 30)
        connects_at_once(wall, C)
    assert wall.counts()["ended_reclaimed"]


def test_a_few_sources_that_their_throttles_let_fill_the_zone_are_a_flood(wall):
    sources = [f"100.64.1.{host}" for host in range(1, 5)]
    frames = [wall.frame("wan", ip(each, D) / tcp("S", dport=80)) for each in sources]
    ports = (f[:34] + port.to_bytes(2) + f[36:] for port in range(1, 1 << 16) for f in frames)
    with flooding(wall, ports):
        wait_for(wall, {("tcp", f"{D}:80"): "challenging"})
        connects_at_once(wall, C)


@pytest.mark.long
def test_one_source_is_only_throttled(wall):
    frame, before = wall.frame("wan", ip("100.64.1.9", D) / UDP(dport=9, chksum=0)), wall.counts()
    with flooding(wall, (frame[:34] + n.to_bytes(2) + frame[36:] for n in range(1, 1 << 16))):
        wait_until(lambda: (wall.counts() - before)["source_limit"] > 2 * RATE)
        assert floods(wall) == {}


@pytest.mark.long
def test_a_crowd_of_real_clients_is_soon_no_longer_challenged(wall):
    """Each client answers a cookie, and finishes its handshake."""
    stop = threading.Event()

    def play_both_ends():
        while not stop.wait(0.005):
            for by, frame in wall.drain():
                packet = Ether(frame).payload
                segment, back = packet[TCP], ip(packet.dst, packet.src)
                ports = {"sport": segment.dport, "dport": segment.sport}
                if segment.flags == "S":
                    wall.send(by, back / tcp("SA", 5000, segment.seq + 1, **ports))
                elif segment.flags == "SA" and segment.ack == 1001:
                    wall.send(by, back / tcp("A", 1001, 5001, **ports))
                elif segment.flags == "SA":
                    wall.send(
                        by, back / tcp("R", segment.ack, **ports), back / tcp("S", 1000, **ports)
                    )

    limit(wall, new_sessions=20)
    player = threading.Thread(target=play_both_ends)
    player.start()
    try:
        with flooding(wall, from_many(wall, tcp("S", 1000, dport=80)), rate=40):
            wait_for(wall, {("tcp", f"{D}:80"): "rationed"})
            before = wall.counts()
            wait_until(lambda: (wall.counts() - before)["opened"] > 80, 30)
            assert "challenged" not in wall.counts() - before
    finally:
        stop.set()
        player.join()


@pytest.mark.long
@pytest.mark.parametrize(("client", "destination"), [("198.51.100.71", D), ("198.51.100.72", N)])
def test_a_flood_across_a_wire_is_challenged(wall, client, destination):
    wall.commit(policy(*RULES, more=f"zones: {{right: {{new_sessions: {LIMIT}}}}}"))
    with flooding(wall, from_many(wall, tcp("S", dport=80), destination), by="right"):
        wait_for(wall, {("tcp", f"{destination}:80"): "challenging"})
        connects_by_cookie(wall, client, destination, "right", "left")


@pytest.mark.long
def test_a_flood_at_many_ports_has_its_address_challenged(wall):
    ports = [from_many(wall, tcp("S", dport=port), D, 400 * port) for port in range(30, 130)]
    with flooding(wall, map(next, cycle(ports))):
        wait_for(wall, {("tcp", D): "challenging"})
        connects_at_once(wall, C)
        connects_by_cookie(wall, "198.51.100.82", D)


@pytest.mark.long
def test_real_sessions_that_fill_a_zone_are_kept_but_come_to_leave_room(wall):
    limit(wall, sessions=60)
    twice = (frame for frame in from_many(wall, UDP(dport=9)) for _ in range(2))
    before = wall.counts()
    with flooding(wall, twice, rate=LIMIT):
        wait_until(lambda: (wall.counts() - before)["zone_sessions"] > 3 * LIMIT)
        assert floods(wall) == {}  # nobody else wants the room
        wall.send("wan", ip(S, C) / tcp("S"))
        wait_for(wall, {("udp", f"{D}:9"): "rationed"})
        assert len(wall.sessions()) == 60
        wall.call("sessions", kill=True)
        wait_until(lambda: len(wall.sessions()) == 45)
        connects_at_once(wall, C)


@pytest.mark.long
def test_a_burst_in_a_busy_zone_does_not_keep_its_target_shut_out(wall):
    limit(wall, new_sessions=LIMIT, sessions=200)
    real = (frame for frame in from_many(wall, UDP(dport=7), C) for _ in range(2))
    with flooding(wall, real, rate=LIMIT // 2):
        wait_until(lambda: len(wall.sessions()) > 150, 60)
    queries = from_many(wall, UDP(dport=53))
    with flooding(wall, queries):
        wait_until(lambda: floods(wall), 30)
    with flooding(wall, queries, rate=LIMIT // 10):
        wait_for(wall, {})


@pytest.mark.long
def test_protection_ends_by_itself_and_the_zone_has_its_rate_back(wall):
    with flooding(wall, from_many(wall, tcp("S", dport=80), C6)):
        wait_for(wall, {("tcp", f"[{C6}]:80"): "challenging"})
        connects_by_cookie(wall, S6, C6)
    wait_for(wall, {})
    wall.strays()
    wall.send("wan", ip(S6, C6) / tcp("S", sport=5000, dport=80))
    assert await_segment(wall, "lan", 5000)[TCP].flags == "S"


@pytest.mark.long
def test_a_flood_at_many_addresses_has_its_protocol_challenged(wall):
    hosts = [from_many(wall, tcp("S", dport=80), f"10.0.0.{n}", 400 * n) for n in range(10, 110)]
    with flooding(wall, map(next, cycle(hosts))):
        wait_for(wall, {("tcp", "many addresses by IPv4"): "challenging"})
        connects_by_cookie(wall, "198.51.100.78", D)


@pytest.mark.long
def test_a_flood_at_the_firewall_itself_is_challenged(wall):
    with flooding(wall, from_many(wall, tcp("S", dport=22), N), rate=4000):
        wait_for(wall, {("tcp", f"{N}:22"): "challenging"})
        before = wall.counts()
        wait_until(lambda: (wall.counts() - before)["challenged"] > RATE)
        assert "new_local" not in wall.counts() - before


@pytest.mark.long
def test_without_a_server_a_flood_is_rationed_until_one_is_back(wall):
    target = "tcp", f"{D}:80"
    with flooding(wall, from_many(wall, tcp("S", dport=80))):
        wait_for(wall, {target: "challenging"})
        wall.firewall.stop_server("ids1")
        try:
            wait_for(wall, {target: "no_server"})
            before = wall.counts()
            wait_until(lambda: (wall.counts() - before)["opened"] > LIMIT)
            connects_at_once(wall, C)
        finally:
            wall.firewall.start_server("ids1")
        wait_for(wall, {target: "challenging"})
        connects_by_cookie(wall, "198.51.100.79", D)


@pytest.mark.long
def test_no_forged_syn_passes_at_a_commit_or_the_controllers_restart(wall):
    def first_packets():
        counts = wall.counts()
        return counts["new_session"] + counts["rationed"]

    with flooding(wall, from_many(wall, tcp("S", dport=80))):
        wait_for(wall, {("tcp", f"{D}:80"): "challenging"})
        before = first_packets()
        wall.commit(wall.text.replace("tcp/22", "tcp/2222"))
        wall.firewall.start_controller()
        wall.firewall.wait_ready()
        wait_for(wall, {("tcp", f"{D}:80"): "challenging"})
        wait_until(lambda: wall.call("status")["floods"][0]["seconds"] > 3)
        assert first_packets() == before
        connects_by_cookie(wall, "198.51.100.80", D)


@pytest.mark.long
def test_a_flood_is_found_again_in_a_restarted_switch(wall):
    with flooding(wall, from_many(wall, tcp("S", dport=80))):
        wait_for(wall, {("tcp", f"{D}:80"): "challenging"})
        wall.firewall.start_switch()
        wall.firewall.start_controller()
        wall.firewall.wait_ready()
        wait_for(wall, {("tcp", f"{D}:80"): "challenging"})
        connects_by_cookie(wall, "198.51.100.83", D)
