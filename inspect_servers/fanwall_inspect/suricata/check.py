"""Asking Suricata which rules it accepts."""

import os
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall.system import Account
from fanwall_inspect.suricata.program import LoadLog, suricata
from fanwall_inspect.suricata.settings import Settings

_RULES = "checked.rules"
# No traffic is inspected, so group the rules in the way that is quickest to build. Keep the real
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
    config = settings.without("outputs").updated(_QUICK).to_yaml().encode()
    with tempfile.TemporaryDirectory(prefix="fanwall-") as name:
        directory = Path(name)
        for file, content in {**files, _RULES: encode_lines(rules), "check.yaml": config}.items():
            (directory / file).write_bytes(content)
            (directory / file).chmod(0o644)
        os.chown(directory, account.uid, account.gid)
        result = subprocess.run(
            [*account.prefix(), suricata()[0], "-T", "-c", "check.yaml", "-S", _RULES, "-l", "."],
            cwd=directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
    log = LoadLog()
    for line in result.stdout.decode(errors="replace").split("\n"):
        log.read(line)
    if result.returncode != 0 and not log.rejected:
        raise FanwallError(
            f"Suricata cannot run these rules and settings: {log.why(result.returncode)}"
        )
    return {line - 1: cause for (_, line), cause in log.rejected.items()}
