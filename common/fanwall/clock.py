"""Times for measuring and ordering, which NTP or an operator cannot move.

Only schedules and the timestamps that people read follow the wall clock.
"""

import time

STEADY_OFFSET = time.time() - time.monotonic()


def steady() -> float:
    """Unix time as it would be if nobody had set the clock since this process began."""
    return time.monotonic() + STEADY_OFFSET


def unix_time(moment: float) -> float:
    """Converts a value of steady() to the wall clock as that is now set."""
    return moment + time.time() - steady()
