"""Keeps one program running in the stack, without root, for as long as the controller lives."""

import asyncio
import logging
import os
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.system import Account, find_program
from fanwall.text import printable
from fanwall_controller.stack.stack import Stack

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0  # seconds before a restart
_HEALTHY_SECONDS = 2
_GRACE_SECONDS = 2
_LINES_A_MINUTE = 60  # in the log; any client can make these programs write one
_LONGEST_LINE = 500
# setpriv's signal for a parent's death never comes if the parent has died already.
_IF_PARENT_LIVES = '[ "$PPID" = "$0" ] && exec "$@"'


def account() -> Account:
    return Account.unprivileged("nobody")


class Program:
    def __init__(
        self,
        stack: Stack,
        events: Counter[str],
        *,
        name: str,
        package: str,
        restart_event: str,
        command: Callable[[], Sequence[str]],
        capabilities: Sequence[str],
        directory: Path,
        prepare: Callable[[], Awaitable[None]],
        on_line: Callable[[str], bool],
    ) -> None:
        """`prepare` writes its files before each start. Lines for which `on_line` is true are
        left out of the log.
        """
        self.problem: str | None = None
        self._stack, self._events, self._name = stack, events, name
        self._command, self._capabilities, self._directory = command, capabilities, directory
        self._prepare, self._on_line = prepare, on_line
        self._package, self._restart_event = package, restart_event
        self._process: asyncio.subprocess.Process | None = None
        self._last_line = ""
        self._minute, self._lines = 0.0, 0
        self._task: asyncio.Task[None] | None = None

    def start(self, tasks: asyncio.TaskGroup) -> None:
        self._task = tasks.create_task(self._keep_running())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def restart(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.terminate()

    def kill(self) -> None:
        """For a program that hangs. Its children go too, and it is started again."""
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _keep_running(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            try:
                cause = await self._run()
            except (FanwallError, OSError) as error:
                cause = str(error)
            pause = min(pause * 2, _LONGEST_PAUSE) if self.problem else _FIRST_PAUSE
            problem = f"{self._name} is not running, and will be tried again: {cause}"
            if problem != self.problem:
                log.error("%s", problem)
            self.problem = problem
            self._events[self._restart_event] += 1
            await asyncio.sleep(pause)

    async def _run(self) -> str:
        """Returns how the program ended."""
        program, *arguments = self._command()
        words = self._stack.command(
            *account().prefix(*self._capabilities),
            *("/bin/sh", "-c", _IF_PARENT_LIVES, str(os.getpid())),
            *(find_program(program, self._package), *arguments),
        )
        self._directory.mkdir(parents=True, exist_ok=True)
        self._directory.chmod(0o755)
        await self._prepare()
        self._last_line = ""
        process = self._process = await asyncio.create_subprocess_exec(
            *words,
            cwd=self._directory,  # its account may not be able to pass the directories above
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for the controller
        )
        healthy = asyncio.get_running_loop().call_later(_HEALTHY_SECONDS, self._clear_problem)
        try:
            assert process.stdout
            with suppress(ValueError):  # a line without an end
                async for line in process.stdout:
                    self._hear(line[:_LONGEST_LINE].decode(errors="replace").strip())
                await process.wait()
        finally:
            healthy.cancel()
            code = await _end(process)
            self._process = None
        if code < 0:
            return f"it died of signal {-code}"
        return f"it exited with status {code}" + (self._last_line and f": {self._last_line}")

    def _clear_problem(self) -> None:
        self.problem = None

    def _hear(self, line: str) -> None:
        if not line or self._on_line(line):
            return
        self._last_line, now = printable(line), time.monotonic()
        if now > self._minute + 60:
            self._minute, self._lines = now, 0
        self._lines += 1
        if self._lines <= _LINES_A_MINUTE:
            log.info("%s", self._last_line)


async def _end(process: asyncio.subprocess.Process) -> int:
    with suppress(ProcessLookupError):
        process.terminate()
        try:
            await asyncio.wait_for(process.wait(), _GRACE_SECONDS)
        except TimeoutError:
            process.kill()
    return await process.wait()
