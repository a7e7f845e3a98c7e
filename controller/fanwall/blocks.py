"""Keeps the switch's block lists equal to a set of networks."""

import asyncio
from collections.abc import Collection, Iterator

from fanwall.errors import FanwallError
from fanwall.pipeline import DELETE, INSERT
from fanwall.policy.model import ADDRESS_BITS, AddressSet
from fanwall.policy.ranges import Prefix, Ranges, merge, prefixes
from fanwall.switch import Switch

Network = tuple[int, int, int]  # IP version, first address, prefix length

_SIDES = {"blocked_sources": "block_source", "blocked_destinations": "block_destination"}


def networks_of(addresses: AddressSet) -> Iterator[Network]:
    for version, bits in ADDRESS_BITS.items():
        for first, last in addresses.of(version):
            if first == last:
                yield version, first, bits
                continue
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


def _count(networks: Collection[Network], version: int) -> int:
    return sum(network[0] == version for network in networks)


def _is_over(networks: Collection[Network], version: int, room: int) -> bool:
    return len(networks) > room and _count(networks, version) > room


# These two loop in Python, since one call on a whole set would keep the other threads waiting.
def _lengths_in(networks: set[Network]) -> dict[int, list[int]]:
    found = {(version, length) for version, _, length in networks}
    return {version: [n for each, n in found if each == version] for version in ADDRESS_BITS}


def _lacking(networks: set[Network], others: set[Network]) -> dict[int, list[Prefix]]:
    """Those that are not among the others, by IP version."""
    found: dict[int, list[Prefix]] = {4: [], 6: []}
    for network in networks:
        if network not in others:
            found[network[0]].append(network[1:])
    return found


class Blocks:
    """A network is blocked both ways: as a source and as a destination."""

    def __init__(self, switch: Switch) -> None:
        self._switch = switch
        self.networks: set[Network] = set()
        self._lengths: dict[int, list[int]] = {4: [], 6: []}
        self._installed: dict[str, set[Network]] | None = None  # None: not known
        self._writing = asyncio.Lock()

    def cover(self, version: int, address: int) -> bool:
        for length in self._lengths[version]:
            shift = ADDRESS_BITS[version] - length
            if (version, address >> shift << shift, length) in self.networks:
                return True
        return False

    def check_room(self, networks: Collection[Network]) -> None:
        for version in ADDRESS_BITS:
            room = self._switch.pipeline.size(f"blocked_sources{version}")
            if _is_over(networks, version, room):
                raise FanwallError(
                    f"that makes {_count(networks, version):,} blocked IPv{version} networks,"
                    f" and this switch has room for {room:,}"
                )

    async def become(self, networks: set[Network]) -> None:
        self.check_room(networks)
        async with self._writing:
            if networks == self.networks and self._installed:
                return
            lengths = await asyncio.to_thread(_lengths_in, networks)
            self.networks, self._lengths = networks, lengths
            installed, self._installed = self._installed or await self._read(), None
            compared = None
            for side, present in installed.items():
                if present is not compared:  # both sides are one set, unless they were just read
                    added = await asyncio.to_thread(_lacking, networks, present)
                    removed = await asyncio.to_thread(_lacking, present, networks)
                    compared = present
                for version in ADDRESS_BITS:
                    await self._change(side, version, present, added[version], removed[version])
            self._installed = dict.fromkeys(_SIDES, networks)

    async def _change(
        self, side: str, version: int, present: set[Network], new: list[Prefix], old: list[Prefix]
    ) -> None:
        pipeline, table = self._switch.pipeline, f"{side}{version}"
        # Adding first leaves no moment unblocked, but both must fit at once.
        crowded = old and new and _is_over(present, version, pipeline.size(table) - len(new))
        steps = [(INSERT, new), (DELETE, old)]
        for kind, changed in reversed(steps) if crowded else steps:
            await self._switch.write(pipeline.prefix_updates(kind, table, _SIDES[side], changed))

    async def in_switch(self) -> set[Network]:
        return (await self._read())["blocked_sources"]

    async def _read(self) -> dict[str, set[Network]]:
        found: dict[str, set[Network]] = {side: set() for side in _SIDES}
        for side, networks in found.items():
            for version in ADDRESS_BITS:
                for entry in await self._switch.read_tables([f"{side}{version}"]):
                    prefix = entry.match[0][1] if entry.match else (0, 0)
                    assert not isinstance(prefix, int)
                    networks.add((version, *prefix))
        return found
