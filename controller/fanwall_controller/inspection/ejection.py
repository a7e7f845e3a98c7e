"""Leaves out the helpers that are far slower than the rest.

Packets leave in order, so every pause of such a helper holds up a whole stream, which costs more
than its share could add. Capacity is measured only under load, so now and then it gets a trial.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_high

LEAST_OF_MEDIAN = 0.2
TRIAL_SECONDS = 1.5
FIRST_REST_SECONDS = 5.0
LONGEST_REST_SECONDS = 60.0


@dataclass(frozen=True)
class _Rest:
    seconds: float
    until: float


class OutlierEjection:
    def __init__(self) -> None:
        self._rests: dict[int, _Rest] = {}

    def weights(
        self, capacities: Mapping[int, float], now: float, *, spreading: bool = True
    ) -> dict[int, float]:
        """By server, for those that get a share now. A trial lasts only while `spreading`."""
        if not spreading:
            self._rests = {
                server: _Rest(rest.seconds, max(rest.until, now))
                for server, rest in self._rests.items()
            }
        least = LEAST_OF_MEDIAN * median_high(capacities.values() or [0])
        self._rests = {
            server: _next_rest(self._rests.get(server), now)
            for server, capacity in capacities.items()
            if capacity < least
        }
        return {
            server: max(capacity, least)
            for server, capacity in capacities.items()
            if server not in self._rests or now >= self._rests[server].until
        }


def _next_rest(rest: _Rest | None, now: float) -> _Rest:
    if rest and now < rest.until + TRIAL_SECONDS:
        return rest
    seconds = min(2 * rest.seconds, LONGEST_REST_SECONDS) if rest else FIRST_REST_SECONDS
    return _Rest(seconds, now + seconds)
