"""A server on the box itself, in a namespace of its own at the far end of a veth."""

import json
import logging
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.policy.model import SHIM_ROOM
from fanwall_box.links import PRIVATE_GROUP, ip
from fanwall_box.part import Part
from fanwall_box.takeover import keep_machine_off
from fanwall_inspect.workspace import STATE_FILE
from fanwall_lab.firewall import SERVER_INTERFACE
from fanwall_lab.namespaces import Namespace, add_veth
from fanwall_lab.processes import Command
from fanwall_softswitch.interfaces import Interface

log = logging.getLogger(__name__)


class LocalServer:
    def __init__(
        self,
        name: str,
        port: int,
        mtu: int,
        directory: Path,
        command: Callable[[Path, int], Command],
    ) -> None:
        """`command` takes the server's log directory and the policy's MTU."""
        # A killed box's veths take a moment to vanish, so the next one's need other names.
        self.link = f"fw{os.getpid()}p{port}"
        self.wants_reload = False
        self._mtu, self._directory = mtu, directory
        self._namespace = Namespace.create()
        self.part = Part(name, self._namespace, lambda: command(directory, self._mtu))

    def connect(self, box: Namespace, cleanup: ExitStack) -> None:
        cleanup.callback(self._namespace.close)
        add_veth(box, self.link, self._namespace, SERVER_INTERFACE, self._mtu + SHIM_ROOM)
        cleanup.callback(self._disconnect)
        keep_machine_off([self.link])
        ip("link", "set", "dev", self.link, "group", PRIVATE_GROUP)
        box.keep_order(self.link)
        self._namespace.keep_order(SERVER_INTERFACE)

    def _disconnect(self) -> None:
        with suppress(FanwallError):  # it goes with the namespace anyway, but later
            ip("link", "delete", "dev", self.link)

    @property
    def is_ready(self) -> bool:
        try:
            state = json.loads((self._directory / STATE_FILE).read_text())
        except (OSError, ValueError):
            return False
        return bool(state["pid"] == self.part.state.pid and state["ready"])

    @property
    def needed_mtu(self) -> int | None:
        """The policy's MTU, if a commit has raised it. The controller then raises our link's."""
        with suppress(OSError):
            if (mtu := Interface(self.link).mtu - SHIM_ROOM) > self._mtu:
                return mtu
        return None

    def restart_with(self, mtu: int) -> None:
        log.info("restarting %s for an MTU of %d", self.part.name, mtu)
        self._mtu = mtu
        self._namespace.bring_up(SERVER_INTERFACE, mtu + SHIM_ROOM)
        self.part.start()

    def reload(self) -> None:
        self.wants_reload = False
        if self.part.process:
            os.kill(self.part.process.pid, signal.SIGHUP)
