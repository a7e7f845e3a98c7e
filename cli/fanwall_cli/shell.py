"""Opens p4runtime-shell on a switch. The shell pins an old protobuf, so it gets its own venv."""

import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.native import cache_dir

REQUIREMENT = "p4runtime-shell==0.0.6"

_TLS_OPTIONS = ("--cacert", "--cert", "--private-key")


def environment() -> Path:
    """The Python of the shell's venv, which the first use creates."""
    python_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    directory = cache_dir() / f"{REQUIREMENT.replace('==', '-')}-python{python_version}"
    python, finished = directory / "bin/python", directory / "finished"
    if finished.exists() and python.exists():
        return python
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            print(f"Installing {REQUIREMENT} into {directory}, once.", file=sys.stderr)
            _run(sys.executable, "-m", "venv", directory)
            _run(python, "-m", "pip", "install", "-q", "--disable-pip-version-check", REQUIREMENT)
            finished.touch()
    except OSError as error:
        raise FanwallError(
            f"cannot write {directory}: {error.strerror}; set XDG_CACHE_HOME to another place"
        ) from None
    return python


def _run(*command: str | Path) -> None:
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise FanwallError(
            f"cannot install {REQUIREMENT}, which needs python3-venv and a way to PyPI:\n"
            + (result.stderr or result.stdout).strip()[-1000:]
        )


def shell_command(
    address: str, device_id: int, tls_files: tuple[Path | None, ...], write: bool, beyond: int = 0
) -> list[str]:
    # The term is the high half of the election id. Term 0 makes the shell a read-only backup.
    # To write it must outbid the controller: by the clock, or by `beyond` if the clock went back.
    term = max(time.time_ns() // 1000, beyond + 1) if write else 0
    command = [str(environment()), "-m", "p4runtime_sh", "--grpc-addr", address]
    command += ["--device-id", str(device_id), "--election-id", f"{term},{os.getpid()}"]
    if all(tls_files):
        command.append("--ssl")
        for option, path in zip(_TLS_OPTIONS, tls_files, strict=True):
            command += [option, str(path)]
    return command


def beside(pid: int) -> list[str]:
    """A prefix to run a command in a process's network namespace, where a lab has its switch."""
    theirs = Path(f"/proc/{pid}/ns/net")
    try:
        # This file's inode identifies the namespace, and unlike ns/net it is readable without root.
        if Path(f"/proc/{pid}/net/dev").samefile("/proc/self/net/dev"):
            return []
        theirs.stat()
    except OSError:
        raise FanwallError(
            "the switch is in another network namespace; use sudo, or name it with --p4runtime"
        ) from None
    return ["nsenter", f"--net={theirs}", "--"]
