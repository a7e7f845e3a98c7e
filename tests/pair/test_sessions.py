"""Sessions that cross from one real firewall to the other, packet by packet."""

import json
import random
import signal
import time
from contextlib import contextmanager

import pytest
from scapy.layers.dns import DNS, DNSQR
from scapy.layers.inet import ICMP, IP, TCP, UDP

from fanwall.errors import FanwallError
from fanwall_lab.waiting import wait_until
from tests.controller.conftest import SIGNATURES
from tests.controller.harness import C6, MASQUERADE, S6, C, D, N, R, S, Talk, tcp
from tests.controller.test_algs import announce, numbers, port_in
from tests.pair.harness import MEMBERS, running_pair

N2, R2 = "203.0.113.1", "203.0.113.254"  # on the second uplink
INSPECTED, PROFILED, BY_SECOND, BRIEF = 8000, 80, 444, 7000  # ports
BRIEF_SECONDS = 1

POLICY = f"""
pair: {{members: {json.dumps(MEMBERS)}, key: pair.pem}}
interfaces:
  lan: {{port: 1, zone: inside, addresses: [10.0.0.1/24, "2001:db8:1::1/64"]}}
  wan: {{port: 2, zone: outside, addresses: [{N}/24, "2001:db8:2::1/64"]}}
  second: {{port: 3, zone: outside, addresses: [{N2}/24]}}
routes:
  - {{to: 0.0.0.0/0, via: {R}}}
  - {{to: 0.0.0.0/0, via: {R2}, metric: 20}}
timeouts:
  tcp_closing: 1h
  services: {{udp/{BRIEF}: {BRIEF_SECONDS}, udp/53: 1h}}
  udp: 1h
inspection:
  servers:
    ids1: {{port: 11}}
profiles:
  narrow: {{allow_domains: good.example}}
nat:
  - {MASQUERADE}
  - {{destination: {N}, service: tcp/2222, forward_to: "{D}:22"}}
rules:
  - {{from: inside, service: [tcp/{INSPECTED}, udp/{INSPECTED}, udp/53], action: inspect}}
  - {{from: inside, service: tcp/{PROFILED}, action: inspect, profile: narrow}}
  - {{from: inside, service: tcp/{BY_SECOND}, via: second, action: allow}}
  - {{from: inside, service: ftp, action: allow}}
  - {{from: outside, service: tcp/22, action: allow}}
  - {{from: inside, action: allow}}
"""
DNS_SIGNATURE = 'drop dns any any -> any any (msg:"name"; dns.query; content:"bad."; sid:9;)\n'
COMPARED = (
    *("protocol", "source", "source_port", "destination", "destination_port", "translated"),
    *("in_interface", "out_interface", "rule", "state", "inspected", "blocked", "domain"),
)


