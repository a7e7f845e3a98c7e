"""The configuration as it crosses the link, and the merging of two members' blocks."""

import json
import zlib
from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Interface
from math import inf
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanwall.errors import FanwallError
from fanwall.policy.members import Host
from fanwall.policy.model import AddressSet
from fanwall.policy.networks import addresses_of, networks_of
from fanwall.policy.ranges import merge
from fanwall.signatures.index import read_parcel
from fanwall_controller.config.manual_blocks import ManualBlocks
from fanwall_controller.config.store import Revision
from fanwall_controller.dhcp.lease_file import shifted
from fanwall_controller.pair import policy_copies as copies
from fanwall_controller.pair.block_copies import BlockCopy, merged, within

DIGEST = "ab" * 32
OFFER = copies.Offer(
    now=1e9,
    history=[(2, DIGEST), (1, DIGEST)],
    confirm_in=-1.5,
    parcels=[DIGEST],
    feeds={"/etc/caf\udce9.txt": (DIGEST, 3)},
    hosts=[(Host("a.test", (("::1", 53),), 60), {"192.0.2.1": None, "2001:db8::1": 5.0})],
    leases={"wan": copies.UplinkLease(IPv4Interface("192.0.2.9/24"), None, (IPv4Address(1),), inf)},
)
REVISION = Revision(
    *(7, 1e9 + 0.1, "commit", Path("/caf\udce9.yaml"), "# é\0\n", {"zones": {"a": 1}}),
    user="ada",
    parcels={"signatures": DIGEST},
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda each: st.lists(each, max_size=3) | st.dictionaries(st.text(), each, max_size=3),
    max_leaves=5,
)
# A range of sixteen addresses, and the block's end: inf for none, or 0 for an unblock.
CHANGES = st.lists(
    st.tuples(st.integers(0, 15), st.integers(0, 15), st.sampled_from([0, 10, 20, inf])), max_size=4
)


def test_an_offer_and_a_revision_arrive_as_they_were_sent():
    assert copies.Offer.unpack(OFFER.pack()) == OFFER
    own = replace(REVISION, confirm_by=1.0, boot="x", deadline=2.0, file_stamp=3)
    assert copies.unpack_revision(copies.pack_revision(own), 7, copies.digest_of(own)) == REVISION


@given(st.sampled_from(sorted(vars(OFFER))), JSON)
def test_a_spoilt_offer_is_refused_or_can_be_used(field, value):
    packed = json.dumps(json.loads(OFFER.pack()) | {field: value}).encode()
    with suppress(FanwallError):
        offer = copies.Offer.unpack(packed)
        assert copies.Offer.unpack(offer.pack()) == offer


@pytest.mark.parametrize(
    "change",
    [{"text": "other"}, {"number": 8}, {"cause": "x"}, {"path": "a\0"}, {"user": "\udce9"}],
)
def test_a_revision_that_is_not_the_offered_one_is_refused(change):
    packed = json.dumps(json.loads(copies.pack_revision(REVISION)) | change).encode()
    with pytest.raises(FanwallError, match="garbled"):
        copies.unpack_revision(packed, 7, copies.digest_of(REVISION))


def test_a_parcel_is_taken_only_if_it_is_whole(tmp_path):
    (tmp_path / "a.rules").write_text('alert ip any any -> any any (msg:"a"; sid:1;)\n')
    parcel = read_parcel([tmp_path / "a.rules"])
    root, files = parcel.root, dict(parcel.files)
    [other] = files.keys() - {root}
    only_root = copies.pack_files({root: files[root]})
    assert copies.unpack_parcel(root, only_root, {other: files[other]}) == parcel
    forged = copies.pack_files(files | {other: zlib.compress(b"other")})
    for packed in (only_root, forged, copies.pack_files(files)[:-1], b"x"):
        with pytest.raises(FanwallError, match="garbled"):
            copies.unpack_parcel(root, packed, {})


def changed(blocks, changes):
    """The blocks afterwards, and the addresses that were named."""
    ranges = [tuple(sorted(ends)) for *ends, _ in changes]
    for named, (*_, end) in zip(ranges, changes, strict=True):
        named = AddressSet((named,), ())
        blocks = (
            blocks.adding(named, None if end == inf else end) if end else blocks.removing(named)
        )
    return blocks, AddressSet(merge(ranges), ())


def holds(addresses, address):
    return any(first <= address <= last for first, last in addresses.v4)


def end_of(blocks, address):
    ends = dict.fromkeys(blocks.permanent, inf) | blocks.timed
    found = [end for network, end in ends.items() if holds(addresses_of([network]), address)]
    assert len(found) <= 1
    return max(found, default=0)


@given(CHANGES, CHANGES, CHANGES)
def test_each_address_is_as_the_member_that_changed_it_has_it(common, ours, theirs):
    shared, _ = changed(ManualBlocks(set(), {}), common)
    (own, own_named), (peer, peer_named) = changed(shared, ours), changed(shared, theirs)
    news = BlockCopy(within(peer, peer_named), set(networks_of(peer_named)))
    result = merged(own, own_named, BlockCopy.unpack(news.pack(0), 0))
    for address in range(16):
        ends = [end_of(peer, address)] if holds(peer_named, address) else []
        if holds(own_named, address) or not ends:
            ends.append(end_of(own, address))
        assert end_of(result, address) == max(ends)


@given(st.integers(0, 88), st.binary(max_size=3))
def test_spoilt_blocks_are_refused_or_are_networks(at, junk):
    packed = BlockCopy(ManualBlocks({(4, 256, 24)}, {(6, 1 << 64, 64): 9.0}), set()).pack(0)
    with suppress(FanwallError):
        blocks = BlockCopy.unpack(packed[:at] + junk + packed[at + len(junk) :], 0).blocks
        for network in blocks.networks:
            assert list(networks_of(addresses_of([network]))) == [network]
        assert all(0 < end < inf for end in blocks.timed.values())


def test_leases_move_with_the_clock_and_other_lines_are_left_out():
    rest = " 02:00:00:00:00:01 10.0.0.100 laptop *\n"
    assert (
        shifted(f"1000{rest}0{rest}5{rest}junk\n1000{rest[:-5]}", -10) == f"990{rest}0{rest}1{rest}"
    )
