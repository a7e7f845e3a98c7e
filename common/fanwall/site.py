"""What the controller tells its servers about the site, and what each reports in return."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from ipaddress import ip_network
from typing import Literal, Self

MAX_SITE_BYTES = 64 << 20  # before compression. A batch's 65,535 parts hold 32 MiB after it
REPORT_EVENT = "fanwall_report"  # a report's event_type, since it travels among the alerts


@dataclass(frozen=True)
class Site:
    """An empty one leaves Suricata's settings as they are."""

    home_networks: tuple[str, ...] = ()
    # The most seconds that a session can stay idle, by the names of the policy's timeouts.
    timeouts: Mapping[str, int] = field(default_factory=dict)
    capacity: int = 0  # sessions

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises ValueError. It ignores keys that a later controller may add."""
        try:
            known = json.loads(data)
            return cls(
                tuple(str(ip_network(text)) for text in known.get("home_networks", ())),
                {name: int(seconds) for name, seconds in known.get("timeouts", {}).items()},
                int(known.get("capacity", 0)),
            )
        except (AttributeError, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(str(error)) from None


@dataclass(frozen=True)
class HomeNet:
    value: str
    source: Literal["policy", "user", "stock"]


@dataclass(frozen=True)
class Report:
    """Until a server has loaded its rules, it knows only the first three."""

    suricata: str  # its version
    site: int | None = None  # the number of the last batch that told it of the site
    site_in_force: bool = False
    home_net: HomeNet | None = None
    rules: int = 0
    skipped: int = 0
    skipped_rules: tuple[str, ...] = ()  # the first few, with their causes
    no_spreading: tuple[str, ...] = ()
    reload_error: str | None = None
    log_error: str | None = None
    alerts_lost: int = 0
    memcaps: Mapping[str, int] = field(default_factory=dict)  # bytes, by setting
    sessions: int = 0  # how many those hold
    capacity: int = 0  # how many the firewall does
    flow_timeouts: Mapping[str, int] = field(default_factory=dict)  # seconds, by protocol
    outdated_timeouts: bool = False  # a commit has lengthened them since Suricata started

    def encode(self) -> bytes:
        return json.dumps({"event_type": REPORT_EVENT, **asdict(self)}).encode() + b"\n"
