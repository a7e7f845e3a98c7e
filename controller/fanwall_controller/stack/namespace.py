"""The controller's hold on the stack's namespace, which a keeper process carries over restarts."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.stack.client import OWNER, Keeper
from fanwall.system import find_program, run

_PYTHON = (sys.executable, "-P", "-m")
_IP_SECONDS = 30


class Namespace:
    def __init__(self, socket: Path) -> None:
        """Joins the keeper that listens there, or starts one."""
        self._socket = socket.absolute()
        self._ip = find_program("ip", "iproute2")
        self._files: tuple[int, ...] = ()
        try:
            self.keeper = Keeper(self._socket)
            self._files = self.keeper.namespaces()
        except OSError:
            self.start_keeper()
            self._files = self.keeper.namespaces()

    def start_keeper(self) -> None:
        """Starts one in the namespace that we hold, or else in a new one."""
        arguments = [str(self._socket), os.environ.get(OWNER, ""), *map(str, self._files)]
        done = subprocess.run(
            [*_PYTHON, "fanwall.stack.keeper", *arguments],
            pass_fds=self._files,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise FanwallError(
                f"cannot make a network namespace: {done.stderr.strip()}; run the controller as"
                " root, or let it make user namespaces, as the current fanwall.service does"
            )
        self.keeper = Keeper(self._socket)

    def close(self) -> None:
        self.keeper.close()
        for file in self._files:
            os.close(file)

    def command(self, *words: str | Path) -> list[str]:
        return [*_PYTHON, "fanwall.stack.enter", str(self._socket), *map(str, words)]

    def ip(self, *commands: str) -> str:
        """Runs commands of iproute2, and returns their output as JSON."""
        batch = self.command(self._ip, "-json", "-force", "-batch", "-")
        try:
            return run(*batch, stdin="\n".join(commands), timeout=_IP_SECONDS)
        except FanwallError as error:
            cause = str(error).removeprefix(f"{' '.join(batch)}: ")
            cause = re.sub(
                r"\nCommand failed -:(\d+)", lambda m: f" ({commands[int(m[1]) - 1]})", cause
            )
            raise FanwallError(cause.replace("\n", "; ")) from None

    def set(self, settings: Mapping[str, int]) -> None:
        """Writes files in /proc/sys/net, less those that this kernel lacks."""
        for name, value in settings.items():
            with suppress(FileNotFoundError):
                file = self.keeper.open(f"/proc/sys/net/{name}", os.O_WRONLY)
                with os.fdopen(file, "w") as setting:
                    setting.write(str(value))
