"""Compiles profiles to the files that the servers' agents map; see profile_h in messages.p4."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from fanwall.applications import APPLICATIONS
from fanwall.headers import ENUMS, HEADERS
from fanwall.policy.profiles import Exemption, Profile
from fanwall.transfer import Parcel, name_of

_PROFILE, _TERM, _KINDS = HEADERS["profile_h"], HEADERS["term_h"], ENUMS["term_kind_t"]
_EVERY_APPLICATION = 2**64 - 1


@dataclass(frozen=True)
class DomainList:
    lines: bytes = field(repr=False)  # one domain on each, sorted

    @staticmethod
    def of(domains: Iterable[str]) -> "DomainList":
        return DomainList("\n".join([*sorted(domains), ""]).encode())

    @cached_property
    def digest(self) -> str:
        return name_of(self.lines)

    @cached_property
    def size(self) -> int:
        return self.lines.count(b"\n")


def compile_profiles(
    profiles: Iterable[Profile], read: Mapping[Path, DomainList], before: Parcel | None = None
) -> Parcel:
    """`read` has the contents of every file that the profiles name."""
    files, table = {}, b""
    for profile in profiles:
        terms = []
        for kind, domains in _lists(profile, read):
            files[domains.digest] = domains.lines
            terms.append(_term(kind, int(domains.digest, 16)))
        terms += (term for each in profile.exemptions for term in _exception(each))
        permitted = sum(1 << APPLICATIONS[name] for name in profile.applications or ())
        table += _PROFILE.pack(
            applications=_EVERY_APPLICATION if profile.applications is None else permitted,
            terms=len(terms),
            id=profile.id,
            alert_only=profile.alert_only,
            drop_severity=profile.drop_severity or 0,
        ) + b"".join(terms)
    return Parcel.of(table, files.values(), before) if table else Parcel()


def _lists(profile: Profile, read: Mapping[Path, DomainList]) -> Iterator[tuple[str, DomainList]]:
    kinds = {"BLOCK_LIST": profile.block_domains, "ALLOW_LIST": profile.allow_domains}
    for kind, domains in kinds.items():
        if domains is not None:
            yield from ((kind, read[path]) for path in domains.files)
            if domains.names:
                yield kind, DomainList.of(domains.names)


def _exception(exemption: Exemption) -> Iterator[bytes]:
    if (addresses := exemption.addresses) is not None and not (addresses.v4 or addresses.v6):
        return  # with no range, it would hold for every address
    yield _term("EXCEPTION", 0)
    yield from (_term("SID", sid << 224) for sid in sorted(exemption.sids or ()))
    if addresses is not None:
        yield from (_term("RANGE4", first << 224 | last << 96) for first, last in addresses.v4)
        yield from (_term("RANGE6", first << 128 | last) for first, last in addresses.v6)


def _term(kind: str, value: int) -> bytes:
    return _TERM.pack(kind=_KINDS[kind], value=value)
