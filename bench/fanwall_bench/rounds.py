"""Repeats measurements in rounds, so that a busy spell of the machine slows them all alike."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from fanwall_bench.figures import Figure

Progress = Callable[[str], None]  # shows the user what is running now
_Sample = TypeVar("_Sample")


def run_rounds(
    trials: Mapping[str, Callable[[], _Sample]], repeats: int, progress: Progress
) -> dict[str, list[_Sample]]:
    """Each round runs every trial once, in order. Returns each trial's results, by its name."""
    samples: dict[str, list[_Sample]] = {name: [] for name in trials}
    for repeat in range(1, repeats + 1):
        for name, trial in trials.items():
            progress(f"round {repeat} of {repeats}: {name}")
            samples[name].append(trial())
    return samples


def measure_rounds(
    trials: Mapping[str, Callable[[], float]], repeats: int, progress: Progress
) -> dict[str, Figure]:
    """Like run_rounds(), for trials that each return one number."""
    return {name: Figure.of(runs) for name, runs in run_rounds(trials, repeats, progress).items()}
