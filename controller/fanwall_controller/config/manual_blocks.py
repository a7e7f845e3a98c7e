"""What `fanwall block add` has blocked, for good or for a time, and how commands change that."""

from collections.abc import Callable
from dataclasses import dataclass

from fanwall.flows import ADDRESS_BITS
from fanwall.policy.model import AddressSet
from fanwall.policy.networks import Network, addresses_of, networks_of
from fanwall.policy.ranges import Ranges, intersect, merge, reaching, subtract


def combine(
    one: AddressSet, other: AddressSet, how: Callable[[Ranges, Ranges], Ranges]
) -> set[Network]:
    return set(networks_of(AddressSet(how(one.v4, other.v4), how(one.v6, other.v6))))


def _overlaps(network: Network, addresses: AddressSet) -> bool:
    version, first, length = network
    last = first | (1 << ADDRESS_BITS[version] - length) - 1
    return bool(reaching(addresses.of(version), first, last))


@dataclass(frozen=True)
class ManualBlocks:
    """No two networks overlap. An address that is blocked twice keeps the later end."""

    permanent: set[Network]
    timed: dict[Network, float]  # each with its end, by the monotonic clock

    @property
    def networks(self) -> set[Network]:
        return self.permanent | self.timed.keys()

    def at(self, now: float) -> "ManualBlocks":
        return ManualBlocks(self.permanent, {n: end for n, end in self.timed.items() if end > now})

    def adding(self, given: AddressSet, end: float | None) -> "ManualBlocks":
        if end is None:
            permanent = combine(addresses_of(self.permanent), given, lambda a, b: merge(a + b))
            return ManualBlocks(permanent, self._timed_without(given))
        new = combine(given, self._outlasting(end), subtract)
        timed = self._timed_without(addresses_of(new)) | dict.fromkeys(new, end)
        return ManualBlocks(self.permanent, timed)

    def removing(self, given: AddressSet) -> "ManualBlocks":
        permanent = combine(addresses_of(self.permanent), given, subtract)
        return ManualBlocks(permanent, self._timed_without(given))

    def blocked_beyond(self, given: AddressSet, end: float) -> set[Network]:
        """The part of `given` that is still blocked at that time."""
        return combine(given, self._outlasting(end), intersect)

    def _outlasting(self, moment: float) -> AddressSet:
        return addresses_of(self.at(moment).networks)

    def _timed_without(self, given: AddressSet) -> dict[Network, float]:
        left = {}
        for network, end in self.timed.items():
            if _overlaps(network, given):
                left.update(dict.fromkeys(combine(addresses_of([network]), given, subtract), end))
            else:
                left[network] = end
        return left
