"""Asking Suricata which rules it accepts."""

import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.system import Account
from fanwall_inspect.suricata.program import LoadLog, suricata
from fanwall_inspect.suricata.settings import Settings

_RULES = "checked.rules"
# No rule inspects traffic, so group the rules in the way that is quickest to build. Keep the real
# pattern matcher, since some rules parse but then make Suricata exit as it compiles them.
_QUICK = {
    "detect.sgh-mpm-context": "single",
    "detect.profile": "low",
    "default-data-dir": ".",  # or Suricata would overwrite the saved datasets as it exits
}


def encode_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")


def rejections(
    rules: Sequence[str], settings: Settings, files: Mapping[str, bytes], account: Account
) -> dict[int, str]:
    """The cause for each rule that Suricata rejects, by the rule's index."""
    with scratch_directory(rules, settings.without("outputs"), files, account) as directory:
        status, log = run_once(directory, account, "-T")
    if status != 0 and not log.rejected:
        raise FanwallError(f"Suricata cannot run these rules and settings: {log.why(status)}")
    return {line - 1: cause for (_, line), cause in log.rejected.items()}


@contextmanager
def scratch_directory(
    rules: Sequence[str], settings: Settings, files: Mapping[str, bytes], account: Account
) -> Iterator[Path]:
    config = settings.updated(_QUICK).to_yaml().encode()
    with tempfile.TemporaryDirectory(prefix="fanwall-") as name:
        directory = Path(name)
        for file, content in {**files, _RULES: encode_lines(rules), "check.yaml": config}.items():
            (directory / file).write_bytes(content)
            (directory / file).chmod(0o644)
        os.chown(directory, account.uid, account.gid)
        yield directory


def run_once(directory: Path, account: Account, *arguments: str) -> tuple[int, LoadLog]:
    """Runs Suricata in a scratch directory, and returns its exit status and what it said."""
    result = subprocess.run(
        [*account.prefix(), suricata()[0], "-c", "check.yaml", "-S", _RULES, "-l", ".", *arguments],
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    log = LoadLog()
    for line in result.stdout.decode(errors="replace").split("\n"):
        log.read(line)
    return result.returncode, log
