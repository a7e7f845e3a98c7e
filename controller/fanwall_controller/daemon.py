"""`fanwall run`: stays connected to the switch, and keeps what outlasts a connection."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from pathlib import Path

from fanwall.clock import steady
from fanwall.errors import FanwallError
from fanwall.policy.model import Policy
from fanwall.policy.networks import Network
from fanwall.policy.problems import PolicyError, Problem
from fanwall.program.pipeline import Pipeline
from fanwall.system import find_program
from fanwall_controller.config.feeds import fit_feeds
from fanwall_controller.config.in_force import InForce
from fanwall_controller.config.revisions import Draft
from fanwall_controller.config.store import Store
from fanwall_controller.config.unshared_blocks import UnsharedBlocks
from fanwall_controller.controller import Controller
from fanwall_controller.p4runtime.context import Context, Options
from fanwall_controller.p4runtime.endpoint import Endpoint
from fanwall_controller.p4runtime.switch import Refused, Switch, SwitchLost
from fanwall_controller.pair.copier import Copiers
from fanwall_controller.pair.election import Election
from fanwall_controller.pair.key import read_key
from fanwall_controller.pair.link import Link
from fanwall_controller.pair.role import Role, Roles
from fanwall_controller.pair.session_sync import SessionSync
from fanwall_controller.restoring import SavedSessions
from fanwall_controller.stack.needs import unmet_needs
from fanwall_controller.stack.stack import Stack

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_SAVING_SECONDS = 0.5
# A standby lets the old primary reach a restarted switch first, since that one has the sessions.
_STANDBY_SECONDS = 2


async def _run_in_task(job: Coroutine[None, None, None]) -> None:
    """Runs the job in its own task: a TaskGroup loses a cancellation that meets a task's error."""
    task = asyncio.create_task(job)
    try:
        await asyncio.shield(task)
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


