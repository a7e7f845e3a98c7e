"""Estimates how many sessions a second this machine can take on, from what they cost it."""

from dataclasses import dataclass

_FEWEST_SESSIONS = 200  # in a period that says anything about their cost
_LEAST_CHANGE = 0.1  # each change rewrites the meters


@dataclass
class SessionRate:
    least: int
    rate: int

    def observe(self, opened: int, cpu_seconds: float, seconds: float, *, overloaded: bool) -> bool:
        """Takes one period's figures, and returns whether the rate has changed.

        The CPU time includes ending and logging sessions. An overloaded controller has shown its
        limit, whatever held it back.
        """
        if opened < _FEWEST_SESSIONS and not overloaded:
            return False
        possible = opened / (seconds if overloaded else cpu_seconds)
        wanted = max(int(min(max(possible, self.rate / 2), 2 * self.rate)), self.least)
        if abs(wanted - self.rate) <= _LEAST_CHANGE * self.rate:
            return False
        self.rate = wanted
        return True
