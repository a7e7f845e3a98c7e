"""Small tools for keeping count."""

from collections import Counter
from dataclasses import dataclass
from typing import TypeVar

_K = TypeVar("_K")


def count_down(counter: Counter[_K], key: _K) -> int:
    """Returns what is left, and forgets a key that reaches zero."""
    left = counter[key] - 1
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
        self.used = max(self.used - (now - self.filled_at) * self.rate, 0)
        self.filled_at = now
        if self.used + 1 > self.burst:
            return False
        self.used += 1
        return True
