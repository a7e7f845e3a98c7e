"""The forwarding benchmarks run, and their packets arrive. No speed is asserted."""

import pytest

from fanwall.errors import FanwallError
from fanwall_bench.forwarding import express, from_memory
from fanwall_bench.forwarding.tester import Trial, throughput


@pytest.mark.parametrize("guess", [0, 3_000, 99_000, 5_000_000])
@pytest.mark.parametrize("queues_the_excess", [False, True])
def test_search_finds_what_a_device_can_take(guess, queues_the_excess):
    def trial(rate):
        return Trial(rate, min(rate, 100_000), queues_the_excess or rate <= 100_000)

    assert 97_000 <= throughput(trial, guess, 9e6).handled <= 100_000


def test_search_ends_at_what_the_sender_can_offer():
    def trial(rate):
        return Trial(min(rate, 70_000), min(rate, 70_000), True)

    assert throughput(trial, 3_000, 69_000).handled == 70_000


def test_a_device_that_always_loses_has_no_throughput():
    with pytest.raises(FanwallError, match="lost even at"):
        throughput(lambda rate: Trial(rate, 0.99 * rate, False), 50_000, 9e6)


@pytest.mark.long
def test_pipeline_reports_each_workload():
    report = from_memory.measure(3000, 1, print)
    assert [row.sessions for row in report.rows] == [1] * 3 + [3000] * 3
    assert len(report.table()) == 6 and len(report.targets()) == 2


@pytest.mark.long
def test_every_device_forwards():
    report = express.measure(
        print, seconds=0.1, repeats=1, every_size=False, denied=True, many_sessions=300
    )
    devices = express.NFTABLES, express.EMBEDDED, express.EMBEDDED_APART
    assert [(row.traffic, row.device) for row in report.rows if row.kpps.median > 0] == [
        (traffic, device)
        for traffic in (express.PLAIN, express.DENIED, express.LARGE)
        for device in devices
    ]
    assert len(report.table()) == 9 and len(report.targets()) == 4
