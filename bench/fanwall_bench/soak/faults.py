"""The faults of a soak. Each is a context: the fault lasts while that is open."""

import json
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall_bench.soak.exchanges import HUNG_SECONDS, PART_FAILED, Results
from fanwall_inspect.workspace import STATE_FILE
from fanwall_lab.firewall import Firewall, late_servers
from fanwall_lab.lab import Lab
from fanwall_lab.nodes import Host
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
    restarts: bool = False  # whether a process of the victim ends

    @property
    def stops_commands(self) -> bool:
        return self.victim in (SWITCH, CONTROLLER)


class Faults:
    def __init__(self, lab: Lab, results: Results) -> None:
        self._lab, self._results = lab, results
        self._logs: dict[Path, int] = {}  # how many of each have been set aside

    @property
    def _firewall(self) -> Firewall:
        return self._lab.firewall

    def parts(self) -> dict[str, Process]:
        firewall = self._firewall
        assert firewall.switch and firewall.controller
        return {SWITCH: firewall.switch, CONTROLLER: firewall.controller, **firewall.servers}

    def all(self) -> Iterator[Fault]:
        for part in (SWITCH, CONTROLLER):
            yield Fault(f"{part} killed", part, 2, partial(self._ended, part, True), True)
            yield Fault(f"{part} stopped", part, 1, partial(self._ended, part, False), True)
            yield Fault(f"{part} frozen", part, 0.5, partial(self._frozen, part, None))
        servers = list(self._firewall.servers)
        for name in servers:
            share = 2 / len(servers)
            yield Fault("server killed", name, share, partial(self._ended, name, True), True)
            yield Fault("server stopped", name, share / 2, partial(self._ended, name, False), True)
            yield Fault("server frozen", name, share, partial(self._frozen, name, None))
            yield Fault("server reloaded", name, share / 2, partial(self._reloaded, name))
            if len(servers) > 1:
                yield Fault("server drained", name, share, partial(self._drained, name))
            for program in ("Suricata", "agent"):
                killed = partial(self._program_killed, name, program)
                frozen = partial(self._frozen, name, program)
                yield Fault(f"{program} killed", name, share / 2, killed, True)
                yield Fault(f"{program} frozen", name, share / 2, frozen)
        routes = self._firewall.settings.policy.routes
        uplinks = dict.fromkeys(route.interface.name for route in routes if route.length == 0)
        for name in uplinks:
            yield Fault("uplink silent", name, 1, partial(self._silent, self._lab.hosts[name]))

    def programs(self, server: str) -> dict[str, list[int]]:
        state = json.loads((self._firewall.server_directory(server) / STATE_FILE).read_text())
        return {"Suricata": state["suricata"], "agent": state["agents"]}

    @contextmanager
    def _ended(self, part: str, is_killed: bool, dice: random.Random) -> Iterator[None]:
        firewall, process = self._firewall, self.parts()[part]
        if is_killed:
            process.signal_all(signal.SIGKILL)
        process.stop()
        self.check_log(process)
        self._logs[process.log] = number = self._logs.get(process.log, 0) + 1
        process.log.rename(f"{process.log}.{number}")
        yield
        if part == SWITCH:
            firewall.start_switch()
        elif part == CONTROLLER:
            firewall.settings = replace(firewall.settings, spread=dice.choice(("always", "auto")))
            self._results.note(f"  with --spread {firewall.settings.spread}")
            firewall.start_controller()
        else:
            firewall.start_server(part)
            wait_until(lambda: self._runs(part), HUNG_SECONDS, f"{part} to start")

    def _runs(self, server: str, besides: Sequence[int] = ()) -> bool:
        process = self._firewall.servers[server]
        process.check()
        state = self._firewall.server_directory(server) / STATE_FILE
        if not state.exists() or not json.loads(state.read_text())["ready"]:
            return False
        pids = {pid for pids in self.programs(server).values() for pid in pids}
        return pids <= set(descendants(process.pid)) - set(besides)

    @contextmanager
    def _program_killed(self, server: str, program: str, dice: random.Random) -> Iterator[None]:
        pids = self.programs(server)[program]
        send_signal(pids, signal.SIGKILL)
        yield
        wait_until(lambda: self._runs(server, pids), HUNG_SECONDS, f"{server} to restart {program}")

    @contextmanager
    def _frozen(self, part: str, program: str | None, dice: random.Random) -> Iterator[None]:
        """It thaws by a timer, since a command that is given meanwhile may wait for it."""
        root = self.parts()[part].pid
        pids = self.programs(part)[program] if program else [root, *descendants(root)]
        seconds = dice.uniform(0.2, _LONGEST_FREEZE)
        self._results.note(f"  for {seconds:.1f} s")
        thaw = threading.Timer(seconds, send_signal, (pids, signal.SIGCONT))
        send_signal(pids, signal.SIGSTOP)
        thaw.start()
        try:
            yield
        finally:
            thaw.join()

    @contextmanager
    def _reloaded(self, server: str, dice: random.Random) -> Iterator[None]:
        os.kill(self._firewall.servers[server].pid, signal.SIGHUP)
        yield

    @contextmanager
    def _drained(self, server: str, dice: random.Random) -> Iterator[None]:
        self._firewall.call("drain", server=server, wait=dice.choice((0, 1)))
        yield
        self._firewall.call("undrain", server=server)

    @contextmanager
    def _silent(self, host: Host, dice: random.Random) -> Iterator[None]:
        """It lasts long enough for a probe to withdraw the route."""
        host.go_silent()
        time.sleep(dice.uniform(1, 4))
        yield
        host.come_back()

    def await_controller(self) -> None:
        def is_in_charge() -> bool:
            self.parts()[CONTROLLER].check()
            return late_servers(self._firewall.control_socket, ()) is not None

        wait_until(is_in_charge, HUNG_SECONDS, "the controller")

    def await_recovery(self) -> None:
        try:
            wait_until(lambda: not self.troubles(), HUNG_SECONDS)
        except FanwallError:
            if troubles := self.troubles():
                raise FanwallError(f"after {HUNG_SECONDS} s, {'; '.join(troubles)}") from None

    def troubles(self) -> list[str]:
        for process in self.parts().values():
            process.check()
        self.await_controller()
        status = self._firewall.status()
        servers = status.get("servers", {})
        return [
            *(() if status["ready"] else ["the controller is not ready"]),
            *(problem["message"] for problem in status["problems"]),
            *(f"{name} is not live" for name, server in servers.items() if not server["live"]),
            *(f"{name} is fenced" for name, server in servers.items() if server["fenced"]),
        ]

    def check_log(self, process: Process) -> None:
        _, found, rest = process.output().partition("Traceback (most recent call last)")
        if found:
            self._results.fail(PART_FAILED, f"{process.name} logged a traceback{rest[:2000]}")
