"""Lets a long job share the event loop, by working for a short quantum at a time."""

import asyncio
import time

_ROUNDS = 8
_SHORTEST, _LONGEST = 0.001, 0.05  # seconds of work between two yields


async def yield_to_loop() -> None:
    """Yields several times, so that a chain of tasks that wake each other can run to its end."""
    for _ in range(_ROUNDS):
        await asyncio.sleep(0)


class EqualShare:
    """Lets a job work for as long as the other tasks last did, so that it keeps up under load."""

    def __init__(self) -> None:
        self._until = time.monotonic() + _SHORTEST

    async def yield_if_due(self) -> None:
        if (began := time.monotonic()) >= self._until:
            await yield_to_loop()
            now = time.monotonic()
            self._until = now + min(max(now - began, _SHORTEST), _LONGEST)
