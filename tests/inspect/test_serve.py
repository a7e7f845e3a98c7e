"""`fanwall serve`, with the test in the switch's place."""

import itertools
import json
import os
import re
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from fanwall import headers
from fanwall_inspect.server import ROTATE_AT_BYTES
from fanwall_lab.namespaces import Namespace, add_veth
from fanwall_lab.waiting import wait_until
from tests.support.traffic import CLIENT, Datagrams

KINDS = headers.ENUMS["kind_t"]
SERVER_ID = 1
PATIENCE = 90


def blocking(word, sid=1):
    return f'drop udp $HOME_NET any -> any any (content:"{word}"; sid:{sid};)\n'


class Server:
    def __init__(self, namespace, directory, rules, *options):
        self.rules, self.logs = directory / "local.rules", directory / "logs"
        self.rules.write_text(rules)
        self.logs.mkdir(exist_ok=True)
        (self.logs / "site.json").write_text("{}")  # so that it does not wait for a controller
        self.link = namespace.packet_socket("switch")
        self.link.settimeout(PATIENCE)
        self._slots = itertools.count(1)
        command = [sys.executable, "-m", "fanwall_cli", "serve", "--interface", "link"]
        command += ["--signatures", self.rules, "--log-dir", self.logs, *options]
        self.process = namespace.start("serve", command, directory / "serve.log")

    def state(self):
        path = self.logs / "serve.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def wait_for(self, condition):
        def reached():
            self.process.check()
            state = self.state()
            return state if state.get("ready") and condition(state) else None

        return wait_until(reached, timeout=PATIENCE, what="the server")

    def reload(self, rules):
        before = self.state()
        self.rules.write_text(rules)
        os.kill(before["pid"], signal.SIGHUP)
        return self.wait_for(lambda state: state["reloads"] > before["reloads"])

    def passes(self, payload):
        """Whether a datagram comes back before the harmless one that follows it."""
        roster = headers.HEADERS["roster_h"].pack(helpers=1)
        self.link.send(headers.message(roster, kind=KINDS["ROSTER"], home=SERVER_ID))
        slot = next(self._slots)
        session = Datagrams(("10.0.0.1", 1000 + slot), ("192.0.2.1", 9))
        session.send(CLIENT, payload)
        session.send(CLIENT, b"harmless")
        for tag, frame in enumerate(session.frames):
            fields = {"kind": KINDS["INSPECT"], "home": SERVER_ID, "slot": slot, "epoch": 1}
            self.link.send(headers.add_shim(frame, tag=tag, **fields))
        while True:
            shim, _ = headers.split_shim(self.link.recv(2048))
            if shim["kind"] == KINDS["RELEASE"] and shim["slot"] == slot:
                return shim["tag"] == 0

    def alerts(self):
        events = map(json.loads, (self.logs / "eve.json").read_text().splitlines())
        return [event["alert"]["signature_id"] for event in events if "alert" in event]


@contextmanager
def started(directory, rules, *options):
    with Namespace.create() as namespace:
        add_veth(namespace, "switch", namespace, "link", 1564)
        server = Server(namespace, directory, rules, *options)
        with server.link, server.process:
            yield server


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    rules = blocking("evil") + "alert tcp any any -> any any (mystery; sid:9;)\n"
    with started(tmp_path_factory.mktemp("serve"), rules) as server:
        server.original = rules
        yield server


@pytest.fixture
def server(running):
    running.wait_for(lambda _: True)
    running.reload(running.original)
    return running


def children(state):
    return [*state["agents"], *state["suricata"]]


