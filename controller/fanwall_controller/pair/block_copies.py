"""Blocks on the link, and how two members' are merged. Ends go as seconds left: clocks differ."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from fanwall.flows import ADDRESS_BITS
from fanwall.policy.model import AddressSet
from fanwall.policy.networks import Network, addresses_of
from fanwall.policy.ranges import subtract
from fanwall_controller.config.manual_blocks import ManualBlocks, combine
from fanwall_controller.pair.copier import garbled

_HEADER = struct.Struct("!?32sI")
_BLOCK = struct.Struct("!B16sBd")  # IP version, address, prefix length, seconds left
_LONGEST_SECONDS = 10**9
_SAME_END_SECONDS = 1


class BlockCopy(NamedTuple):
    blocks: ManualBlocks
    unshared: set[Network]  # in the standby's news: where it has blocked or unblocked on its own
    is_first: bool = False  # the active has never shared its blocks, so its state may be new
    merged: bytes = bytes(32)  # the digest of the standby's `unshared` that the active has merged

    def pack(self, now: float) -> bytes:
        def rows() -> Iterator[tuple[Network, float]]:
            yield from ((network, inf) for network in self.unshared)
            yield from ((network, inf) for network in self.blocks.permanent)
            yield from ((network, end - now) for network, end in self.blocks.timed.items())

        return _HEADER.pack(self.is_first, self.merged, len(self.unshared)) + b"".join(
            _BLOCK.pack(version, address.to_bytes(16), length, left)
            for (version, address, length), left in rows()
            if left > 0
        )

    @classmethod
    def unpack(cls, packed: bytes, now: float) -> "BlockCopy":
        if len(packed) < _HEADER.size or (len(packed) - _HEADER.size) % _BLOCK.size:
            raise garbled()
        is_first, merged, unshared = _HEADER.unpack_from(packed)
        copy = cls(ManualBlocks(set(), {}), set(), is_first, merged)
        rows = _BLOCK.iter_unpack(packed[_HEADER.size :])
        for index, (version, raw, length, left) in enumerate(rows):
            address, bits = int.from_bytes(raw), ADDRESS_BITS.get(version, -1)
            if length > bits or address >> bits or address & (1 << bits - length) - 1:
                raise garbled()
            if index < unshared:
                copy.unshared.add((version, address, length))
            elif left == inf:
                copy.blocks.permanent.add((version, address, length))
            elif 0 < left <= _LONGEST_SECONDS:
                copy.blocks.timed[version, address, length] = now + left
            else:
                raise garbled()
        return copy


def with_known_ends(copied: ManualBlocks, own: ManualBlocks) -> ManualBlocks:
    """Keeps the ends that differ only by the link's delay, so that none is stored again."""
    timed = {
        network: own.timed[network]
        if abs(own.timed.get(network, inf) - end) < _SAME_END_SECONDS
        else end
        for network, end in copied.timed.items()
    }
    return ManualBlocks(copied.permanent, timed)


def within(blocks: ManualBlocks, addresses: AddressSet) -> ManualBlocks:
    others = combine(addresses_of(blocks.networks), addresses, subtract)
    return blocks.removing(addresses_of(others))


def merged(own: ManualBlocks, own_unshared: AddressSet, news: BlockCopy) -> ManualBlocks:
    """Each address is as the member that changed it has it. If both did, the longer block holds."""
    only_theirs = combine(addresses_of(news.unshared), own_unshared, subtract)
    blocks = own.removing(addresses_of(only_theirs))
    blocks = blocks.adding(addresses_of(news.blocks.permanent), None)
    by_end = defaultdict(list)
    for network, end in news.blocks.timed.items():
        by_end[end].append(network)
    for end, networks in by_end.items():
        blocks = blocks.adding(addresses_of(networks), end)
    return blocks