class Daemon:
    def __init__(
        self,
        policy_file: Path,
        endpoint: Endpoint,
        pipeline: Pipeline,
        options: Options,
        store: Store,
    ) -> None:
        self.options = options
        self.pipeline = pipeline
        self.store = store
        self.endpoint = endpoint
        self.events: Counter[str] = Counter()
        self.started = steady()
        self.state = "starting"
        self.drained: dict[str, bool] = {}
        self.changing = asyncio.Lock()  # held by whatever changes the policy or the block lists
        self.on_start: list[Callable[[Controller], None]] = []  # called before each takeover
        self.stack: Stack | None = None
        self.why_no_stack = ""  # stays empty in a replay, which wants none
        self._controller: Controller | None = None
        self._saved = SavedSessions()
        self._stood_by = False
        self.in_force = InForce(policy_file, store, pipeline, options)
        self.roles = Roles(Role.FAULT if self.policy.pair else Role.ALONE)
        self.link = Link(self.events)
        self.election = Election(self.roles, self.link, self.events, self.in_force)
        self.session_sync = SessionSync(self.link, self.roles)
        self.on_start.append(self.session_sync.attach)
        self.copiers = Copiers(self.link, self.roles)
        self.unshared_blocks = UnsharedBlocks(store)
        self.next_block_end = 0.0  # monotonic time at which a block may expire
        self.follow_pair()

    @property
    def current(self) -> Draft:
        return self.in_force.current

    @property
    def listed(self) -> set[Network]:
        """The networks that list files block."""
        return self.in_force.feeds.networks

    @property
    def policy(self) -> Policy:
        return self.current.policy

    @property
    def ready(self) -> bool:
        return self._controller is not None

    @property
    def controller(self) -> Controller:
        if self._controller is None:
            raise FanwallError(f"the controller is not in charge of the switch: {self.state}")
        return self._controller

    @property
    def takes_no_changes(self) -> bool:
        """A member in `fault` takes them unless it knows of an active one: one may be the cure."""
        roles = self.roles
        return roles.own is Role.STANDBY or (roles.stands_by and roles.peer is Role.ACTIVE)

    def refuse_on_standby(self) -> None:
        if self.takes_no_changes and (pair := self.policy.pair):
            advice = f"run this on the active member, {pair.peer.name} at {pair.peer.host}"
            if self.roles.peer not in (Role.ACTIVE, None):
                advice = "neither member is active yet, so try again"
            raise FanwallError(f"{pair.own.name} is the standby, and takes no changes; {advice}")

    def follow_pair(self) -> None:
        """Points the link at the peer that the policy in force names."""
        self.link.configure(self.in_force.own_pair(self.policy))

    def open_stack(self, keeper_socket: Path) -> None:
        try:
            self.stack = Stack(keeper_socket, self.events)
        except (FanwallError, OSError) as error:
            self.why_no_stack = str(error)
            log.info("the firewall has no stack of its own: %s", error)
            for problem in self._unmet_needs(self.policy):
                log.error("%s", problem)

    def _unmet_needs(self, policy: Policy) -> list[Problem]:
        return unmet_needs(policy, self.why_no_stack) if self.why_no_stack else []

    def check_stack(self, policy: Policy) -> None:
        """Refuses a policy that needs a stack, if there is none."""
        if unmet := self._unmet_needs(policy):
            raise PolicyError(*unmet)

    def check_pair(self, policy: Policy) -> None:
        """Refuses a policy that needs keepalived or a new key, if there is none."""
        if policy.pair:
            find_program("keepalived", "keepalived")
        if (pair := self.in_force.own_pair(policy)) and pair != self.link.pair:
            read_key(pair.key)

    def problems(self) -> Iterator[dict[str, str]]:
        yield from self.in_force.problems()
        for message in (
            *self.link.problems(),
            *self.election.problems(),
            *self.session_sync.problems(),
            *self.copiers.problems(),
        ):
            yield {"kind": "pair", "file": self.policy.name, "message": message}
        for problem in [self.stack.problem] if self.stack else self._unmet_needs(self.policy):
            if problem:
                yield {"kind": "stack", "file": self.policy.name, "message": str(problem)}

    def _report(self, state: str) -> None:
        if state != self.state:
            self.state = state
            log.info("%s", state)

    async def keep_connected(self) -> None:
        """Reconnects for ever. Raises if the switch refuses the program, or every known policy."""
        while True:
            switch = Switch(self.endpoint, self.pipeline, embedded=self.options.embedded)
            fatal: BaseException | None = None
            try:
                await _run_in_task(self._lead(switch))
            except* SwitchLost as lost:
                self._report(str(lost.exceptions[0]))
            except* FanwallError as errors:
                error = errors.exceptions[0]
                # An error while running means our copy of the tables is wrong: take over again.
                if not self.ready and not self.in_force.fall_back(error):
                    fatal = error  # Debian 12's Python would wrap it in a group if raised here
                else:
                    if self._controller:
                        self._controller.table.ledger.discard()
                    self._report(str(error))
            finally:
                self._controller = None
                self.election.attach(None)
                if self.stack:
                    self.stack.on_frame = None
                await switch.close()
            if fatal:
                raise fatal
            await asyncio.sleep(_RETRY_SECONDS)

    async def _lead(self, switch: Switch) -> None:
        def on_standby() -> None:
            self._stood_by = True
            if self.stack:
                self.stack.stand_by()
            self._report("standing by for another controller")

        await switch.become_primary(on_standby, _STANDBY_SECONDS if self._stood_by else 0)
        stood_by, self._stood_by = self._stood_by, False
        self._report("programming the switch")
        if self.stack:
            self.stack.forget_frames()
        async with self.changing:
            self.drained.clear()
            self.drained.update(self.store.drained())
            self.in_force.catch_up(stood_by)
            await self.in_force.learn_restricting_hosts()
        context = Context(switch, self.policy, self.options, self.events, self.started)
        context.profiles = self.in_force.feeds.profiles
        context.signatures = self.current.signatures
        controller = Controller(context, self.drained, self._saved, self.stack)
        self.election.prepare(controller)
        for listener in self.on_start:
            listener(controller)

        def on_ready() -> None:
            self.in_force.has_started()
            self.follow_pair()
            self._controller = controller
            self.election.attach(controller)
            self._report("running")

        await controller.run(self.current.plan, await self._blocks_for(controller), on_ready)

    async def _blocks_for(self, controller: Controller) -> set[Network]:
        in_force, by_hand = self.in_force, self.store.blocks()
        if in_force.unrecorded_feeds():
            with suppress(Refused):  # a switch without our program has no block lists to read
                in_force.adopt_blocks(await controller.blocks.in_switch())
        feeds = fit_feeds(self.policy, in_force.feeds, self.store.feed, controller.blocks, by_hand)
        in_force.set_feeds(feeds)
        return self.listed | by_hand

    async def keep_saving(self) -> None:
        """Retries saves that failed, as on a full disk, and renews the state file's backup."""
        file, pause = self.store.file, 0.0
        while True:
            await asyncio.sleep(max(pause, _SAVING_SECONDS))
            began = time.monotonic()
            async with self.changing:
                is_saved = self.ready and await asyncio.to_thread(self.in_force.save)
            try:
                if is_saved and file.needs_backup:
                    await asyncio.to_thread(file.back_up)
                if is_saved:
                    self.in_force.report_state(None)
            except FanwallError as error:
                self.in_force.report_state(str(error))
            pause = min(10 * (time.monotonic() - began), 10)  # spend at most a tenth on saving

    async def keep_time(self) -> None:
        """Reinstalls the policy when a schedule starts or ends, or its `pickup` period is over."""
        seen: object = None
        period = self.options.timing.schedule_seconds
        while True:
            await asyncio.sleep(period - time.time() % period)
            async with self.changing:
                now, controller = time.time(), self._controller
                if controller is None:
                    continue
                picks_up = controller.context.picks_up(self.policy, steady())
                phase = (self.policy.active_schedules(now), picks_up)
                if phase != seen and (self.policy.schedules or self.policy.pickup):
                    try:
                        await controller.apply(self.policy, self.current.plan)
                    except FanwallError as error:
                        log.error("cannot follow the policy's schedules: %s", error)
                        continue
                seen = phase
