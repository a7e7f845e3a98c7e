"""Runs one firewall's switch, controller and servers, on interfaces that already exist."""

import json
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fanwall import api
from fanwall.errors import FanwallError
from fanwall.paths import control_socket, stack_socket
from fanwall.policy import load_policy
from fanwall.policy.model import Policy
from fanwall.stack.client import OWNER, Keeper, end_stack
from fanwall_lab.namespaces import Namespace
from fanwall_lab.processes import Command, Process, send_signal, stop_all
from fanwall_lab.switches import Switch, SwitchKind
from fanwall_lab.waiting import wait_until

FANWALL = (sys.executable, "-m", "fanwall_cli")
LAB_RULES = Path(__file__).with_name("lab.rules")
SERVER_INTERFACE = "eth0"

Word = str | int | float | Path
Report = Callable[[list[str]], None]  # takes the names of the parts that are still starting

PROFILES = {SwitchKind.EMBEDDED: "large", SwitchKind.BMV2: "standard"}
_READY_SECONDS = 900  # many servers, each loading a full rule set, may share a few cores


class UnusableSignatures(FanwallError):
    """A server will not be live until a commit gives it others."""


def switch_interface(port: int) -> str:
    return f"sw{port}"


def controller_command(policy_file: Path, switch: str, profile: str, *options: Word) -> Command:
    return [*FANWALL, "run", policy_file, "--p4runtime", switch, "--profile", profile, *options]


def server_command(
    signatures: Iterable[Path], directory: Path, mtu: int, *options: Word
) -> Command:
    """For a namespace that has SERVER_INTERFACE."""
    return [
        *(*FANWALL, "serve", "--interface", SERVER_INTERFACE),
        *(word for path in signatures for word in ("--signatures", path)),
        *("--log-dir", directory, "--mtu", mtu),
        *options,
    ]


def late_servers(socket: Path, names: Iterable[str]) -> list[str] | None:
    """Those of the servers that are not live yet. None until the controller is in charge.

    Raises if one of them cannot load the policy's signatures.
    """
    try:
        status = api.call("status", socket=socket)
    except FanwallError:
        return None
    if not status["ready"]:
        return None
    late = [name for name in names if not status["servers"][name]["live"]]
    for problem in status["problems"]:
        if problem["kind"] == "signatures" and problem["server"] in late and status["signatures"]:
            raise UnusableSignatures(problem["message"])
    return late


@dataclass(frozen=True, kw_only=True)
class Settings:
    policy_file: Path
    switch: SwitchKind
    servers: int | None = None  # how many to run; None for all in the policy
    signatures: Path | None = None
    spread: str = "auto"
    profile: str | None = None  # table sizes; None for the largest that suit the switch
    switch_options: tuple[str, ...] = ()  # extra options for the switch's command
    controller_options: tuple[str, ...] = ()  # extra options for `fanwall run`
    server_options: tuple[str, ...] = ()  # extra options for `fanwall serve`

    @cached_property
    def policy(self) -> Policy:
        policy = load_policy(self.policy_file)
        return policy if self.servers is None else policy.with_servers(self.servers)

    def refuse_overridden(self, given: object) -> None:
        """Refuses a --signatures that the policy's would silently replace."""
        if given and self.policy.signatures:
            raise FanwallError(
                f"{self.policy_file} names its own signatures; leave out --signatures, or change"
                " the policy's inspection.signatures"
            )

    def switch_arguments(self) -> list[str]:
        return [*self.switch_options, *shlex.split(os.environ.get("FANWALL_SWITCH_OPTIONS", ""))]


def _runs(part: Process | None) -> bool:
    return part is not None and part.exit_code is None


