"""`fanwall replay` on a routed policy with NAT, and on a wire."""

import json
import random
import subprocess
from ipaddress import ip_address

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP, defragment, fragment
from scapy.layers.l2 import ARP, Dot1Q, Ether

from fanwall.packets.parsing import parse_leniently
from fanwall_lab.firewall import FANWALL
from fanwall_replay.run import replay, settings_for
from tests.support.shared import ROOT
from tests.support.traffic import (
    CLIENT,
    SERVER,
    SYN,
    Connection,
    Datagrams,
    read_frames,
    write_capture,
)

OFFICE, WIRE = (ROOT / "examples" / name for name in ("office.yaml", "wire.yaml"))
LINK = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
OUTSIDE, FAR = "198.51.100.1", "203.0.113.9"
RULES = """
alert tcp any any -> any any (msg:"seen"; content:"WATCHED"; sid:1;)
drop udp any any -> any any (msg:"stopped"; content:"HARMFUL"; sid:2;)
alert tcp any any -> any any (msg:"misspelled"; contnet:"WATCHED"; sid:3;)
"""


def fetch(client, server, answer=b"WATCHED" + bytes(5000)):
    return (
        Connection(client, server, mss=1400)
        .open()
        .send(CLIENT, b"ask")
        .send(SERVER, answer)
        .close()
        .frames
    )


def ping(source, kind, destination):
    return bytes(LINK / IP(src=source, dst=destination) / ICMP(type=kind, id=7) / b"ping")


def lookup(client):
    query = Datagrams((client, 5353), (FAR, 53)).send(CLIENT, b"query")
    refusal = LINK / IP(src=FAR, dst=client) / ICMP(type=3, code=3) / query.frames[0][14:]
    answer = LINK / IP(src=FAR, dst=client, id=9) / UDP(sport=53, dport=5353) / bytes(3000)
    return [*query.frames, bytes(refusal), *map(bytes, reversed(fragment(answer)))]


OFFICE_TRAFFIC = {
    "outbound": fetch(("10.0.1.2", 40000), (FAR, 80)),
    "same port": fetch(("10.0.1.3", 40000), (FAR, 80)),
    "published": fetch((FAR, 50000), (OUTSIDE, 80)),
    "IPv6": fetch(("2001:db8:1::2", 40000), ("2001:db8:99::9", 443)),
    "express": fetch(("10.0.1.4", 40000), ("10.0.2.2", 22)),
    "ping": [ping("10.0.1.5", 8, FAR), ping("10.0.1.6", 8, FAR), ping(FAR, 0, "10.0.1.6")],
    "first lookup": lookup("10.0.1.7")[:1],
    "second lookup": lookup("10.0.1.8"),
    "denied": fetch(("10.0.1.200", 40000), (FAR, 80)),
    "rejected": Connection(("10.0.1.9", 40000), (FAR, 23)).segment(CLIENT, flags=SYN).frames,
    "harmful": Datagrams(("10.0.1.10", 999), (FAR, 53)).send(CLIENT, b"HARMFUL").frames,
    "not IP": [bytes(LINK / ARP())],
}


