"""Runs a capture through fanwall and through one plain Suricata, and says how they differ."""

import json
from collections import Counter
from dataclasses import dataclass, field, replace
from socket import IPPROTO_UDP

from fanwall.flows import ip
from fanwall.packets.parsing import parse_leniently
from fanwall_inspect.reference import reference_command
from fanwall_inspect.suricata.settings import read_settings
from fanwall_lab.namespaces import Namespace
from fanwall_replay.run import replay, settings_for
from tests.support.shared import ROOT
from tests.support.traffic import read_frames, write_capture

WIRE = ROOT / "examples" / "wire.yaml"
SERVERS = 4  # the home is a helper too, so it keeps about a quarter of the stripes

_DROP_LOG = {
    "outputs.99.eve-log.enabled": "yes",
    "outputs.99.eve-log.filename": "drops.json",
    "outputs.99.eve-log.types.0.drop.flows": "all",
}
# Otherwise each start of Suricata picks another size, and two plain ones would differ.
_REPEATABLE = ("stream.reassembly.randomize-chunk-size=no",)
_FLOW_FIELDS = ("proto", "src_ip", "src_port", "dest_ip", "dest_port")
_SHOWN = 12


@dataclass
class Outcome:
    alerts: Counter  # by (sid, action, protocol, source, port, destination, port)
    forwarded: list
    unparsable: frozenset = frozenset()  # the ends of sessions that had a parser error
    in_flight: Counter = field(default_factory=Counter)  # alerts that may follow a TCP parser error

    @property
    def sids(self):
        return {alert[0] for alert in self.alerts}


def events(path, kind):
    with path.open() as lines:
        return [event for event in map(json.loads, lines) if event["event_type"] == kind]


def alerts(eve):
    return Counter(
        (event["alert"]["signature_id"], event["alert"]["action"], *map(event.get, _FLOW_FIELDS))
        for event in events(eve, "alert")
    )


def one_suricata(frames, signatures, directory, settings=()):
    """After a TCP parser error one Suricata inspects no more of the session. A home drops the
    same packets, but may first raise alerts on those that its Suricata already holds. A second
    run, under the home's error policy, shows which alerts those can be.
    """
    outcome = _run_suricata(frames, signatures, directory, settings)
    if ended := {ends for ends in outcome.unparsable if ends[0] == "TCP"}:
        as_home = (*settings, "app-layer.error-policy=drop-packet")
        possible = _run_suricata(frames, signatures, directory / "drop-packet", as_home).alerts
        outcome.in_flight.update({a: n for a, n in possible.items() if _ends(*a[2:]) in ended})
    return outcome


def _run_suricata(frames, signatures, directory, settings):
    directory.mkdir(parents=True)
    capture = write_capture(directory / "in.pcap", frames)
    command = reference_command(signatures, directory, settings=(*_REPEATABLE, *settings))
    config = directory / "reference" / "suricata.yaml"
    config.write_text(read_settings(config).updated(_DROP_LOG).to_yaml())
    # `reject` rules send real packets, which must have nowhere to go.
    with Namespace.create() as nowhere:
        nowhere.run(*command, "-r", capture, timeout=900)
    drops = events(directory / "drops.json", "drop")
    dropped = {event.get("pcap_cnt") for event in drops}
    forwarded = [frame for number, frame in enumerate(frames, 1) if number not in dropped]
    unparsable = frozenset(
        _ends(*map(event.get, _FLOW_FIELDS))
        for event in drops
        if event["drop"].get("reason") == "applayer error"
    )
    return Outcome(alerts(directory / "eve.json"), forwarded, unparsable)


def fanwall(
    frames, signatures, directory, settings=(), *, policy=WIRE, window=None, workers=1, **options
):
    """Returns the outcome, and the replay's summary."""
    directory.mkdir(parents=True)
    capture = write_capture(directory / "in.pcap", frames)
    options = {"spread": "always", "servers": SERVERS} | options
    setup = settings_for(policy, signatures, suricata_settings=(*_REPEATABLE, *settings), **options)
    setup = replace(setup, server_options=(*setup.server_options, f"--workers={workers}"))
    summary = replay(setup, capture, directory, window=window)
    print(f"{summary.packets} packets: {summary.spread} spread, {summary.offloaded} offloaded")
    assert summary.reordered == 0
    forwarded = read_frames(directory / "forwarded.pcap")
    return Outcome(alerts(directory / "eve.json"), forwarded), summary


def differences(frames, expected, found):
    """One line for each alert or packet that is missing from `found`, or is there in excess."""
    lines = [f"lost {n} x {alert}" for alert, n in (expected.alerts - found.alerts).items()]
    allowed = expected.alerts | expected.in_flight
    lines += [f"added {n} x {alert}" for alert, n in (found.alerts - allowed).items()]
    wanted, passed = (Counter(map(_headers, each.forwarded)) for each in (expected, found))
    if wanted != passed:
        numbers = Counter()
        for frame in frames:
            key, pair = _headers(frame), _hosts(frame)
            if wanted[key] != passed[key]:
                verb = "let through" if passed[key] > wanted[key] else "dropped"
                lines.append(f"{verb} frame {numbers[pair]} of {pair}")
            numbers[pair] += 1
    return lines or (["other frames came out"] if wanted != passed else [])


def assert_same(frames, expected, found):
    lines = differences(frames, expected, found)
    assert not lines, "\n".join([f"{len(lines)} differences:", *lines[:_SHOWN]])


def assert_offloaded(summary, tail_packets):
    """Agreement shows little about stripes unless most of the tails never came to their home."""
    print(f"{summary.offloaded} of {tail_packets} tail packets were held by another server")
    assert summary.offloaded >= tail_packets / 2 > 0


def tail_packets(frames, depth):
    """TCP data past the depth, the empty segments of a session that has any, and all UDP."""
    sent, count = Counter(), 0
    for packet in map(parse_leniently, frames):
        flow, length = packet.flow, len(packet.ip) - packet.payload
        ends = (flow.source, flow.source_port), (flow.destination, flow.destination_port)
        if packet.is_tcp:
            count += sent[ends] >= depth or (not length and sent[ends[::-1]] >= depth)
            sent[ends] += length
        else:
            count += flow.protocol == IPPROTO_UDP
    return count


def without_unparsable_udp(frames, outcome):
    """The frames, less the UDP flows that one Suricata drops for a parser error."""

    def is_kept(frame):
        packet = parse_leniently(frame)
        version, _, source, destination, source_port, destination_port = packet.flow
        source, destination = (ip(version, host).exploded for host in (source, destination))
        ends = source, source_port, destination, destination_port
        return packet.is_tcp or _ends("UDP", *ends) not in outcome.unparsable

    return list(filter(is_kept, frames))


def _ends(protocol, source, source_port, destination, destination_port):
    return protocol, frozenset([(source, source_port), (destination, destination_port)])


def _headers(frame):
    """Names a frame. Its payload is left out, as Suricata rewrites conflicting retransmissions."""
    packet = parse_leniently(frame)
    if packet.is_tcp:
        checksum = packet.transport + 16
        return packet.link + packet.ip[:checksum] + packet.ip[checksum + 2 : packet.payload]
    return packet.link + packet.ip


def _hosts(frame):
    flow = parse_leniently(frame).flow
    return " and ".join(str(ip(flow.version, host)) for host in sorted(flow[2:4]))
