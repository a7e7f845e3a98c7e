"""`fanwall capture`: has the switch copy some packets, and streams the copies."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from math import inf
from typing import Annotated

from pydantic import Field
from pydantic_core import to_json

from fanwall.errors import FanwallError
from fanwall.program.entries import Entry
from fanwall.program.pipeline import DELETE, INSERT
from fanwall_controller.api.listing import select
from fanwall_controller.api.server import Operations
from fanwall_controller.api.withdrawal import is_withdrawn
from fanwall_controller.controller import Controller
from fanwall_controller.p4runtime.meters import read_counter, set_meter
from fanwall_controller.p4runtime.switch import Switch, SwitchLost
from fanwall_controller.sessions.selecting import Filter, read_protocols
from fanwall_controller.sessions.session import Session
from fanwall_controller.telemetry.capture import Capture, Limits
from fanwall_controller.telemetry.capture_entries import TABLE, host_entries, session_entries

# Packets a second, and in a burst. Copies share the controller's stream with first packets and
# heartbeats, so there must never be many. BMv2 is slow, and each copy costs it a packet's time.
_EMBEDDED_RATE, _OTHER_RATE = (2000, 500), (200, 100)
_COPIED, _MISSED = 0, 1  # the cells of the counter `captured`
_PAGE_SECONDS, _LOOK_SECONDS, _TURN_SECONDS, _LAST_COPIES_SECONDS = 0.05, 0.25, 1, 2


async def _clear(switch: Switch) -> None:
    found = await switch.read_tables([TABLE])
    await switch.write([switch.pipeline.update(DELETE, each) for each in found])


async def _count(switch: Switch) -> Counter[int]:
    return Counter(await read_counter(switch, "captured", [_COPIED, _MISSED]))


class Capturing(Operations):
    # The switch has one meter for copies, and they bear no capture's name: so, one at a time.
    _running: tuple[Capture, asyncio.Task[dict[str, int]]] | None = None
    _cleared: Switch | None = None  # the connection on which the table was last emptied
    _writing: asyncio.Lock

    async def keep_clearing(self) -> None:
        """Removes the entries that an earlier controller or connection has left."""
        self._writing = asyncio.Lock()
        while TABLE in self._daemon.pipeline.tables:
            if self._daemon.ready:
                with suppress(FanwallError):
                    await self._clear_once(self._daemon.controller.context.switch)
            await asyncio.sleep(_LOOK_SECONDS)

    async def _clear_once(self, switch: Switch) -> None:
        async with self._writing:
            if switch is not self._cleared:
                await _clear(switch)
                self._cleared = switch

    async def capture(
        self,
        host: str | None = None,
        protocol: str | None = None,
        port: Annotated[int, Field(ge=0, le=65535)] | None = None,
        session: Filter | None = None,
        limits: Limits | None = None,
    ) -> AsyncIterator[bytes]:
        """The first page says that the capture has begun, and the last one how it ended."""
        pipeline = self._daemon.pipeline
        if TABLE not in pipeline.tables:
            raise FanwallError(
                "a Tofino cannot capture: its program has no room for the copies;"
                " mirror the port on a neighbouring switch instead"
            )
        controller, followed = self._daemon.controller, None
        if session:
            followed = await self._find(controller, session)
            entries = session_entries(pipeline, followed)
        else:
            entries = host_entries(host or "", read_protocols(protocol) if protocol else (), port)
        await self._wait_for_turn()
        rate = _EMBEDDED_RATE if self._daemon.options.embedded else _OTHER_RATE
        capture, begun = Capture(controller.context, limits or Limits()), asyncio.Event()
        # A task of its own keeps to the limits and clears up, even if the reader stalls or dies.
        task = asyncio.create_task(self._run(controller, capture, entries, rate, followed, begun))
        task.add_done_callback(lambda _: begun.set())
        self._running = capture, task
        try:
            await begun.wait()
            if task.done():
                task.result()  # raises, if the switch refused
            yield to_json([{"rate": rate[0]}])
            while not task.done() or capture.has_waiting:
                await asyncio.wait([task], timeout=_PAGE_SECONDS)
                yield capture.take_page()  # even an empty one shows whether the reader is there
                while capture.has_waiting:
                    yield capture.take_page()
            ending = {"ended": capture.why_ended, "missed": task.result()}
            yield to_json([ending])
        finally:
            capture.end("left")

    async def _find(self, controller: Controller, where: Filter) -> Session:
        found = await select(controller, list(where.tests(self._daemon.policy)))
        if not found:
            raise FanwallError(
                "no such session is open; see `fanwall sessions`, or capture its host"
            )
        return found[-1]

    async def _wait_for_turn(self) -> None:
        if not self._running:
            return
        capture, task = self._running
        with suppress(TimeoutError):  # its command may have been killed a moment ago
            await asyncio.wait_for(capture.has_ended.wait(), _TURN_SECONDS)
        if capture.why_ended:
            await asyncio.wait([task])
        if not self._running[1].done():
            raise FanwallError("another `fanwall capture` is running; the switch serves only one")

    async def _run(
        self,
        controller: Controller,
        capture: Capture,
        entries: list[Entry],
        rate: tuple[int, int],
        followed: Session | None,
        begun: asyncio.Event,
    ) -> dict[str, int]:
        """Returns how many packets were missed, by cause."""
        switch = controller.context.switch
        await self._clear_once(switch)
        await switch.write([set_meter(switch.pipeline, "capture_limit", 0, *rate)])
        before = await _count(switch)
        controller.punts.on_captured = capture.on_copy
        try:
            try:
                await switch.write([switch.pipeline.update(INSERT, each) for each in entries])
                begun.set()
                await self._watch(controller, capture, followed)
            finally:
                self._cleared = None
                await self._clear_once(switch)
            with suppress(TimeoutError):
                await asyncio.wait_for(controller.barrier.cross(), _LAST_COPIES_SECONDS)
        finally:
            controller.punts.on_captured = None
        counts = await _count(switch) - before
        # The meter misses nothing during its first burst, so any miss came after the file's end.
        if capture.why_ended in ("count", "size") and capture.kept <= rate[1]:
            counts[_MISSED] = 0
        lost = max(counts[_COPIED] - capture.tokens, 0)
        return {"rate": counts[_MISSED], "controller": lost, "reader": capture.unread}

    async def _watch(
        self, controller: Controller, capture: Capture, followed: Session | None
    ) -> None:
        deadline = time.monotonic() + (capture.limits.seconds or inf)
        while not capture.why_ended:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(_LOOK_SECONDS, deadline - time.monotonic())):
                    await capture.has_ended.wait()
            if not self._daemon.ready or self._daemon.controller is not controller:
                raise SwitchLost("the controller has lost the switch; see `fanwall status`")
            if is_withdrawn():
                capture.end("interrupted")
            elif time.monotonic() >= deadline:
                capture.end("duration")
            elif followed and followed.ended:
                capture.end("session")
