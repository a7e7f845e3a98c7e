"""The order in which helpers take a session's stripes."""

import random
from collections import Counter
from itertools import accumulate

import pytest

from fanwall_controller.inspection.homes_and_helpers import (
    BUCKETS,
    Dispatch,
    interleave,
    shares,
    stripes_a_turn,
)
from tests.support.seeds import SEED


def random_weights(chance):
    heaviest = chance.choice([2, 5, 1000])
    servers = chance.sample(range(1, 33), chance.choice([1, 2, 3, 4, 5, 8, 16, 32]))
    return {server: chance.uniform(1, heaviest) for server in servers}


def test_each_helper_has_its_share_of_the_buckets_and_of_every_window():
    chance = random.Random(SEED)
    for _ in range(300):
        counts = shares(BUCKETS, random_weights(chance))
        turns = interleave(counts)
        assert Counter(turns) == counts
        for server, count in counts.items():
            share = count / BUCKETS
            # How far the server is ahead of its share. A window's error is the difference between
            # two of these, also if it wraps round to the first bucket.
            ahead = list(accumulate((turn == server) - share for turn in turns))
            # In any stretch each server is within one turn of its count, the others included.
            bound = (1 - share) + share * (len(counts) - 1)
            assert max(ahead) - min(ahead) <= bound + 1e-9, (counts, server)


@pytest.mark.parametrize("servers", range(2, 33))
def test_equal_helpers_never_get_two_stripes_in_a_row(servers):
    turns = interleave(shares(BUCKETS, dict.fromkeys(range(1, servers + 1), 1)))
    assert all(turns[at - 1] != turns[at] for at in range(BUCKETS))


def test_equal_counts_give_a_plain_rotation():
    assert interleave({7: 64, 2: 64, 30: 64, 9: 64}) == [2, 7, 9, 30] * 64


def test_noise_in_the_capacities_moves_no_bucket_and_a_real_change_does():
    dispatch = Dispatch()
    dispatch.place_helpers({1: 1000, 2: 1000})
    dispatch.place_helpers({1: 1010, 2: 990})
    assert dispatch.helpers == [1, 2] * 128
    dispatch.place_helpers({1: 3000, 2: 1000})
    assert Counter(dispatch.helpers) == {1: 192, 2: 64}
    dispatch.place_helpers({})
    assert dispatch.bucket_entries() == []


def test_a_turn_is_two_stripes_unless_the_frames_are_jumbo():
    dispatch = Dispatch()
    dispatch.place_helpers({1: 1000, 2: 1000}, stripes_a_turn(1500))
    assert dispatch.helpers == [1, 1, 2, 2] * 64
    dispatch.place_helpers({1: 1000, 2: 1000}, stripes_a_turn(9000))
    assert dispatch.helpers == [1, 2] * 128
