"""Keeps a part of the standby's configuration equal to the active's, such as its blocks.

The active offers the whole part whenever that changes, so a lost offer needs no repair. A standby
that has changes which the active lacks answers with them, and the active merges those first.
"""

import asyncio
import json
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol, TypeVar

from pydantic import TypeAdapter

from fanwall.errors import FanwallError
from fanwall.text import printable
from fanwall_controller.config.revisions import in_short
from fanwall_controller.pair.connection import LinkDown
from fanwall_controller.pair.link import Link
from fanwall_controller.pair.role import Role, Roles

log = logging.getLogger(__name__)

T = TypeVar("T")

_TICK_SECONDS = 0.1
_SLOW_SECONDS = 1  # a copy that takes longer counts as being behind
_RETRY_SECONDS = 1
_PATIENCE_SECONDS = 5  # of a command that waits for the standby
_LONGEST_PROBLEM = 2000
_PROBLEMS = "config.problems"
_TEXTS = TypeAdapter(list[str])


class Overtaken(FanwallError):
    """The offer is out of date, and another follows."""


def decode(shape: TypeAdapter[T], packed: bytes) -> T:
    try:
        return shape.validate_python(json.loads(packed))
    except (ValueError, RecursionError):
        raise garbled() from None


def garbled() -> FanwallError:
    return FanwallError("the peer's copy is garbled; run the same release of fanwall on both")


class Part(Protocol):
    name: str  # its word in Roles.behind

    def version(self) -> object:
        """Differs after each change. It is compared ten times a second."""

    async def offer(self) -> bytes: ...

    async def take(self, offer: bytes) -> bytes:
        """On the standby. Returns nothing once it has the offer in force, or else its own news."""

    async def merge(self, news: bytes) -> None:
        """On the active, with what `take` returned, even if that is nothing."""


class Copier:
    def __init__(self, part: Part, link: Link, roles: Roles) -> None:
        self._part, self._link, self._roles = part, link, roles
        self.problem = ""  # why this member could not do its share
        self._refusal = ""  # why the last offer failed, on either member
        self._channel = f"config.{part.name}"
        self._round = 0  # counts the times that the standby may have missed something
        self._taken: object = None  # the round and the version that the standby has
        self._failed: object = None
        self._retry_at = 0.0
        self._offers = self._last_taken = 0  # serial numbers
        self._wake, self._tried = asyncio.Event(), asyncio.Event()
        self._taking = asyncio.Lock()
        link.answer(self._channel, self._on_offer)
        link.listen(self._channel, lambda _: self._start_again())
        roles.on_change.append(self._start_again)
        self._start_again()

    def _start_again(self) -> None:
        self._round += 1
        self._note_behind(self._roles.stands_by)
        self._wake.set()

    def _note_behind(self, is_behind: bool) -> None:
        if is_behind and self._roles.stands_by:
            self._roles.behind.add(self._part.name)
        else:
            self._roles.behind.discard(self._part.name)

    def _wanted(self) -> object:
        return self._round, self._part.version()

    async def keep_offering(self) -> None:
        while True:
            self._wake.clear()
            wanted = self._wanted() if self._roles.sends else self._taken
            is_due = wanted != self._failed or self._retry_at <= time.monotonic()
            if wanted == self._taken:
                self._taken = wanted  # the same objects compare at once, and equal lists do not
            elif is_due:
                await self._offer(wanted)
            self._tried.set()
            self._tried = asyncio.Event()
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS if self._roles.sends else None):
                    await self._wake.wait()

    async def _offer(self, wanted: object) -> None:
        began, is_ours = time.monotonic(), True
        self._offers += 1
        self._taken = None  # if this fails, even a return to that version must be offered
        try:
            offer, is_ours = await self._part.offer(), False
            news, is_ours = await self._link.call(self._channel, offer), True
            await self._part.merge(news)
        except FanwallError as error:
            self._failed, self._refusal = wanted, in_short(error)
            self._retry_at = time.monotonic() + _RETRY_SECONDS + 10 * (time.monotonic() - began)
            if is_ours:
                self._report(error)
            return
        self._failed, self.problem = None, ""
        if news:
            self._wake.set()
        else:
            self._taken, self._last_taken = wanted, self._offers

    async def _on_offer(self, offer: bytes) -> bytes:
        async with self._taking:
            if self._roles.own is not Role.STANDBY:
                raise Overtaken("it is not standing by")
            began, loop, is_whole = self._round, asyncio.get_running_loop(), False
            slow = loop.call_later(_SLOW_SECONDS, self._note_behind, True)
            try:
                news = await self._part.take(offer)
                self.problem, is_whole = "", not news and began == self._round
            except FanwallError as error:
                self._report(error)
                raise
            finally:
                slow.cancel()
                self._note_behind(not is_whole)
            return news

    def _report(self, error: FanwallError) -> None:
        if isinstance(error, Overtaken | LinkDown) or not (pair := self._link.pair):
            return
        problem = (
            f"{pair.own.name} cannot put {pair.peer.name}'s {self._part.name} in force:"
            f" {in_short(error)}"
        )
        if problem != self.problem:
            log.error("%s", printable(problem))
        self.problem = problem

    async def flush(self) -> None:
        """Returns once the standby has what this member has now. Raises if it refuses."""
        if self._roles.own is Role.STANDBY:  # a failover overtook the change
            self._link.send(self._channel, b"")
            return
        earlier = self._offers  # one that is under way may be older than the change
        while self._roles.sends and self._wanted() != self._taken:
            if self._failed == self._wanted():
                raise FanwallError(self._refusal)
            if self._last_taken > earlier:
                return
            self._wake.set()
            await self._tried.wait()


