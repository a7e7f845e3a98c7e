"""For long work on the controller's loop."""

import asyncio

_ROUNDS = 8


async def give_way() -> None:
    """Lets a chain of tasks that wake each other run, yet costs no time when there is none."""
    for _ in range(_ROUNDS):
        await asyncio.sleep(0)
