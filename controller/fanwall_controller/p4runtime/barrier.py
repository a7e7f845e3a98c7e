"""A round trip through the switch's pipeline."""

import asyncio
from contextlib import suppress
from itertools import count

from fanwall.headers import Kind
from fanwall_controller.p4runtime.context import Context

_RETRY_SECONDS = 0.25


class Barrier:
    """When cross() returns, the switch has all our earlier packets, and we its earlier punts."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._numbers = count()
        self._waiting: dict[int, asyncio.Event] = {}

    async def cross(self) -> None:
        number = next(self._numbers) & 0xFFFF
        back = self._waiting[number] = asyncio.Event()
        try:
            while not back.is_set():
                self._context.signal(Kind.HEARTBEAT, epoch=number)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_RETRY_SECONDS):
                        await back.wait()
        finally:
            del self._waiting[number]

    def on_return(self, number: int) -> None:
        if back := self._waiting.get(number):
            back.set()