class Copiers:
    def __init__(self, link: Link, roles: Roles) -> None:
        self._link, self._roles = link, roles
        self._each: dict[str, Copier] = {}
        self.own_problems: list[str] = []  # beside those of the copiers
        self._peer_problems: list[str] = []
        self._told: list[str] = []
        link.listen(_PROBLEMS, self._on_problems)
        link.on_disconnect.append(self._forget_problems)

    def add(self, part: Part) -> None:
        self._each[part.name] = Copier(part, self._link, self._roles)

    async def keep_offering(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for copier in self._each.values():
                tasks.create_task(copier.keep_offering())

    async def flush(self) -> None:
        for name, copier in self._each.items():
            try:
                await copier.flush()
            except FanwallError as error:
                raise FanwallError(f"the standby did not take the {name}: {error}") from None

    async def share(self, name: str) -> list[str]:
        """Waits a little for the standby to take a change. Returns a warning if it has not."""
        if not (pair := self._link.pair):
            return []
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._each[name].flush()
            if self._roles.sends or self._link.pair != pair:
                return []
            why = "it is not standing by." if self._link.connected else "there is no link to it."
        except TimeoutError:
            why = "it is still copying."
        except FanwallError as error:
            why = str(error)
        return [f"warning: {pair.peer.name} does not have this change yet: {why}"]

    def _own(self) -> list[str]:
        found = (*(each.problem for each in self._each.values()), *self.own_problems)
        return [each[:_LONGEST_PROBLEM] for each in found if each]

    def problems(self) -> Iterator[str]:
        if self._link.pair:
            yield from (*self._own(), *self._peer_problems)

    def tell_problems(self) -> None:
        """Both members show them, since an operator may watch only one."""
        if (own := self._own()) != self._told and self._link.send(
            _PROBLEMS, json.dumps(own).encode()
        ):
            self._told = own

    def _on_problems(self, packed: bytes) -> None:
        self._peer_problems = decode(_TEXTS, packed)

    def _forget_problems(self) -> None:
        self._peer_problems, self._told = [], []
