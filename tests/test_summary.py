"""The summary that conftest.py prints after a run."""

import os
import subprocess
import sys

from tests.support.shared import ROOT

SKIPPING = "from tests.support.shared import shared\nshared('absent')"


def test_a_module_that_is_skipped_for_want_of_data_does_not_fail_the_run(tmp_path):
    (tmp_path / "test_skipping.py").write_text(SKIPPING)
    (tmp_path / "test_passing.py").write_text("def test_nothing(): pass")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "tests.conftest"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "SWITCH": "embedded"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert "1 passed, 1 skipped" in run.stdout
