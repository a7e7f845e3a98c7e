"""A pytest plugin that makes every run draw the same numbers. FANWALL_SEED=N draws others.

The programs that a test starts still choose their own NAT ports, epochs and secrets, so a test of
those must hold for any choice.
"""

import os
import random
import sys

import hypothesis
import numpy
import pytest

_CHOSEN = os.environ.get("FANWALL_SEED") or "0"
if not (_CHOSEN.isdecimal() and int(_CHOSEN) < 2**32):
    raise pytest.UsageError(f'FANWALL_SEED is "{_CHOSEN}"; use a number from 0 to {2**32 - 1}')
SEED = int(_CHOSEN)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if os.environ.get("PYTHONHASHSEED") != str(SEED):
        # The order of a set of strings is fixed when Python starts, so start it again.
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": str(SEED)})
    hypothesis.settings.register_profile("seeded", derandomize=False, database=None, deadline=None)
    hypothesis.settings.load_profile("seeded")
    config.option.hypothesis_seed = str(SEED)
    _seed("collection")


def pytest_report_header():
    return f"seed: {SEED}; FANWALL_SEED chooses another"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """By the test's name, so that it draws the same alone as among the others."""
    _seed(item.nodeid)


def _seed(name):
    chance = random.Random(f"{SEED} {name}")
    random.seed(chance.getrandbits(64))
    numpy.random.seed(chance.getrandbits(32))
    os.urandom = random._urandom = chance.randbytes  # `secrets` draws from the second
