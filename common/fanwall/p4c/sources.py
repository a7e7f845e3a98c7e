"""What goes into a compilation, and a stamp that shows whether its output is up to date."""

import hashlib
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.headers import P4SRC

STAMP = "sources.sha256"
QUIET = "--Wdisable=unused"  # headers.p4 also has constants for Python and C

_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


@dataclass(frozen=True)
class Profile:
    name: str
    shell: str
    sizes: tuple[str, ...] = ()  # NAME=VALUE, overriding sizes.p4

    @property
    def defines(self) -> list[str]:
        return [f"-D{size}" for size in self.sizes]

    def digest(self, directory: Path = P4SRC) -> str:
        """Covers the sizes, the shell and all that it includes."""
        digest = hashlib.sha256(repr(self.sizes).encode())
        names = [self.shell]
        for name in names:
            text = (directory / name).read_text()
            digest.update(text.encode())
            names += [included for included in _INCLUDE.findall(text) if included not in names]
        return digest.hexdigest()

    def stamp(self, output: Path) -> None:
        (output / STAMP).write_text(self.digest() + "\n")

    def is_current(self, output: Path) -> bool:
        stamp = output / STAMP
        return stamp.exists() and stamp.read_text().strip() == self.digest()


def run_tool(name: str, arguments: Sequence[str | Path]) -> None:
    """Runs a part of p4c, in p4src so that no path gets into its output."""
    if shutil.which(name) is None:
        raise FanwallError(f"{name} is not on PATH; see docs/contributing.md")
    status = subprocess.run([name, *arguments], cwd=P4SRC, check=False).returncode
    if status != 0:
        raise FanwallError(f"{name} failed with status {status}")
