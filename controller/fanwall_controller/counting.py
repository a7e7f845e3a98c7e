"""Counters by key, and a token bucket."""

from dataclasses import dataclass
from typing import TypeVar

_K = TypeVar("_K")


def count_down(counter: dict[_K, int], key: _K) -> int:
    """Returns the key's new count, and deletes the key when that reaches zero."""
    left = counter.get(key, 0) - 1
    if left > 0:
        counter[key] = left
    else:
        counter.pop(key, None)
    return left


@dataclass(slots=True)
class TokenBucket:
    rate: float
    burst: float
    filled_at: float
    used: float = 0

    def take(self, now: float) -> bool:
        used = self.used - (now - self.filled_at) * self.rate
        self.used, self.filled_at = used if used > 0 else 0, now
        if self.used + 1 > self.burst:
            return False
        self.used += 1
        return True
