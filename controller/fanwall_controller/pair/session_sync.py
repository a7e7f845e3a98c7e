"""Keeps the two members' sessions in step: who sends when, catching up, and taking over.

Each member sends the sessions that it opens. The active one also sends what becomes of them, and
alone ends and logs them. Whenever anything may have been missed, the standby hands over what only
it has, asks for all of the active's sessions, and ends the copies that are not among them.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from functools import partial

from fanwall.clock import steady
from fanwall.errors import FanwallError
from fanwall.flows import TCP
from fanwall_controller.controller import Controller
from fanwall_controller.pair.link import Link
from fanwall_controller.pair.role import Role, Roles
from fanwall_controller.pair.session_copies import unpack_batch
from fanwall_controller.pair.session_receiver import Receiver
from fanwall_controller.pair.session_sender import Sender, Unheard
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.table import in_quanta

log = logging.getLogger(__name__)

_BEHIND = "sessions"  # our word in Roles.behind
# The link's channels. A greeting says that its sender may have dropped some changes.
_GREET, _BATCH, _CATCH_UP, _YIELD = (
    f"sessions.{name}" for name in ("greet", "batch", "all", "yield")
)
_RETRY_SECONDS = 0.25
_LAGGING_SECONDS = 2
_OVERLAP_SECONDS = 0.5  # both members are active for a moment in every planned failover


class SessionSync:
    """Outlasts connections to the switch. It costs nothing until the policy has a pair."""

    def __init__(self, link: Link, roles: Roles) -> None:
        self._link, self._roles = link, roles
        self._controller: Controller | None = None
        self._copier: _Copier | None = None
        self._is_paired = asyncio.Event()
        link.answer(_GREET, lambda _: self._running().on_greeting())
        link.answer(_BATCH, lambda data: self._running().on_batch(data))
        link.answer(_CATCH_UP, lambda _: self._running().on_catch_up())
        link.answer(_YIELD, lambda _: self._running().on_yield())
        link.on_connect.append(self._on_link)
        link.on_disconnect.append(self._on_link)
        roles.on_change.append(self._on_roles)
        roles.before_handover.append(lambda: self._running().hand_over())

    def attach(self, controller: Controller) -> None:
        """Call it before the controller takes over its switch."""
        self._controller, self._copier = controller, None
        self._is_paired.clear()
        controller.jobs.append(self._run)
        self._on_roles()

    def _on_roles(self) -> None:
        if not self._copier and self._controller and self._roles.own is not Role.ALONE:
            self._copier = _Copier(self._controller, self._link, self._roles)
            self._is_paired.set()
        if self._copier:
            self._copier.follow_role()

    def catch_up_again(self) -> None:
        """For a standby that has ended copies of sessions which go on at its peer."""
        self._on_link()

    def _on_link(self) -> None:
        if self._copier:
            self._copier.lose_touch()

    async def _run(self) -> None:
        try:
            await self._is_paired.wait()
            assert self._copier
            await self._copier.run()
        finally:
            if self._copier:
                self._roles.behind.add(_BEHIND)
            self._controller = self._copier = None

    def _running(self) -> "_Copier":
        if not (self._copier and self._copier.tasks):
            raise FanwallError("this member is not ready to copy sessions")
        return self._copier

    def problems(self) -> Iterator[str]:
        if not self._copier:
            return
        if parked := len(self._copier.receiver.parked):
            yield (
                f"{parked:,} of the peer's sessions cannot go on here: this member's policy, routes"
                " or addresses do not permit them, or its switch is full"
            )
        if (lag := self._copier.sender.lag) > _LAGGING_SECONDS:
            yield (
                f"the peer's copy of the sessions is {lag:.0f} s behind: its controller, or the"
                " link to it, is too slow"
            )


class _Copier:
    """The copying for one connection to the switch."""

    def __init__(self, controller: Controller, link: Link, roles: Roles) -> None:
        self._controller, self._link, self._roles = controller, link, roles
        self.sender = Sender(controller, partial(self._call, _BATCH))
        self.receiver = Receiver(controller, self.sender)
        self.tasks: asyncio.TaskGroup | None = None  # once every session has been adopted
        self._gaps = 0  # counts the times that this member may have missed something
        self._active_since = 0.0  # monotonic
        self._has_yielded = False  # since the last catch-up
        self._has_old_counts = True  # the switch has counted traffic before this controller's time
        self._has_work = asyncio.Event()

    async def run(self) -> None:
        await self._controller.adoption.wait()
        table, sender = self._controller.table, self.sender
        # An earlier controller may have died before it told of a block. Other protocols reuse their
        # ports, so the peer's session may be a later one.
        for session in map(table.in_slot, table.blocked):
            if session and session.client_key[1] == TCP:
                sender.hurry(session)
        async with asyncio.TaskGroup() as self.tasks:
            for job in (
                *(sender.keep_ripening, sender.keep_sending, sender.keep_hurrying),
                *(self.receiver.keep_retrying, self._keep_in_step),
            ):
                self.tasks.create_task(job())

    def follow_role(self) -> None:
        table, stands_by = self._controller.table, self._roles.stands_by
        if stands_by and not table.copies:
            table.copies, self._has_yielded = self.sender.shared, bool(self._active_since)
            self._note_gap()
        elif not stands_by and (table.copies or not self._active_since):
            if table.copies:  # or else a commit has just added the pair
                self._take_over()
            table.copies, self._active_since, self._has_old_counts = None, time.monotonic(), False
            self._roles.behind.discard(_BEHIND)
        self._has_work.set()

    def _take_over(self) -> None:
        """What follows packets one by one has missed those that went through the peer."""
        self._controller.servers.announce_takeover()
        self._controller.first_packets.forwarder.algs.skip_ahead()

    def _note_gap(self) -> None:
        self._gaps += 1
        if self._roles.stands_by:
            self._roles.behind.add(_BEHIND)
        self._has_work.set()

    def lose_touch(self) -> None:
        self.sender.set_heard(False)
        self._note_gap()

    async def _call(self, channel: str, payload: bytes = b"") -> bytes:
        try:
            return await self._link.call(channel, payload)
        except FanwallError as error:
            self.lose_touch()
            raise Unheard(str(error)) from None

    async def _keep_in_step(self) -> None:
        while await self._has_work.wait():
            self._has_work.clear()
            try:
                if self._link.connected and not self.sender.is_heard:
                    await self._call(_GREET)
                    self.sender.set_heard(True)
                if self.sender.is_heard and _BEHIND in self._roles.behind:
                    await self._catch_up()
            except Unheard:
                with suppress(TimeoutError):
                    self._has_work.clear()
                    async with asyncio.timeout(_RETRY_SECONDS):
                        await self._has_work.wait()
                self._has_work.set()

    async def _catch_up(self) -> None:
        gaps, began, sender = self._gaps, time.monotonic(), self.sender
        if self._has_yielded:
            await asyncio.gather(self._call(_YIELD), sender.hand_over())
        if self._roles.peer is not Role.ACTIVE:
            return
        await self._give_counts()
        sender.generation = sender.generation % 254 + 2  # never that of an earlier controller's
        if await self._call(_CATCH_UP) and gaps == self._gaps and self._roles.stands_by:
            await self.receiver.sweep()
            if gaps == self._gaps:
                self._roles.behind.discard(_BEHIND)
                count, seconds = len(self._controller.table), time.monotonic() - began
                log.info("caught up with the peer's sessions in %.1f s: %d in all", seconds, count)
        else:
            raise Unheard("the roles changed")

    async def _give_counts(self) -> None:
        """Leaves this member's copies with no traffic, so that each packet is logged once.

        An earlier controller may have given its counts already, so those are only dropped.
        """
        table, shared = self._controller.table, self.sender.shared
        if not (self._has_yielded or self._has_old_counts):
            return
        await table.counters.read(list(table))
        counted: list[Session] = [
            session
            async for session in in_quanta(table)
            if shared[session.slot] and any(session.traffic)
        ]
        if self._has_yielded:
            await self.sender.send(counted, with_traffic=True)
        else:
            async for session in in_quanta(counted):
                session.add_traffic(session.traffic, -1)
        self._has_yielded = self._has_old_counts = False

    async def _within(self, job: Callable[[], Coroutine[None, None, None]]) -> bool:
        """Runs a job that ends with the switch's connection. Returns whether the peer heard it."""

        async def run() -> bool:
            with suppress(Unheard):
                await job()
                return True
            return False

        assert self.tasks
        task = self.tasks.create_task(run())
        await asyncio.wait([task])
        if task.cancelled() or task.exception():
            raise FanwallError("this member has lost its switch")
        return task.result()

    async def hand_over(self) -> None:
        if not await self._within(self.sender.hand_over):
            raise FanwallError("the standby did not take the latest sessions; try again")

    async def on_greeting(self) -> bytes:
        self._note_gap()
        return b""

    async def on_batch(self, data: bytes) -> bytes:
        batch, receiver = unpack_batch(data, steady()), self.receiver
        await self._within(partial(receiver.apply, batch, obeys=self._roles.stands_by))
        if not any(batch):  # the last of a handover
            await self._within(receiver.retry)
        return b""

    async def on_catch_up(self) -> bytes:
        """Answers with nothing unless this member was active throughout."""
        since = self._active_since
        if self._roles.stands_by:
            return b""
        self.sender.set_heard(True)
        is_sent = await self._within(self.sender.send_all)
        is_whole = is_sent and since == self._active_since and not self._roles.stands_by
        return b"whole" if is_whole else b""

    async def on_yield(self) -> bytes:
        if not self._roles.stands_by and time.monotonic() - self._active_since > _OVERLAP_SECONDS:
            self._take_over()
        return b""
