"""Starts the parts, keeps them running, and leaves the machine as it was found."""

import fcntl
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fanwall import api
from fanwall.errors import FanwallError
from fanwall.parts import parts_file, write_parts
from fanwall.paths import control_socket, run_dir
from fanwall.policy.cabling import Cabling
from fanwall.rpc.connection import UNIX
from fanwall.stack.client import OWNER, end_stack
from fanwall.text import counted
from fanwall_box import layout
from fanwall_box.links import ip, read_links
from fanwall_box.local_server import LocalServer
from fanwall_box.part import Part
from fanwall_box.takeover import Takeover
from fanwall_controller.pair.key import read_key
from fanwall_inspect.suricata.site_settings import machine_memory
from fanwall_lab.firewall import (
    PROFILES,
    UnusableSignatures,
    controller_command,
    late_servers,
    server_command,
)
from fanwall_lab.interrupts import unwind_on_signals
from fanwall_lab.namespaces import Namespace
from fanwall_lab.processes import Command, require, stop_all
from fanwall_lab.switches import SwitchKind, switch_command

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_HANDOVER_SECONDS = 15


@dataclass(frozen=True, kw_only=True)
class Options:
    policy_file: Path
    server_logs: Path
    devices: Sequence[str] = ()  # each NAME=NIC
    force: bool = False
    servers: int | None = None  # local ones; None for as many as fit
    signatures: Sequence[Path] = ()
    controller_options: Command = ()
    server_options: Command = ()


def up(options: Options) -> None:
    """Returns on SIGTERM, SIGINT or SIGHUP. Raises if a part ends before all have been ready."""
    if os.geteuid() != 0:
        raise FanwallError("`fanwall up` needs root to take the NICs; run it with sudo")
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
    os.environ["PYTHONSAFEPATH"] = "1"  # or `python -m` would import from the working directory
    require("ip", "ss", "ethtool", "nsenter", "setpriv")
    has_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    unwind_on_signals()
    if has_nohup:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    cleanup = ExitStack()
    with suppress(SystemExit):
        try:
            _Box(options, cleanup).run()
        finally:
            # Children inherit this, so another Ctrl-C cannot stop an `ip` that restores a NIC.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            cleanup.close()
    log.info("stopped")


def _lock(cleanup: ExitStack) -> None:
    """Refuses to run beside another `fanwall up`, or a controller, in the same run directory."""

    def locked(path: Path, holder: str) -> IO[str]:
        path.touch(0o600)  # whoever can open it can lock it
        file = cleanup.enter_context(path.open())
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FanwallError(
                f"{holder} is already running in {run_dir()}; stop it first,"
                " or change its policy with `fanwall commit`"
            ) from None
        return file

    try:
        run_dir().mkdir(parents=True, exist_ok=True)
        locked(run_dir() / "up.lock", "`fanwall up`")
        locked(control_socket().with_suffix(".lock"), "a controller").close()
    except OSError as error:
        raise FanwallError(f"cannot use {run_dir()}: {error.strerror}") from None


