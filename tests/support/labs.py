"""For tests that run a lab."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from fanwall_lab.lab import running_lab
from fanwall_lab.topology import LabSettings
from fanwall_lab.waiting import wait_until
from tests.support.shared import ROOT

OFFICE = ROOT / "examples/office.yaml"
WIRE = ROOT / "examples/wire.yaml"
WEBSITE = "203.0.113.10"
MB = 1_000_000

# The lab's rules. Twice over, so that one copy lies within a segment wherever TCP cuts.
DROP_MARK, DROP_SID = b"FANWALL-DROP-ME", 9000004
WATCH_MARK, WATCH_SID = b"FANWALL-WATCH-ME", 9000005
DROPPED, WATCHED = DROP_MARK * 2, WATCH_MARK * 2


def lab_for(policy, switch, tmp_path_factory, **options):
    settings = LabSettings(policy_file=policy, switch=switch, **options)
    return running_lab(settings, tmp_path_factory.mktemp("lab"))


def alerts(lab, sid):
    return [event for event in lab.firewall.alerts() if event["alert"]["signature_id"] == sid]


def counted(lab, reason):
    return lab.firewall.status()["packets"].get(reason, 0)


def live_servers(lab):
    return {name for name, server in lab.firewall.status()["servers"].items() if server["live"]}


class Terminal:
    """Runs commands as a user would, with a run directory of their own."""

    def __init__(self, directory):
        self.run_dir = directory / "run"
        self.temporary = directory / "tmp"
        self.temporary.mkdir()
        self.env = os.environ | {
            "FANWALL_RUN_DIR": str(self.run_dir),
            "TMPDIR": str(self.temporary),
        }
        self.cgroups = set()

    def start(self, *words, program="fanwall"):
        return subprocess.Popen(
            [Path(sys.executable).with_name(program), *map(str, words)],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, *words, typed="", status=0, program="fanwall"):
        command = self.start(*words, program=program)
        output, _ = command.communicate(typed, timeout=300)
        assert command.returncode == status, output
        assert "Traceback" not in output
        return output

    def processes(self):
        """The command line of everything started from here, by process id."""
        mark = f"TMPDIR={self.temporary}\0".encode()
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if mark in (process / "environ").read_bytes():
                    found[int(process.name)] = (process / "cmdline").read_text().replace("\0", " ")
        return found

    def note_cgroups(self):
        """Remembers the cgroups that are named after a process from here."""
        for pid in self.processes():
            self.cgroups.update(Path("/sys/fs/cgroup").rglob(f"fanwall-{pid}-*"))
        return self.cgroups

    def assert_nothing_is_left(self):
        """Namespaces and their interfaces have no names, and end with their last process."""
        with suppress(Exception):
            wait_until(lambda: not self.processes(), timeout=15)
        assert self.processes() == {}
        assert [group for group in self.cgroups if group.exists()] == []
        assert list(self.temporary.iterdir()) == []
        assert not self.run_dir.exists()
