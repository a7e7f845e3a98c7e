"""`fanwall capture` on a running firewall, read back by tshark and tcpdump."""

import os
import re
import signal
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from scapy.layers.inet import UDP
from scapy.utils import rdpcap

from fanwall.errors import FanwallError
from fanwall.headers import Reason, add_shim
from fanwall.policy import parse_policy
from fanwall_controller.api.capturing import Capturing
from fanwall_controller.telemetry.capture import Capture, Limits
from fanwall_lab.firewall import FANWALL
from fanwall_lab.waiting import wait_until
from tests.controller.harness import C6, S6, C, D, N, S, Talk, policy, tcp

IN, OUT = "0x00000001", "0x00000002"


@contextmanager
def capturing(wall, *words, **options):
    env = os.environ | {"FANWALL_RUN_DIR": str(wall.firewall.run_directory)}
    command = [*FANWALL, "capture", *map(str, words)]
    with subprocess.Popen(
        command, env=env, stderr=subprocess.PIPE, text=True, **options
    ) as running:
        try:
            assert (first := running.stderr.readline()).startswith("Capturing to"), first
            yield running
        finally:
            running.kill()


def last_words(running, code=0):
    assert running.wait(20) == code
    return running.stderr.read().strip()


def interrupt(running):
    running.send_signal(signal.SIGINT)
    return last_words(running)


