"""Turns keepalived's state into this member's role.

keepalived preempts, but a standby's priority is below every active's. So the role moves only when
the active falls silent, when it offers the role, or when two actives meet.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from math import inf, log2
from typing import Any

from fanwall.policy.pair import Pair
from fanwall_controller.config.in_force import InForce
from fanwall_controller.config.membership import remember
from fanwall_controller.controller import Controller
from fanwall_controller.pair.announcing import announce
from fanwall_controller.pair.fitness import Fitness
from fanwall_controller.pair.keepalived import ADVERT_SECONDS, STANDBY_PRIORITY, Keepalived
from fanwall_controller.pair.link import Link
from fanwall_controller.pair.paths import Paths, advertising
from fanwall_controller.pair.presence import STALL_SECONDS, Presence
from fanwall_controller.pair.report import Offer, Report
from fanwall_controller.pair.role import Role, Roles
from fanwall_controller.stack.stack import Stack

log = logging.getLogger(__name__)

_CHANNEL = "role"
_TICK_SECONDS, _ALONE_TICK_SECONDS = 0.1, 0.25
_SILENT_SECONDS = 2.5 * ADVERT_SECONDS
_LATE_SECONDS = 1.5 * ADVERT_SECONDS
_LISTENING_SECONDS = 1.5  # after a start, before a member believes that there is no active
_DEFERRING_SECONDS = 3  # that it then waits for a better standby to take the role
_UNHEARD_SECONDS = 1
_REPLACED_SECONDS = 5  # for which an active that wakes from a stall gives way to any other
_REPLACED_PRIORITY, _ACTIVE_PRIORITY, _INVITED_PRIORITY = 105, 110, 250
_STEPS_A_DOUBLING = 4


def _silence(controller: Controller, is_silent: bool) -> None:
    """A standby keeps its switch ready, but says nothing and opens no session."""
    controller.context.stands_by = is_silent
    if controller.stack:
        controller.stack.silence(is_silent)


class Election:
    def __init__(self, roles: Roles, link: Link, events: Counter[str], in_force: InForce) -> None:
        self._roles, self._link, self._events, self._in_force = roles, link, events, in_force
        self.peer: Report | None = None
        self.since, self.why = time.time(), "it is starting"  # of the last change of role
        self.reviewed = asyncio.Event()  # set, then replaced, after each look at the state
        self._offer: Offer = None
        self._controller: Controller | None = None
        self._fitness: Fitness | None = None
        self._keepalived: Keepalived | None = None
        self._jobs: dict[str, asyncio.Task[None]] = {}  # they end with the role
        self._paths = Paths(link, self._on_peer_advert)
        self._presence = Presence(link)
        self._wake = asyncio.Event()
        self._told: Report | None = None
        self._changed_at = self._hearing_since = self._yields_until = self._lapsed_at = 0.0
        self._last_advert = b""
        self._was_invited = self._has_standby = False
        self._opened_before = 0  # the count of sessions when the peer was last known to stand by
        link.listen(_CHANNEL, self._on_report)
        link.on_connect.append(self._on_link)
        link.on_disconnect.append(self._on_link)

    @property
    def _pair(self) -> Pair | None:
        return self._in_force.current.policy.pair

    def prepare(self, controller: Controller) -> None:
        """Call this before a controller takes over its switch."""
        self._review_fitness()  # the policy may have changed since the last one
        _silence(controller, self._roles.stands_by)

    def attach(self, controller: Controller | None) -> None:
        """Call this when a controller is ready, and with None when it has lost its switch."""
        self._controller = controller
        self._fitness = Fitness(controller) if controller else None
        if controller:
            takes = controller.punts.takes_local
            controller.punts.takes_local = lambda frame: takes(frame) or self._paths.takes(frame)
        self._review_fitness()
        self._wake.set()

    def make_offer(self, offer: Offer) -> None:
        self._offer = offer
        self._tell()

    def _on_link(self) -> None:
        self.peer = self._told = None
        self._roles.set(self._roles.own, None)
        self._tell()

    def _on_report(self, packed: bytes) -> None:
        before, self.peer = self._roles.peer, Report.unpack(packed)
        self._roles.set(self._roles.own, self.peer.role)
        if before is Role.ACTIVE and self._roles.sends:
            self._announce()  # it may have answered a neighbour until now
        self._wake.set()

    def _on_own_advert(self, message: bytes) -> None:
        self._last_advert = message
        if self._roles.own is Role.ACTIVE and self._controller:
            self._paths.send(self._controller.context, message)

    def _on_peer_advert(self, message: bytes) -> None:
        if self._keepalived:
            self._keepalived.deliver(message)
        if self._roles.own is Role.ACTIVE:
            self._announce()  # the rival has announced the addresses too
            self._wake.set()

    async def keep_electing(self, stack: Stack | None) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            while True:
                self._wake.clear()
                await self._follow_policy(stack)
                if self._pair:
                    await self._review()
                    self._tell()
                self.reviewed.set()
                self.reviewed = asyncio.Event()
                with suppress(TimeoutError):
                    async with asyncio.timeout(
                        _TICK_SECONDS if self._pair else _ALONE_TICK_SECONDS
                    ):
                        await self._wake.wait()

    async def _follow_policy(self, stack: Stack | None) -> None:
        self._review_fitness()
        pair, running = self._pair, self._keepalived
        if running and not (pair and pair.own_index == running.own_index):
            self._keepalived = None
            await running.stop()
        elif pair and stack and not running:
            remember(pair)
            self._keepalived = Keepalived(
                stack, self._events, pair.own_index, self._on_own_advert, self._wake.set
            )
            self._keepalived.program.start(self._tasks)

    def _review_fitness(self) -> None:
        """Decides the roles that need no election."""
        own = self._roles.own
        if self._pair is None:
            self._become(Role.ALONE, "the policy has no pair")
        elif self._controller is None:
            self._become(Role.FAULT, "it is not in charge of its switch")
        elif own is Role.ALONE:
            self._become(Role.ACTIVE, "a commit made it one of a pair")
        elif own is Role.FAULT and self._link.key is None:
            self.why = "it has no key"
        elif own is not Role.ACTIVE and not (self._keepalived and self._keepalived.works):
            self.why = "keepalived is not running"
            self._become(Role.FAULT, self.why)
        elif own is Role.FAULT:
            self._become(Role.STANDBY, "it has started")

    async def _review(self) -> None:
        now, keepalived, peer = time.monotonic(), self._keepalived, self.peer
        if self._presence.tick() > _SILENT_SECONDS and self._has_standby:
            self._yields_until = now + _REPLACED_SECONDS
        if peer and peer.role is Role.ACTIVE and now > self._paths.heard_at + _LATE_SECONDS:
            self._presence.knock()
        # A report stays for seconds after a cut, and its successor comes late after the repair.
        read_at = self._link.read_at
        if now > read_at + _SILENT_SECONDS and not self._link.peer_acknowledges(_SILENT_SECONDS):
            self._lapsed_at = now
        is_fresh = read_at > self._lapsed_at
        self._has_standby = bool(peer and peer.role is not Role.ACTIVE and is_fresh)
        if self._has_standby and now > self._presence.awake_at + _SILENT_SECONDS:
            self._yields_until = 0  # it would have said by now if it had taken over
        if not self._hears_peer:
            self._hearing_since = inf
        elif self._hearing_since == inf:
            self._hearing_since = now
        if not (keepalived and self._pair and (controller := self._controller)):
            return
        name = self._pair.peer.name
        keepalived.replace_if_hung(self._presence.awake_at)
        if self._fitness:
            self._fitness.doubted = [*self._unheard(), *(peer.unheard if peer else ())]
        if self._roles.own is Role.ACTIVE:
            # A link that was cut delivers the advertisements of a rival that has since yielded.
            if self._hears_peer and not (keepalived.is_master or self._has_standby):
                planned = f"it handed over to {name}"
                self._become(Role.STANDBY, planned if self._offer else f"{name} was active too")
        elif self._roles.own is Role.STANDBY and keepalived.is_master:
            if peer and peer.offer == "go":
                self._become(Role.ACTIVE, f"{name} handed over", is_invited=True)
            elif self._finds_no_active():
                with suppress(TimeoutError):
                    async with asyncio.timeout(STALL_SECONDS):
                        await controller.barrier.cross()  # so no advertisement is on its way up
                    if self._roles.own is Role.STANDBY and self._finds_no_active():
                        self._become(Role.ACTIVE, f"it heard no VRRP from {name}")
        keepalived.set_priority(self._priority(controller))

    @property
    def _hears_peer(self) -> bool:
        return time.monotonic() < self._paths.heard_at + _SILENT_SECONDS

    def _finds_no_active(self) -> bool:
        now, peer = time.monotonic(), self.peer
        if self._hears_peer or now < self._presence.awake_at + _SILENT_SECONDS:
            return False
        if peer and peer.role is Role.ACTIVE and self._presence.peer_is_there:
            return False  # its controller is only busy, and its switch forwards meanwhile
        wait = 0 if self._paths.heard_at > self._changed_at else _LISTENING_SECONDS
        if peer and peer.role is Role.STANDBY and self._pair:
            index, own = self._pair.own_index, self.report()
            if (-peer.revision, len(peer.faults), 1 - index) < (
                -own.revision,
                len(own.faults),
                index,
            ):
                wait += _DEFERRING_SECONDS
        return now > self._changed_at + wait

    def _priority(self, controller: Controller) -> int:
        peer = self.peer
        if self._roles.own is not Role.ACTIVE:
            return _INVITED_PRIORITY if peer and peer.offer else STANDBY_PRIORITY
        if time.monotonic() < self._yields_until:
            return _REPLACED_PRIORITY  # what it has is stale if the standby took over meanwhile
        if self._has_standby:
            self._was_invited, self._opened_before = False, self._events["opened"]
            return _ACTIVE_PRIORITY
        if self._was_invited and peer:
            return _INVITED_PRIORITY
        # Of two actives, the busier stays, since the other's sessions may be lost.
        sessions = len(controller.table) + self._events["opened"] - self._opened_before
        steps = int(_STEPS_A_DOUBLING * log2(1 + sessions))
        return min(_ACTIVE_PRIORITY + steps, _INVITED_PRIORITY - 1)

    def _become(self, role: Role, why: str, *, is_invited: bool = False) -> None:
        if role is self._roles.own:
            return
        self.since, self.why, self._changed_at = time.time(), why, time.monotonic()
        self._was_invited, self._opened_before = is_invited, self._events["opened"]
        self._yields_until = 0
        self._events[f"became_{role}"] += 1
        log.warning("this firewall's role is now %s: %s", role, why)
        while self._jobs:
            self._jobs.popitem()[1].cancel()
        if self._controller:
            _silence(self._controller, role in (Role.STANDBY, Role.FAULT))
        # The peer must know of the role before it gets anything that the listeners send.
        self._tell(role)
        self._roles.set(role, self._roles.peer)
        if role in (Role.ACTIVE, Role.STANDBY) and self._fitness:
            self._start("fitness", self._fitness.keep_testing())
        if role is Role.ACTIVE:
            self._announce()
            if self._keepalived and self._keepalived.is_master and self._last_advert:
                self._on_own_advert(self._last_advert)

    def _announce(self) -> None:
        if self._controller:
            self._start("announcing", announce(self._controller))

    def _start(self, name: str, job: Coroutine[None, None, None]) -> None:
        if name in self._jobs:
            self._jobs[name].cancel()
        self._jobs[name] = self._tasks.create_task(job)

    def _unheard(self) -> list[str]:
        lately = time.monotonic() - _UNHEARD_SECONDS
        since = max(self._hearing_since, self._presence.awake_at)
        if self._roles.own is not Role.STANDBY or since > lately:
            return []
        return [
            interface.name
            for port, interface in advertising(self._in_force.current.policy).items()
            if self._paths.heard_on.get(port, 0) < lately
        ]

    def report(self) -> Report:
        is_offered = bool(self.peer and self.peer.offer)
        return Report(
            role=self._roles.own,
            revision=self._in_force.current.revision.number,
            faults=self._fitness.faults() if self._fitness else [],
            behind=sorted(self._roles.behind),
            unheard=sorted(self._unheard()),
            offer=self._offer,
            is_prepared=is_offered and bool(self._keepalived and self._keepalived.is_master),
        )

    def _tell(self, role: Role | None = None) -> None:
        if self._link.connected:
            report = self.report()._replace(role=role or self._roles.own)
            if report != self._told:
                self._told = report
                self._link.send(_CHANNEL, report.pack())

    def problems(self) -> Iterator[str]:
        if not (pair := self._pair):
            return
        own, peer, name = self.report(), self.peer, pair.peer.name
        if self._keepalived and self._keepalived.program.problem:
            yield self._keepalived.program.problem
        if self._paths.hears_forgeries:
            yield "VRRP with a wrong signature arrives; see that both members have the same key"
        if peer and peer.role is Role.FAULT:
            yield f"{name} cannot take over; see `fanwall status` there"
        elif peer and peer.faults:
            yield f"{name} has {', '.join(peer.faults)}"
        if unheard := own.unheard or (peer and peer.unheard):
            yield (
                f"{pair.own.name} and {name} do not hear each other on {', '.join(unheard)}; check"
                " that both are cabled to that network"
            )

    def status(self) -> dict[str, Any] | None:
        if not (pair := self._pair):
            return None
        own, peer = self.report(), self.peer
        active, standby = (own, peer) if own.role is Role.ACTIVE else (peer, own)
        is_paired = bool(
            active and standby and (active.role, standby.role) == (Role.ACTIVE, Role.STANDBY)
        )
        return {
            "member": pair.own.name,
            "role": own.role,
            "since": self.since,
            "why": self.why,
            "faults": own.faults,
            "peer": pair.peer.name,
            "peer_role": peer and peer.role,
            "peer_faults": peer.faults if peer else [],
            "linked": self._link.connected,
            "hears_vrrp": self._hears_peer,
            "caught_up": is_paired and not (standby and standby.behind),
            "behind": standby.behind if standby else [],
        }
