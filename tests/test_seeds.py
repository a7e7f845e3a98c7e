"""Two runs of the tests draw the same numbers, unless another seed is chosen."""

import os
import subprocess
import sys

from tests.support.shared import ROOT

DRAWING = """
import os, random, secrets, numpy
from hypothesis import given, settings, strategies

def test_draw():
    drawn = []
    settings(max_examples=5)(given(strategies.integers())(lambda n: drawn.append(n)))()
    for each in drawn, random.random(), numpy.random.rand(), os.urandom(8), secrets.token_hex():
        print("drew", each)
    print("drew", hash("text"))
"""


def test_every_source_of_chance_follows_the_seed(tmp_path):
    (tmp_path / "test_drawing.py").write_text(DRAWING)
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "tests.support.seeds"]
    runs = [
        subprocess.Popen(
            command,
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": "", "FANWALL_SEED": seed},
            stdout=subprocess.PIPE,
            text=True,
        )
        for seed in ("", "", "7")
    ]
    first, again, other = (
        [line for line in run.communicate()[0].splitlines() if line.startswith("drew")]
        for run in runs
    )
    assert len(first) == len(other) == 6
    assert first == again
    assert set(first).isdisjoint(other)
