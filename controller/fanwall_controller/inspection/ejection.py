"""Outlier ejection: gives no packets to a helper that is far slower than the rest.

Packets leave in order, so every pause of such a helper holds up a whole stream, which costs more
than its share could add. Capacity is measured only under load, so an ejection ends in a trial.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_high

LEAST_OF_MEDIAN = 0.2
TRIAL_SECONDS = 1.5
FIRST_EJECTION_SECONDS = 5.0
LONGEST_EJECTION_SECONDS = 60.0


@dataclass(frozen=True)
class _Ejection:
    seconds: float
    until: float


class OutlierEjection:
    def __init__(self) -> None:
        self._ejected: dict[int, _Ejection] = {}

    def weights(
        self, capacities: Mapping[int, float], now: float, *, spreading: bool = True
    ) -> dict[int, float]:
        """The weights of the helpers not now ejected. A trial's clock runs only if `spreading`."""
        if not spreading:
            self._ejected = {
                server: _Ejection(last.seconds, max(last.until, now))
                for server, last in self._ejected.items()
            }
        least = LEAST_OF_MEDIAN * median_high(capacities.values() or [0])
        self._ejected = {
            server: _next_ejection(self._ejected.get(server), now)
            for server, capacity in capacities.items()
            if capacity < least
        }
        return {
            server: max(capacity, least)
            for server, capacity in capacities.items()
            if server not in self._ejected or now >= self._ejected[server].until
        }


def _next_ejection(last: _Ejection | None, now: float) -> _Ejection:
    if last and now < last.until + TRIAL_SECONDS:
        return last
    seconds = min(2 * last.seconds, LONGEST_EJECTION_SECONDS) if last else FIRST_EJECTION_SECONDS
    return _Ejection(seconds, now + seconds)
