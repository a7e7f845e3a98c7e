"""Keeps the switch's block lists equal to a set of networks."""

import asyncio
from collections.abc import Collection

from fanwall.errors import FanwallError
from fanwall.flows import ADDRESS_BITS, Flow
from fanwall.policy.bogons import blocked_address
from fanwall.policy.networks import (
    LINK_SCOPES,
    SIDES,
    LinkActions,
    Network,
    link_actions,
    link_entries,
)
from fanwall.policy.ranges import Prefix, Range
from fanwall.program.pipeline import DELETE, INSERT, MODIFY, UpdateType
from fanwall_controller.p4runtime.switch import Switch


def _count(networks: Collection[Network], version: int) -> int:
    return sum(network[0] == version for network in networks)


def _is_over(networks: Collection[Network], version: int, room: int) -> bool:
    return len(networks) > room and _count(networks, version) > room


# The next two loop in Python, because one set operation on a large set would hold the GIL too long.
def _lengths_in(networks: set[Network]) -> dict[int, list[int]]:
    found = sorted({(version, length) for version, _, length in networks}, reverse=True)
    return {version: [n for each, n in found if each == version] for version in ADDRESS_BITS}


def _lacking(networks: set[Network], others: set[Network]) -> dict[int, list[Prefix]]:
    """The prefixes in `networks` and not in `others`, by IP version."""
    found: dict[int, list[Prefix]] = {4: [], 6: []}
    for network in networks:
        if network not in others and network not in LINK_SCOPES:
            found[network[0]].append(network[1:])
    return found


class Blocks:
    """A network is blocked both ways: as a source and as a destination."""

    def __init__(self, switch: Switch) -> None:
        self._switch = switch
        self.networks: set[Network] = set()
        self._lengths: dict[int, list[int]] = {4: [], 6: []}
        self._installed: dict[str, set[Network]] | None = None  # None: read it from the switch
        self._link_installed: LinkActions = {}
        self._writing = asyncio.Lock()

    def blocked_range(self, version: int, address: int) -> Range | None:
        """The narrowest blocked network that holds the address."""
        for length in self._lengths[version]:
            shift = ADDRESS_BITS[version] - length
            if (version, first := address >> shift << shift, length) in self.networks:
                return first, first | (1 << shift) - 1
        return None

    def stops(self, flow: Flow) -> int | None:
        """The blocked address for which the switch drops the flow, or None. 0 is an address."""
        return blocked_address(flow, self.blocked_range)

    def check_room(self, networks: Collection[Network]) -> None:
        for version in ADDRESS_BITS:
            room = self._switch.pipeline.size(f"blocked_sources{version}")
            room -= link_entries(networks, version)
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
            before, link = self._link_installed, link_actions(networks)
            await self._write_link(DELETE, {k: v for k, v in before.items() if k not in link})
            compared = None
            for side, present in installed.items():
                if present is not compared:  # sources and destinations usually share one set
                    added = await asyncio.to_thread(_lacking, networks, present)
                    removed = await asyncio.to_thread(_lacking, present, networks)
                    compared = present
                for version in ADDRESS_BITS:
                    await self._change(side, version, present, added[version], removed[version])
            await self._write_link(INSERT, {k: v for k, v in link.items() if k not in before})
            await self._write_link(MODIFY, {k: v for k, v in link.items() if before.get(k, v) != v})
            self._installed, self._link_installed = dict.fromkeys(SIDES, networks), link

    async def _write_link(self, kind: UpdateType, actions: LinkActions) -> None:
        await self._switch.write(
            update
            for (side, (version, first, length)), action in actions.items()
            for update in self._switch.pipeline.prefix_updates(
                kind, f"{side}{version}", action, [(first, length)]
            )
        )

    async def _change(
        self, side: str, version: int, present: set[Network], new: list[Prefix], old: list[Prefix]
    ) -> None:
        pipeline, table = self._switch.pipeline, f"{side}{version}"
        # Insert before deleting, so nothing is briefly unblocked, unless both sets cannot fit.
        crowded = old and new and _is_over(present, version, pipeline.size(table) - len(new))
        steps = [(INSERT, new), (DELETE, old)]
        for kind, changed in reversed(steps) if crowded else steps:
            await self._switch.write(pipeline.prefix_updates(kind, table, SIDES[side], changed))

    async def in_switch(self) -> set[Network]:
        async with self._writing:
            return (await self._read())["blocked_sources"]

    async def _read(self) -> dict[str, set[Network]]:
        found: dict[str, set[Network]] = {side: set() for side in SIDES}
        link: LinkActions = {}
        for side, networks in found.items():
            for version in ADDRESS_BITS:
                for entry in await self._switch.read_tables([f"{side}{version}"]):
                    prefix = entry.match[0][1] if entry.match else (0, 0)
                    assert not isinstance(prefix, int)
                    networks.add(network := (version, *prefix))
                    if network in LINK_SCOPES:
                        link[side, network] = entry.action
        self._link_installed = link
        return found
