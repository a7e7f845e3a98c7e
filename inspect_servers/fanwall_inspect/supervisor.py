"""A server's agent and its two Suricatas, each restarted when it dies or hangs."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.system import Account
from fanwall_inspect.agent import build
from fanwall_inspect.bundle import Rejected, config_name
from fanwall_inspect.child import Child
from fanwall_inspect.network import Namespace
from fanwall_inspect.rules.affinity import Affinity
from fanwall_inspect.suricata.program import LoadLog, series, suricata
from fanwall_inspect.suricata.roles import Links, Role
from fanwall_inspect.suricata.site_settings import SiteSettings
from fanwall_inspect.workspace import Workspace

log = logging.getLogger(__name__)

HUNG_SECONDS = 5  # of silence, after the 2 s that the agent waits to report a hang
_RELOAD_SECONDS = 1800
_LONGEST_PAUSE = 30
_STEP_SECONDS = 0.5
# Suricata's main thread only polls for signals, yet doing so every 10 ms is most of its idle CPU.
_MAIN_THREAD_SLACK = 0.2


@dataclass(frozen=True)
class Setup:
    interface: str
    mtu: int
    workers: int
    account: Account
    workspace: Workspace
    namespace: Namespace
    cgroup: Path | None


@dataclass
class _Engine:
    child: Child | None = None
    restarts: int = 0  # Supervisor._restarts when this Suricata started
    log: LoadLog = field(default_factory=LoadLog)
    running: bool = False  # Suricata has loaded its rules and takes packets
    reloading: bool = False
    hung: bool = False


class Supervisor:
    def __init__(
        self,
        setup: Setup,
        secret: bytes,
        on_change: Callable[[], None],
        on_agent_end: Callable[[], None],
    ) -> None:
        self.installed: SiteSettings | None = None  # the settings in the installed files
        self.started_with: SiteSettings | None = None  # what the home Suricata started with
        self._setup = setup
        self._secret = secret
        self._on_change = on_change
        self._on_agent_end = on_agent_end
        self._restarts = 0  # counts calls of restart()
        self._engines = {role: _Engine() for role in Role}
        self._agents: list[Child] = []  # one process for each worker
        self._unanswered = 0  # `rules` lines that the agents have yet to acknowledge
        self._in_force: tuple[int, Affinity] | None = None
        self._ready: set[Child] = set()
        self._has_served = False
        self._capped = False
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Raises if a part fails before the server has first been ready."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_running("the agent", self._run_agent))
            tasks.create_task(self._keep_running("the home Suricata", lambda: self._run(Role.HOME)))
            tasks.create_task(
                self._keep_running("the filter Suricata", lambda: self._run(Role.FILTER))
            )
            tasks.create_task(self._kill_hung())

    @property
    def is_loaded(self) -> bool:
        return all(
            engine.running and not engine.reloading and engine.restarts == self._restarts
            for engine in self._engines.values()
        )

    @property
    def rejected(self) -> tuple[Rejected, Rejected]:
        return self._engines[Role.HOME].log.rejected, self._engines[Role.FILTER].log.rejected

    def state(self) -> dict[str, object]:
        engines = self._engines.values()
        return {
            "ready": self._is_ready() and all(engine.running for engine in engines),
            "digest": f"{self._in_force[0] if self._in_force else 0:016x}",
            "agents": [agent.pid for agent in self._agents],
            "suricata": [engine.child.pid for engine in engines if engine.child and engine.running],
        }

    def enforce(self, digest: int, affinity: Affinity) -> None:
        """With a digest of 0 the agent inspects everything at home, and helps no other server."""
        self._in_force = digest, affinity
        self._send_rules()
        self._notify()

    def reopen_logs(self) -> None:
        home = self._engines[Role.HOME]
        if home.child and home.running:
            home.child.signal(signal.SIGHUP)

    async def reload(self, install: Callable[[], None]) -> None:
        """Reloads both Suricatas. The digest stays 0 until `enforce`, as their rules may differ."""
        digest, affinity = self._in_force or (0, Affinity.PAIR)
        self.enforce(0, affinity)
        await self._until(lambda: not self._unanswered and self.is_loaded)
        try:
            install()
        except FanwallError:
            self.enforce(digest, affinity)
            raise
        for engine in self._engines.values():
            engine.log, engine.reloading = LoadLog(), True
            if engine.child:
                engine.child.signal(signal.SIGUSR2)
        self._notify()
        if not await self._within(_RELOAD_SECONDS, lambda: self.is_loaded):
            self._kill(*(role for role, engine in self._engines.items() if engine.reloading))
            await self._until(lambda: self.is_loaded)

    def restart(self) -> None:
        """Restarts both Suricatas on the installed files. The digest stays 0 until `enforce`."""
        self._restarts += 1
        if self._in_force:
            self.enforce(0, self._in_force[1])
        self._kill(*Role)

    async def _keep_running(self, name: str, run_once: Callable[[], Awaitable[str | None]]) -> None:
        """Restarts a process with backoff. `run_once` returns why it ended, or None if asked to."""
        pause = 0.0
        while True:
            started = time.monotonic()
            cause = await run_once()
            self._notify()
            if cause is None:
                continue
            if not self._has_served:
                raise FanwallError(f"{name} could not start: {cause}")
            log.error("%s ended (%s); restarting it", name, cause)
            if time.monotonic() - started > _LONGEST_PAUSE:
                pause = 0.0
            await asyncio.sleep(pause)
            pause = min(2 * pause + 0.1, _LONGEST_PAUSE)

    async def _run(self, role: Role) -> str | None:
        setup, workspace = self._setup, self._setup.workspace
        command = [*setup.namespace.prefix(), *setup.account.prefix("net_raw"), suricata()[0]]
        command += ["-c", config_name(role), "-l", workspace.output_path, "--af-packet"]
        command += ["--reject-dev", Links.of(role, 0).capture]
        restarts = self._restarts
        if role is Role.HOME:
            self.started_with = self.installed
        child = await Child.start(command, cwd=workspace.config, descriptors=[workspace.output])
        engine = self._engines[role] = _Engine(child, restarts)
        try:
            if restarts != self._restarts:
                return None
            async for line in child.lines():
                engine.log.read(line)
                if line.endswith("Engine started."):
                    child.set_timer_slack(_MAIN_THREAD_SLACK)
                    engine.running = True
                elif line.endswith("rule reload complete"):
                    engine.reloading = False
                else:
                    continue
                self._notify()
            status = await child.wait()
            return engine.log.why(status) if restarts == self._restarts else None
        finally:
            self._send(f"forget {role}")
            if role is Role.FILTER or not engine.running:
                child.signal(signal.SIGKILL)  # it has nothing to save, and may ignore SIGTERM
            engine.running = False
            self._update_cgroup()
            await child.stop()

    def _update_cgroup(self) -> None:
        """Keeps all processes in --cgroup, except while rules load or the agent starts.

        A CPU cap slows both badly, so that an agent with large buffers to clear would seem to hang.
        """
        capped = bool(self._agents) and self.is_loaded and (self._capped or self._is_ready())
        if not self._setup.cgroup or capped == self._capped:
            return
        self._capped = capped
        group = self._setup.cgroup if capped else self._setup.cgroup.parent
        children = [*self._agents, *(engine.child for engine in self._engines.values())]
        for pid in [*(child.pid for child in children if child and child.is_running), os.getpid()]:
            try:
                (group / "cgroup.procs").write_text(str(pid))
            except ProcessLookupError:
                continue
            except OSError as error:
                log.error("cannot join %s: %s", group, error.strerror)

    async def _run_agent(self) -> str:
        """Runs one agent process for each worker, and stops them all once any has ended."""
        if self._has_served:
            # Restart the home Suricata too: its old flows would clash with the new agent's.
            stale = self._engines[Role.HOME]
            self._kill(Role.HOME)
            await self._until(lambda: self._engines[Role.HOME] is not stale)
        agents: list[Child] = []
        listeners: list[asyncio.Task[str]] = []
        shared_file = os.memfd_create("fanwall-workers")
        try:
            for worker in range(self._setup.workers):
                command = await asyncio.to_thread(self._agent_command, worker, shared_file)
                descriptors = [shared_file, self._setup.workspace.drop_pipe]
                agents.append(await Child.start(command, descriptors=descriptors))
            self._agents = agents
            self._update_cgroup()
            self._send(f"secret {self._secret.hex()}")
            self._send_rules()
            listeners = [asyncio.create_task(self._listen(agent)) for agent in agents]
            ended, _ = await asyncio.wait(listeners, return_when=asyncio.FIRST_COMPLETED)
            return ended.pop().result()
        finally:
            os.close(shared_file)
            for listener in listeners:
                listener.cancel()
            await asyncio.gather(*listeners, return_exceptions=True)
            self._agents, self._ready, self._unanswered = [], set(), 0
            await asyncio.gather(*(agent.stop() for agent in agents))
            self._on_agent_end()

    def _agent_command(self, worker: int, shared_file: int) -> list[str]:
        """agent/options.h describes the options. The first call compiles the agent."""
        setup = self._setup
        home, filter = Links.of(Role.HOME, worker), Links.of(Role.FILTER, worker)
        options = {
            "link": setup.interface,
            "home-feed": home.feed,
            "home-back": home.back,
            "filter-feed": filter.feed,
            "filter-back": filter.back,
            "rejects": Links.of(Role.HOME, 0).feed,  # all workers share Suricata's --reject-dev
            "drop-log": setup.workspace.drop_pipe,
            "mtu": setup.mtu,
            "namespace": setup.namespace.path,
            "uid": setup.account.uid,
            "gid": setup.account.gid,
            "workers": setup.workers,
            "worker": worker,
            "shared-file": shared_file,
            "suricata": series(),
        }
        return [str(build.executable()), *(f"--{name}={value}" for name, value in options.items())]

    async def _listen(self, agent: Child) -> str:
        output = LoadLog()
        async for line in agent.lines():
            match line.split():
                case ["ok"]:
                    self._unanswered -= 1
                case ["ready"]:
                    self._ready.add(agent)
                    if self._is_ready():
                        log.info("ready")
                        self._has_served = True
                        for engine in self._engines.values():
                            engine.hung = False
                case ["unready"]:
                    self._ready.discard(agent)
                case ["hung", "home" | "filter" as role]:
                    self._engines[Role(role)].hung = True
                case _:
                    output.errors = [line]
            self._notify()
        return output.why(await agent.wait())

    async def _kill_hung(self) -> None:
        """Kills an agent or a Suricata that hangs, so that `_keep_running` restarts it."""
        while True:
            await asyncio.sleep(1)
            self._send_rules()
            if not await self._within(HUNG_SECONDS, lambda: not self._unanswered):
                log.error("the agent hangs")
                for agent in self._agents:
                    agent.signal(signal.SIGKILL)
            if not await self._within(HUNG_SECONDS, lambda: not self._hung()):
                log.error("the %s Suricata hangs", " and ".join(self._hung()))
                self._kill(*self._hung())

    def _hung(self) -> list[Role]:
        """The Suricatas that hang. None counts while either is loading and so cannot answer."""
        if self._in_force is None or not all(engine.running for engine in self._engines.values()):
            return []
        return [role for role, engine in self._engines.items() if engine.hung]

    def _kill(self, *roles: Role) -> None:
        for role in roles:
            if child := self._engines[role].child:
                child.signal(signal.SIGKILL)

    def _send(self, line: str) -> None:
        for agent in self._agents:
            agent.send(line)

    def _send_rules(self) -> None:
        if self._in_force:
            digest, affinity = self._in_force
            self._send(f"affinity {affinity}")
            self._send(f"rules {digest:016x}")
            self._unanswered += len(self._agents)

    def _is_ready(self) -> bool:
        return len(self._ready) == self._setup.workers

    def _notify(self) -> None:
        self._update_cgroup()
        self._changed.set()
        self._changed.clear()
        self._on_change()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    async def _within(self, seconds: float, condition: Callable[[], bool]) -> bool:
        """Waits in short steps, so that a stall of the whole server is not taken for a hang."""
        for _ in range(round(seconds / _STEP_SECONDS)):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_STEP_SECONDS):
                    await self._until(condition)
                    return True
        return condition()