def fanwall_replay(*arguments):
    command = [*FANWALL, "replay", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    path = tmp_path_factory.mktemp("rules") / "two.rules"
    path.write_text(RULES)
    return path


class Results:
    def __init__(self, directory, output):
        self.output = output
        self.summary = json.loads((directory / "summary.json").read_text())
        self.events = list(map(json.loads, (directory / "eve.json").read_text().splitlines()))
        self.forwarded, self.dropped, self.generated = (
            read_frames(directory / f"{name}.pcap")
            for name in ("forwarded", "dropped", "generated")
        )

    def of(self, name):
        """What came out for one entry of OFFICE_TRAFFIC, as all before it was forwarded."""
        names = list(OFFICE_TRAFFIC)
        start = sum(len(OFFICE_TRAFFIC[earlier]) for earlier in names[: names.index(name)])
        return list(map(Ether, self.forwarded[start : start + len(OFFICE_TRAFFIC[name])]))


@pytest.fixture(scope="module")
def office(tmp_path_factory, rules, switch_kind):
    directory = tmp_path_factory.mktemp("office")
    frames = [frame for frames in OFFICE_TRAFFIC.values() for frame in frames]
    capture = write_capture(directory / "a [b] c.pcap", frames)
    options = "--out", directory / "out", "--servers", 2, "--signatures", rules
    done = fanwall_replay(OFFICE, capture, *options, "--switch", switch_kind)
    assert (done.returncode, done.stderr) == (0, "")
    return Results(directory / "out", done.stdout)


def ends(packets):
    return {(each.payload.src, each.sport, each.payload.dst, each.dport) for each in packets}


def test_replies_follow_source_nat(office):
    assert ends(office.of("outbound")) == {(OUTSIDE, 40000, FAR, 80), (FAR, 80, "10.0.1.2", 40000)}


def test_replies_follow_a_changed_port(office):
    port = office.of("same port")[0].sport
    assert port != 40000
    assert ends(office.of("same port")) == {(OUTSIDE, port, FAR, 80), (FAR, 80, "10.0.1.3", 40000)}


def test_replies_follow_a_port_forward(office):
    expected = {(FAR, 50000, "10.0.2.2", 8080), (OUTSIDE, 80, FAR, 50000)}
    assert ends(office.of("published")) == expected


@pytest.mark.parametrize("name", ["IPv6", "express"])
def test_untranslated_sessions_keep_their_segments(office, name):
    sent = [Ether(frame)[TCP] for frame in OFFICE_TRAFFIC[name]]
    assert [bytes(packet[TCP]) for packet in office.of(name)] == list(map(bytes, sent))


def test_the_answer_to_a_ping_follows_its_changed_id(office):
    first, second, answer = office.of("ping")
    assert first[ICMP].id != second[ICMP].id
    assert (answer[IP].dst, answer[ICMP].id) == ("10.0.1.6", 7)


def test_icmp_errors_and_fragments_follow_the_translation(office):
    query, error, *fragments = office.of("second lookup")
    assert query.sport != 5353
    assert bytes(error[ICMP].payload)[12:22] == lookup("10.0.1.8")[0][26:36]
    (answer,) = defragment(sorted(fragments, key=lambda piece: piece.frag))
    assert bytes(answer[UDP]) == bytes(defragment(map(Ether, lookup("10.0.1.8")[:1:-1]))[0][UDP])


def test_each_drop_is_saved_and_has_a_reason(office):
    dropped = [OFFICE_TRAFFIC[name] for name in ("denied", "rejected", "harmful", "not IP")]
    assert office.dropped == [frame for frames in dropped for frame in frames]
    drops = {"policy": len(dropped[0]) + 1, "inspection": 1, "no_route_to_source": 1}
    assert office.summary["drops"] == drops
    assert office.summary["forwarded"] == len(office.forwarded)
    assert f"dropped:   {len(office.dropped)} (policy" in office.output


def test_a_reset_from_the_firewall_is_not_counted_as_forwarded(office):
    (reset,) = map(Ether, office.generated)
    assert (reset[IP].dst, reset[TCP].flags) == ("10.0.1.9", "RA")


def test_alerts_of_all_servers_are_merged_and_show_inside_addresses(office):
    alerts = [event for event in office.events if event["event_type"] == "alert"]
    watched = {event["dest_ip"] for event in alerts if event["alert"]["signature_id"] == 1}
    assert set(map(ip_address, watched)) == set(
        map(ip_address, ["10.0.1.2", "10.0.1.3", FAR, "2001:db8:1::2"])
    )
    assert office.summary["alerts"] == len(alerts)


def test_a_rule_that_suricata_rejects_is_named(office):
    assert "two.rules:4: unknown rule keyword 'contnet'" in office.output
    (warning,) = office.summary["warnings"]
    assert warning.startswith("ids1, ids2: skips ")


def test_a_wire_passes_an_offloaded_capture_as_the_clean_one(tmp_path, rules, switch_kind):
    """Also: VLAN tags, ARP, a port used again, and more packets than are remembered at once."""
    data = random.Random(1).randbytes(60_000)
    tcp = Connection(("10.0.0.2", 40000), ("10.0.0.3", 80)).open().push(SERVER, data)
    oversize = tcp.acknowledge(CLIENT).close().frames
    again = Connection(("10.0.0.2", 40000), ("10.0.0.3", 80), first_sequences=(10**9, 10**8))
    udp = Datagrams(("10.0.0.2", 1), ("10.0.0.3", 2))
    for number in range(9000):
        udp.send(CLIENT, b"HARMFUL" if number == 5 else b"fine")
    tagged = [
        frame[:12] + b"\x81\0" + bytes(Dot1Q(vlan=7, prio=3))[:2] + frame[12:]
        for frame in fetch(("10.0.0.4", 40000), ("10.0.0.3", 80))
    ]
    rest = [*again.open().close().frames, *tagged, bytes(LINK / ARP()), *udp.frames]
    capture = write_capture(tmp_path / "in.pcap", oversize + rest)

    summary = replay(settings_for(WIRE, [rules], switch=switch_kind), capture, tmp_path)
    forwarded = read_frames(tmp_path / "forwarded.pcap")
    rest.remove(udp.frames[5])
    assert forwarded[-len(rest) :] == rest
    segments = [parse_leniently(frame).data for frame in forwarded[: -len(rest)]]
    assert b"".join(segments) == data
    assert max(map(len, segments)) == 1460
    assert (summary.dropped, summary.oversize_cut, summary.alerts) == (1, 1, 2)


@pytest.mark.long
def test_a_monitored_packet_is_forwarded_and_its_alert_says_so(tmp_path, rules, switch_kind):
    policy = tmp_path / "policy.yaml"
    watching = "  - {name: watch, service: udp/2, action: monitor}\n"
    policy.write_text(WIRE.read_text().replace("rules:\n", f"rules:\n{watching}"))
    frames = [
        Datagrams(("10.0.0.2", 1), ("10.0.0.3", port)).send(CLIENT, b"HARMFUL").frames[0]
        for port in (2, 3)
    ]
    capture = write_capture(tmp_path / "in.pcap", frames)

    replay(settings_for(policy, [rules], switch=switch_kind), capture, tmp_path)

    results = Results(tmp_path, "")
    assert results.forwarded == frames[:1]
    alerts = [event for event in results.events if event["event_type"] == "alert"]
    assert {
        each["dest_port"]: (each["alert"]["action"], each.get("fanwall")) for each in alerts
    } == {
        2: ("allowed", {"would_drop": True}),
        3: ("blocked", None),
    }


def test_a_truncated_capture_is_refused_before_anything_is_written(tmp_path):
    capture = write_capture(tmp_path / "in.pcap", OFFICE_TRAFFIC["outbound"])
    capture.write_bytes(capture.read_bytes()[:-5])
    done = fanwall_replay(WIRE, capture, "--out", tmp_path / "out")
    assert done.returncode == 1
    assert done.stderr.startswith(f"{capture}: truncated")
    assert not (tmp_path / "out").exists()


def test_the_capture_is_never_overwritten(tmp_path):
    capture = write_capture(tmp_path / "forwarded.pcap", OFFICE_TRAFFIC["outbound"])
    done = fanwall_replay(WIRE, capture, "--out", tmp_path)
    assert "would be overwritten" in done.stderr
    assert read_frames(capture) == OFFICE_TRAFFIC["outbound"]
