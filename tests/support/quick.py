"""A pytest plugin for `make test-quick`: --quick runs what needs neither root nor Suricata.

There is no list of tests to keep up. A test is deselected if it uses a fixture that starts a switch
or a server. It is skipped at the moment that it asks for root or Suricata, or starts one of
_PROGRAMS. The few that escape both, as when a child process runs Suricata, are marked `not_quick`.
"""

import os
import sys
from pathlib import Path

import pytest

_HEAVY_FIXTURES = {"switch_kind", "server_bed", "et_open"}
# These programs need root, or are not on a bare machine.
_PROGRAMS = {"clang", "ip", "mount", "nft", "openssl", "suricata", "tshark", "unshare"}
_ASKING_FOR_MORE = {
    "fanwall_lab.namespaces.Namespace.create": "root",
    "fanwall_lab.network.require_root": "root",
    "fanwall_inspect.suricata.program.find_program": "Suricata",
    "fanwall_inspect.agent.matcher.library": "Hyperscan",
    "fanwall_inspect.prefilter.hyperscan.library": "Hyperscan",
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only fast tests that need no root")


def pytest_configure(config):
    if config.option.quick:
        patch = pytest.MonkeyPatch()
        for function, need in _ASKING_FOR_MORE.items():
            patch.setattr(function, lambda *_, need=need: _skip(need))
        sys.addaudithook(_skip_on_starting_a_program)


def pytest_collection_modifyitems(config, items):
    if config.option.quick:
        config.hook.pytest_deselected(items=[item for item in items if _is_heavy(item)])
        items[:] = [item for item in items if not _is_heavy(item)]


def _is_heavy(item):
    return item.get_closest_marker("not_quick") or _HEAVY_FIXTURES.intersection(item.fixturenames)


def _skip_on_starting_a_program(event, arguments):
    if event == "subprocess.Popen" and (name := Path(os.fsdecode(arguments[0])).name) in _PROGRAMS:
        _skip(name)


def _skip(need):
    pytest.skip(f"needs {need}, so it is not quick", allow_module_level=True)
