"""Compiles the project's C with the system compiler, once for each version of it."""

import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from fanwall.errors import FanwallError

DIRECTORY = Path(__file__).parent
RING = tuple(sorted(DIRECTORY.glob("*.[ch]")))
LANGUAGE_FLAGS = ("-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Wextra")


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fanwall"


def build(
    name: str,
    sources: Sequence[Path],
    *,
    generated: Mapping[str, str] | None = None,
    shared: bool = False,
    flags: Sequence[str] = (),
    compiler: str | None = None,
) -> Path:
    """Returns an executable, or a shared library, made of `sources` and `generated`.

    `sources` lists headers too, and `generated` maps further file names to their text. All are
    put in one directory, beside the result, so they include each other by bare name.
    FANWALL_SANITIZE=address,undefined builds with those sanitizers.
    """
    files = {path.name: path.read_text() for path in sources} | dict(generated or {})
    command = [
        *_find_compiler(compiler),
        *LANGUAGE_FLAGS,
        *("-O2", "-g", "-pthread"),
        *(("-shared", "-fPIC", "-fno-semantic-interposition") if shared else ()),
        *_sanitizer_flags(),
        *sorted(file for file in files if file.endswith(".c")),
        *flags,
    ]
    recipe = (platform.machine(), Path(command[0]).stat().st_mtime, command, sorted(files.items()))
    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()[:20]
    result = cache_dir() / f"{name}-{digest}" / (f"{name}.so" if shared else name)
    try:
        if not result.exists():
            _compile(command, files, result)
    except OSError as error:
        raise FanwallError(
            f"cannot build {name} in {cache_dir()}: {error.strerror}; "
            "set XDG_CACHE_HOME to a writable directory"
        ) from error
    return result


def _find_compiler(wanted: str | None) -> list[str]:
    program, *arguments = shlex.split(wanted or os.environ.get("CC", "").strip() or "cc")
    path = shutil.which(program)
    if path is None:
        raise FanwallError(f'no C compiler "{program}" on PATH; install gcc or clang, or set CC')
    return [path, *arguments]


def _sanitizer_flags() -> list[str]:
    sanitizers = os.environ.get("FANWALL_SANITIZE")
    if not sanitizers:
        return []
    return [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-fno-omit-frame-pointer"]


def _compile(command: list[str], files: Mapping[str, str], result: Path) -> None:
    directory = result.parent
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if result.exists():  # another process built it while this one waited
            return
        for file, text in files.items():
            (directory / file).write_text(text)
        partial = directory / f"partial-{os.getpid()}"
        run = subprocess.run(
            [*command, "-o", partial.name], cwd=directory, capture_output=True, text=True
        )
        if run.returncode != 0:
            raise FanwallError(f"cannot compile {result.name} in {directory}:\n{run.stderr}")
        partial.rename(result)
