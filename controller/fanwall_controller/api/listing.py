"""Operations that list and end sessions. They work a page at a time, to delay no new session."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from heapq import nlargest
from typing import Annotated, Any, TypeVar

from pydantic import Field
from pydantic_core import to_json

from fanwall.clock import unix_time
from fanwall.errors import FanwallError
from fanwall_controller.api.server import Operations
from fanwall_controller.api.withdrawal import stop_if_withdrawn
from fanwall_controller.controller import Controller
from fanwall_controller.quantum import yield_to_loop
from fanwall_controller.sessions.selecting import Filter, NameTest, Test
from fanwall_controller.sessions.session import OPENING, Session
from fanwall_controller.sessions.table import in_quanta
from fanwall_controller.telemetry.describing import describe, describe_at, describe_names
from fanwall_controller.telemetry.eve import Ending

_T = TypeVar("_T")

_PAGE = 250
_MOST_ASKED = 1024
_ANSWER_SECONDS = 10


def _pages(items: Sequence[_T]) -> Iterator[Sequence[_T]]:
    return (items[start : start + _PAGE] for start in range(0, len(items), _PAGE))


def _octets(session: Session) -> int:
    traffic = session.traffic
    return traffic.bytes + traffic.reply_bytes


def describe_ending(ending: Ending) -> dict[str, Any]:
    described = describe_at(ending.session, ending.home, ending.time)
    described |= describe_names(ending.session, ending.name)
    return described | {"spread": False, "ended": ending.cause, "ended_at": unix_time(ending.time)}


def _is_named(controller: Controller, test: NameTest, session: Session, _home: str | None) -> bool:
    return test(*controller.servers.reports.name_of(session))


async def select(controller: Controller, tests: Sequence[Test]) -> list[Session]:
    await controller.adoption.wait()
    if not tests:
        return list(controller.table)
    home_of = controller.servers.home_of
    return [
        session
        async for session in in_quanta(controller.table)
        if all(test(session, home_of(session)) for test in tests)
    ]


async def refresh(controller: Controller, sessions: Sequence[Session]) -> None:
    """Reads the sessions' counters, and queries their TCP state and whether they are spread."""
    await controller.table.counters.read(sessions)
    # A query costs a packet each way, so skip small inspected sessions, which seldom spread.
    changing: list[Session] = []
    largest: list[Session] = []
    for start in range(0, len(sessions), 4 * _MOST_ASKED):
        inspected = []
        for session in sessions[start : start + 4 * _MOST_ASKED]:
            if session.spread or (session.state is OPENING and session.is_answered):
                changing.append(session)
            elif session.home_bucket is not None:
                inspected.append(session)
        largest = sorted(largest + inspected, key=_octets)[-_MOST_ASKED:]
        await yield_to_loop()
    for page in _pages(changing + largest):
        await _ask_switch(controller, page)


async def _ask_switch(controller: Controller, sessions: Sequence[Session]) -> None:
    """Queries the sessions' states, and repeats until each has been answered."""
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            while sessions:
                sessions = await controller.expiry.ask_states(sessions)
    except TimeoutError:
        raise FanwallError("the switch does not answer; see `fanwall status`") from None


async def _settle(
    controller: Controller,
    candidates: Sequence[Session],
    where: Filter,
    tests: Sequence[Test],
    kill: bool,
) -> list[Session]:
    """The sessions that match. Each page is filtered, and killed, while its states are fresh."""
    home_of, matching = controller.servers.home_of, []
    for page in _pages(candidates):
        await _ask_switch(controller, list(filter(where.is_unsure_of, page)))
        found = [s for s in page if not s.ended and all(test(s, home_of(s)) for test in tests)]
        matching += found
        if kill:
            for session in found:
                controller.table.end(session, "killed")
            await controller.table.flush()
        await yield_to_loop()
    return matching


class Listing(Operations):
    async def sessions(
        self,
        where: Filter | None = None,
        ended: bool = False,
        kill: bool = False,
        community_ids: bool = True,
    ) -> AsyncIterator[bytes]:
        """`ended` adds recently ended sessions. Leaving out `community_ids` is faster."""
        controller, where = self._daemon.controller, where or Filter()
        if kill:
            self._daemon.refuse_on_standby()
        policy = self._daemon.policy
        tests, of_names = list(where.tests(policy)), list(where.name_tests())
        named = [partial(_is_named, controller, test) for test in of_names]
        sessions = await select(controller, [*where.tests(policy, tentative=True), *named])
        await refresh(controller, sessions)
        if kill:
            stop_if_withdrawn("No session was ended.")
        # All are ended before any is listed, so that a reader who leaves early cannot spare some.
        if tests or kill:
            sessions = await _settle(controller, sessions, where, tests, kill)
        if ended and where.path != "spread":
            for endings in _pages(list(self._journal.endings)):
                over = [e for e in endings if all(test(e.session, e.home) for test in tests)]
                over = [e for e in over if all(test(*e.name) for test in of_names)]
                yield to_json(list(map(describe_ending, over)))
        for page in _pages(sessions):
            yield to_json(
                [describe(s, controller, community_ids) for s in page if kill or not s.ended]
            )

    async def busiest(
        self, count: Annotated[int, Field(ge=1, le=1000)] = 20, interval: float = 1
    ) -> AsyncIterator[bytes]:
        """Streams the fastest sessions of each interval. A large table lengthens the interval."""
        before: dict[Session, int] = {}
        then = 0.0
        while True:
            controller, began = self._daemon.controller, time.monotonic()
            sessions = await select(controller, ())
            await controller.table.counters.read(sessions)
            totals = {session: _octets(session) async for session in in_quanta(sessions)}
            gained = {
                session: octets
                async for session in in_quanta(totals if then else ())
                if (octets := totals[session] - before.get(session, 0))
            }
            fastest = nlargest(count, gained, key=gained.__getitem__)
            await _ask_switch(controller, fastest)
            rows = [
                describe(session, controller)
                | {"bits_per_second": round(8 * gained[session] / (began - then))}
                for session in fastest
            ]
            yield to_json(rows)
            before, then = totals, began
            spent = time.monotonic() - began
            await asyncio.sleep(max(interval - spent, 4 * spent, 0.1))
