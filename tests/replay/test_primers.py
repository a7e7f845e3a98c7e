"""Sessions that replay opens early give the same results as those that open in their turn."""

import json
import os
import pty
import subprocess
from contextlib import suppress
from dataclasses import replace

import pytest
from scapy.layers.inet import ICMP, IP, UDP, fragment
from scapy.layers.l2 import Ether

from fanwall.packets.parsing import parse_leniently
from fanwall.policy import load_policy
from fanwall_lab.firewall import FANWALL
from fanwall_replay.primers import Primers
from fanwall_replay.run import replay, settings_for
from tests.support.labs import OFFICE, WIRE
from tests.support.traffic import CLIENT, SERVER, Connection, Datagrams, read_frames, write_capture

LINK = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
OUTSIDE, FAR, BLOCKED = "198.51.100.1", "203.0.113.9", "203.0.113.66"
# The second rule drops a session's first packet, but only after a later packet of another session.
RULES = """
alert tcp any any -> any any (content:"MARK"; xbits:set,marked,track ip_src,expire 600; sid:1;)
drop udp any any -> any any (xbits:isset,marked,track ip_src; content:"query"; sid:2;)
"""


def lookup(port, server=FAR):
    return Datagrams(("10.0.1.2", port), (server, 53)).send(CLIENT, b"query").send(SERVER, b"a")


def lookups(first_port, count=8):
    ports = range(first_port, first_port + count)
    return [frame for port in ports for frame in lookup(port).frames]


def fetch(port, request=b"ask"):
    tcp = Connection(("10.0.1.2", port), (FAR, 80), mss=1400).open().send(CLIENT, request)
    return tcp.send(SERVER, b"answer").close().frames


def batches(policy, frames):
    """The source ports of each batch's primers."""
    primers = Primers(load_policy(policy))
    for number, frame in enumerate(frames):
        primers.survey(number, parse_leniently(frame))
    return [[each.packet.flow.source_port for each in batch.primers] for batch in primers.batches]


def datagram(data=b"", source="10.0.1.2", **ip):
    return LINK / IP(src=source, dst=FAR, **ip) / UDP(sport=7000, dport=53) / data


BEFORE, AFTER = list(range(5000, 5008)), list(range(6000, 6008))
ERROR = bytes(LINK / IP(src=FAR, dst="10.0.1.2") / ICMP(type=3) / bytes(datagram()[IP]))
UNPRIMED = {
    "after an error about it": [ERROR, bytes(datagram())],
    "after a segment of its ports": [fetch(7000)[3], *fetch(7000)],
    "in fragments": list(map(bytes, fragment(datagram(bytes(2000))))),
    "over the MTU": [bytes(datagram(bytes(2000)))],
}


@pytest.mark.parametrize("name", UNPRIMED)
def test_a_session_opens_in_its_turn_and_under_nat_no_later_one_opens_before_it(name):
    frames = [*lookups(5000), *UNPRIMED[name], *lookups(6000)]
    assert batches(WIRE, frames) == [BEFORE + AFTER]
    assert batches(OFFICE, frames) == [BEFORE, AFTER]


def test_no_session_is_opened_before_a_packet_to_its_nat_address():
    early = bytes(LINK / IP(src=FAR, dst=OUTSIDE) / UDP(sport=53, dport=6000))
    assert batches(OFFICE, [*lookups(5000), early, *lookups(6000)]) == [BEFORE, AFTER]


def test_a_denied_packet_is_not_primed():
    denied = bytes(datagram(source="10.0.1.200"))
    assert batches(OFFICE, [*lookups(5000), denied, *lookups(6000)]) == [BEFORE + AFTER]


def test_primed_sessions_keep_their_order_and_are_counted_once(tmp_path, switch_kind):
    (rules := tmp_path / "two.rules").write_text(RULES)
    (listed := tmp_path / "blocked.txt").write_text(BLOCKED)
    (policy := tmp_path / "policy.yaml").write_text(f"{OFFICE.read_text()}block_lists: {listed}\n")
    blocked, marked = lookup(4000, BLOCKED).frames[0], lookup(4001).frames[0]
    first = [*fetch(7000), *lookups(5000), *UNPRIMED["in fragments"]]
    second = [*lookups(6000), blocked, *fetch(7001, b"MARK"), marked]
    assert list(map(len, batches(policy, first + second))) == [9, 11]
    capture = write_capture(tmp_path / "in.pcap", first + second)

    def run(out, settings):
        summary = replay(settings, capture, out)
        assert read_frames(out / "dropped.pcap") == [blocked, marked]
        return replace(summary, seconds=0), read_frames(out / "forwarded.pcap")

    primed = settings_for(policy, [rules], switch=switch_kind, servers=1)
    in_turn = replace(primed, switch_options=primed.switch_options[:1])
    summary, forwarded = run(tmp_path / "primed", primed)
    assert (summary, forwarded) == run(tmp_path / "in-turn", in_turn)
    assert summary.reordered == 0
    assert summary.drops == {"block_list": 1, "inspection": 1}


def test_a_terminal_gets_a_progress_bar_and_a_pipe_only_the_results(tmp_path, switch_kind):
    capture = write_capture(tmp_path / "in.pcap", lookups(5000))
    options = "--out", tmp_path, "--servers", "1", "--switch", switch_kind
    screen, terminal = pty.openpty()
    command, env = [*FANWALL, "replay", WIRE, capture, *options], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=env) as running:
        os.close(terminal)
        shown = b""
        with os.fdopen(screen, "rb", buffering=0) as reader, suppress(OSError):  # EIO at its end
            while more := reader.read(4096):
                shown += more
        printed = running.stdout.read()
    assert b"replaying" in shown
    assert printed.startswith(b"packets:   16 ")
    assert json.loads((tmp_path / "summary.json").read_text())["forwarded"] == 16
