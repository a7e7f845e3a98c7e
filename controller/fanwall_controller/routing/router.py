"""Keeps `context.policy`'s routing table, the switch and the stack in step with each other."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from itertools import islice
from typing import Any

from fanwall.flows import ADDRESS_BITS, ip
from fanwall.policy.decision import matchers
from fanwall.policy.fit import prefix_room
from fanwall.policy.model import Interface, Policy
from fanwall.policy.plan import Plan
from fanwall.policy.prefix_map import PrefixMap
from fanwall.policy.routes import Key, Origin, Route, prefix_text
from fanwall.policy.routing_table import Change
from fanwall_controller.config.installer import Installer
from fanwall_controller.p4runtime.barrier import Barrier
from fanwall_controller.p4runtime.context import Context
from fanwall_controller.quantum import EqualShare
from fanwall_controller.routing.gateways import Gateways
from fanwall_controller.routing.health import Health, describe
from fanwall_controller.routing.kernel_routes import KernelRoutes
from fanwall_controller.routing.memory import Memory
from fanwall_controller.routing.rib import Rib
from fanwall_controller.routing.stack_routes import StackRoutes
from fanwall_controller.sessions.session import Session
from fanwall_controller.sessions.table import SessionTable, in_quanta
from fanwall_controller.slow_path.neighbours import Neighbours
from fanwall_controller.stack.stack import Stack

log = logging.getLogger(__name__)

_BATCH = 512  # prefixes to handle before other tasks run
_BATCHES_A_ROUND = 64
_SWEEP_SECONDS = 10

Review = Callable[[Callable[[Session], bool]], Awaitable[object]]


class _Touched:
    """Prefixes whose routes have changed."""

    def __init__(self) -> None:
        self._maps = {version: PrefixMap[bool](bits) for version, bits in ADDRESS_BITS.items()}

    def __bool__(self) -> bool:
        return any(self._maps.values())

    def add(self, changes: Collection[Change]) -> None:
        for (version, network, length), _, _ in changes:
            self._maps[version].put((network, length), True)

    def concern(self, session: Session) -> bool:
        version, _, source, destination, _, _ = session.client.inside
        around, bits = self._maps[version].around, ADDRESS_BITS[version]
        return bool(around(destination, bits) or around(source, bits))


def _watched(policy: Policy) -> list[Route]:
    return [route for route in policy.routes if route.origin is not Origin.CONNECTED]


class Router:
    rib: Rib

    def __init__(
        self,
        context: Context,
        stack: Stack | None,
        installer: Installer,
        neighbours: Neighbours,
        sessions: SessionTable,
        review: Review,
    ) -> None:
        """`review` judges again the sessions that its argument picks."""
        self._context, self._stack, self._installer = context, stack, installer
        self._sessions, self._review = sessions, review
        self.changing = asyncio.Lock()  # held by whatever changes the table or the policy
        self._has_work, self._needs_review = asyncio.Event(), asyncio.Event()
        self._touched = _Touched()
        self._reported: set[str] = set()
        memory = Memory(context.options.ledger)
        self._gateways = Gateways(context, neighbours, memory)
        self.health = Health(context, installer, neighbours, memory, self._has_work.set)
        self._stack_routes = StackRoutes(context, stack) if stack else None
        self.kernel: KernelRoutes | None = None
        self.on_learned: list[Callable[[Key], None]] = []  # when a daemon changes a prefix

    async def adopt(self) -> None:
        """Reads what an earlier controller left in the switch, and what daemons have learned."""
        await self._gateways.adopt(self._installer.prefixes.gateway_versions())
        if self._stack and self._stack_routes:
            on_doubt = self._stack_routes.doubt
            self.kernel = KernelRoutes(
                self._stack.open_socket, self._has_work.set, on_doubt, self.on_learned
            )
            await self.kernel.read_all()
            self.kernel.changed.clear()
            if self.kernel.routes:  # they name their links by number
                await self._stack.follow(self._context.policy)

    def close(self) -> None:
        if self.kernel:
            self.kernel.close()

    async def build(self, policy: Policy, drafted: Plan) -> Rib:
        """The table that a policy would have now. Nothing uses it until it is given to `use`."""
        room = prefix_room(drafted, self._context.switch.pipeline)
        rib = Rib(policy, room, self._gateways, self._twin_at)
        rib.table.update({}, self.health.faults_of(_watched(policy)))
        rib.shun_failed_uplinks()
        learned = self.kernel.borrowed | self.kernel.routes if self.kernel else {}
        share = EqualShare()
        # The prefixes that are in the switch come first, so that a full table keeps the same ones.
        has = self._installer.prefixes.has_route
        keys = iter([*filter(has, learned), *(key for key in learned if not has(key))])
        while batch := {key: learned[key] for key in islice(keys, _BATCH)}:
            rib.table.update(rib.admit(batch))
            await share.yield_if_due()
        await asyncio.to_thread(matchers, rib.policy)
        return rib

    def _twin_at(self, index: int) -> Interface | None:
        return self._stack.interface_at(index) if self._stack else None

    async def write_gateways(self, rib: Rib) -> None:
        await self._gateways.write(rib.policy)

    def use(self, rib: Rib) -> None:
        self.rib, self._context.policy = rib, rib.policy
        self.health.watch(_watched(rib.policy))
        self._has_work.set()

    async def finish_commit(self) -> None:
        await self._free_gateways(nullcontext())
        if self._stack_routes:
            await self._stack_routes.write()

    def jobs(
        self, barrier: Barrier, adopted: Callable[[], Awaitable[None]]
    ) -> Iterator[Coroutine[None, None, None]]:
        yield self._keep_following()
        yield self._keep_reviewing(adopted)
        yield self.health.keep_probing(barrier)
        if self.kernel and self._stack_routes:
            yield self.kernel.keep_reading()
            yield self._stack_routes.keep_writing()

    async def _keep_following(self) -> None:
        while await self._has_work.wait():
            self._has_work.clear()
            async with self.changing:
                await self._round()
            if self.kernel:
                self.kernel.changed |= dict.fromkeys(self.rib.worth_retrying())
                if self.kernel.changed:
                    self._has_work.set()
                self._log_refusals()

    async def _round(self) -> None:
        """A prefix that changes zone has no route until its classes and sessions have followed."""
        moved: dict[Key, None] = {}
        misled = _Touched()
        for _ in range(_BATCHES_A_ROUND):
            changes = await self._next_changes()
            moving = [each for each in changes if each.old_zone != each.new_zone]
            leaving = [each for each in moving if each.old_zone]
            moved |= dict.fromkeys(each.key for each in moving)
            # No session may open for the new zone while the switch still routes to the old.
            pauses = any(each.new_zone for each in leaving)
            self._sessions.paused |= pauses
            await self._installer.prefixes.write_routes(
                [each.key for each in changes if each.key not in moved],
                closed=[each.key for each in leaving],
            )
            if pauses:
                self._sessions.resume()
            await self._installer.follow_zones(changes)
            misled.add(leaving)
            self._touched.add(changes)
            if not (self.kernel and self.kernel.changed):
                break
            await asyncio.sleep(0)
        if misled:
            await self._review(misled.concern)
        await self._installer.prefixes.open_routes(moved)
        self._needs_review.set()

    async def _next_changes(self) -> list[Change]:
        learned = self.rib.admit(self.kernel.take_changed(_BATCH)) if self.kernel else {}
        await self._gateways.write(self.rib.policy)
        table, faults = self.rib.table, self.health.faults
        if self._stack_routes and (table.faults or faults):
            self._stack_routes.renew()
        changes = table.update(learned, faults)
        if (routers := self.rib.shun_failed_uplinks()) and self.kernel:
            self.kernel.touch(routers)
        return changes

    async def _keep_reviewing(self, adopted: Callable[[], Awaitable[None]]) -> None:
        """Sessions follow a change within their zone afterwards, so that no failover waits."""
        await adopted()
        while True:
            self._needs_review.clear()
            touched, self._touched = self._touched, _Touched()
            if touched:
                await self._review(touched.concern)
            await self._free_gateways(self.changing)
            with suppress(TimeoutError):
                async with asyncio.timeout(_SWEEP_SECONDS):
                    await self._needs_review.wait()

    async def _free_gateways(self, lock: AbstractAsyncContextManager[object]) -> None:
        """Goes through the sessions without the lock, since they may be a million."""
        async with lock:  # by now no entry in the switch has a router that the table has dropped
            since = self._gateways.takes
            unused = self._gateways.unused(self.rib.hops, since)
        if not unused:
            return
        await self._sessions.flush()
        async for session in in_quanta(self._sessions):
            if session.gateways:
                unused -= {session.gateway(False), session.gateway(True)}
        await self._sessions.flush()
        async with lock:
            if unused := unused & self._gateways.unused(self.rib.hops, since):
                await self._gateways.release(unused)
                self._has_work.set()

    def _refusals(self) -> dict[str, str]:
        return {
            cause: f"{len(keys):,} learned route{'s are' if len(keys) > 1 else ' is'} refused,"
            f" such as {prefix_text(next(iter(keys)))}: {cause}"
            for cause, keys in self.rib.causes.items()
        }

    def _log_refusals(self) -> None:
        refusals = self._refusals()
        for cause in refusals.keys() - self._reported:
            log.warning("%s", refusals[cause])
        if self._reported and not refusals:
            log.info("no learned route is refused any more")
        self._reported = set(refusals)

    def status(self) -> Mapping[str, Any]:
        health = self.health
        problems = [
            f"next hop {describe(health.next_hops[watched])} is withdrawn: {health.cause(watched)}"
            for watched in health.faults
        ]
        problems += self._refusals().values()
        if self._stack_routes and self._stack_routes.problem:
            problems.append(self._stack_routes.problem)
        return {
            "learned": len(self.rib.table.learned),
            "refused": len(self.rib.refused),
            "pending": self.changing.locked() + (len(self.kernel.changed) if self.kernel else 0),
            "next_hops": [
                {
                    "interface": route.interface.name,
                    "via": str(ip(route.version, route.gateway)),
                    "probe": str(ip(route.version, route.probe)) if route.probe else None,
                    "withdrawn": health.cause(watched),
                    "since": health.since.get(watched),
                }
                for watched, route in health.next_hops.items()
                if route.gateway
            ],
            "problems": problems,
        }
