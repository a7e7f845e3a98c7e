"""What the controller tells its servers about the site, and what each reports in return."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from ipaddress import ip_network
from typing import Literal, Self

MAX_SITE_BYTES = 64 << 20  # uncompressed. Compressed, a batch holds at most 32 MiB
REPORT_EVENT = "fanwall_report"  # the EVE event_type of a report, which is sent among alerts


@dataclass(frozen=True)
class Site:
    """The settings that a server takes from the controller. Empty fields change nothing."""

    home_networks: tuple[str, ...] = ()
    # The longest that a session can stay idle, in seconds, keyed by the policy's timeout names.
    timeouts: Mapping[str, int] = field(default_factory=dict)
    capacity: int = 0  # how many sessions the firewall can hold

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises ValueError for bad data. Ignores unknown keys, for newer controllers."""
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
    """A server's state. Only the first three fields are set until it has loaded its rules."""

    suricata: str  # Suricata's version
    site: int | None = None  # the batch number of the last Site that the server received
    site_in_force: bool = False
    home_net: HomeNet | None = None
    rules: int = 0
    skipped: int = 0
    skipped_rules: tuple[str, ...] = ()  # the first few skipped rules, each with its cause
    no_spreading: tuple[str, ...] = ()
    reload_error: str | None = None
    log_error: str | None = None
    alerts_lost: int = 0
    memcaps: Mapping[str, int] = field(default_factory=dict)  # in bytes, by Suricata's setting
    sessions: int = 0  # how many sessions fit in the memcaps
    capacity: int = 0  # how many sessions the firewall can hold
    flow_timeouts: Mapping[str, int] = field(default_factory=dict)  # seconds, by protocol
    outdated_timeouts: bool = False  # a commit has raised the timeouts since Suricata started

    def encode(self) -> bytes:
        return json.dumps({"event_type": REPORT_EVENT, **asdict(self)}).encode() + b"\n"
