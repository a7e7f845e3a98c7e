"""Lets a long job share the event loop, by working for a short quantum at a time."""

import asyncio

_ROUNDS = 8


async def yield_to_loop() -> None:
    """Yields several times, so that a chain of tasks that wake each other can run to its end."""
    for _ in range(_ROUNDS):
        await asyncio.sleep(0)
