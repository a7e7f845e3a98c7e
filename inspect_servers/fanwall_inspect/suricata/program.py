"""The installed Suricata, and what its log says."""

import re
import signal
import subprocess
from dataclasses import dataclass, field
from functools import cache

from fanwall.errors import FanwallError
from fanwall.system import find_program

# The earliest release of each series whose stream engine the agent's TCP shadow state copies.
_EARLIEST = {7: (7, 0, 0), 8: (8, 0, 8)}
LOG_FORMAT = "%d: %M"
UNMET_REQUIREMENT = "this Suricata does not meet its `requires`"
_REJECTED = re.compile(r'error parsing signature ".*" from file (?:.*/)?(\S+) at line (\d+)$')
_UNMET = re.compile(r"missing requirements: .* from file (?:.*/)?(\S+) at line (\d+)$")
_DUPLICATE = re.compile(r'Duplicate signature ".*|Signature with newer revision.*')
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@cache
def suricata() -> tuple[str, str]:
    """Suricata's path and version. Rule placement is known to be right only for 7 and 8."""
    path = find_program("suricata", "suricata")
    banner = subprocess.run([path, "-V"], capture_output=True, text=True, check=False).stdout
    version = next(iter(re.findall(r"\d+\.\d+\S*", banner)), "of an unknown version")
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if not release or release[0] not in _EARLIEST or release < _EARLIEST[release[0]]:
        raise FanwallError(
            f"{path} is Suricata {version}; install 8.0.8 or a later Suricata 8 "
            "(on Debian 13, from trixie-backports), or Suricata 7"
        )
    return path, version


def series() -> int:
    return int(suricata()[1].partition(".")[0])


@dataclass
class LoadLog:
    """Sorts Suricata's errors into the causes of rejected rules, and the rest."""

    rejected: dict[tuple[str, int], str] = field(default_factory=dict)  # by file name and line
    errors: list[str] = field(default_factory=list)

    def read(self, line: str) -> None:
        level, _, message = _COLOUR.sub("", line).strip().partition(": ")
        if match := _UNMET.search(message):
            self.rejected[match[1], int(match[2])] = UNMET_REQUIREMENT
        if level != "Error":
            return
        if match := _REJECTED.search(message):
            cause = self.errors[-1] if self.errors else "Suricata gives no cause"
            if _DUPLICATE.fullmatch(cause):
                cause = "another rule has the same sid"
            self.rejected[match[1], int(match[2])] = cause
            self.errors.clear()
        else:
            self.errors.append(message)
            del self.errors[:-5]

    def why(self, status: int | None) -> str:
        """What to tell the user about a Suricata that has exited."""
        if status is not None and status < 0:
            return signal.strsignal(-status) or f"signal {-status}"
        return "; ".join(self.errors) or f"exit status {status}"
