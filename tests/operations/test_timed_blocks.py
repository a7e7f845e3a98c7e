"""Blocks that expire: how they combine, and what a reboot does to them."""

import math
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanwall.policy.model import AddressSet
from fanwall.policy.networks import addresses_of
from fanwall_controller.config.deadlines import _BEGAN
from fanwall_controller.config.manual_blocks import ManualBlocks
from fanwall_controller.config.store import Store

HOUR, NOTHING, HOST = 3600, ManualBlocks(set(), {}), (4, 0xC0000207, 32)
RUNS = st.lists(st.integers(0, 31), min_size=2, max_size=2).map(sorted)


@given(st.lists(st.tuples(RUNS, st.sampled_from([1, 2, 3, math.inf, "remove"])), max_size=12))
def test_each_address_is_blocked_until_the_latest_end_given_for_it(commands):
    blocks, ends = NOTHING, dict.fromkeys(range(32), 0)
    for (first, last), end in commands:
        addresses = AddressSet(((first, last),))
        if end == "remove":
            blocks = blocks.removing(addresses)
        else:
            blocks = blocks.adding(addresses, None if end == math.inf else end)
        ends |= {n: 0 if end == "remove" else max(ends[n], end) for n in range(first, last + 1)}
    for now in range(4):
        blocked = addresses_of(blocks.at(now).networks)
        assert {n for n in ends if blocked.holds(4, n)} == {n for n in ends if ends[n] > now}
    sizes = [1 << 32 - length for *_, length in (*blocks.permanent, *blocks.timed)]
    assert sum(sizes) == sum(map(bool, ends.values()))  # none overlap


@pytest.mark.parametrize(
    ("clock_moved", "left"), [(600, HOUR - 600), (2 * HOUR, -HOUR), (-1000 * HOUR, HOUR)]
)
def test_after_a_reboot_the_wall_clock_decides_but_lengthens_no_block(tmp_path, clock_moved, left):
    store = Store(tmp_path)
    store.change_blocks(NOTHING, ManualBlocks(set(), {HOST: time.monotonic() + HOUR}))
    with store.file.writing() as database:
        database.execute(
            "UPDATE timed_blocks SET boot = 'earlier', deadline = 1, checksum = NULL,"
            " written = written - :moved, due = due - :moved",
            {"moved": clock_moved + time.monotonic() - _BEGAN},
        )
    store = Store(tmp_path)
    assert store.manual_blocks().timed[HOST] - _BEGAN == pytest.approx(left, abs=60)
    assert (HOST in store.blocks()) == (_BEGAN + left > time.monotonic())
