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
    main_file: str
    sizes: tuple[str, ...] = ()  # NAME=VALUE, overriding sizes.p4

    @property
    def defines(self) -> list[str]:
        return [f"-D{size}" for size in self.sizes]

    def digest(self, directory: Path = P4SRC) -> str:
        """A hash of the sizes, the main file and every file that it includes."""
        digest = hashlib.sha256(repr(self.sizes).encode())
        names = [self.main_file]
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
    """Runs one of p4c's programs. It runs in p4src, so that its output has no absolute path."""
    if shutil.which(name) is None:
        raise FanwallError(f"{name} is not on PATH; see docs/contributing.md")
    status = subprocess.run([name, *arguments], cwd=P4SRC, check=False).returncode
    if status != 0:
        raise FanwallError(f"{name} failed with status {status}")
