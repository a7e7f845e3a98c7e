"""Finds how many challenges a switch in software has time for.

Answering a SYN costs it many times more than dropping one. If it tries to answer too many, its
ports overflow, and open sessions lose their packets too.
"""

from math import inf

STEP_SECONDS = 0.2

_LEAST = 25_000  # challenges a second; fewer are not why a switch is behind
_CUT = 0.7
_GROWTH = 1.007  # slow, since each try at too high a pace loses packets for a step
_HARMLESS = 0.05  # lost frames for each challenge


class Pace:
    def __init__(self) -> None:
        self.limit = inf  # challenges a second, for all servers together
        self._was_behind = False

    def step(self, asked: float, lost: float) -> None:
        """Takes the SYNs to challenge, and the frames that the switch's ports lost, a second."""
        passed = min(asked, self.limit)
        is_behind = asked > _LEAST and lost > _HARMLESS * passed
        # One step's losses alone may be a stall, or a download's burst.
        if is_behind and (self._was_behind or self.limit < inf):
            self.limit = max(_CUT * passed, _LEAST)
        elif not is_behind:
            self.limit = inf if _CUT * self.limit > asked else _GROWTH * self.limit
        self._was_behind = is_behind
