"""Profiles: how a session that its rule permits is inspected."""

from dataclasses import dataclass, field
from pathlib import Path

from fanwall.policy.address_sets import AddressSet

MAX_PROFILES = 63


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
    def refuses(self) -> bool:
        """Whether it refuses anything by application or domain."""
        return self.applications is not None or bool(self.domain_lists)
