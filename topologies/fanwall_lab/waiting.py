"""Waiting for a condition, with a deadline."""

import time
from collections.abc import Callable
from typing import TypeVar

from fanwall.errors import FanwallError

T = TypeVar("T")

_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.1


def wait_until(condition: Callable[[], T | None], timeout: float = 30, what: str = "") -> T:
    """The first true value that `condition` returns. `what` completes "waiting for ..."."""
    deadline = time.monotonic() + timeout
    pause = _FIRST_PAUSE
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise FanwallError(f"gave up after {timeout:g} s waiting for {what or 'a condition'}")
        time.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_PAUSE)
    return value
