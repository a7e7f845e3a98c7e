"""Deadlines that outlast a restart. Within one boot, setting the clock does not move them."""

import time
from functools import cache
from typing import NamedTuple

from fanwall.clock import STEADY_OFFSET
from fanwall.system import boot_id

_BEGAN = time.monotonic()
_boot = cache(boot_id)


class StoredDeadline(NamedTuple):
    written: float  # Unix time
    due: float  # Unix time
    boot: str | None  # the kernel's boot id, within which `deadline` means something
    deadline: float | None  # `due`, by the monotonic clock

    @classmethod
    def of(cls, deadline: float) -> "StoredDeadline":
        return cls(time.time(), by_wall_clock(deadline), _boot(), deadline)

    def monotonic(self) -> float:
        if self.boot == _boot() and self.deadline is not None:
            return self.deadline
        # After a reboot only the wall clock is left. If it went back, wait no longer than was left.
        return _BEGAN + self.due - max(_BEGAN + STEADY_OFFSET, self.written)


def by_wall_clock(deadline: float) -> float:
    """A monotonic time as Unix time, by the clock as it is now set."""
    return time.time() + deadline - time.monotonic()