@pytest.fixture(scope="module")
def running(switch_kind, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sessions")
    (rules := directory / "test.rules").write_text(SIGNATURES + DNS_SIGNATURE)
    with running_pair(switch_kind, directory, POLICY, rules) as pair:
        yield pair


@pytest.fixture
def pair(running):
    for name in MEMBERS:
        running.start(name)
    running.wait_settled()
    running.follow().call("sessions", kill=True)
    running.wall.drain()
    yield running
    assert running.wall.strays() == []


def listed(member):
    """Only established ones: a session that is half open, or that closes young, is not copied."""
    sessions = [each for each in member.call("sessions") if each["state"] == "established"]
    return sorted(json.dumps([each.get(field) for field in COMPARED]) for each in sessions)


def copied(pair):
    """Waits until both members have the same sessions, and returns how many."""
    pair.wait_settled()
    active, standby = pair[pair.active], pair[pair.standby]
    active.call("sync")
    try:
        wait_until(lambda: listed(active) == listed(standby))
    except FanwallError:
        assert listed(standby) == listed(active)
    standby.call("sync")
    return len(listed(active))


def hand_over(pair):
    pair.failover()


def die(pair):
    copied(pair)
    kill_active(pair)


def kill_active(pair):
    pair.kill(pair.active)
    pair.follow()


def hand_over_and_back(pair):
    pair.failover()
    pair.failover()


def restart_standby_and_hand_over_twice(pair):
    pair.kill(standby := pair.standby)
    pair.start(standby)
    hand_over_and_back(pair)
    pair.failover()


def restart_both_controllers_and_hand_over(pair):
    copied(pair)
    for name in MEMBERS:
        pair.kill(name, controller_only=True)
    for name in MEMBERS:
        pair.start(name)
    pair.failover()


every_move = pytest.mark.parametrize(
    "move",
    [
        hand_over,
        *(
            pytest.param(move, marks=pytest.mark.long)
            for move in (die, hand_over_and_back, restart_standby_and_hand_over_twice)
        ),
    ],
)


@contextmanager
def cut(pair, *what):
    for each in what:
        pair.cut(each)
    try:
        yield
    finally:
        for each in what:
            pair.mend(each)


def kill_by_port(wall, port):
    wall.call("sessions", where={"port": str(port)}, kill=True)


def dropped(wall):
    return wall.call("sync")["servers"]["ids1"]["dropped"]


def is_stopped(wall, talk, transport, resets=0):
    """Sends from the client what the server must drop. Only resets may come out."""
    before = dropped(wall)
    wall.send(talk.near, talk.from_client(transport))
    wait_until(lambda: dropped(wall) > before, what="the server to drop the packet")
    out = [IP(frame[14:]) for _, frame in wall.collect(resets)]
    return all(TCP in packet and packet[TCP].flags.R for packet in out)


def query(name):
    return UDP() / DNS(qd=DNSQR(qname=name))


def request(host):
    return f"GET / HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()


@every_move
def test_sessions_of_every_kind_go_on_with_their_translations(pair, move):
    wall = pair.wall
    rival = Talk(wall, D, client_port=5000).open()
    connections = [
        Talk(wall, client_port=5000).open(),  # its own port is taken, so it has a random one
        Talk(wall, C6, S6, seen_as=None).open(),
        Talk(wall, port=BY_SECOND, far="second", seen_as=N2).open(),
        Talk(wall, S, D, 22, near="wan", far="lan", seen_as=None, dialled=(N, 2222)).open(),
        Talk(wall, port=INSPECTED).open(),
        rival,
    ]
    datagrams = [
        talk.exchange_datagrams()
        for talk in (Talk(wall), Talk(wall, C6, S6, seen_as=None), Talk(wall, port=INSPECTED))
    ]
    wall.send("lan", IP(src=C, dst=S) / ICMP(id=77))
    echo_id = wall.receive("wan")[ICMP].id

    move(pair)
    for talk in connections:  # the server speaks first, which could open no session
        talk.server_says(tcp("PA", 5001, 1001) / b"first")
        talk.exchange_data(server_seq=5006)
    for talk in datagrams:
        talk.server_says(UDP() / b"first")
    wall.send("wan", IP(src=S, dst=N) / ICMP(type="echo-reply", id=echo_id))
    assert wall.receive("lan")[ICMP].id == 77
    for port in (5000, connections[0].seen_port):
        assert Talk(wall, "10.0.0.4", client_port=port).open().seen_port != port


@every_move
def test_a_session_is_inspected_after_its_move_and_a_blocked_one_stays_blocked(pair, move):
    wall = pair.wall
    clean, blocked = (Talk(wall, port=INSPECTED).open() for _ in range(2))
    clean_udp, blocked_udp = Talk(wall, port=INSPECTED).exchange_datagrams(), Talk(wall, port=53)
    clean.exchange_data()
    copied(pair)
    assert is_stopped(wall, blocked, tcp("PA", 1001, 5001) / b"FORBIDDEN")
    assert is_stopped(wall, blocked_udp, query("bad.example"))  # its very first packet
    wait_until(lambda: sum(each["blocked"] for each in wall.sessions()) == 2)

    move(pair)
    assert is_stopped(wall, blocked, tcp("PA", 1001, 5001) / b"harmless")
    assert is_stopped(wall, blocked_udp, query("good.example"))
    clean.exchange_data(1005, 5005)
    clean.client_says(tcp("PA", 1009, 5009) / b"FORB")
    assert is_stopped(wall, clean, tcp("PA", 1013, 5009) / b"IDDEN")
    assert is_stopped(wall, clean_udp, UDP() / b"FORBIDDEN")


@every_move
def test_a_profile_lets_a_judged_session_go_on_and_judges_one_that_has_yet_to_speak(pair, move):
    wall, good = pair.wall, request("good.example")
    judged, polite, rude, nameless = (Talk(wall, port=PROFILED).open() for _ in range(4))
    judged.client_says(tcp("PA", 1001, 5001) / good)
    head = b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n"
    judged.server_says(tcp("PA", 5001, 1001 + len(good)) / head)
    wait_until(lambda: any("domain" in each for each in wall.sessions()))

    move(pair)
    judged.server_says(tcp("PA", 5001 + len(head), 1001 + len(good)) / b"body")
    polite.client_says(tcp("PA", 1001, 5001) / good)
    assert is_stopped(wall, rude, tcp("PA", 1001, 5001) / request("bad.example"), resets=2)
    assert is_stopped(wall, nameless, tcp("PA", 1001, 5001) / bytes(range(64)), resets=2)


@every_move
def test_ftp_keeps_its_data_connection_and_its_shifted_numbers(pair, move):
    wall, line = pair.wall, f"PORT {numbers(C, 1025)}\r\n"
    control = Talk(wall, port=21).open()
    sent = announce(wall, control, line)
    assert len(sent.load) > len(line)
    data = Talk(wall, S, C, 1025, 20, "wan", "lan", seen_as=None, dialled=(N, port_in(sent))).open()

    move(pair)
    data.exchange_data()
    wall.send("wan", control.from_server(tcp("A", 5001, 1001 + len(sent.load))))
    assert wall.receive("lan").ack == 1001 + len(line)
    again = announce(wall, control, f"PORT {numbers(C, 1026)}\r\n", seq=1001 + len(line))
    assert again.seq == 1001 + len(sent.load)
    Talk(wall, S, C, 1026, 20, "wan", "lan", seen_as=None, dialled=(N, port_in(again))).open()


def test_tcp_state_moves_and_a_connection_closes_on_the_other_member(pair):
    wall = pair.wall
    closed, open_ = Talk(wall).open(), Talk(wall).open()
    assert copied(pair) == 2
    closed.close()
    copied(pair)

    pair.failover()
    assert sorted(wall.states()) == ["closing", "established"]
    open_.exchange_data()
    open_.close(1005, 5005)
    wait_until(lambda: wall.states() == ["closing", "closing"])
    closed.open(client_seq=90_000)
    assert copied(pair) == 1
    assert sorted(wall.states()) == ["closing", "established"]


def test_the_standby_gets_no_half_open_session_and_loses_killed_and_idle_ones(pair):
    wall, standby = pair.wall, pair[pair.standby]
    (half_open := Talk(wall)).client_says(tcp("S", 1000))
    brief, killed = Talk(wall, port=BRIEF), Talk(wall, D).open()

    def has_both():
        brief.exchange_datagrams()
        ports = {each["source_port"] for each in standby.call("sessions")}
        assert half_open.client_port not in ports
        return ports == {brief.client_port, killed.client_port}

    wait_until(has_both)
    with pytest.raises(FanwallError, match="is the standby"):
        standby.call("sessions", kill=True)
    kill_by_port(wall, killed.port)
    wait_until(lambda: not standby.call("sessions"))


@pytest.mark.long
def test_a_copy_outlasts_its_timeout_and_expires_once_its_member_is_active(pair):
    talk, standby = Talk(pair.wall, port=BRIEF), pair[pair.standby]

    def counts():
        events = standby.status()["controller"]
        return [events.get(name, 0) for name in ("ended_idle", "ended_on_peer")]

    wait_until(lambda: talk.exchange_datagrams() and standby.call("sessions"))
    before, idle_on_active = counts(), pair.wall.counts()["ended_idle"]
    end = time.monotonic() + 6 * BRIEF_SECONDS
    wait_until(lambda: talk.exchange_datagrams() and time.monotonic() > end)
    assert counts()[0] == before[0]
    assert counts()[1] - before[1] <= pair.wall.counts()["ended_idle"] - idle_on_active
    pair.failover()
    wait_until(lambda: not any(member.call("sessions") for member in pair.members.values()))


def flows(pair, talk):
    events = [
        json.loads(line)
        for member in pair.members.values()
        for line in (member.logs / "eve.json").read_bytes().split(b"\n")[:-1]
    ]
    return [
        each["flow"]
        for each in events
        if each["event_type"] == "flow" and each.get("src_port") == talk.client_port
    ]


def test_a_session_is_logged_once_with_the_packets_that_both_members_carried(pair):
    talk = Talk(pair.wall).exchange_datagrams()
    pair.failover()
    talk.exchange_datagrams()
    pair.wall.call("sessions", kill=True)
    assert copied(pair) == 0
    pair.failover()
    last = Talk(pair.wall).exchange_datagrams()  # logged after all that this member would log
    pair.wall.call("sessions", kill=True)
    wait_until(lambda: flows(pair, last) and flows(pair, talk))
    assert [(each["pkts_toserver"], each["pkts_toclient"]) for each in flows(pair, talk)] == [
        (2, 2)
    ]


@pytest.mark.long
def test_a_block_reaches_the_standby_by_itself_and_outlasts_both_controllers(pair):
    wall = pair.wall
    talk = Talk(wall, port=INSPECTED).open()
    assert is_stopped(wall, talk, tcp("PA", 1001, 5001) / b"FORBIDDEN")
    wait_until(lambda: [each["blocked"] for each in pair[pair.standby].call("sessions")] == [True])
    restart_both_controllers_and_hand_over(pair)
    assert is_stopped(wall, talk, tcp("PA", 1001, 5001) / b"harmless")


@pytest.mark.long
def test_a_standby_that_missed_a_commit_gets_the_sessions_that_only_the_new_policy_permits(pair):
    wall, standby = pair.wall, pair.standby
    pair.kill(standby, controller_only=True)
    pair.commit(
        POLICY.replace("zone: inside", "zone: staff").replace("from: inside", "from: staff")
    )
    try:
        talk = Talk(wall).open()
        pair.start(standby)
        pair.failover()
        talk.server_says(tcp("PA", 5001, 1001) / b"first")
    finally:
        pair.commit(POLICY)


@pytest.mark.long
def test_a_standby_that_stalls_is_reported_and_catches_up(pair):
    wall, standby = pair.wall, pair[pair.standby]
    killed = Talk(wall, port=444).exchange_datagrams()
    copied(pair)
    standby.switch.signal_all(signal.SIGSTOP)
    try:
        wall.fill(Talk(wall), 300)
        kill_by_port(wall, killed.port)
        wait_until(lambda: "s behind" in str(wall.call("status")["problems"]))
    finally:
        standby.switch.signal_all(signal.SIGCONT)
    assert copied(pair) == 300
    wait_until(lambda: "s behind" not in str(wall.call("status")["problems"]))


@pytest.mark.long
def test_two_actives_merge_their_sessions_their_blocks_and_their_kills(pair):
    wall, first, second = pair.wall, pair.active, pair.standby
    blocked = {name: Talk(wall, port=INSPECTED).open() for name in MEMBERS}
    killed = {
        name: Talk(wall, port=port).open() for name, port in zip(MEMBERS, (1, 2), strict=True)
    }
    opened = []
    copied(pair)
    with cut(pair, "link", "vrrp"):
        wait_until(lambda: set(pair.roles().values()) == {"active"})
        wait_until(lambda: not (pair.state(first)["linked"] or pair.state(second)["linked"]))
        for name in MEMBERS:
            pair.follow(name)
            opened.append(Talk(wall).open())
            assert is_stopped(wall, blocked[name], tcp("PA", 1001, 5001) / b"FORBIDDEN")
            kill_by_port(wall, killed[name].port)

        wait_until(lambda: min(each["age"] for each in wall.sessions()) >= 1)

    wait_until(lambda: copied(pair) == 4)
    pair.follow()
    for talk in opened:
        talk.server_says(tcp("PA", 5001, 1001) / b"first")
    for talk in blocked.values():
        assert is_stopped(wall, talk, tcp("PA", 1001, 5001) / b"harmless")


class Story:
    """Random events, with a model of the connections that must be open after them."""

    def __init__(self, pair):
        self.pair, self.wall, self.open, self.closed, self.datagrams = pair, pair.wall, [], [], []

    def connect(self):
        port = random.choice((443, INSPECTED))
        self.open.append(Talk(self.wall, random.choice((C, D)), port=port).open())

    def send_datagrams(self):
        self.datagrams.append(Talk(self.wall, random.choice((C, D))).exchange_datagrams())

    def close(self):
        if self.open:
            self.closed.append(talk := self.open.pop(random.randrange(len(self.open))))
            talk.close()

    def reopen(self):
        if talks := [talk for talk in self.closed if talk.port != INSPECTED]:
            self.closed.remove(talk := random.choice(talks))
            talk.seen_port = None
            self.open.append(talk.open())

    def kill(self):
        if talks := random.choice((self.open, self.closed, self.datagrams)):
            talk = talks.pop(random.randrange(len(talks)))
            kill_by_port(self.wall, talk.client_port)

    def check(self):
        assert copied(self.pair) == len(self.open) + len(self.datagrams)

    def fail_over(self):
        self.pair.failover()

    def cut_link(self):
        active = self.pair.active
        with cut(self.pair, "link"):
            self.chat(5)
            wait_until(lambda: not self.pair.state(active)["linked"])
            self.chat(5)

    def restart_standby(self):
        self.pair.wait_settled()
        self.pair.kill(standby := self.pair.standby, controller_only=random.random() < 0.5)
        self.chat(5)
        self.pair.start(standby)

    def restart_active(self):
        self.check()
        self.pair.kill(active := self.pair.active, controller_only=random.random() < 0.5)
        self.pair.follow()
        self.chat(5)
        self.pair.start(active)

    def chat(self, count):
        events = self.connect, self.send_datagrams, self.close, self.reopen, self.kill
        for event in random.choices(events, (4, 2, 2, 2, 2), k=count):
            event()


@pytest.mark.parametrize(
    "faults",
    [
        pytest.param(["check", "fail_over"] * 2, id="failovers"),
        pytest.param(
            ["check", "fail_over", "cut_link", "restart_standby", "restart_active"] * 3,
            id="faults",
            marks=pytest.mark.long,
        ),
    ],
)
def test_the_standby_converges_on_the_active_whatever_happens(pair, faults):
    story = Story(pair)
    for fault in random.sample(faults, len(faults)):
        story.chat(12)
        getattr(story, fault)()
    story.check()
    story.fail_over()
    for talk in story.open:
        talk.server_says(tcp("PA", 5001, 1001) / b"first")
    for talk in story.datagrams:
        talk.server_says(UDP() / b"first")