class Firewall:
    """Starts and stops the parts: the switch, the controller and the servers.

    `namespace` has switch_interface(port) for each port, and each of `server_namespaces` has
    SERVER_INTERFACE. All files go to `directory`, unless the logs or the control socket are given
    a place of their own. A server in `cgroups` joins its cgroup once its rules are loaded.
    """

    def __init__(
        self,
        settings: Settings,
        directory: Path,
        namespace: Namespace,
        server_namespaces: Mapping[str, Namespace],
        *,
        logs: Path | None = None,
        run_directory: Path | None = None,
    ) -> None:
        self.settings = settings
        self.directory = directory.absolute()
        self.logs = (logs or directory).absolute()
        self.run_directory = (run_directory or directory).absolute()
        self.cgroups: Mapping[str, Path] = {}
        self.namespace = namespace
        self.server_namespaces = server_namespaces
        self.switch: Switch | None = None
        self.controller: Process | None = None
        self.servers: dict[str, Process] = {}
        self._frozen: list[int] = []

    @property
    def control_socket(self) -> Path:
        return self.run_directory / control_socket().name

    @property
    def environment(self) -> dict[str, str]:
        """The variables that aim a `fanwall` command at this firewall."""
        return {
            "FANWALL_RUN_DIR": str(self.run_directory),
            "FANWALL_STATE_DIR": str(self.directory / "state"),
        }

    @property
    def parts(self) -> list[Process]:
        return [part for part in (self.switch, self.controller, *self.servers.values()) if part]

    def start(self) -> None:
        """Starts each part that is not running. Follow with wait_ready()."""
        self.start_all_but_controller()
        if not _runs(self.controller):
            self.start_controller()

    def start_all_but_controller(self) -> None:
        for name in self.server_namespaces:
            if not _runs(self.servers.get(name)):
                self.start_server(name)
        if not _runs(self.switch):
            self.start_switch()

    def start_switch(self) -> Switch:
        """Starts the switch, or replaces it by an empty one at the same address."""
        grpc_port = 0
        if self.switch:
            self.switch.stop()
            grpc_port = self.switch.grpc_port
        ports = {port: switch_interface(port) for port in self.settings.policy.port_mtus}
        log = self.logs / "switch.log"
        kind, options = self.settings.switch, self.settings.switch_arguments()
        self.switch = Switch(kind, self.namespace, ports, log, grpc_port, options)
        self.switch.wait_listening()
        return self.switch

    def start_controller(self) -> Process:
        """Starts the controller, or replaces it."""
        assert self.switch
        if self.controller:
            self.controller.stop()
        settings = self.settings
        profile = settings.profile or PROFILES[settings.switch]
        command = controller_command(
            settings.policy_file,
            self.switch.address,
            profile,
            *("--spread", settings.spread),
            *(() if settings.servers is None else ("--servers", settings.servers)),
            *("--log-dir", self.logs),
            *settings.controller_options,
        )
        self.controller = self.namespace.start(
            "the controller",
            command,
            self.logs / "controller.log",
            {**self.environment, OWNER: str(os.getpid())},
        )
        return self.controller

    def start_server(self, name: str) -> Process:
        """Starts a server, or replaces it."""
        assert self.settings.signatures
        self.stop_server(name)
        directory = self.server_directory(name)
        command = server_command(
            [self.settings.signatures],
            directory,
            self.settings.policy.mtu,
            *(("--cgroup", self.cgroups[name]) if name in self.cgroups else ()),
            *self.settings.server_options,
        )
        self.servers[name] = self.server_namespaces[name].start(
            f"server {name}", command, directory / "server.log", {"FANWALL_RUN_DIR": str(directory)}
        )
        return self.servers[name]

    def restart_server(self, name: str) -> None:
        """Waits for the controller to miss the server, so that `live` refers to the new one."""
        self.stop_server(name)
        wait_until(lambda: not self.status()["servers"][name]["live"], what=f"{name} to be missed")
        self.start_server(name)
        self.wait_ready()

    def stop_server(self, name: str) -> None:
        if server := self.servers.pop(name, None):
            server.stop()

    def server_directory(self, name: str) -> Path:
        """The server's --log-dir."""
        return self.logs / "servers" / name

    def alerts(self) -> list[dict[str, Any]]:
        """The EVE alerts of all servers so far, each with its `server` added."""
        events = [
            json.loads(line) | {"server": name}
            for name in self.server_namespaces
            for log in self.server_directory(name).glob("eve.json")
            for line in log.read_bytes().split(b"\n")[:-1]
        ]
        return [event for event in events if event["event_type"] == "alert"]

    def status(self) -> dict[str, Any]:
        status: dict[str, Any] = self.call("status")
        return status

    def call(self, operation: str, **arguments: object) -> Any:
        return api.call(operation, socket=self.control_socket, **arguments)

    def wait_ready(self, report: Report = lambda late: None) -> None:
        """Waits for the controller and every started server, reporting those not yet ready."""
        late: list[Process] = []

        def ready() -> bool:
            for part in self.parts:
                part.check()
            late[:] = self._late_parts()
            if late:
                report([part.name for part in late])
            return not late

        try:
            wait_until(ready, _READY_SECONDS)
        except UnusableSignatures:
            raise
        except FanwallError:
            for part in self.parts:
                part.check()
            raise late[0].failure(f"is not ready after {_READY_SECONDS} s") from None

    def _late_parts(self) -> list[Process]:
        assert self.controller
        late = late_servers(self.control_socket, self.servers)
        return [self.controller] if late is None else [self.servers[name] for name in late]

    def freeze(self) -> None:
        """Stops every process, the stack's too. As when a machine hangs, no socket is closed."""
        if not self._frozen:
            self._frozen = [pid for part in self.parts for pid in part.family()]
            self._frozen += self._stack_processes()
            send_signal(self._frozen, signal.SIGSTOP)

    def thaw(self) -> None:
        send_signal(self._frozen, signal.SIGCONT)
        self._frozen = []

    def kill(self) -> None:
        """Kills every process. All are frozen first, so that none can say goodbye."""
        self.freeze()
        send_signal(self._frozen, signal.SIGKILL)
        self._frozen = []
        stop_all(self.parts)

    def kill_controller(self) -> None:
        """Kills that one process, as a crash would. Its children are left to notice."""
        if self.controller and _runs(self.controller):
            os.kill(self.controller.pid, signal.SIGKILL)
            self.controller.wait(_READY_SECONDS)

    def _stack_processes(self) -> list[int]:
        with (
            suppress(OSError),
            closing(Keeper(self.run_directory / stack_socket().name)) as keeper,
            os.fdopen(keeper.open("/proc/self/ns/net")) as file,
            Namespace(f"/proc/self/fd/{file.fileno()}") as stack,
        ):
            return stack.processes()
        return []

    def stop(self) -> None:
        self.thaw()
        stop_all(self.parts)
        end_stack(self.run_directory)
