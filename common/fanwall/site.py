"""What the controller tells its servers about the site, and what each reports in return."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from ipaddress import ip_network
from typing import Literal, Self

from fanwall.transfer import file_name

MAX_SITE_BYTES = 64 << 20  # uncompressed. Compressed, a batch holds at most 32 MiB
REPORT_SECONDS = 1  # between the reports of a server on which the site is not in force
REPORT_EVENT = "fanwall_report"  # the EVE event_type of a report, which is sent among alerts


@dataclass(frozen=True)
class Site:
    """The settings that a server takes from the controller. Empty fields change nothing."""

    home_networks: tuple[str, ...] = ()
    # The longest that a session can stay idle, in seconds, keyed by the policy's timeout names.
    timeouts: Mapping[str, int] = field(default_factory=dict)
    capacity: int = 0  # how many sessions the firewall can hold
    # Large files go by their hashes, and a server fetches those that it lacks; see transfer.py.
    signatures: str = ""  # the index of the policy's signatures
    # The rest is not compared, since none of it changes what Suricata loads.
    has_turn: bool = field(default=False, compare=False)  # the server may change its signatures
    trial: str = field(default="", compare=False)  # signatures to test, and not to put in force
    profiles: str = field(default="", compare=False)  # the profiles' table
    profile_files: tuple[str, ...] = field(default=(), compare=False)  # that, and all it names

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises ValueError for bad data. Ignores unknown keys, for newer controllers."""
        try:
            known = json.loads(data)

            def file(key: str) -> str:
                return file_name(known[key]) if known.get(key) else ""

            return cls(
                tuple(str(ip_network(text)) for text in known.get("home_networks", ())),
                {name: int(seconds) for name, seconds in known.get("timeouts", {}).items()},
                int(known.get("capacity", 0)),
                signatures=file("signatures"),
                has_turn=bool(known.get("has_turn")),
                trial=file("trial"),
                profiles=file("profiles"),
                profile_files=tuple(map(file_name, known.get("profile_files", ()))),
            )
        except (AttributeError, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(str(error)) from None


@dataclass(frozen=True)
class HomeNet:
    value: str
    source: Literal["policy", "user", "stock"]


# How far a server has come with the site's signatures, in order.
Progress = Literal["fetching", "checking", "waiting", "loading", "in_force", "failed"]


@dataclass(frozen=True)
class Verdict:
    """What a server's Suricata makes of some signatures."""

    signatures: str
    error: str | None = None  # why they cannot run at all
    rules: int = 0  # how many would run
    broken: int = 0  # rejected rules that should stop a commit
    broken_rules: tuple[str, ...] = ()  # the first few, each with its cause
    skipped: int = 0  # the other rejected rules
    skipped_rules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    """A server's state. What describes its rules is unset until it has loaded some."""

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
    signatures: str = ""  # the policy's signatures that it runs; empty for its own
    progress: Progress | None = None  # None until it has a site
    signatures_error: str | None = None  # why it has failed
    verdict: Verdict | None = None  # on the site's `trial`
    profiles: str = ""  # the profiles that its agents enforce
    profiles_error: str | None = None
    files_error: str | None = None  # why it cannot store a file that it is fetching

    def encode(self) -> bytes:
        return json.dumps({"event_type": REPORT_EVENT, **asdict(self)}).encode() + b"\n"
