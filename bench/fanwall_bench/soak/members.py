"""One firewall's parts, and their faults. A fault lasts while its context is open."""

import json
import os
import random
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fanwall.errors import FanwallError
from fanwall_bench.soak.exchanges import HUNG_SECONDS, PART_FAILED, Results
from fanwall_inspect.workspace import STATE_FILE
from fanwall_lab.firewall import Firewall
from fanwall_lab.processes import Process, descendants, send_signal
from fanwall_lab.waiting import wait_until

SWITCH, CONTROLLER = "switch", "controller"

_LONGEST_FREEZE = 3  # seconds; a server restarts a program that is silent for much longer


@dataclass(frozen=True)
class Fault:
    kind: str
    victim: str
    weight: float
    happen: Callable[[random.Random], AbstractContextManager[None]]
    member: "Member | None" = None
    restarts: frozenset[str] = frozenset()  # the parts of which a process ends
    stops_commands: bool = False
    admits_faults: bool = True  # whether another may come while it lasts


class Member:
    """A lone firewall, which has no `name`, or one of a pair."""

    def __init__(self, name: str, firewall: Firewall, results: Results) -> None:
        self.name, self.firewall, self._results = name, firewall, results
        self._ends: Counter[str] = Counter()

    def label(self, part: str) -> str:
        return f"{part} of {self.name}" if self.name else part

    def parts(self) -> dict[str, Process]:
        firewall = self.firewall
        assert firewall.switch and firewall.controller
        return {SWITCH: firewall.switch, CONTROLLER: firewall.controller, **firewall.servers}

    def faults(self) -> Iterator[Fault]:
        servers = list(self.firewall.server_namespaces)
        for part in (SWITCH, CONTROLLER, *servers):
            is_server = part in servers
            noun, share = ("server", 2 / len(servers)) if is_server else (part, 2)

            def fault(kind: str, weight: float, *how: Any, part: str = part) -> Fault:
                label, is_central = self.label(part), part not in servers
                restarts = frozenset([label] if kind.endswith(("killed", "stopped")) else [])
                happen = partial(how[0], part, *how[1:])
                return Fault(kind, label, weight, happen, self, restarts, is_central)

            yield fault(f"{noun} killed", share, self._ended, True)
            yield fault(f"{noun} stopped", share / 2, self._ended, False)
            yield fault(f"{noun} frozen", share / 2, self._frozen, None)
            for program in ("Suricata", "agent") if is_server else ():
                yield fault(f"{program} killed", share / 2, self._program_killed, program)
                yield fault(f"{program} frozen", share / 2, self._frozen, program)
            if is_server:
                yield fault("server reloaded", share / 2, self._reloaded)
            if is_server and len(servers) > 1:
                yield fault("server drained", share, self._drained)
        if self.name:
            every = frozenset(map(self.label, self.parts()))
            yield Fault("member killed", self.name, 3, self._killed, self, every, False, False)

    def _state(self, server: str) -> dict[str, Any]:
        file = self.firewall.server_directory(server) / STATE_FILE
        return dict(json.loads(file.read_text())) if file.exists() else {"ready": False}

    def programs(self, server: str) -> dict[str, list[int]]:
        state = self._state(server)
        return {"Suricata": state.get("suricata", []), "agent": state.get("agents", [])}

    def _keep_log(self, part: str) -> None:
        """The part's next start would overwrite it."""
        process = self.parts()[part]
        self.check_log(process)
        self._ends[part] += 1
        process.log.rename(f"{process.log}.{self._ends[part]}")

    def check_log(self, process: Process) -> None:
        log = process.output() if process.log.exists() else ""
        _, found, rest = log.partition("Traceback (most recent call last)")
        if found:
            name = self.label(process.name)
            self._results.fail(PART_FAILED, f"{name} logged a traceback{rest[:2000]}")

    def _note_death(self) -> None:
        if self.name and self.firewall.status()["pair"]["role"] == "active":
            self._results.note_death()

    @contextmanager
    def _killed(self, dice: random.Random) -> Iterator[None]:
        self._note_death()
        self.firewall.kill()
        for part in self.parts():
            self._keep_log(part)
        yield
        self.firewall.start()
        for server in self.firewall.servers:
            self._await_server(server)

    @contextmanager
    def _ended(self, part: str, is_killed: bool, dice: random.Random) -> Iterator[None]:
        firewall, process = self.firewall, self.parts()[part]
        if part in (SWITCH, CONTROLLER):
            self._note_death()
        if is_killed:
            process.signal_all(signal.SIGKILL)
        process.stop()
        self._keep_log(part)
        yield
        if part == SWITCH:
            firewall.start_switch()
        elif part == CONTROLLER:
            firewall.settings = replace(firewall.settings, spread=dice.choice(("always", "auto")))
            self._results.note(f"  with --spread {firewall.settings.spread}")
            firewall.start_controller()
        else:
            firewall.start_server(part)
            self._await_server(part)

    def _await_server(self, server: str, dead: Sequence[int] = ()) -> None:
        process = self.firewall.servers[server]

        def runs() -> bool:
            process.check()
            pids = {pid for pids in self.programs(server).values() for pid in pids}
            return self._state(server)["ready"] and pids <= {*descendants(process.pid)} - {*dead}

        wait_until(runs, HUNG_SECONDS, f"{self.label(server)} to be ready")

    @contextmanager
    def _program_killed(self, server: str, program: str, dice: random.Random) -> Iterator[None]:
        pids = self.programs(server)[program]
        send_signal(pids, signal.SIGKILL)
        yield
        self._await_server(server, pids)

    @contextmanager
    def _frozen(self, part: str, program: str | None, dice: random.Random) -> Iterator[None]:
        """It thaws by a timer, since a command that is given meanwhile may wait for it."""
        pids = self.programs(part)[program] if program else self.parts()[part].family()
        seconds = dice.uniform(0.2, _LONGEST_FREEZE)
        self._results.note(f"  for {seconds:.1f} s")
        if part in (SWITCH, CONTROLLER):
            self._note_death()
        thaw = threading.Timer(seconds, send_signal, (pids, signal.SIGCONT))
        send_signal(pids, signal.SIGSTOP)
        thaw.start()
        try:
            yield
        finally:
            thaw.join()

    @contextmanager
    def _reloaded(self, server: str, dice: random.Random) -> Iterator[None]:
        os.kill(self.firewall.servers[server].pid, signal.SIGHUP)
        yield

    @contextmanager
    def _drained(self, server: str, dice: random.Random) -> Iterator[None]:
        self.firewall.call("drain", server=server, wait=dice.choice((0, 1)))
        yield
        self.firewall.call("undrain", server=server)

    def status(self) -> dict[str, Any]:
        """Waits until the controller is in charge. Raises if it or the switch has exited."""

        def when_ready() -> dict[str, Any] | None:
            for part in (SWITCH, CONTROLLER):
                self.parts()[part].check()
            try:
                status = self.firewall.status()
            except FanwallError:
                return None
            return status if status["ready"] else None

        return wait_until(when_ready, HUNG_SECONDS, self.label("the controller"))

    def troubles(self) -> Iterator[str]:
        for process in self.parts().values():
            process.check()
        status = self.status()
        yield from (f"{self.label('status')}: {each['message']}" for each in status["problems"])
        for name, server in status["servers"].items():
            if server["fenced"] or not server["live"]:
                yield f"{self.label(name)} is {'fenced' if server['live'] else 'down'}"
        if self.name and not status["pair"]["caught_up"]:
            yield f"{self.name} is not paired: {status['pair']}"
