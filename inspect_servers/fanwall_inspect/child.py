"""A process that the server starts, reads line by line, and ends."""

import asyncio
import contextlib
import signal
from asyncio.subprocess import PIPE, STDOUT, Process
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

_LONGEST_LINE = 1 << 20
_STOP_SECONDS = 30


class Child:
    def __init__(self, process: Process) -> None:
        self._process = process

    @staticmethod
    async def start(
        command: Sequence[str], *, cwd: Path | None = None, descriptors: Sequence[int] = ()
    ) -> "Child":
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=cwd,
            pass_fds=descriptors,
            stdin=PIPE,
            stdout=PIPE,
            stderr=STDOUT,
            limit=_LONGEST_LINE,
            start_new_session=True,  # Ctrl-C is for the server, which stops its children in order
        )
        return Child(process)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._process.returncode is None

    async def lines(self) -> AsyncIterator[str]:
        if self._process.stdout:
            async for line in self._process.stdout:
                yield line.decode(errors="replace").strip()

    def send(self, line: str) -> None:
        if self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(f"{line}\n".encode())

    def signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.send_signal(number)

    def set_timer_slack(self, seconds: float) -> None:
        """Lets the kernel prolong the main thread's sleeps by this much. 0 restores the default."""
        if self.is_running:
            with contextlib.suppress(OSError):
                Path(f"/proc/{self.pid}/timerslack_ns").write_text(str(int(seconds * 1e9)))

    async def wait(self) -> int:
        return await self._process.wait()

    async def stop(self) -> None:
        self.set_timer_slack(0)
        self.signal(signal.SIGTERM)
        self.signal(signal.SIGCONT)
        try:
            await asyncio.wait_for(self._process.communicate(), _STOP_SECONDS)
        except TimeoutError:
            self.signal(signal.SIGKILL)
            await self.wait()
