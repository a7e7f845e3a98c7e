"""A process of the box, which is started again whenever it ends."""

import logging
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.parts import PartState
from fanwall.text import printable
from fanwall_lab.namespaces import Namespace
from fanwall_lab.processes import Command, Process

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
_HEALTHY_SECONDS = 30  # a part that has run for so long is restarted at once
_KEPT_LINES = 12
_TIME = re.compile(r"^\d{4}-\d\d-\d\d [\d:,]{12} ")  # our log adds its own


class Part:
    """Its output goes to our log, each line under its name."""

    def __init__(
        self,
        name: str,
        namespace: Namespace,
        command: Callable[[], Command],
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self.state = PartState()
        self.process: Process | None = None
        self._namespace, self._command, self._env = namespace, command, env
        self._last_lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._relay = threading.Thread()
        self._started = self._due = self._pause = 0.0

    def start(self) -> None:
        """Starts the part, or replaces it. For the main thread only, as a part ends with that."""
        self._stop()
        self._started = time.monotonic()
        reading, writing = os.pipe()
        self._relay = threading.Thread(target=self._keep_relaying, args=[reading], daemon=True)
        self._relay.start()
        try:
            pipe = Path(f"/proc/self/fd/{writing}")
            self.process = self._namespace.start(self.name, self._command(), pipe, self._env)
        finally:
            os.close(writing)
        self.state.pid = self.process.pid

    def _stop(self) -> None:
        if self.process:
            self.process.stop()
        self.process = self.state.pid = None

    def _keep_relaying(self, pipe: int) -> None:
        with os.fdopen(pipe, errors="replace") as lines:
            for line in lines:
                self._last_lines.append(text := printable(_TIME.sub("", line.rstrip())))
                log.info("%s: %s", self.name, text)

    def _ending(self) -> str | None:
        code = self.process.exit_code if self.process else None
        if code is None:
            return None
        return f"exited with status {code}" if code >= 0 else f"died of signal {-code}"

    def check(self) -> None:
        """Raises if the part has ended, with its last words."""
        if ending := self._ending():
            self._relay.join(1)
            words = self._last_lines or ["(no output)"]
            raise FanwallError("\n  ".join([f"{self.name} {ending}:", *words]))

    def keep_running(self) -> bool:
        """Restarts the part if it has ended and its pause is over. Returns True on a change."""
        if ending := self._ending():
            self._stop()
            self._back_off(ending)
            return True
        if self.process or time.monotonic() < self._due:
            return False
        try:
            self.start()
        except (OSError, FanwallError) as error:  # as when the machine is out of memory
            self._back_off(f"could not be started ({error})")
        return True

    def _back_off(self, cause: str) -> None:
        if time.monotonic() - self._started > _HEALTHY_SECONDS:
            self._pause = 0
        log.error("%s %s; restarting it in %g s", self.name, cause, self._pause)
        self._due = time.monotonic() + self._pause
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        self.state.deaths += 1
        self.state.died_at, self.state.cause = time.time(), cause