def is_running(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_rejected_rule_is_named_and_the_others_run(server):
    assert "local.rules:2: unknown rule keyword 'mystery'" in server.process.output()
    assert server.passes(b"good")
    assert not server.passes(b"evil")


def test_nothing_that_reads_packets_keeps_root_or_sees_the_machines_network(server):
    state = server.state()
    raw_sockets = 1 << 13

    for pid, capabilities in zip(children(state), (0, raw_sockets), strict=True):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        status = dict(line.split(":", 1) for line in lines)
        assert "0" not in status["Uid"].split() + status["Gid"].split()
        assert int(status["CapPrm"], 16) == capabilities
        assert not Path(f"/proc/{pid}/ns/net").samefile(f"/proc/{state['pid']}/ns/net")


def test_a_reload_changes_rules_and_digest_without_a_restart(server):
    before = server.state()

    after = server.reload(server.original + blocking("wicked", sid=2))

    assert not server.passes(b"wicked")
    assert int(after["digest"], 16) not in (0, int(before["digest"], 16))
    assert children(after) == children(before)


def test_a_reload_takes_in_a_changed_dataset(server):
    listed = server.rules.with_name("bad.lst")
    lookup = 'ip.dst; dataset:isset,bad,type ipv4,load bad.lst; pkt_data; content:"listed";'
    rules = f"{server.original}drop udp any any -> any any ({lookup} sid:2;)"
    listed.write_text("192.0.2.99\n")
    server.reload(rules)
    assert server.passes(b"listed")

    listed.write_text("192.0.2.1\n")
    server.reload(rules)

    assert not server.passes(b"listed")


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        (blocking("other") + blocking("cut", sid=2)[:-9], "local.rules:2: "),
        (blocking("other").replace("HOME_NET", "HOME_NTE"), "HOME_NTE"),
        ("", "no rule is enabled"),
        (blocking("usurper") + blocking("evil"), "local.rules:2: "),
    ],
    ids=("truncated", "misspelled", "emptied", "sid-taken"),
)
def test_a_broken_file_leaves_the_old_rules_running_and_says_why(server, rules, cause):
    before = server.state()

    after = server.reload(rules)

    assert cause in after["reload_error"]
    assert after["digest"] == before["digest"]
    assert not server.passes(b"evil")


def test_without_a_sound_prefilter_suricata_gets_everything_until_a_reload(server):
    before, installed = server.state(), server.logs / "config" / "prefilter"
    installed.unlink()  # the agent has it mapped
    installed.write_bytes(b"damaged" * 1000)

    os.kill(before["agents"][0], signal.SIGKILL)
    server.wait_for(lambda state: int(state["digest"], 16) == 0)

    assert "cannot load its prefilter: it is damaged" in server.process.output()
    assert (server.passes(b"good"), server.passes(b"evil")) == (True, False)
    server.reload(server.original)
    server.wait_for(lambda state: state["digest"] == before["digest"])


def test_alerts_follow_a_rotated_log(server):
    (server.logs / "eve.json").rename(server.logs / "eve.json.1")
    server.reload(server.original)

    wait_until(lambda: not server.passes(b"evil") and server.alerts(), what="an alert")

    assert set(server.alerts()) == {1}


@pytest.mark.long
def test_a_full_log_is_rotated(server):
    os.truncate(server.logs / "eve.json", ROTATE_AT_BYTES)

    wait_until(lambda: (server.logs / "eve.json").stat().st_size < ROTATE_AT_BYTES)
    wait_until(lambda: not server.passes(b"evil") and server.alerts(), what="an alert")

    assert (server.logs / "eve.json.1").stat().st_size >= ROTATE_AT_BYTES


@pytest.mark.parametrize(
    ("victim", "blow"),
    [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)],
    ids=("agent dies", "suricata dies", "suricata hangs"),
)
def test_a_part_that_fails_is_replaced_and_runs_the_rules_in_force(server, victim, blow):
    pid = children(server.state())[victim]
    server.rules.write_text("half saved")

    os.kill(pid, blow)
    server.wait_for(lambda state: pid not in children(state))

    assert not server.passes(b"evil")
    assert server.passes(b"good")


@pytest.mark.long
def test_an_agent_that_hangs_is_replaced(server):
    [pid] = server.state()["agents"]

    os.kill(pid, signal.SIGSTOP)
    server.wait_for(lambda state: pid not in children(state))

    assert not server.passes(b"evil")


@pytest.mark.parametrize(("blow", "code"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_ending_a_server_leaves_its_alerts_and_no_process(tmp_path, blow, code):
    with started(tmp_path, blocking("evil")) as server:
        state = server.wait_for(lambda _: True)
        assert not server.passes(b"evil")

        os.kill(state["pid"], blow)

        assert server.process.wait(PATIENCE) == code
        wait_until(lambda: not any(map(is_running, children(state))), what="the children's end")
        assert server.alerts() == [1]


@pytest.mark.parametrize(
    ("rules", "options", "cause"),
    [
        ("<html>\n", (), "accepts none of the rules"),
        (blocking("a"), ("--interface", "eth9"), 'no interface "eth9"'),
        (blocking("a"), ("--mtu", "9000"), "ip link set dev link mtu 9064"),
        (blocking("a"), ("--set", "stream.memcap=lots"), "home Suricata could not start: .*lots"),
    ],
    ids=("no rules", "interface", "mtu", "setting"),
)
def test_a_server_that_cannot_start_says_why(tmp_path, rules, options, cause):
    with started(tmp_path, rules, *options) as server:
        assert server.process.wait(PATIENCE) == 1
        assert re.search(cause, server.process.output())
        assert "Traceback" not in server.process.output()
