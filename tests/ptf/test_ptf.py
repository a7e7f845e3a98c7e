"""Runs ptf_tests/ with the real `ptf`, and reports each of its tests as one here."""

import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fanwall_lab.rig import bare_end, bare_switch
from fanwall_lab.switches import CPU_PORT, DEVICE_ID
from tests.support.seeds import SEED
from tests.support.shared import ROOT

SUITE = ROOT / "ptf_tests"
PORTS = range(7)  # port 0 is where v1model sends a packet that nothing has sent elsewhere
CASE = re.compile(r"^class (\w+)\(\w+\):\n    def runTest", re.MULTILINE)
CASES = [
    f"{path.stem}.{name}"
    for path in sorted(SUITE.glob("*.py"))
    for name in CASE.findall(path.read_text())
]


def run_ptf(switch, cases, directory):
    params = {"address": switch.address, "device_id": DEVICE_ID, "cpu_port": CPU_PORT}
    command = [
        *(sys.executable, Path(sys.executable).with_name("ptf"), "--test-dir", SUITE),
        *(f"--interface={port}@{bare_end(port)}" for port in PORTS),
        "--test-params=" + ";".join(f"{name}={value!r}" for name, value in params.items()),
        *("--random-seed", str(SEED), "--quiet", "--xunit", "--xunit-dir", "results", *cases),
    ]
    with switch.namespace.entered():
        return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def results(request, switch_kind, tmp_path_factory):
    """The selected tests' XML reports by name, and ptf's output."""
    directory = tmp_path_factory.mktemp("ptf")
    cases = [
        item.callspec.params["case"]
        for item in request.session.items
        if item.path == Path(__file__)
    ]
    with bare_switch(switch_kind, dict.fromkeys(PORTS, 1600), directory / "switch.log") as switch:
        run = run_ptf(switch, cases, directory)
        switch.check()
    reports = {
        report.get("classname"): report
        for path in directory.glob("results/*.xml")
        for report in ElementTree.parse(path).iter("testcase")
    }
    return reports, run.stdout + run.stderr


@pytest.mark.parametrize("case", CASES)
def test_ptf(results, case):
    reports, output = results
    assert case in reports, output
    problems = [found for found in reports[case] if found.tag in ("failure", "error", "skipped")]
    if problems:
        pytest.fail("\n".join(found.text or found.tag for found in problems), pytrace=False)
