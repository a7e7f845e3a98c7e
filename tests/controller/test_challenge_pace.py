"""The pace of challenges, against a model of a switch that has time for only so many."""

from math import inf

import pytest

from fanwall_controller.slow_path.challenge_pace import STEP_SECONDS, Pace


def run(pace, sent, capacity, seconds):
    """Returns the share of the steps in which the ports lost frames, and the mean pace."""
    steps, lossy, answered = round(seconds / STEP_SECONDS), 0, 0
    for _ in range(steps):
        is_behind = min(sent, pace.limit) > capacity
        lossy += is_behind
        answered += min(sent, pace.limit, capacity)
        pace.step(*((capacity, sent - capacity) if is_behind else (sent, 0)))
    return lossy / steps, answered / steps


@pytest.mark.parametrize("capacity", [30_000, 150_000, 700_000])
def test_a_switch_that_is_behind_soon_keeps_up_and_still_challenges_most_that_it_can(capacity):
    pace = Pace()
    run(pace, 1_400_000, capacity, 1)
    lossy, answered = run(pace, 1_400_000, capacity, 120)
    assert lossy < 0.04 and answered > 0.75 * capacity


def test_the_limit_goes_when_the_flood_weakens():
    pace = Pace()
    run(pace, 500_000, 100_000, 5)
    assert pace.limit <= 100_000
    assert run(pace, 40_000, 100_000, 1) == (0, 40_000) and pace.limit == inf


def test_lone_stalls_set_no_limit():
    pace = Pace()
    for lost in [40_000, 0] * 10:
        pace.step(50_000, lost)
        assert pace.limit == inf


@pytest.mark.parametrize(("asked", "lost"), [(20_000, 500_000), (200_000, 1000)])
def test_losses_that_the_challenges_do_not_explain_set_no_limit(asked, lost):
    pace = Pace()
    for _ in range(10):
        pace.step(asked, lost)
    assert pace.limit == inf
