"""An installed fanwall needs nothing from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether
from scapy.utils import wrpcap

from tests.support.labs import DROP_MARK, OFFICE, WEBSITE
from tests.support.shared import ROOT

pytestmark = pytest.mark.long


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_lab_and_a_replay_work_when_installed_from(source, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, command = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/fanwall"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        run(pip, "install", "--no-compile", *tmp_path.glob("fanwall-*.whl"))
    else:
        run(pip, "install", "--no-compile", f"git+file://{ROOT}")

    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"FANWALL_RUN_DIR": str(tmp_path / "run"), "XDG_CACHE_HOME": str(tmp_path / "cache")}

    def fanwall(*words):
        return run(command, *words, cwd=tmp_path, env=env)

    shutil.copy(OFFICE, tmp_path)
    try:
        assert str(ROOT) not in fanwall("lab", "up", "--policy", "office.yaml", "--servers", "1")
        fanwall("lab", "exec", "lan", "--", "ping", "-c", "1", "-w", "20", WEBSITE)
        assert "staff-ping" in fanwall("sessions")
    finally:
        fanwall("lab", "down")

    link = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / IP(src="10.0.1.2", dst=WEBSITE)
    packets = [link / UDP(sport=4000, dport=53) / b"hello", link / UDP(sport=4001) / DROP_MARK]
    wrpcap(str(tmp_path / "in.pcap"), packets)
    fanwall("replay", "office.yaml", "in.pcap", "--out", "out", "--servers", "1")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["forwarded"], summary["dropped"]) == (1, 1)
    assert "Proto(" in fanwall("dissector")
