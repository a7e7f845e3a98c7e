"""A pytest plugin that shares the tests out among the workers of `pytest -n`, a folder at a time.

The tests of a folder share fixtures, such as one running firewall. Each folder stays whole, so that
its tests meet those in the same order as in a serial run.
"""

import pytest

# These get the mark `alone`, and `make test` runs them with nothing beside them.
_ALONE = (
    "tests/equivalence/test_traps.py",  # some traps differ only while no helper is late
    "tests/system/test_commands.py::test_the_demo_holds",  # its servers must reach their CPU caps
    "tests/system/test_flood.py",  # its sender must keep its rate, and a SYN has one second
)
# These start first, so that the short folders fill the gaps at the end.
_SLOWEST = ("tests/system", "tests/agent", "tests/controller", "tests/equivalence")


def _folder(test_id):
    return test_id.partition("::")[0].rpartition("/")[0]


@pytest.hookimpl(optionalhook=True)  # a serial run needs no xdist
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadScopeScheduling

    class ByFolder(LoadScopeScheduling):
        def _split_scope(self, nodeid):
            return _folder(nodeid)

    config.option.loadscopereorder = False  # it would start with the folder that has most tests
    return ByFolder(config, log)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.nodeid.startswith(_ALONE):
            item.add_marker("alone")
    if hasattr(config, "workerinput"):
        ranks = {folder: rank for rank, folder in enumerate(_SLOWEST)}
        items.sort(key=lambda item: ranks.get(_folder(item.nodeid), len(ranks)))
