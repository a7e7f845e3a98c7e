"""Puts the peer's sessions into this member's table and switch."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import islice

from fanwall.clock import steady
from fanwall.flows import TCP
from fanwall.packets.parsing import Drop
from fanwall_controller.controller import Controller
from fanwall_controller.pair.session_copies import (
    EPOCH_FLAGS,
    IS_BLOCKED,
    IS_CLOSING,
    IS_JUDGED,
    IS_NEW,
    IS_OPENING,
    Batch,
    Copy,
    pack_batch,
    unpack_batch,
)
from fanwall_controller.pair.session_sender import Sender
from fanwall_controller.sessions.expiry import ANSWERED, HANDSHAKE_DONE
from fanwall_controller.sessions.keys import Key, flow_in
from fanwall_controller.sessions.recovery import permitted
from fanwall_controller.sessions.registers import BLOCKED, CLOSED, JUDGED
from fanwall_controller.sessions.session import CLOSING, ESTABLISHED, OPENING, Record, Session
from fanwall_controller.sessions.table import ON_PEER, in_quanta

_RETRY_SECONDS = 0.25
_RETRIED_AT_ONCE = 256
_PARKED_SECONDS = 60  # after a takeover, for a routing daemon or a DHCP client to catch up
_MILESTONES = {OPENING: ANSWERED, ESTABLISHED: HANDSHAKE_DONE, CLOSING: CLOSED}


class Receiver:
    """Each copy is judged by this member's own policy, routes and block lists.

    Those can lag behind the peer's. So a copy that they refuse or end is parked, and tried again.
    """

    def __init__(self, controller: Controller, sender: Sender) -> None:
        self._controller, self._sender = controller, sender
        self._table, self._names = controller.table, controller.servers.reports.names
        self._algs = controller.first_packets.forwarder.algs
        self.parked: dict[Key, tuple[Copy, int]] = {}  # with its generation
        self._in_order = asyncio.Lock()
        self._registers: dict[Session, tuple[int, int]] = {}  # those to write for this batch
        self._table.on_end.insert(0, self._on_end)  # before its FTP edits are forgotten

    def _on_end(self, session: Session, cause: str) -> None:
        if cause == ON_PEER and not self._sender.is_applying:
            now = steady()
            packed = pack_batch(
                self._controller.context.gateways, {}, [self._sender.pack(session, now)]
            )
            (copy,) = unpack_batch(packed, now).copies
            self.parked[session.client_key] = copy, self._sender.shared[session.slot]

    async def apply(self, batch: Batch, *, obeys: bool) -> None:
        """A standby `obeys`. An active member takes only what it cannot have known."""
        async with self._in_order, self._changing():
            for key, is_final in batch.ends:
                self._end(key, obeys or is_final)
            for copy in batch.copies:
                self._take(copy, self._sender.generation, obeys=obeys)

    @asynccontextmanager
    async def _changing(self) -> AsyncIterator[None]:
        """Registers go in before entries, so that no packet finds a blocked session unblocked."""
        async with self._table.writing:
            with self._sender.applying():
                yield
            registers, self._registers = self._registers, {}
            await self._controller.registers.write(registers)
        await self._controller.uplinks.end_stranded()
        await self._table.flush()

    def _end(self, key: Key, holds: bool) -> None:
        self.parked.pop(key, None)
        session, shared = self._table.find(key), self._sender.shared
        if session and session.client_key == key and shared[session.slot]:
            if holds:
                self._table.end(session, ON_PEER)
            else:  # both are active, and it may be idle there because its packets come here
                shared[session.slot] = 0

    def _take(self, copy: Copy, generation: int, *, obeys: bool) -> None:
        table, flags = self._table, copy.flags
        was_parked = self.parked.pop(copy.client_key, None) if self.parked else None
        is_news = obeys or flags & IS_NEW or was_parked
        old = table.find(copy.client_key)
        is_reopened = old and old.state is CLOSING and is_news and not flags & IS_CLOSING
        if old and old.server_key == copy.server_key and not is_reopened:
            is_blocked = bool(flags & IS_BLOCKED)
            if is_blocked == (old.slot in table.blocked) or not (is_blocked or obeys):
                self._update(old, copy, generation, obeys=obeys)
            else:
                self._renew(old, copy, generation, obeys=obeys)
        elif is_news:
            others = list(filter(None, (old, table.find(copy.server_key))))
            if obeys or all(other.state is CLOSING for other in others):
                for other in others:
                    table.end(other, "replaced")
                self._add(copy, generation)
            else:
                self._controller.context.events["copies_clashed"] += 1

    def _renew(self, old: Session, copy: Copy, generation: int, *, obeys: bool) -> None:
        """A home overwrites the flags of a session that it knows, so a block needs a new slot."""
        edits = self._algs.edits_of(old) if old.is_proxied else None
        self._table.end(old, ON_PEER)
        if session := self._add(copy._replace(began=min(copy.began, old.began)), generation):
            session.add_traffic(old.traffic)
            if edits:
                self._algs.take_edits(session, edits)
            if not obeys:  # or an earlier batch from here might unblock it at the peer
                self._sender.hurry(session)

    def _add(self, copy: Copy, generation: int) -> Session | None:
        flags = copy.flags
        if session := self._admit(copy):
            if session.state is OPENING and not flags & IS_OPENING:
                session.state = CLOSING if flags & IS_CLOSING else ESTABLISHED
            self._sender.shared[session.slot] = generation
            self._controller.follow_rule(session)
        if not session or session.ended:
            self.parked[copy.client_key] = copy, generation
            return None
        if flags & IS_BLOCKED:
            self._table.set_blocked(session, True)
        self._take_extras(session, copy)
        self._set_registers(session, _flags_of(copy))
        self._controller.expiry.watch_copy(session, time.monotonic())
        self._controller.context.events["copies_taken"] += 1
        return session

    def _admit(self, copy: Copy) -> Session | None:
        context, blocks = self._controller.context, self._controller.blocks
        keys, epoch = (copy.client_key, copy.server_key), copy.flags & EPOCH_FLAGS
        record = Record(*keys, 0, epoch, None, 0, 0, self._gateways_of(copy))
        session = permitted(context.policy, record, copy.began, time.monotonic())
        if not session or (blocks.networks and blocks.stops(session.client.inside) is not None):
            return None
        session.installed = False
        try:
            self._table.add(session, flow_in(copy.client_key).version, is_copy=True)
        except Drop:
            return None
        return session

    def _gateways_of(self, copy: Copy) -> int:
        ids = self._controller.context.gateways
        out, back = (ids.get(hop, 0) if hop else 0 for hop in (copy.out, copy.back))
        return back << 8 | out

    def _update(self, session: Session, copy: Copy, generation: int, *, obeys: bool) -> None:
        self._sender.shared[session.slot] = generation
        session.began, before = min(session.began, copy.began), session.state
        if copy.flags & IS_CLOSING:
            self._controller.expiry.on_closed(session)
        elif before is OPENING and not copy.flags & IS_OPENING:
            session.state = ESTABLISHED
        has_new_name = copy.name and copy.name != self._names.undecoded(session.slot, session.epoch)
        if has_new_name and obeys:
            self._set_registers(session, _flags_of(copy))
        elif session.state is not before:
            self._set_registers(session, 0)
        if obeys and (gateways := self._gateways_of(copy)) not in (0, session.gateways):
            self._table.pin(session, gateways)
        self._take_extras(session, copy)

    def _take_extras(self, session: Session, copy: Copy) -> None:
        self._sender.was_received[session.slot] = True
        if copy.name and copy.name >= (self._names.undecoded(session.slot, session.epoch) or (0,)):
            self._names.put(session.slot, session.epoch, *copy.name)
        if copy.edits:
            self._algs.take_edits(session, copy.edits)
        if copy.traffic:
            session.add_traffic(copy.traffic)
            session.last_active = max(session.last_active, time.monotonic())

    def _set_registers(self, session: Session, flags: int) -> None:
        milestones = _MILESTONES[session.state] if session.client_key[1] == TCP else 0
        if milestones or flags:
            earlier = self._registers.get(session)
            self._registers[session] = milestones, flags or (earlier[1] if earlier else 0)

    async def sweep(self) -> None:
        """After a catch-up, ends the copies that it did not mention."""
        shared, generation = self._sender.shared, self._sender.generation
        async with self._in_order:
            self.parked = {key: each for key, each in self.parked.items() if each[1] == generation}
            async for session in in_quanta(self._table):
                if self._table.copies and shared[session.slot] not in (0, generation):
                    with self._sender.applying():
                        self._table.end(session, ON_PEER)
        await self._table.flush()

    async def retry(self) -> None:
        keys = iter(list(self.parked))
        while some := list(islice(keys, _RETRIED_AT_ONCE)):
            async with self._in_order, self._changing():
                for copy, generation in filter(None, map(self.parked.get, some)):
                    self._take(copy, generation, obeys=bool(self._table.copies))
            await asyncio.sleep(0)

    async def keep_retrying(self) -> None:
        pause, stood_by = 0.0, time.monotonic()
        while True:
            await asyncio.sleep(max(pause, _RETRY_SECONDS))
            began = time.monotonic()
            if self._table.copies:
                stood_by = began
            await self.retry()
            if began - stood_by > _PARKED_SECONDS and self.parked:
                self._controller.context.events["copies_refused"] += len(self.parked)
                self.parked = {}
            pause = 10 * (time.monotonic() - began)  # spend at most a tenth on this


def _flags_of(copy: Copy) -> int:
    """Its session flags in the switch."""
    return (BLOCKED if copy.flags & IS_BLOCKED else 0) | (JUDGED if copy.flags & IS_JUDGED else 0)
