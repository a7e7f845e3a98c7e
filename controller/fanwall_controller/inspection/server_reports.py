"""What servers report in their heartbeats: why they dropped packets, and why sessions stay home."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from fanwall.headers import ENUMS, HEADERS
from fanwall_controller.inspection.names import Name, Names
from fanwall_controller.sessions.session import Session

REMEMBERED_SESSIONS = 1 << 16
_MOST_SIGNATURES = 8  # signature ids kept for one session


def _names(enum: str) -> dict[int, str]:
    return {value: name.lower() for name, value in ENUMS[enum].items() if value}


_CAUSES, _STAYS = _names("cause_t"), _names("stay_t")
CAUSES, STAYS = tuple(_CAUSES.values()), tuple(_STAYS.values())

_HEARTBEAT, _COUNT, _REPORTS = (HEADERS[f"{h}_h"] for h in ("heartbeat", "cause_count", "reports"))
_REPORT = HEADERS["report_h"].layout(*(each.name for each in HEADERS["report_h"].fields))
_SESSIONS_TOPIC = bytes([ENUMS["topic_t"]["SESSIONS"]])


def drop_causes(heartbeat: bytes) -> dict[str, int]:
    """The packets of each cause, from a heartbeat's body. They sum to `dropped` plus `shed`."""
    starts = {name: _HEARTBEAT.size + value * _COUNT.size for value, name in _CAUSES.items()}
    return {name: int.from_bytes(heartbeat[at : at + _COUNT.size]) for name, at in starts.items()}


@dataclass(slots=True)
class SessionReport:
    drops: dict[str, int] = field(default_factory=dict)  # packets by cause, the earliest first
    signatures: list[int] = field(default_factory=list)  # ids of the Suricata rules that dropped
    reset: bool = False  # its home has reset both ends
    stay: str = "head"  # why it is not spread to helpers; see stay_t


class SessionReports:
    """Keeps the sessions that were reported on most recently, whether or not they have ended."""

    def __init__(self) -> None:
        self._reports: OrderedDict[tuple[int, int], SessionReport] = OrderedDict()
        self.names = Names()
        # Given a slot, an epoch and why that session stays home.
        self.on_stay: list[Callable[[int, int, str], None]] = []
        self.on_reset: list[Callable[[int, int], None]] = []

    def name_of(self, session: Session) -> Name:
        return self.names.of(session.slot, session.epoch)

    def of(self, slot: int, epoch: int) -> SessionReport:
        return self._reports.get((slot, epoch)) or SessionReport()

    def take(self, body: bytes, server_id: int = 0) -> bool:
        """Takes the body of a HEARTBEAT, and returns whether it held reports on sessions."""
        if not body.startswith(_SESSIONS_TOPIC) or len(body) < _REPORTS.size:
            return self.names.take(body, server_id)
        count = min(_REPORTS.unpack(body)["count"], (len(body) - _REPORTS.size) // _REPORT.size)
        reports = body[_REPORTS.size : _REPORTS.size + count * _REPORT.size]
        for slot, epoch, cause, stay, packets, signature, reset in _REPORT.iter_unpack(reports):
            report = self._reports.pop((slot, epoch), None) or SessionReport()
            self._reports[slot, epoch] = report
            if name := _CAUSES.get(cause):
                report.drops[name] = report.drops.get(name, 0) + packets
            if signature and signature not in report.signatures:
                report.signatures = [*report.signatures, signature][:_MOST_SIGNATURES]
            report.reset |= bool(reset)
            for on_reset in self.on_reset if reset else ():
                on_reset(slot, epoch)
            if stay in _STAYS:
                report.stay = _STAYS[stay]
                for listener in self.on_stay:
                    listener(slot, epoch, report.stay)
        while len(self._reports) > REMEMBERED_SESSIONS:
            self._reports.popitem(last=False)
        return True
