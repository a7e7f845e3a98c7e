"""Operations on sessions. Each works in turns, so that new sessions need not wait for it."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from heapq import nlargest
from typing import Annotated, Any, TypeVar

from pydantic import Field
from pydantic_core import to_json

from fanwall.controller import Controller
from fanwall.daemon import Daemon
from fanwall.errors import FanwallError
from fanwall.observing.eve import Ending
from fanwall.observing.journal import Journal
from fanwall.sessions.counters import read_all_traffic
from fanwall.sessions.describing import describe, describe_at
from fanwall.sessions.selecting import Filter, Test
from fanwall.sessions.session import Session, State
from fanwall.sessions.table import in_turns
from fanwall.turns import give_way

_T = TypeVar("_T")

_PAGE = 250
_KEYED_SHARE = 2  # a keyed read costs about this many times what the whole table's does per entry
_KEYED_BATCH = 256  # new sessions wait for each
_MOST_ASKED = 1024
_ANSWER_SECONDS = 10


def _pages(items: Sequence[_T]) -> Iterator[Sequence[_T]]:
    return (items[start : start + _PAGE] for start in range(0, len(items), _PAGE))


def _octets(session: Session) -> int:
    traffic = session.traffic
    return traffic.bytes + traffic.reply_bytes


def describe_ending(ending: Ending) -> dict[str, Any]:
    described = describe_at(ending.session, ending.home, ending.time)
    return described | {"spread": False, "ended": ending.cause, "ended_at": ending.time}


async def select(controller: Controller, tests: Sequence[Test]) -> list[Session]:
    if not tests:
        return list(controller.table)
    home_of = controller.servers.home_of
    return [
        session
        async for session in in_turns(controller.table)
        if all(test(session, home_of(session)) for test in tests)
    ]


async def refresh(controller: Controller, sessions: Sequence[Session]) -> None:
    """Reads their counters, and asks the switch what only it knows."""
    await _read_counters(controller, sessions)
    # A question is a packet each way. The rest keep the answer that expiry last got.
    largest: list[Session] = []
    for start in range(0, len(sessions), 4 * _MOST_ASKED):
        some = sessions[start : start + 4 * _MOST_ASKED]
        unsure = [s for s in some if s.lane is not None or s.state is State.OPENING]
        largest = sorted(largest + unsure, key=_octets)[-_MOST_ASKED:]
        await give_way()
    await _ask_switch(controller, largest)


async def _read_counters(controller: Controller, sessions: Sequence[Session]) -> None:
    if len(sessions) * _KEYED_SHARE > len(controller.table):
        await read_all_traffic(controller.context.switch, controller.table)
        return
    for start in range(0, len(sessions), _KEYED_BATCH):
        await controller.expiry.read_traffic(sessions[start : start + _KEYED_BATCH])


async def _ask_switch(controller: Controller, sessions: Sequence[Session]) -> None:
    try:
        await asyncio.wait_for(controller.expiry.ask_states(sessions), _ANSWER_SECONDS)
    except TimeoutError:
        raise FanwallError("the switch does not answer; see `fanwall status`") from None


class Listing:
    def __init__(self, daemon: Daemon, journal: Journal) -> None:
        self._daemon = daemon
        self._journal = journal

    async def sessions(
        self,
        where: Filter | None = None,
        ended: bool = False,
        kill: bool = False,
        community_ids: bool = True,
    ) -> AsyncIterator[bytes]:
        """With `ended`, also those that ended lately. Without `community_ids`, it is faster."""
        controller, where = self._daemon.controller, where or Filter()
        tests = list(where.tests(self._daemon.policy))
        sessions = await select(controller, tests)
        await refresh(controller, sessions)
        if where.path == "spread":
            sessions = [session for session in sessions if session.spread]
        elif ended:
            for endings in _pages(list(self._journal.endings)):
                found = [e for e in endings if all(test(e.session, e.home) for test in tests)]
                yield to_json(list(map(describe_ending, found)))
        if kill:
            # All of them first, so that a reader who leaves early cannot spare the rest.
            sessions = [session for session in sessions if not session.ended]
            for page in _pages(sessions):
                for session in page:
                    controller.table.end(session, "killed")
                await controller.table.flush()
        home_of, now = controller.servers.home_of, time.time()
        for page in _pages(sessions):
            yield to_json(
                [
                    describe_at(s, home_of(s), now, community_ids)
                    for s in page
                    if kill or not s.ended
                ]
            )

    async def busiest(
        self, count: Annotated[int, Field(ge=1, le=1000)] = 20, interval: float = 1
    ) -> AsyncIterator[bytes]:
        """Without end: the fastest sessions of each interval, which a large table lengthens."""
        before: dict[Session, int] = {}
        then = 0.0
        while True:
            controller, began = self._daemon.controller, time.monotonic()
            sessions = list(controller.table)
            await read_all_traffic(controller.context.switch, controller.table)
            totals = {session: _octets(session) async for session in in_turns(sessions)}
            gained = {
                session: octets
                async for session in in_turns(totals if then else ())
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
