"""Hands the active role to the standby: when the operator asks, or when the standby is fitter."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fanwall.errors import FanwallError
from fanwall_controller.api.server import Operations
from fanwall_controller.daemon import Daemon
from fanwall_controller.pair.next_hops import NextHops
from fanwall_controller.pair.role import Role
from fanwall_controller.telemetry.eve import role_line
from fanwall_controller.telemetry.journal import Journal

log = logging.getLogger(__name__)

_STEP_SECONDS = 10
_HURRIED_SECONDS = 0.5  # for the last copies, while traffic is being lost
_MENDED_SECONDS = 5  # that the standby must be rid of a fault, since the active's may end too
_RETRY_SECONDS = 5
_CATCHING_UP_SECONDS = 3


class FailingOver(Operations):
    def __init__(self, daemon: Daemon, journal: Journal) -> None:
        super().__init__(daemon, journal)
        self._election, self._roles = daemon.election, daemon.roles
        self._handing_over = asyncio.Lock()
        self._logged = self._roles.own
        self._roles.on_change.append(self._log_role)
        self._next_hops = NextHops(daemon.link, daemon.roles)
        daemon.on_start.append(self._next_hops.attach)

    def _log_role(self) -> None:
        before, self._logged = self._logged, self._roles.own
        if before is not self._logged and self._journal.log:
            self._journal.log.add(role_line(before, self._logged, self._election.why))

    async def keep_electing(self) -> None:
        await self._election.keep_electing(self._daemon.stack)

    async def keep_copying_next_hops(self) -> None:
        await self._next_hops.keep_copying()

    async def failover(self) -> dict[str, Any]:
        """Returns once the peer is active, and this firewall stands by."""
        if self._handing_over.locked():
            raise FanwallError("a failover is under way already")
        async with self._handing_over:
            with suppress(TimeoutError):  # it is behind for a moment after any change of role
                async with asyncio.timeout(_CATCHING_UP_SECONDS):
                    while self._roles.sends and self._election.peer and self._election.peer.behind:
                        await self._election.reviewed.wait()
            self._check()
            await self._hand_over(is_hurried=False)
        assert self._daemon.policy.pair
        pair = self._daemon.policy.pair
        return {"active": pair.peer.name, "standby": pair.own.name}

    def _check(self) -> None:
        """Raises unless the standby could carry all that this firewall does."""
        pair, peer = self._daemon.policy.pair, self._election.peer
        if pair is None:
            raise FanwallError("this firewall is not one of a pair; its policy has no `pair`")
        name = pair.peer.name
        if self._roles.own is not Role.ACTIVE:
            raise FanwallError(f"{pair.own.name} is not the active member; run this on {name}")
        if peer is None:
            raise FanwallError(
                f"cannot fail over with no link to {name}: {self._daemon.link.why_down}"
            )
        if peer.role is not Role.STANDBY:
            raise FanwallError(f"{name} is not standing by; see `fanwall status` there")
        if peer.behind:
            raise FanwallError(f"{name} has yet to copy the {', '.join(peer.behind)}; try again")
        own = self._election.report().faults
        if worse := [fault for fault in peer.faults if fault not in own]:
            raise FanwallError(f"{name} has {', '.join(worse)}; mend that first")

    async def _hand_over(self, *, is_hurried: bool) -> None:
        """Make before break: this firewall forwards until the peer has announced the addresses."""
        election = self._election
        try:
            election.make_offer("prepare")
            await self._until(lambda: not election.peer or election.peer.is_prepared, "get ready")
            self._check()
            if is_hurried and not self._is_peer_fitter():
                raise FanwallError("the fault has ended")
            await self._flush(is_hurried)
            election.make_offer("go")
            await self._until(lambda: self._roles.own is not Role.ACTIVE, "take over")
        finally:
            election.make_offer(None)

    async def _flush(self, is_hurried: bool) -> None:
        try:
            async with asyncio.timeout(_HURRIED_SECONDS if is_hurried else _STEP_SECONDS):
                for flush in self._roles.before_handover:
                    await flush()
        except TimeoutError:
            if not is_hurried:
                raise FanwallError(_too_slow("take the last changes")) from None

    async def _until(self, is_done: Callable[[], bool], what: str) -> None:
        try:
            async with asyncio.timeout(_STEP_SECONDS):
                while not is_done():
                    await self._election.reviewed.wait()
        except TimeoutError:
            raise FanwallError(_too_slow(what)) from None

    def _is_peer_fitter(self) -> bool:
        peer = self._election.peer
        return peer is not None and set(peer.faults) < set(self._election.report().faults)

    async def keep_to_the_fitter(self) -> None:
        peer_had: dict[str, float] = {}  # when the peer last had each fault
        while True:
            await self._election.reviewed.wait()
            if not (peer := self._election.peer):
                continue
            now = time.monotonic()
            peer_had = {fault: at for fault, at in peer_had.items() if at > now - _MENDED_SECONDS}
            peer_had |= dict.fromkeys(peer.faults, now)
            if not self._roles.sends or peer.behind or self._handing_over.locked():
                continue
            if peer_had.keys() < set(faults := self._election.report().faults):
                log.warning("handing over, since this firewall has %s", ", ".join(faults))
                try:
                    async with self._handing_over:
                        await self._hand_over(is_hurried=True)
                except FanwallError as error:
                    log.warning("this firewall did not hand over: %s", error)
                    await asyncio.sleep(_RETRY_SECONDS)


def _too_slow(what: str) -> str:
    return f"the standby did not {what} in {_STEP_SECONDS} s; see `fanwall status` on both members"
