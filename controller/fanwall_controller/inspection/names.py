"""Each inspected session's application and domain, and what profiles refuse, as homes report."""

from collections.abc import Callable
from typing import NamedTuple

from fanwall.applications import APPLICATIONS
from fanwall.headers import ENUMS, HEADERS

_REPORTS = HEADERS["reports_h"]
_NAME = HEADERS["name_h"].layout(*(each.name for each in HEADERS["name_h"].fields))
_TOPIC = bytes([ENUMS["topic_t"]["NAMES"]])
_APPLICATIONS = {number: name for name, number in APPLICATIONS.items()}
_CAUSES = {number: name.lower() for name, number in ENUMS["cause_t"].items()}


class Name(NamedTuple):
    application: str | None = None
    domain: str | None = None  # the first that the client named. It is the client's own text


class Refusal(NamedTuple):
    slot: int
    epoch: int
    profile: int  # its id
    cause: str  # application, domain, no_name or no_profile
    name: Name

    def __str__(self) -> str:
        """What the profile refused."""
        match self.cause:
            case "application":
                return f"the application {self.name.application}"
            case "domain":
                return f"the domain {self.name.domain or '.'}"
            case "no_name":
                return f"{self.name.application or 'traffic'} that showed no name"
        return "traffic at a server that lacks the profile"


class Names:
    """Keeps the latest session of each slot, whether or not it has ended."""

    def __init__(self) -> None:
        self.on_refusal: Callable[[int, Refusal], None] = lambda server_id, refusal: None
        self.on_name: list[Callable[[int, int], None]] = []  # given a slot and an epoch
        # Undecoded, since most are never asked for.
        self._names: dict[int, tuple[int, int, bytes]] = {}
        self._refusals: dict[int, Refusal] = {}

    def of(self, slot: int, epoch: int) -> Name:
        known = self._names.get(slot)
        return _decoded(*known[1:]) if known and known[0] == epoch else Name()

    def undecoded(self, slot: int, epoch: int) -> tuple[int, bytes] | None:
        """The application's number and the domain, if any report has come."""
        known = self._names.get(slot)
        return known[1:] if known and known[0] == epoch else None

    def put(self, slot: int, epoch: int, application: int, domain: bytes) -> None:
        self._names[slot] = epoch, application, domain

    def refusal(self, slot: int, epoch: int) -> Refusal | None:
        """The latest, since a session of DNS can have many."""
        refusal = self._refusals.get(slot)
        return refusal if refusal and refusal.epoch == epoch else None

    def take(self, body: bytes, server_id: int) -> bool:
        """Takes the body of a HEARTBEAT, and returns whether it held names."""
        if not body.startswith(_TOPIC) or len(body) < _REPORTS.size:
            return False
        end = _REPORTS.size
        for _ in range(_REPORTS.unpack(body)["count"]):
            if (start := end + _NAME.size) > len(body):
                break
            slot, epoch, application, cause, profile, length = _NAME.unpack_from(body, end)
            domain = body[start : (end := start + length)]
            if cause:
                name = _decoded(application, domain)
                refusal = Refusal(slot, epoch, profile, _CAUSES.get(cause, ""), name)
                self._refusals[slot] = refusal
                self.on_refusal(server_id, refusal)
            else:
                self._names[slot] = epoch, application, domain
                for listener in self.on_name:
                    listener(slot, epoch)
        return True


def _decoded(application: int, domain: bytes) -> Name:
    return Name(_APPLICATIONS.get(application), domain.decode("ascii", "replace") or None)