def dissect(path, *fields):
    fields = ("frame.interface_name", "frame.packet_flags_direction", *fields, "frame.comment")
    command = ["tshark", "-nr", path, "-Tfields", *(f"-e{field}" for field in fields)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [(*row[:-1], row[-1].split(": ")) for row in (line.split("\t") for line in lines)]


def is_copied(wall, talk):
    """Whether the switch makes copies that no capture wants."""
    before = wall.counts()["captured_unwanted"]
    talk.exchange_datagrams()
    return wall.counts()["captured_unwanted"] > before


def test_a_host_is_seen_on_both_sides_of_nat_with_each_packet_s_fate(wall, tmp_path):
    wall.commit(policy("{name: look, service: udp/53, action: inspect}"))
    path, talk = tmp_path / "host.pcapng", Talk(wall, client="10.0.10.2", near="ten", port=53)
    talk.exchange_datagrams()
    with capturing(wall, "--host", talk.client, "-p", "udp", "-w", path) as running:
        talk.exchange_datagrams()
        Talk(wall, client=D).exchange_datagrams()
        wall.drops("policy", "ten", Talk(wall, client=talk.client, port=23).from_client(UDP()))
        assert interrupt(running) == "5 packets written (interrupted); none missed"

    rows = dissect(path, "ip.src", "ip.dst", "vlan.id")
    assert [(*row[:-1], row[-1][0]) for row in rows] == [
        ("ten", IN, talk.client, S, "10", rows[0][-1][0]),
        ("wan", OUT, N, S, "", "released"),
        ("wan", IN, S, N, "", "dispatched"),
        ("ten", OUT, S, talk.client, "10", "released"),
        ("ten", IN, talk.client, S, "10", "dropped"),
    ]
    assert rows[-1][-1][1] == "policy"
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_session_is_piped_to_tcpdump_until_it_ends(wall):
    talk, other = Talk(wall).open(), Talk(wall).open()
    (session,) = wall.call("sessions", where={"source": f"{C}:{talk.client_port}"})
    words = ("--community-id", session["community_id"])
    with (
        capturing(wall, *words, stdout=subprocess.PIPE) as running,
        subprocess.Popen(
            ["tcpdump", "-tqnr", "-"], stdin=running.stdout, stdout=subprocess.PIPE, text=True
        ) as tcpdump,
    ):
        for each in (other, talk):
            each.exchange_data()
        wall.call("sessions", where={"id": session["id"]}, kill=True)
        assert last_words(running) == "4 packets written (the session has ended); none missed"
        inside, outside, server = f"{C}.{talk.client_port}", f"{N}.{talk.seen_port}", f"{S}.443"
        assert re.findall(r"IP (\S+) > (\S+):", tcpdump.stdout.read()) == [
            *((inside, server), (outside, server), (server, outside), (server, inside))
        ]


@pytest.mark.parametrize(
    ("limit", "value", "lengths"),
    [("count", 3, [100] * 3), ("size", 1000, [100] * 4), ("duration", "0.1", [])],
)
def test_a_limit_ends_a_capture(wall, tmp_path, limit, value, lengths):
    path, talk = tmp_path / "limited", Talk(wall, client=C6, server=S6, seen_as=None).open()
    words = ("--host", "2001:db8:1::/64", "--port", 443, "--snaplen", 100, f"--{limit}", value)
    with capturing(wall, *words, "-w", path) as running:
        for _ in range(4 if lengths else 0):
            talk.client_says(tcp("PA", 1001, 5001) / bytes(500))
        assert f"written (reached --{limit}); none missed" in last_words(running)
    packets = rdpcap(str(path))
    assert [(len(each), each.wirelen) for each in packets] == [(n, 574) for n in lengths]
    assert path.stat().st_size <= 1000


def test_a_flood_is_forwarded_whole_and_what_was_not_copied_is_counted(wall, tmp_path):
    path, talk, flood = tmp_path / "flood", Talk(wall).exchange_datagrams(), 600
    frame = wall.frame("wan", talk.from_server(UDP() / b"flood"))
    with capturing(wall, "--host", C, "-p", "udp", "-w", path) as running:
        for _ in range(flood // 50):
            wall.send("wan", *[frame] * 50)
            for _ in range(50):
                wall.receive_frame("lan")
        written, *missed = map(
            int, re.findall(r"(\d+) (?:packets|missed)", interrupt(running).replace(",", ""))
        )
    assert written == len(rdpcap(str(path))) == 2 * (flood - sum(missed))


def test_a_stalled_reader_loses_copies_and_they_are_counted():
    capture = Capture(SimpleNamespace(policy=parse_policy(policy())), Limits())
    copy = add_shim(bytes(9000), reason=Reason.CAPTURED, home=Reason.EXPRESS, session_flags=1)
    for _ in range(2000):
        capture.on_copy(copy)
    assert capture.unread > 0 and capture.kept + capture.unread == 2000
    taken = 0
    while capture.has_waiting:
        taken += capture.take_page().count(b'"interface":"lan"')
    assert taken == capture.kept


def test_the_entries_go_when_the_command_or_the_controller_is_killed(wall, fanwall, tmp_path):
    path, talk = tmp_path / "cut", Talk(wall).exchange_datagrams()
    with capturing(wall, "--host", C, "-w", path):
        assert "another `fanwall capture`" in fanwall.failure("capture", "--host", D, "-w", path)
    with capturing(wall, "--host", D, "-p", "udp", "-w", path) as running:
        talk.exchange_datagrams()
        assert interrupt(running).startswith("0 packets written")
    with capturing(wall, "--host", C, "-p", "udp", "-w", path) as running:
        talk.exchange_datagrams()
        wait_until(lambda: len(rdpcap(str(path))) == 4)
        os.kill(wall.call("status")["pid"], signal.SIGKILL)
        assert last_words(running, 1).endswith("4 packets written")
    wall.firewall.start_controller()
    wall.firewall.wait_ready()
    wait_until(lambda: not is_copied(wall, talk))


def test_refusals_name_their_cause_and_leave_the_file_alone(wall, fanwall, tmp_path):
    path = tmp_path / "kept"
    path.write_text("earlier")
    for words, cause in (
        ((), "one of --host, --id and --community-id"),
        (("--id", 1, "--port", 80), "narrow --host"),
        (("--id", 99999), "no such session is open"),
        (("--host", "10.0.0"), "10.0.0"),
        (("--host", C, "--size", 10), "a larger --size"),
    ):
        assert cause in fanwall.failure("capture", "-w", path, *words)
    assert path.read_text() == "earlier"
    for target, cause in ((tmp_path / "no" / "file", "No such file"), ("/dev/full", "No space")):
        assert f"cannot write {target}: {cause}" in fanwall.failure(
            "capture", "--host", C, "-w", target
        )


def test_a_tofino_is_refused_by_name():
    daemon = SimpleNamespace(pipeline=SimpleNamespace(tables={"sessions4": None}))
    with pytest.raises(FanwallError, match="a Tofino cannot capture"):
        anext(Capturing(daemon, None).capture(host=C)).send(None)
