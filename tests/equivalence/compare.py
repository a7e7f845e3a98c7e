"""Runs a capture through fanwall and through one plain Suricata, and says how they differ."""

import json
from collections import Counter
from dataclasses import dataclass

from fanwall.flows import ip
from fanwall.packets.parsing import parse_leniently
from fanwall_inspect.reference import reference_command
from fanwall_inspect.suricata.settings import read_settings
from fanwall_lab.namespaces import Namespace
from fanwall_replay.run import replay, settings_for
from tests.support.shared import ROOT
from tests.support.traffic import read_frames, write_capture

WIRE = ROOT / "examples" / "wire.yaml"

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
    unparsable: frozenset = frozenset()  # the ends of TCP sessions dropped for a parser error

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
        if event["proto"] == "TCP" and event["drop"].get("reason") == "applayer error"
    )
    return Outcome(alerts(directory / "eve.json"), forwarded, unparsable)


def fanwall(frames, signatures, directory, settings=(), *, policy=WIRE, window=None, **options):
    """Returns the outcome, and the replay's summary."""
    directory.mkdir(parents=True)
    capture = write_capture(directory / "in.pcap", frames)
    options = {"spread": "always", "suricata_settings": (*_REPEATABLE, *settings)} | options
    summary = replay(settings_for(policy, signatures, **options), capture, directory, window=window)
    assert summary.reordered == 0
    forwarded = read_frames(directory / "forwarded.pcap")
    return Outcome(alerts(directory / "eve.json"), forwarded), summary


def differences(frames, expected, found):
    """One line for each alert or packet that is missing from `found`, or is there in excess."""
    lines = [f"lost {n} x {alert}" for alert, n in (expected.alerts - found.alerts).items()]
    # Packets that are already in Suricata behind a parser error may alert before they are dropped.
    lines += [
        f"added {n} x {alert}"
        for alert, n in (found.alerts - expected.alerts).items()
        if _ends(*alert[2:]) not in expected.unparsable
    ]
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
