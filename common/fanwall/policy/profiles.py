"""Profiles: how a session that its rule permits is inspected."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fanwall.policy.address_sets import AddressSet
from fanwall.text import counted, printable

MAX_PROFILES = 63
_SHOWN_DOMAINS = 5

Address = tuple[int, int]  # an IP version and an address


@dataclass(frozen=True)
class Domains:
    """Each domain stands for its subdomains too."""

    names: frozenset[str] = frozenset()  # in lower-case ASCII, with no final dot
    files: tuple[Path, ...] = ()

    def __str__(self) -> str:
        parts = sorted(self.names)[:_SHOWN_DOMAINS]
        if more := len(self.names) - len(parts):
            parts.append(f"{more:,} more")
        return ", ".join([*parts, *(f"those in {printable(str(path))}" for path in self.files)])


@dataclass(frozen=True)
class Exemption:
    """Signatures that only alert."""

    sids: frozenset[int] | None  # None: all
    addresses: AddressSet | None  # of either end of a session; None: any

    def covers(self, sid: int, ends: Sequence[Address]) -> bool:
        if self.sids is not None and sid not in self.sids:
            return False
        return self.addresses is None or any(self.addresses.holds(*end) for end in ends)


@dataclass(frozen=True)
class Profile:
    name: str
    id: int  # 1..MAX_PROFILES
    applications: frozenset[str] | None = None  # None: any
    block_domains: Domains | None = None
    allow_domains: Domains | None = None
    alert_only: bool = False  # no signature drops
    drop_severity: int | None = None  # signatures this severe, or more, drop; 1 is the most severe
    exemptions: tuple[Exemption, ...] = ()
    line: int = field(default=0, compare=False)

    @property
    def domain_lists(self) -> list[Domains]:
        return [each for each in (self.block_domains, self.allow_domains) if each is not None]

    def drops(self, sid: int, severity: int, ends: Sequence[Address], *, as_written: bool) -> bool:
        """Whether a signature drops, given whether its action does. profiles.c decides the same."""
        is_severe = severity <= (self.drop_severity or 0)
        is_excepted = any(each.covers(sid, ends) for each in self.exemptions)
        return (as_written or is_severe) and not self.alert_only and not is_excepted

    def describe(self) -> Iterator[str]:
        """What it does, a line for each of its keys."""
        if self.applications is not None:
            yield f"permits only {', '.join(sorted(self.applications))}"
        if self.block_domains is not None:
            yield f"refuses the domains {self.block_domains}"
        if self.allow_domains is not None:
            yield f"permits only the domains {self.allow_domains}"
        if self.alert_only:
            yield "lets no signature drop"
        if self.drop_severity:
            yield f"drops for signatures of severity {self.drop_severity} or more severe"
        if self.exemptions:
            yield f"has {counted(len(self.exemptions), 'exception')} to the signatures"

    @property
    def refuses(self) -> bool:
        """Whether it refuses anything by application or domain."""
        return self.applications is not None or bool(self.domain_lists)


def domain_files(profiles: Iterable[Profile]) -> list[Path]:
    lists = (each for profile in profiles for each in profile.domain_lists)
    return list(dict.fromkeys(path for each in lists for path in each.files))
