"""The forwarding benchmarks run, and their packets arrive. No speed is asserted."""

import pytest

from fanwall_bench.forwarding import express, from_memory

pytestmark = pytest.mark.long


def test_pipeline_reports_each_workload():
    assert [each.sessions for each in from_memory.measure(3000, 1, print)] == [1] * 3 + [3000] * 3


def test_every_device_forwards():
    results = express.measure(300, 0.1, 1, print)
    assert {"nftables", "embedded"} <= {each.device for each in results}
    assert all(each.flooded_kpps.median > 0 for each in results)
