"""Tells which sessions a batch of primers opened, and keeps the primers out of the counts."""

from collections import Counter
from collections.abc import Iterable
from ipaddress import ip_address

from fanwall.flows import Flow
from fanwall_lab.firewall import Firewall
from fanwall_replay.primers import Primer
from fanwall_replay.quiescence import Status


class Priming:
    """A primer that opens a session stands for its packet's hit on a rule. Nothing else that a
    primer causes may be counted, since its packet will cause that again."""

    def __init__(self, firewall: Firewall) -> None:
        self._firewall = firewall
        self._packets: Counter[str] = Counter()
        self._hits: Counter[str] = Counter()

    def opened(self, primers: Iterable[Primer], before: Status, after: Status) -> set[Flow]:
        """The flows that now have a session. Only the primers were sent between the statuses."""
        flows = {primer.packet.flow for primer in primers}
        self._packets += Counter(after["packets"]) - Counter(before["packets"])
        if after["sessions"] - before["sessions"] == len(flows):
            return flows
        rules = {flow: rule for flow, rule in self._sessions() if flow in flows}
        hits: Counter[str] = Counter(after["rules"]) - Counter(before["rules"])
        self._hits += hits - Counter(rules.values())
        return set(rules)

    def discount(self, status: Status) -> None:
        for counts, excess in ((status["packets"], self._packets), (status["rules"], self._hits)):
            for name, count in excess.items():
                counts[name] -= count

    def _sessions(self) -> Iterable[tuple[Flow, str]]:
        for each in self._firewall.call("sessions", community_ids=False):
            source, destination = ip_address(each["source"]), ip_address(each["destination"])
            ends = int(source), int(destination), each["source_port"], each["destination_port"]
            yield Flow(source.version, each["protocol"], *ends), each["rule"]
