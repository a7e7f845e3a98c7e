"""A session, and the entries that make the switch carry it."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from fanwall.entries import Entry
from fanwall.packets.rewriting import reverse
from fanwall.policy.model import ICMP, TCP, UDP, Flow, Interface, Rule

SESSION_TABLES = {4: "sessions4", 6: "sessions6"}

Key = tuple[int, int, Flow]  # zone id, VLAN, and the flow as it arrives


class State(StrEnum):
    OPENING = "opening"  # TCP only, as is closing
    ESTABLISHED = "established"
    CLOSING = "closing"


class Views(NamedTuple):
    """One direction of a session, at three points of its way."""

    arrives: Flow
    inside: Flow  # after destination NAT: what rules and servers see
    leaves: Flow


class Traffic(NamedTuple):
    packets: int = 0
    bytes: int = 0
    reply_packets: int = 0
    reply_bytes: int = 0


@dataclass(slots=True, eq=False)
class Session:
    ingress: Interface
    egress: Interface
    vlan: int
    client: Views
    rule: Rule
    began: float  # Unix time
    last_active: float  # monotonic; as late as it can have been
    state: State
    slot: int = 0
    epoch: int = 0
    lane: int | None = None  # None: the express path
    monitored: bool = False  # its lane gets only a copy
    handed_over: bool = False  # to the express path, after its rule's express_after
    spread: bool = False  # when the switch was last asked
    limit: int = 0  # its cell of the `rate_limits` meter
    traffic: Traffic = Traffic()  # noqa: RUF009 (immutable)
    installed: bool = False
    ended: bool = False
    held: int = 0  # packets that wait for it to be installed
    due: int = 0  # the tick of its next check

    def has_earned_express(self) -> bool:
        after = self.rule.express_after
        return after is not None and self.traffic.bytes + self.traffic.reply_bytes >= after

    def views(self, reply: bool) -> Views:
        if not reply:
            return self.client
        arrives, inside, leaves = self.client
        if arrives == inside == leaves:
            answer = reverse(arrives)
            return Views(answer, answer, answer)
        return Views(reverse(leaves), reverse(inside), reverse(arrives))

    def both_keys(self) -> tuple[Key, Key]:
        """The client's, then the server's."""
        return (
            (self.ingress.zone.id, self.vlan, self.client.arrives),
            (self.egress.zone.id, self.vlan, reverse(self.client.leaves)),
        )

    def match_entries(self) -> list[Entry]:
        """They let packets in. The server's is first, so that no answer can outrun it."""
        client, server = self.both_keys()
        return [self._match_entry(server, 1), self._match_entry(client, 0)]

    def _match_entry(self, key: Key, reply: int) -> Entry:
        zone, vlan, flow = key
        match = (
            ("zone", zone),
            ("vlan", vlan),
            ("protocol", flow.protocol),
            ("src", flow.source),
            ("dst", flow.destination),
            ("src_port", flow.source_port),
            ("dst_port", flow.destination_port),
        )
        params = (
            ("slot", self.slot),
            ("epoch", self.epoch),
            ("reply", reply),
            ("inspect", int(self.lane is not None)),
            ("monitor", int(self.monitored)),
            ("lane", self.lane or 0),
        )
        return Entry(SESSION_TABLES[flow.version], match, "session", params)

    def exit_entries(self) -> list[Entry]:
        """They let packets out, translate their source and count them."""
        entries = []
        for reply in (0, 1):
            _, inside, leaves = self.views(bool(reply))
            match = (("slot", self.slot), ("epoch", self.epoch), ("reply", reply))
            action, params = "as_is", _NO_PARAMS
            if inside != leaves:
                action, params = _translation("from", leaves, leaves.source, leaves.source_port)
            entries.append(Entry("exits", match, action, (*params, ("limit", self.limit))))
        return entries

    def destination_entries(self) -> list[Entry]:
        entries = []
        for reply in (0, 1):
            arrives, inside, _ = self.views(bool(reply))
            if arrives != inside:
                match = (("slot", self.slot), ("reply", reply))
                translation = _translation(
                    "to", inside, inside.destination, inside.destination_port
                )
                entries.append(Entry("destination_nat", match, *translation))
        return entries


_Params = tuple[tuple[str, int], ...]
_NO_PARAMS: _Params = ()


def _translation(side: str, flow: Flow, address: int, port: int) -> tuple[str, _Params]:
    if flow.protocol in (TCP, UDP):
        return f"{side}_port", (("address", address), ("port", port))
    if flow.protocol == ICMP:
        return f"{side}_echo", (("address", address), ("id", flow.source_port))
    return f"{side}_address", (("address", address),)
