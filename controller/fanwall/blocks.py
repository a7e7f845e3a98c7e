"""Keeps the switch's block lists equal to a set of networks."""

import asyncio
from collections.abc import Collection, Iterator

from fanwall.entries import Entry
from fanwall.errors import FanwallError
from fanwall.pipeline import DELETE, INSERT, UpdateType
from fanwall.policy.model import ADDRESS_BITS, AddressSet
from fanwall.policy.ranges import Ranges, merge, prefixes
from fanwall.switch import Switch

Network = tuple[int, int, int]  # IP version, first address, prefix length

_SIDES = {"blocked_sources": "block_source", "blocked_destinations": "block_destination"}


def networks_of(addresses: AddressSet) -> Iterator[Network]:
    for version, bits in ADDRESS_BITS.items():
        for first, last in addresses.of(version):
            for address, length in prefixes(first, last, bits):
                yield version, address, length


def addresses_of(networks: Collection[Network]) -> AddressSet:
    def ranges(version: int) -> Ranges:
        return merge(
            (address, address | (1 << ADDRESS_BITS[version] - length) - 1)
            for each_version, address, length in networks
            if each_version == version
        )

    return AddressSet(ranges(4), ranges(6))


class Blocks:
    """A network is blocked both ways: as a source and as a destination."""

    def __init__(self, switch: Switch) -> None:
        self._switch = switch
        self.networks: set[Network] = set()
        self._lengths: set[tuple[int, int]] = set()
        self._installed: dict[str, set[Network]] | None = None  # None: not known
        self._writing = asyncio.Lock()

    def cover(self, version: int, address: int) -> bool:
        for each_version, length in self._lengths:
            shift = ADDRESS_BITS[each_version] - length
            if (version, address >> shift << shift, length) in self.networks:
                return True
        return False

    def check_room(self, networks: Collection[Network]) -> None:
        for version in ADDRESS_BITS:
            room = self._switch.pipeline.size(f"blocked_sources{version}")
            wanted = sum(network[0] == version for network in networks)
            if wanted > room:
                raise FanwallError(
                    f"that makes {wanted:,} blocked IPv{version} networks,"
                    f" and this switch has room for {room:,}"
                )

    async def become(self, networks: set[Network]) -> None:
        self.check_room(networks)
        async with self._writing:
            self.networks = networks
            self._lengths = {(version, length) for version, _, length in networks}
            installed, self._installed = self._installed or await self._read(), None
            for side, present in installed.items():
                added, removed = networks - present, present - networks
                # Adding first leaves no moment unblocked, but both must fit at once.
                crowded = removed and added and not self._fits(present | added)
                steps = [(INSERT, added), (DELETE, removed)]
                for kind, changed in reversed(steps) if crowded else steps:
                    await self._switch.write(self._updates(kind, side, changed))
            self._installed = dict.fromkeys(_SIDES, networks)

    def _fits(self, networks: Collection[Network]) -> bool:
        try:
            self.check_room(networks)
        except FanwallError:
            return False
        return True

    def _updates(self, kind: UpdateType, side: str, networks: set[Network]) -> Iterator[bytes]:
        update, action = self._switch.pipeline.update, _SIDES[side]
        tables = {version: f"{side}{version}" for version in ADDRESS_BITS}
        for version, address, length in networks:
            yield update(kind, Entry(tables[version], (("address", (address, length)),), action))

    async def _read(self) -> dict[str, set[Network]]:
        found: dict[str, set[Network]] = {side: set() for side in _SIDES}
        for side, networks in found.items():
            for version in ADDRESS_BITS:
                for entry in await self._switch.read_tables([f"{side}{version}"]):
                    prefix = entry.match[0][1] if entry.match else (0, 0)
                    assert not isinstance(prefix, int)
                    networks.add((version, *prefix))
        return found
