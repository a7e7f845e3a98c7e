"""Profiles: how a session that its rule permits is inspected."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fanwall.policy.address_sets import AddressSet

MAX_PROFILES = 63

Address = tuple[int, int]  # an IP version and an address


@dataclass(frozen=True)
class Domains:
    """Each domain stands for its subdomains too."""

    names: frozenset[str] = frozenset()  # in lower-case ASCII, with no final dot
    files: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Exemption:
    """Signatures that only alert."""

    sids: frozenset[int] | None  # None: all
    addresses: AddressSet | None  # of either end of a session; None: any

    def covers(self, sid: int, ends: Sequence[Address]) -> bool:
        if self.sids is not None and sid not in self.sids:
            return False
        return self.addresses is None or any(self.addresses.contains(*end) for end in ends)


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

    @property
    def domain_files(self) -> list[Path]:
        return [path for each in self.domain_lists for path in each.files]

    def drops(self, sid: int, severity: int, ends: Sequence[Address], *, as_written: bool) -> bool:
        """Whether a signature drops, given whether its action does. profiles.c decides the same."""
        is_severe = severity <= (self.drop_severity or 0)
        is_excepted = any(each.covers(sid, ends) for each in self.exemptions)
        return (as_written or is_severe) and not self.alert_only and not is_excepted

    @property
    def refuses(self) -> bool:
        """Whether it refuses anything by application or domain."""
        return self.applications is not None or bool(self.domain_lists)
