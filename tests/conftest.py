"""Fixtures for all tests, and the choice of switch: SWITCH=embedded or SWITCH=bmv2."""

import os

import pytest

from fanwall.errors import FanwallError
from fanwall_lab.switches import BMV2_PROGRAM, SwitchKind, choose_switch, has_bmv2
from tests.support.shared import unpack_et_open

pytest_plugins = ["tests.support.seeds", "tests.support.quick", "tests.support.parallel"]


def pytest_configure(config):
    config.addinivalue_line("markers", "bmv2: needs real BMv2, whichever switch is chosen")
    try:
        choose_switch(os.environ.get("SWITCH"))
    except FanwallError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_report_header():
    return f"switch: {choose_switch(os.environ.get('SWITCH'))}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("bmv2") and not has_bmv2():
        pytest.skip(f"needs BMv2: {BMV2_PROGRAM} is not on PATH")


@pytest.fixture(scope="session")
def switch_kind() -> SwitchKind:
    return choose_switch(os.environ.get("SWITCH"))


@pytest.fixture(scope="session")
def et_open(tmp_path_factory):
    """The path of the full Emerging Threats Open rule set."""
    return unpack_et_open(tmp_path_factory.mktemp("rules"))


def pytest_terminal_summary(terminalreporter):
    """Says which switch the results stand for."""
    write = terminalreporter.write_line
    if terminalreporter.config.option.quick:
        write("These are only the quick tests. `make test` also runs the switch and the servers.")
        return
    if choose_switch(os.environ.get("SWITCH")) is SwitchKind.BMV2:
        write(
            "BMv2: nothing skipped. The tests that use a switch (PTF, controller, system) had it."
        )
        return
    why = "SWITCH=embedded" if has_bmv2() else f"{BMV2_PROGRAM} is not on PATH"
    write(f"BMv2: SKIPPED ({why}).", yellow=True, bold=True)
    write("  The tests that use a switch (PTF, controller, system) had the embedded one only.")
    for report in terminalreporter.stats.get("skipped", []):
        if "bmv2" in getattr(report, "keywords", ()):  # a skipped module has none
            write(f"  Not run at all: {report.nodeid}")
