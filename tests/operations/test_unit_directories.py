"""systemd gives a unit's directories to its account, with all that is in them, at each start."""

import re
import shlex
from itertools import permutations
from pathlib import Path

from fanwall.native import cache_dir
from fanwall.paths import run_dir, state_dir
from fanwall_box import box
from fanwall_controller.telemetry.outputs import Outputs
from fanwall_inspect import server
from tests.support.shared import ROOT

BASES = {"Runtime": "/run", "State": "/var/lib", "Logs": "/var/log", "Cache": "/var/cache"}


def test_no_unit_writes_in_a_directory_of_another(offline, monkeypatch):
    units = {unit.stem: unit.read_text() for unit in (ROOT / "deploy/systemd").glob("*.service")}
    managed, written = {}, {}
    for name, text in units.items():
        found = re.findall(r"^(\w+)Directory=(.*)", text, re.MULTILINE)
        managed[name] = [Path(BASES[kind], directory) for kind, directory in found]
        monkeypatch.setenv("XDG_CACHE_HOME", re.search(r"XDG_CACHE_HOME=(.*)", text)[1])
        written[name] = [cache_dir(), *managed[name]]

    monkeypatch.setattr(server, "serve", lambda o: written["fanwall-server@"].append(o.log_dir))
    words = re.search(r"ExecStart=\S+ (.*) \$OPTIONS", units["fanwall-server@"])[1]
    offline(*shlex.split(words.replace("%I", "eth1")))
    for variable in ("FANWALL_RUN_DIR", "FANWALL_STATE_DIR"):
        monkeypatch.delenv(variable, raising=False)
    written["fanwall"] += [run_dir(), state_dir(), Outputs.chosen(None, 1, True, None).log]
    monkeypatch.setattr(box, "up", lambda o: written["fanwall-up"].append(o.server_logs))
    offline("up", "policy.yaml")

    def conflicts(one, other):
        return re.search(rf"^Conflicts=(.* )?{other}\.service", units[one], re.MULTILINE)

    assert [
        (path, directory)
        for one, other in permutations(units, 2)
        if not conflicts(one, other) and not conflicts(other, one)
        for path in written[one]
        for directory in managed[other]
        if path.is_relative_to(directory)
    ] == []
