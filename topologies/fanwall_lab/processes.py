"""Child processes that keep a log and never outlive their owner."""

import os
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from fanwall.errors import FanwallError
from fanwall_lab.waiting import wait_until

Command = Sequence[str | int | float | Path]

_GRACE_SECONDS = 10
_QUOTED_LINES = 12
_DEBIAN_PACKAGES = {
    "dnsmasq": "dnsmasq-base",
    "ifconfig": "net-tools",
    "ip": "iproute2",
    "iptables-nft": "iptables",
    "mnexec": "mininet",
    "nft": "nftables",
    "nsenter": "util-linux",
    "ping": "iputils-ping",
    "setpriv": "util-linux",
    "ss": "iproute2",
}


def require(*programs: str) -> None:
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        packages = sorted({_DEBIAN_PACKAGES.get(program, program) for program in missing})
        raise FanwallError(
            f"not on PATH: {', '.join(missing)}; on Debian, install {' '.join(packages)}"
        )


def descendants(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                children += map(int, (thread / "children").read_text().split())
    return [each for child in children for each in (child, *descendants(child))]


def threads(pid: int) -> dict[int, str]:
    """The names of a process's threads, by thread id."""
    names = Path(f"/proc/{pid}/task").glob("*/comm")
    return {int(name.parent.name): name.read_text().strip() for name in names}


def send_signal(pids: Sequence[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


class Process:
    """A command in a process group of its own, with its output in `log`.

    The kernel kills it when the *thread* that started it ends, so a killed owner leaves nothing.
    """

    def __init__(
        self, name: str, command: Command, log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as output:
            self._child = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", "--", *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
                start_new_session=True,
            )
        self.pid = self._child.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def exit_code(self) -> int | None:
        """None while the process runs. If a signal killed it, the negated signal number."""
        if self._child.returncode is not None:
            return self._child.returncode
        # Only stop() reaps the process, so that its id is not reused before stop() signals it.
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def failure(self, what: str) -> FanwallError:
        """An error that quotes the end of the log, where the cause usually is."""
        lines = self.output().splitlines()[-_QUOTED_LINES:]
        return FanwallError("\n  ".join([f"{self.name} {what}:", *(lines or ["(no output)"])]))

    def check(self) -> None:
        """Raises if the process has exited."""
        code = self.exit_code
        if code is not None:
            how = f"exited with status {code}" if code >= 0 else f"died of signal {-code}"
            raise self.failure(how)

    def wait(self, timeout: float) -> int | None:
        """The exit code, or None if the process still runs after `timeout` seconds."""
        if self.exit_code is None:
            with os.fdopen(os.pidfd_open(self.pid)) as ended:
                poll = select.poll()
                poll.register(ended, select.POLLIN)
                poll.poll(max(timeout, 0) * 1000)
        return self.exit_code

    def wait_for_output(self, text: str, timeout: float = 60) -> None:
        def printed() -> bool:
            ended = self.exit_code is not None
            if text in self.output():
                return True
            if ended:
                self.check()
            return False

        wait_until(printed, timeout, f'{self.name} to print "{text}"')

    def signal_all(self, number: int) -> None:
        """Signals the process and all its descendants, as tests do to crash or freeze a part."""
        send_signal(self.family(), number)

    def family(self) -> list[int]:
        """The ids of the process and all its descendants. None once it has been stopped."""
        return [self.pid, *descendants(self.pid)] if self._child.returncode is None else []

    def stop(self) -> None:
        stop_all([self])


def stop_all(processes: Sequence[Process]) -> None:
    """Sends each process SIGTERM, then kills whatever remains after a grace period."""
    running = [process for process in processes if process._child.returncode is None]
    for process in running:
        process.signal_all(signal.SIGCONT)
        os.kill(process.pid, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in running:
        process.wait(deadline - time.monotonic())
        process.signal_all(signal.SIGKILL)
        os.killpg(process.pid, signal.SIGKILL)
        process._child.wait()
