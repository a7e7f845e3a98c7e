import json
import sys

import pytest

from fanwall_cli import main
from tests.controller.conftest import start_wall, wall  # noqa: F401 (a fixture)


@pytest.fixture(scope="package")
def running_wall(switch_kind, tmp_path_factory):
    yield from start_wall(switch_kind, tmp_path_factory.mktemp("wall"), spread="always")


class Commands:
    """Runs `fanwall` in this process, which saves starting Python each time."""

    def __init__(self, monkeypatch, capsys):
        self._monkeypatch = monkeypatch
        self._capsys = capsys

    def _run(self, words):
        self._capsys.readouterr()
        self._monkeypatch.setattr(sys, "argv", ["fanwall", *map(str, words)])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *self._capsys.readouterr()

    def __call__(self, *words):
        code, output, errors = self._run(words)
        assert not code, errors or code
        return output

    def json(self, *words):
        return json.loads(self(*words, "--json"))

    def failure(self, *words):
        code, output, errors = self._run(words)
        assert code, output
        return code if isinstance(code, str) else errors or output


@pytest.fixture
def offline(monkeypatch, capsys, tmp_path):
    """The command, with no firewall running."""
    monkeypatch.setenv("FANWALL_RUN_DIR", str(tmp_path / "run"))
    return Commands(monkeypatch, capsys)


@pytest.fixture
def fanwall(wall, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setenv("FANWALL_RUN_DIR", str(wall.firewall.run_directory))
    return Commands(monkeypatch, capsys)
