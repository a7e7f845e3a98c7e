"""Runs docs/tutorial.md as it is written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fanwall_lab.waiting import wait_until
from tests.support.labs import Terminal
from tests.support.shared import ROOT

# They change nothing, and what they show may take a moment to come about.
REPEATABLE = ("fanwall alerts", "fanwall why", "fanwall status", "fanwall sessions")


def steps(text):
    for block in re.findall(r"```console\n(.*?)```", text, re.DOTALL):
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, *expected = step.splitlines()
            yield command, expected


def shows(output, expected):
    """Each expected line is there, in order, however it is spaced."""
    lines = (" ".join(line.split()) for line in output.splitlines())
    patterns = (".*".join(map(re.escape, " ".join(line.split()).split("..."))) for line in expected)
    return all(any(re.fullmatch(pattern, line) for line in lines) for pattern in patterns)


def test_output_that_differs_from_the_tutorial_is_noticed():
    assert shows("a   b\nc\nd 1 e", ["a b", "d ... e"])
    assert not shows("a b\nd 1 e", ["d ... e", "a b"])
    assert not shows("a b c", ["a b"])


@pytest.fixture
def shell(tmp_path, switch_kind):
    terminal = Terminal(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = terminal.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def run(command):
        command = command.replace("lab up", f"lab up --switch {switch_kind}")
        return subprocess.run(
            ["bash", "-c", command],
            cwd=tmp_path,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
            check=False,
        )

    yield run
    run("fanwall lab down")
    terminal.assert_nothing_is_left()


def test_every_command_of_the_tutorial_does_what_it_says(shell):
    tutorial = list(steps((ROOT / "docs/tutorial.md").read_text()))
    assert len(tutorial) > 25
    for command, expected in tutorial:
        done = shell(command)
        if command.startswith(REPEATABLE) and not shows(done.stdout, expected):
            print(command, done.stdout, sep="\n")
            wait_until(lambda c=command, e=expected: shows(shell(c).stdout, e), 20, command)
            continue
        assert shows(done.stdout, expected), f"$ {command}\n{done.stdout}"
        assert "Traceback" not in done.stdout
        meant_to_fail = any(re.match(r"curl: |.*\.yaml:", line) for line in expected)
        assert bool(done.returncode) == meant_to_fail, f"$ {command}\n{done.stdout}"
