"""`fanwall run`: stays connected to the switch, and keeps what outlasts a connection."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from pathlib import Path

from fanwall.blocks import Network
from fanwall.context import Context, Options
from fanwall.controller import Controller
from fanwall.endpoint import Endpoint
from fanwall.errors import FanwallError
from fanwall.pipeline import Pipeline
from fanwall.policy.loader import read_text
from fanwall.policy.model import Policy
from fanwall.revisions import Draft, draft, first_draft, read_blocked
from fanwall.store import Store
from fanwall.switch import Refused, Switch, SwitchLost

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25


async def _to_the_end(job: Coroutine[None, None, None]) -> None:
    """Keeps a cancellation, which a task group forgets if one of its tasks fails just then."""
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
        self.started = time.time()
        self.state = "starting"
        self.drained: dict[str, bool] = {}
        self.changing = asyncio.Lock()  # held by whatever changes the policy or the block lists
        self.on_start: list[Callable[[Controller], None]] = []  # before it takes over
        self.on_ready: list[Callable[[Controller], None]] = []
        self._controller: Controller | None = None
        self.current: Draft = first_draft(
            policy_file, read_text(policy_file), store, pipeline, options
        )
        self.listed: set[Network] = read_blocked(self.current.policy)  # those from files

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

    def _report(self, state: str) -> None:
        if state != self.state:
            self.state = state
            log.info("%s", state)

    async def keep_connected(self) -> None:
        """Raises if the switch refuses the program or the policy."""
        while True:
            switch = Switch(self.endpoint, self.pipeline)
            try:
                await _to_the_end(self._lead(switch))
            except* SwitchLost as lost:
                self._report(str(lost.exceptions[0]))
            except* Refused as refused:
                if not self.ready:
                    raise refused.exceptions[0] from None
                # Our picture of the switch is wrong, and taking it over again repairs that.
                self._report(str(refused.exceptions[0]))
            finally:
                self._controller = None
                await switch.close()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _lead(self, switch: Switch) -> None:
        await switch.become_primary(lambda: self._report("standing by for another controller"))
        self._report("programming the switch")
        async with self.changing:
            self._catch_up()
        context = Context(switch, self.policy, self.options, self.events, self.started)
        controller = Controller(context, self.drained)
        for listener in self.on_start:
            listener(controller)

        def on_ready() -> None:
            if not self.current.revision.number:
                self.current = self.current.stored(self.store)
            self._controller = controller
            for listener in self.on_ready:
                listener(controller)
            self._report("running")

        await controller.run(self.current.plan, self.listed | self.store.blocks(), on_ready)

    def _catch_up(self) -> None:
        """Another controller that shares our store may have been in charge."""
        self.drained.clear()
        self.drained.update(self.store.drained())
        for latest in self.store.revisions(1):
            if latest.time > self.current.revision.time:
                self.current = draft(latest, self.pipeline, self.options)
                self.listed = read_blocked(self.policy)

    async def keep_time(self) -> None:
        """Schedules and the time for picking up connections change the entries."""
        seen: object = None
        while True:
            await asyncio.sleep(1 - time.time() % 1)
            async with self.changing:
                now, controller = time.time(), self._controller
                if controller is None or self.options.replay:
                    continue
                picks_up = controller.context.picks_up(self.policy, now)
                phase = (self.policy.active_schedules(now), picks_up)
                if phase != seen and (self.policy.schedules or self.policy.pickup):
                    try:
                        await controller.apply(self.policy, self.current.plan)
                    except FanwallError as error:
                        log.error("cannot follow the policy's schedules: %s", error)
                        continue
                seen = phase
