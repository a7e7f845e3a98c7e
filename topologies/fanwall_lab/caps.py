"""CPU caps, as cgroups below the caller's own, on cgroup v1 or v2."""

import os
import re
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple, Self

from fanwall.errors import FanwallError
from fanwall_lab.interrupts import uninterrupted
from fanwall_lab.processes import threads

LEAST_SHARE = 0.001  # the 1 ms quota in the kernel's longest period, which is a second

# With the default period of 100 ms, a capped process would freeze for nearly that long at a time.
_QUOTA_MICROSECONDS = 1000
_GROUP_NAME = re.compile(r"fanwall-(\d+)-\d+")

_numbers = count(1)


def check_share(share: float) -> None:
    cores = os.cpu_count() or 1
    if not LEAST_SHARE <= share <= cores:
        raise FanwallError(
            f"cannot cap a server at {share:g} cores; "
            f"use {LEAST_SHARE} to {cores}, such as 0.05 for 5% of a core"
        )


class _Place(NamedTuple):
    top: Path
    own: Path
    version_2: bool


@cache
def _place() -> _Place:
    """This process's cgroup, in the hierarchy that has the CPU controller."""
    places = {
        controller: place
        for line in Path("/proc/self/cgroup").read_text().splitlines()
        for _, controllers, place in [line.split(":", 2)]
        for controller in controllers.split(",")
    }
    version_1 = "cpu" in places
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        mount, source = (part.split() for part in line.split(" - "))
        if version_1:
            found = source[0] == "cgroup" and "cpu" in source[-1].split(",")
        else:
            found = source[0] == "cgroup2"
        place = Path(places["cpu" if version_1 else ""])
        if found and place.is_relative_to(mount[3]):
            top = Path(mount[4])
            return _Place(top, top / place.relative_to(mount[3]), not version_1)
    raise FanwallError("cannot cap the servers: no cgroup file system with a CPU controller")


class Caps:
    """The cgroups of one lab."""

    def __init__(self) -> None:
        self.groups: dict[str, Path] = {}
        self._periods: dict[str, float] = {}  # seconds
        self._delegating: list[Path] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with uninterrupted():
            self._remove_groups()

    def set(self, name: str, share: float) -> None:
        """Makes or changes the group for `name`, whose processes get `share` of a core in all."""
        check_share(share)
        quota = round(_QUOTA_MICROSECONDS * max(share, 1))
        period = round(quota / share)
        self._periods[name] = period / 1e6
        try:
            group = self.groups.get(name) or self._make_group(name)
            if _place().version_2:
                (group / "cpu.max").write_text(f"{quota} {period}")
            else:
                (group / "cpu.cfs_period_us").write_text(str(period))
                (group / "cpu.cfs_quota_us").write_text(str(quota))
        except OSError as error:
            raise FanwallError(
                f"cannot cap the servers in cgroup {_place().own}: {error.strerror}"
            ) from error

    def set_process(self, name: str, pid: int, share: float) -> None:
        """Caps a running process, with the threads that it has now."""
        self.set(name, share)
        for thread in threads(pid):
            self.add_thread(name, thread)

    def add_thread(self, name: str, thread: int) -> None:
        file = "cgroup.threads" if _place().version_2 else "tasks"
        (self.groups[name] / file).write_text(str(thread))

    def throttled_seconds(self) -> dict[str, float]:
        """For each group, the total length of the periods in which it used up its quota."""
        return {
            name: self._periods[name] * int(words[words.index("nr_throttled") + 1])
            for name, group in self.groups.items()
            for words in [(group / "cpu.stat").read_text().split()]
        }

    def lift(self) -> None:
        """Removes the limits, so that the processes can exit quickly."""
        for group in self.groups.values():
            file, unlimited = (
                ("cpu.max", "max") if _place().version_2 else ("cpu.cfs_quota_us", "-1")
            )
            with suppress(OSError):  # set() failed halfway
                (group / file).write_text(unlimited)

    def _make_group(self, name: str) -> Path:
        if not self.groups:
            self._remove_orphans()
            if _place().version_2:
                self._delegate()
        group = self.groups[name] = _place().own / f"fanwall-{os.getpid()}-{next(_numbers)}"
        group.mkdir()
        if _place().version_2:
            # On v2, a cgroup that holds processes can share the CPU only with threaded children.
            (group / "cgroup.type").write_text("threaded")
        return group

    def _delegate(self) -> None:
        for group in (*reversed(_place().own.parents), _place().own):
            control = group / "cgroup.subtree_control"
            if group.is_relative_to(_place().top) and "cpu" not in control.read_text().split():
                control.write_text("+cpu")
                self._delegating.append(control)

    def _labs_groups(self) -> dict[Path, int]:
        """The cgroups of all labs below our cgroup, each with its owner's process id."""
        names = {group: _GROUP_NAME.fullmatch(group.name) for group in _place().own.iterdir()}
        return {group: int(name[1]) for group, name in names.items() if name}

    def _remove_orphans(self) -> None:
        """Removes the cgroups that killed labs left behind."""
        for group, owner in self._labs_groups().items():
            if not Path(f"/proc/{owner}").exists():
                remove_group(group)

    def _remove_groups(self) -> None:
        for group in self.groups.values():
            remove_group(group)
        if self._delegating and not self._labs_groups():
            for control in reversed(self._delegating):
                with suppress(OSError):  # another cgroup now uses the CPU controller
                    control.write_text("-cpu")


def remove_group(group: Path) -> None:
    with suppress(OSError):  # it is gone already, or still in use
        group.rmdir()
