"""The programs and the account that a server needs from its machine."""

import os
import pwd
import shutil
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fanwall.errors import FanwallError


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int

    @staticmethod
    def unprivileged(name: str | None = None) -> "Account":
        """The named account, or else `suricata` or `nobody`. Only root can become another."""
        if os.geteuid() != 0:
            return Account(os.geteuid(), os.getegid())
        for candidate in [name] if name else ["suricata", "nobody"]:
            try:
                entry = pwd.getpwnam(candidate)
            except KeyError:
                continue
            return Account(entry.pw_uid, entry.pw_gid)
        raise FanwallError(f'there is no account "{name or "nobody"}"; name another with --user')

    def prefix(self, *capabilities: str) -> list[str]:
        """A prefix to run a command as this account with only these capabilities, until we exit."""
        command = [find_program("setpriv", "util-linux"), "--no-new-privs", "--pdeathsig=KILL"]
        if os.geteuid() == 0:
            kept = ",".join(["-all", *(f"+{capability}" for capability in capabilities)])
            command += [f"--reuid={self.uid}", f"--regid={self.gid}", "--clear-groups"]
            command += [f"--{kind}={kept}" for kind in ("inh-caps", "ambient-caps", "bounding-set")]
        return [*command, "--"]


def find_program(name: str, package: str) -> str:
    path = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))
    if path is None:
        raise FanwallError(f"{name} is not installed; install the package {package}")
    return path


def run(*command: str | float | Path, stdin: str = "", timeout: float | None = None) -> str:
    """Runs a command and returns its output. If it fails, the error quotes its message."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words, input=stdin, capture_output=True, text=True, errors="replace", timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise FanwallError(f"{' '.join(words)}: no result after {timeout:g} s") from None
    if done.returncode:
        raise FanwallError(f"{' '.join(words)}: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def machine_identity() -> str:
    """Differs between machines, and outlasts a reboot."""
    with suppress(OSError):
        if identity := Path("/etc/machine-id").read_text().strip():
            return identity
    return socket.gethostname()
