"""Runs a server's Suricata and prefilter on a capture, to see which rules match which packets."""

import json
import subprocess
from collections import defaultdict
from dataclasses import dataclass, replace

from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from fanwall.packets.parsing import parse_leniently
from fanwall.system import Account
from fanwall_inspect.agent.matcher import Matcher, Tuple
from fanwall_inspect.prefilter.compiler import compile_prefilter
from fanwall_inspect.ruleset import Sources, load_ruleset
from fanwall_inspect.suricata.check import encode_lines
from fanwall_inspect.suricata.program import LoadLog, suricata

DEPTH = 256
MOST_ALERTS = 255  # on one packet: the highest limit that Suricata takes
ALERTS_ONLY = {
    "outputs.0.eve-log.enabled": "yes",
    "outputs.0.eve-log.filename": "eve.json",
    "outputs.0.eve-log.types.0.alert.metadata": "no",
    "packet-alert-max": str(MOST_ALERTS),
    "stats.enabled": "no",
}


def load(tmp_path, *rules, config=None, settings=()):
    path = tmp_path / "user.rules"
    path.write_bytes(encode_lines(rules))
    return load_ruleset(Sources([path], config, settings), Account.unprivileged())


def matcher_of(ruleset, filters, stay_home=(), pins=()):
    return Matcher(compile_prefilter(filters, stay_home, pins, ruleset.settings, 1))


@dataclass(frozen=True)
class Sent:
    frame: bytes
    session: int
    skips: bool  # the agent may let it pass without the home Suricata
    ends: Tuple
    payload: bytes


class Session:
    def __init__(self, number, packets, client, server, port):
        self.number, self.packets = number, packets
        self.ends = [(client, 40000 + number), (server, port)]
        self.sent = [0, 0]

    def open_udp(self):
        """A datagram each way, then another pair that stands in for the agent's probes."""
        for side in (0, 1, 0, 1):
            self._add(side, UDP(), b"hello", skips=False)

    def udp(self, side, payload):
        self._add(side, UDP(), payload, skips=True)

    def open(self):
        self._add(0, TCP(flags="S", seq=999), b"", skips=False)
        self._add(1, TCP(flags="SA", seq=999, ack=1000), b"", skips=False)
        self.tcp(0, b"")

    def probe(self):
        """Nothing skips before the agent has sent Suricata an empty segment each way."""
        for side in (0, 1):
            self.tcp(side, b"")
            self.packets[-1] = replace(self.packets[-1], skips=False)

    def tcp(self, side, payload, flags="A"):
        segment = TCP(
            flags=flags, seq=1000 + self.sent[side], ack=1000 + self.sent[1 - side], window=65535
        )
        in_tail = [sent > DEPTH for sent in self.sent]
        self._add(side, segment, payload, skips=in_tail[side] if payload else any(in_tail))
        self.sent[side] += len(payload)

    def _add(self, side, transport, payload, skips):
        (source, transport.sport), (destination, transport.dport) = self.ends[:: 1 - 2 * side]
        network = (IPv6 if ":" in source else IP)(src=source, dst=destination)
        frame = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / network / transport
        frame = bytes(frame / payload)
        ends = Tuple.of(parse_leniently(frame).flow)
        self.packets.append(Sent(frame, self.number, skips, ends, payload))


def run(directory, settings, rules, files, *arguments):
    """The causes for the rules that Suricata rejects, by index."""
    directory.mkdir()
    config = settings.without("outputs").updated(ALERTS_ONLY).to_yaml().encode()
    contents = {**files, "empty": b"", "run.yaml": config, "run.rules": encode_lines(rules)}
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    result = subprocess.run(
        [suricata()[0], "-c", "run.yaml", "-S", "run.rules", "-l", ".", *arguments],
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=True,
    )
    log = LoadLog()
    for line in result.stdout.decode(errors="replace").split("\n"):
        log.read(line)
    return {line - 1: cause for (_, line), cause in log.rejected.items()}


def matches(directory, settings, rules, files, capture):
    """The sids that alert on each packet, by its index, and the rules that Suricata rejects."""
    arguments = ("--simulate-ips", "--runmode", "single", "-r", str(capture))
    rejected = run(directory, settings, rules, files, *arguments)
    found = defaultdict(set)
    for line in (directory / "eve.json").read_text().splitlines():
        event = json.loads(line)
        if event.get("pcap_cnt"):
            found[event["pcap_cnt"] - 1].add(event["alert"]["signature_id"])
    assert all(len(sids) < MOST_ALERTS for sids in found.values())
    return found, rejected


def rule_types(directory, settings, rules, files):
    """Suricata's own analysis of each rule, by sid."""
    run(directory, settings, rules, files, "--engine-analysis")
    lines = (directory / "rules.json").read_text().splitlines()
    return {entry["id"]: entry for entry in map(json.loads, lines)}
