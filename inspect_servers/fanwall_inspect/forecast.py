"""Estimates which of a capture's packets would reach Suricata, without running a firewall."""

import json
import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from ipaddress import ip_address
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.flows import TCP, UDP, Flow
from fanwall.packets.parsing import ACK, Packet
from fanwall.packets.rewriting import reverse
from fanwall.system import Account
from fanwall_inspect.agent.matcher import Matcher, Tuple
from fanwall_inspect.prefilter.compiler import compile_prefilter
from fanwall_inspect.ruleset import RuleSet
from fanwall_inspect.suricata.check import run_once, scratch_directory
from fanwall_inspect.suricata.roles import home_settings
from fanwall_inspect.suricata.site_settings import parse_size

_FLOW_LOG = {
    "outputs.0.eve-log.enabled": "yes",
    "outputs.0.eve-log.filename": "flows.json",
    "outputs.0.eve-log.types.0": "flow",
    "stats.enabled": "no",
    "stream.midstream": "yes",
}


class Way(StrEnum):
    HEAD = "in heads"
    HOME = "in sessions that stay home"
    UNUSUAL = "are no plain TCP or UDP data"
    SUSPECT = "are suspects"
    CLEARED = "are cleared by the prefilter"
    ENCRYPTED = "are encrypted"
    EMPTY = "are empty ACKs"

    @property
    def reaches_suricata(self) -> bool:
        return self in (Way.HEAD, Way.HOME, Way.UNUSUAL, Way.SUSPECT)


@dataclass
class Forecast:
    ways: Counter[Way] = field(default_factory=Counter)
    suspects: Counter[int] = field(default_factory=Counter)  # by place among the filter rules
    undecided: Counter[int] = field(default_factory=Counter)  # those that ran out of work


def forecast(
    ruleset: RuleSet, capture: Path, packets: Iterable[Packet | None], account: Account
) -> Forecast:
    """`packets` are those of the file `capture`, with None for each frame that is not IP."""
    protocols = _protocols(ruleset, capture, account)
    settings = ruleset.settings
    depth = parse_size(settings.get("stream.reassembly.depth", "0")) or float("inf")
    reads_tls = settings.get("app-layer.protocols.tls.encryption-handling") == "full"
    pins = [pin.header for pin in ruleset.pins]
    result, sent = Forecast(), Counter[Flow]()

    def way_of(packet: Packet, matcher: Matcher) -> Way:
        flow, data = packet.flow, packet.data
        is_plain = flow.protocol == UDP or (flow.protocol == TCP and packet.tcp_flags == ACK)
        if not is_plain or not packet.payload or packet.fragment or packet.has_ip_options:
            return Way.UNUSUAL
        ends, protocol = Tuple.of(flow), protocols.get(flow, "failed")
        is_pinned = protocol == "ftp" and matcher.may_pin(ends)
        if matcher.keeps_home(ends) or (
            protocol != "failed" if flow.protocol == UDP else is_pinned
        ):
            return Way.HOME
        sent[flow] += len(data)
        if flow.protocol == TCP and sent[flow if data else reverse(flow)] - len(data) <= depth:
            return Way.HEAD
        if not data:
            return Way.EMPTY
        if protocol == "ssh" or (protocol == "tls" and not reads_tls):
            return Way.ENCRYPTED
        if not (suspicion := matcher.suspects(ends, data)):
            return Way.CLEARED
        result.suspects[suspicion.rule] += 1
        result.undecided[suspicion.rule] += suspicion.undecided
        return Way.SUSPECT

    with Matcher(
        compile_prefilter(ruleset.filters, ruleset.stay_home, pins, settings, 1)
    ) as matcher:
        result.ways.update(way_of(packet, matcher) for packet in packets if packet)
    return result


def _protocols(ruleset: RuleSet, capture: Path, account: Account) -> dict[Flow, str]:
    """The application that Suricata finds in each flow, in both directions."""
    settings = home_settings(ruleset.settings).without("outputs").updated(_FLOW_LOG)
    protocols = {}
    with scratch_directory([], settings, ruleset.files, account) as directory:
        shutil.copyfile(capture, directory / "capture")
        (directory / "capture").chmod(0o644)
        status, log = run_once(directory, account, "-r", "capture", "-k", "none")
        if status != 0:
            raise FanwallError(f"Suricata cannot read the capture: {log.why(status)}")
        with (directory / "flows.json").open(errors="replace") as lines:
            for event in map(json.loads, lines):
                if event["proto"] in ("TCP", "UDP") and "app_proto" in event:
                    source, destination = ip_address(event["src_ip"]), ip_address(event["dest_ip"])
                    flow = Flow(
                        *(source.version, TCP if event["proto"] == "TCP" else UDP),
                        *(int(source), int(destination), event["src_port"], event["dest_port"]),
                    )
                    protocols[flow] = protocols[reverse(flow)] = event["app_proto"]
    return protocols
