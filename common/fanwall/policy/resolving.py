"""Looks up the host names of address groups."""

import asyncio
from typing import TYPE_CHECKING, NamedTuple

from fanwall.errors import FanwallError
from fanwall.policy import values
from fanwall.policy.address_sets import AddressSet
from fanwall.policy.members import Host, Listed
from fanwall.policy.ranges import merge

if TYPE_CHECKING:  # it is slow to import, and most policies name no host
    import dns.asyncresolver

NO_ANSWER = "the resolver does not answer"

_RECORDS = {4: "A", 6: "AAAA"}
_SECONDS_A_TRY, _SECONDS_IN_ALL = 1, 5


class Answer(NamedTuple):
    addresses: dict[int, list[str]]  # by IP version, for those whose question was answered
    ttl: float | None  # None if there is no address
    failure: str | None  # why a question was not answered

    @property
    def every(self) -> list[str]:
        return [each for some in self.addresses.values() for each in some]


async def look_up(host: Host) -> Answer:
    """That a name does not exist is an answer, with no addresses."""
    import dns.exception
    import dns.resolver

    addresses, ttls, failures = {}, [], []

    async def ask(version: int) -> None:
        try:
            answer = await _resolver(host).resolve(
                f"{host.name}.", _RECORDS[version], raise_on_no_answer=False
            )
            addresses[version] = [record.address for record in answer]
            if answer.rrset:
                ttls.append(answer.chaining_result.minimum_ttl)
        except dns.resolver.NXDOMAIN:
            addresses[version] = []
        except (dns.exception.DNSException, OSError, ValueError) as error:
            failures.append(_cause(error))

    await asyncio.gather(*map(ask, _RECORDS))
    return Answer(addresses, min(ttls, default=None), min(failures, default=None))


def _resolver(host: Host) -> "dns.asyncresolver.Resolver":
    """Made for each question, so that it follows changes to resolv.conf."""
    import dns.asyncresolver
    import dns.nameserver

    resolver = dns.asyncresolver.Resolver(configure=not host.resolvers)
    if host.resolvers:
        resolver.nameservers = [dns.nameserver.Do53Nameserver(*each) for each in host.resolvers]
    resolver.timeout, resolver.lifetime = _SECONDS_A_TRY, _SECONDS_IN_ALL
    return resolver


def _cause(error: Exception) -> str:
    import dns.exception
    import dns.resolver

    if isinstance(error, dns.exception.Timeout):
        return NO_ANSWER
    if isinstance(error, dns.resolver.NoResolverConfiguration):
        return "/etc/resolv.conf names no resolver"
    if isinstance(error, dns.resolver.NoNameservers) and error.kwargs["errors"]:
        error = error.kwargs["errors"][-1][3]
    return f"the resolver failed ({error})"


def as_listed(addresses: list[str]) -> Listed:
    parsed = [values.address(each) for each in addresses]
    return Listed(AddressSet(*(merge((a, a) for v, a in parsed if v == each) for each in _RECORDS)))


def look_up_now(host: Host) -> Listed:
    answer = asyncio.run(look_up(host))
    if answer.failure and not answer.every:
        raise FanwallError(f"cannot look up {host}: {answer.failure}")
    return as_listed(answer.every)
