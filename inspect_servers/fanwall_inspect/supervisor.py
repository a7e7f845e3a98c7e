"""A server's agent and its Suricata, each restarted when it dies or hangs."""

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
from fanwall_inspect.bundle import CONFIG_FILE, Rejected
from fanwall_inspect.child import Child
from fanwall_inspect.network import Namespace
from fanwall_inspect.rules.affinity import Affinity
from fanwall_inspect.suricata.program import LoadLog, series, suricata
from fanwall_inspect.suricata.roles import Links
from fanwall_inspect.suricata.site_settings import SiteSettings
from fanwall_inspect.workspace import Workspace

log = logging.getLogger(__name__)

HUNG_SECONDS = 5  # of silence, after the 2 s that the agent waits to report a hang
_START_SECONDS = 60  # until the server has been ready, no session waits, and a kill would end it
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
        self.started_with: SiteSettings | None = None  # what Suricata started with
        self.prefilter_error: str | None = None  # why the agent cannot use the installed one
        self.profiles_error: str | None = None  # why it cannot read the profiles
        self._profiles = ""
        self._setup = setup
        self._secret = secret
        self._on_change = on_change
        self._on_agent_end = on_agent_end
        self._restarts = 0  # counts calls of restart()
        self._engine = _Engine()
        self._agents: list[Child] = []  # one process for each worker
        self._unanswered = 0  # `rules` lines that the agents have yet to acknowledge
        self._in_force: tuple[int, Affinity] | None = None
        self._is_loading = True  # new rules have yet to be put in force
        self._ready: set[Child] = set()
        self._has_served = False
        self._capped = False
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Raises if a part fails before the server has first been ready."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_running("the agent", self._run_agent))
            tasks.create_task(self._keep_running("the home Suricata", self._run_suricata))
            tasks.create_task(self._kill_hung())

    @property
    def is_loaded(self) -> bool:
        engine = self._engine
        return engine.running and not engine.reloading and engine.restarts == self._restarts

    @property
    def rejected(self) -> Rejected:
        return self._engine.log.rejected

    def state(self) -> dict[str, object]:
        engine = self._engine
        return {
            "ready": self._is_ready() and engine.running,
            "digest": f"{self._in_force[0] if self._in_force else 0:016x}",
            "agents": [agent.pid for agent in self._agents],
            "suricata": [engine.child.pid] if engine.child and engine.running else [],
        }

    def enforce(self, digest: int, affinity: Affinity) -> None:
        """The agent loads the installed prefilter, which must have that digest.

        With a digest of 0 it sends every packet to Suricata, and helps no other server.
        """
        self._is_loading, self.prefilter_error = False, None
        self._set_rules(digest, affinity)

    async def set_profiles(self, table: str) -> None:
        """Returns once the agents enforce the fetched table of that name. Empty: there is none.

        An agent that starts later gets it before its rules, and so before any packet.
        """
        self._profiles, self.profiles_error = table, None
        self._send_profiles()
        await self._until(lambda: not self._unanswered)

    def reopen_logs(self) -> None:
        if self._engine.running:
            self._signal(signal.SIGHUP)

    async def reload(self, install: Callable[[], None]) -> None:
        """The digest stays 0 until `enforce`, as Suricata and the prefilter may disagree."""
        digest, affinity = self._in_force or (0, Affinity.PAIR)
        self._is_loading = True
        self._set_rules(0, affinity)
        await self._until(lambda: not self._unanswered and self.is_loaded)
        try:
            install()
        except FanwallError:
            self._is_loading = False
            self._set_rules(digest, affinity)
            raise
        self._engine.log, self._engine.reloading = LoadLog(), True
        self._signal(signal.SIGUSR2)
        self._notify()
        if not await self._within(_RELOAD_SECONDS, lambda: self.is_loaded):
            if self._engine.reloading:
                self._signal(signal.SIGKILL)
            await self._until(lambda: self.is_loaded)

    def restart(self) -> None:
        """Restarts Suricata on the installed files. The digest stays 0 until `enforce`."""
        self._restarts += 1
        self._is_loading = True
        if self._in_force:
            self._set_rules(0, self._in_force[1])
        self._signal(signal.SIGKILL)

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

    async def _run_suricata(self) -> str | None:
        setup, workspace = self._setup, self._setup.workspace
        command = [*setup.namespace.prefix(), *setup.account.prefix("net_raw"), suricata()[0]]
        command += ["-c", CONFIG_FILE, "-l", workspace.output_path, "--af-packet"]
        command += ["--reject-dev", Links.of(0).capture]
        restarts = self._restarts
        self.started_with = self.installed
        child = await Child.start(command, cwd=workspace.config, descriptors=[workspace.output])
        engine = self._engine = _Engine(child, restarts)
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
            self._send("forget home")
            if not engine.running:
                child.signal(signal.SIGKILL)  # it has nothing to save, and may ignore SIGTERM
            engine.running = False
            self._update_cgroup()
            await child.stop()

    def _update_cgroup(self) -> None:
        """Keeps all processes in --cgroup, except while rules load or the agent starts.

        A CPU cap slows both badly, so that an agent with large buffers to clear would seem to hang.
        """
        has_rules = self.is_loaded and not self._is_loading
        capped = bool(self._agents) and has_rules and (self._capped or self._is_ready())
        if not self._setup.cgroup or capped == self._capped:
            return
        self._capped = capped
        group = self._setup.cgroup if capped else self._setup.cgroup.parent
        children = [*self._agents, self._engine.child]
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
            # Restart Suricata too: its old flows would clash with the new agent's.
            stale = self._engine
            self._signal(signal.SIGKILL)
            await self._until(lambda: self._engine is not stale)
        workspace = self._setup.workspace
        agents: list[Child] = []
        listeners: list[asyncio.Task[str]] = []
        shared_file = os.memfd_create("fanwall-workers")
        try:
            for worker in range(self._setup.workers):
                command = await asyncio.to_thread(self._agent_command, worker, shared_file)
                descriptors = [shared_file, workspace.drop_pipe, workspace.config_descriptor]
                agents.append(await Child.start(command, descriptors=descriptors))
            self._agents = agents
            self._update_cgroup()
            self._send(f"secret {self._secret.hex()}")
            self._send_profiles()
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
        setup, home = self._setup, Links.of(worker)
        options = {
            "link": setup.interface,
            "home-feed": home.feed,
            "home-back": home.back,
            "rejects": Links.of(0).feed,  # all workers share Suricata's --reject-dev
            "drop-log": setup.workspace.drop_pipe,
            "config": setup.workspace.config_descriptor,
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
                        self._engine.hung = False
                case ["unready"]:
                    self._ready.discard(agent)
                case ["hung"]:
                    self._engine.hung = True
                case ["unreadable", *why]:
                    self.profiles_error = f"the agent cannot read the profiles: {' '.join(why)}"
                    log.error("sessions with a profile are dropped: %s", self.profiles_error)
                case ["unusable", *why] if not self._is_loading:
                    self._distrust_prefilter(" ".join(why))
                case _:
                    output.errors = [line]
            self._notify()
        return output.why(await agent.wait())

    def _distrust_prefilter(self, why: str) -> None:
        if self._in_force and not self.prefilter_error:
            self.prefilter_error = f"the agent cannot load its prefilter: {why}"
            log.error("every packet goes to Suricata: %s", self.prefilter_error)
            self._set_rules(0, self._in_force[1])

    async def _kill_hung(self) -> None:
        """Kills an agent or a Suricata that hangs, so that `_keep_running` restarts it."""
        while True:
            await asyncio.sleep(1)
            self._send_rules()
            patience = HUNG_SECONDS if self._has_served else _START_SECONDS
            if not await self._within(patience, lambda: not self._unanswered):
                log.error("the agent hangs")
                for agent in self._agents:
                    agent.signal(signal.SIGKILL)
            if not await self._within(patience, lambda: not self._suricata_hangs()):
                log.error("the home Suricata hangs")
                self._signal(signal.SIGKILL)

    def _suricata_hangs(self) -> bool:
        """One that is still loading cannot answer, and does not count."""
        return self._in_force is not None and self._engine.running and self._engine.hung

    def _signal(self, number: signal.Signals) -> None:
        if self._engine.child:
            self._engine.child.signal(number)

    def _set_rules(self, digest: int, affinity: Affinity) -> None:
        self._in_force = digest, affinity
        self._send_rules()
        self._notify()

    def _send(self, line: str) -> None:
        for agent in self._agents:
            agent.send(line)

    def _send_rules(self) -> None:
        if self._in_force:
            digest, affinity = self._in_force
            self._send(f"affinity {affinity}")
            self._send(f"rules {digest:016x}")
            self._unanswered += len(self._agents)

    def _send_profiles(self) -> None:
        self._send(f"profiles {self._profiles}")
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