class _Box:
    def __init__(self, options: Options, cleanup: ExitStack) -> None:
        self._options, self._cleanup = options, cleanup
        self._systemd = os.environ.pop("NOTIFY_SOCKET", None)
        self._servers: dict[int, LocalServer] = {}  # by port
        self._parts: list[Part] = []
        self._attached: dict[int, str] = {}  # the interfaces that the switch was started with
        signal.signal(signal.SIGUSR2, self._ask_reload)
        # Not a loopback port, by which any account could control the switch.
        self._switch_socket = run_dir().absolute() / "switch.sock"
        _lock(cleanup)
        self._takeover = cleanup.enter_context(closing(Takeover(run_dir() / "nics.json")))
        policy = layout.starting_policy(options.policy_file)
        if policy.pair:  # without these it could take no role, and so would forward nothing
            read_key(options.policy_file.parent / policy.pair.key)
            require("keepalived")
        nics = layout.choose_nics(policy, options.devices, options.force)
        self._cabling: Cabling = layout.choose_cabling(
            policy, nics, options.servers, options.signatures
        )
        self._policy = self._cabling.fit(policy, policy.ids)
        self._mtus = {nic.name: self._policy.port_mtus[port] for port, nic in nics.items()}
        self._interfaces = set(socket.if_nameindex())

    def run(self) -> None:
        self._connect()
        for part in self._parts:
            part.start()
        self._publish()
        self._wait_ready()
        while True:
            time.sleep(_TICK_SECONDS)
            if any([part.keep_running() for part in self._parts]):  # noqa: C419 (each must run)
                self._publish()
            try:
                self._follow_links()
                self._follow_servers()
            except (OSError, FanwallError) as error:
                log.error("%s", error)

    def _connect(self) -> None:
        cleanup, cabling, policy = self._cleanup, self._cabling, self._policy
        self._takeover.take(self._mtus)
        if "UP" not in read_links()["lo"]["flags"]:  # as in a new namespace; the metrics need it
            ip("link", "set", "lo", "up")
            cleanup.callback(ip, "link", "set", "lo", "down")
        here = cleanup.enter_context(Namespace.current())
        for port, name in cabling.local_servers.items():
            directory = self._options.server_logs / name
            server = LocalServer(name, port, policy.mtu, directory, self._server_command)
            server.connect(here, cleanup)
            self._servers[port] = server
        self._switch = Part("switch", here, self._switch_command)
        controller = Part("controller", here, self._controller_command, {OWNER: str(os.getpid())})
        self._parts = [self._switch, controller, *(each.part for each in self._servers.values())]
        cleanup.callback(self._stop)
        ports = ", ".join(f"port {port} on {nic.name}" for port, nic in cabling.nics.items())
        log.info("starting with %s, and %s", ports, counted(len(self._servers), "local server"))

    def _switch_command(self) -> Command:
        """Leaves out a NIC that has been unplugged, so that the other ports still work."""
        links = {port: nic.name for port, nic in self._cabling.nics.items()}
        links |= {port: server.link for port, server in self._servers.items()}
        present = {name for _, name in socket.if_nameindex()}
        self._attached = {port: name for port, name in links.items() if name in present}
        return switch_command(SwitchKind.EMBEDDED, f"{UNIX}{self._switch_socket}", self._attached)

    def _controller_command(self) -> Command:
        return controller_command(
            self._options.policy_file,
            f"{UNIX}{self._switch_socket}",
            PROFILES[SwitchKind.EMBEDDED],
            *("--cabling", self._cabling.encode()),
            *self._options.controller_options,
        )

    def _server_command(self, directory: Path, mtu: int) -> Command:
        return server_command(
            self._options.signatures or filter(Path.exists, [layout.DEFAULT_SIGNATURES]),
            directory,
            mtu,
            *("--memory", machine_memory() // len(self._servers) >> 20),
            *self._options.server_options,
        )

    def _wait_ready(self) -> None:
        try:
            while late_servers(control_socket(), self._cabling.local_servers.values()) != []:
                for part in self._parts:
                    part.check()
                time.sleep(2 * _TICK_SECONDS)
        except UnusableSignatures as error:  # only a commit can mend them, so the box must run
            log.error("%s", error)
        log.info("the firewall is up; see `fanwall status`")
        if self._systemd:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, suppress(OSError):
                is_abstract = self._systemd.startswith("@")
                systemd.sendto(
                    b"READY=1", "\0" + self._systemd[1:] if is_abstract else self._systemd
                )

    def _follow_links(self) -> None:
        """Takes a NIC that was unplugged and is back. A switch that had it reopens it by itself."""
        before, self._interfaces = self._interfaces, set(socket.if_nameindex())
        new = {name for _, name in self._interfaces - before}
        if back := {name: mtu for name, mtu in self._mtus.items() if name in new}:
            log.info("%s is back", ", ".join(back))
            self._takeover.take(back)
            if back.keys() - self._attached.values():
                self._switch.start()
                self._publish()

    def _follow_servers(self) -> None:
        """Restarts one server at a time for a larger MTU, so that the others go on inspecting."""
        servers = self._servers.values()
        for server in servers:
            if server.wants_reload and server.is_ready:
                server.reload()
            mtu = server.needed_mtu
            if mtu and all(each.is_ready or each.needed_mtu for each in servers):
                server.restart_with(mtu)
                self._publish()

    def _ask_reload(self, *_: object) -> None:
        for server in self._servers.values():
            server.wants_reload = True

    def _publish(self) -> None:
        write_parts({part.name: part.state for part in self._parts})

    def _hand_over(self) -> None:
        """Spares a pair's sessions the pause until the standby would miss this box."""
        with suppress(FanwallError):  # the controller is down
            if (api.call("status").get("pair") or {}).get("role") == "active":
                try:
                    api.call("failover")
                    log.info("handed over to the standby")
                except FanwallError as error:
                    log.warning("cannot hand over: %s", error)

    def _stop(self) -> None:
        # In a thread, so that a controller that hangs cannot keep the NICs from being given back.
        handing_over = threading.Thread(target=self._hand_over, daemon=True)
        handing_over.start()
        handing_over.join(_HANDOVER_SECONDS)
        stop_all([part.process for part in self._parts if part.process])
        end_stack(run_dir())
        for file in (parts_file(), self._switch_socket):
            file.unlink(missing_ok=True)
