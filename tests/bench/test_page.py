"""Writing a benchmark's result into the manual."""

import json
import re
import shlex

import pytest
import typer.main

from fanwall_bench.page import __main__ as runner
from fanwall_bench.page import blocks
from fanwall_cli.commands.bench import app
from tests.support.shared import ROOT

PAGE = """Intro.
<!-- targets -->
<!-- end -->
<!-- first: elephant --signatures RULES -->
<!-- end -->
Between.
<!-- second: mix -->
<!-- end -->
"""


def result(rate, met):
    return {
        "title": "Rates",
        "table": [{"through": "a|b", "Mb/s": rate}],
        "notes": ["On two cores."],
        "targets": [{"work": "Speed", "aim": "2x", "measured": rate, "met": met}],
    }


def test_a_result_replaces_its_block_and_its_targets_and_nothing_else():
    page = blocks.fill(blocks.fill(PAGE, "second", result("22", True)), "first", result("11", True))
    page = blocks.fill(page, "first", result("33", False))

    assert "11" not in page
    assert "| a\\|b | 33 |" in page
    assert "| a\\|b | 22 |" in page
    assert [line for line in page.splitlines() if line.startswith("| Speed")] == [
        "| Speed | 2x | 33 | **no** | [first](#first) |",
        "| Speed | 2x | 22 | yes | [second](#second) |",
    ]
    assert blocks.commands(page) == blocks.commands(PAGE)
    assert page.startswith("Intro.\n")
    assert "<!-- end -->\nBetween.\n" in page


def test_a_block_that_hangs_or_fails_does_not_stop_the_others(tmp_path, monkeypatch):
    script = 'case $2 in hang) exec sleep 60;; crash) exit 1;; garble) echo;; *) echo "$0";; esac'
    monkeypatch.setattr(runner, "FANWALL", ("sh", "-c", script, json.dumps(result("77", True))))
    names = "hang", "crash", "garble", "mix", "last"  # this result is unfit for the plot of mix
    marks = ["<!-- targets -->", *(f"<!-- {name}: {name} -->" for name in names)]
    (page := tmp_path / "page.md").write_text("".join(f"{mark}\n<!-- end -->\n" for mark in marks))

    with pytest.raises(SystemExit, match=r": hang, crash, garble, mix$"):
        runner.regenerate(page, tmp_path / "rules", minutes=0.03)
    assert "| Speed | 2x | 77 | yes | [last](#last) |" in page.read_text()


COMMANDS = blocks.commands((ROOT / "docs/performance.md").read_text())
BENCH = typer.main.get_command(app).commands["bench"]


@pytest.mark.parametrize("arguments", COMMANDS.values())
def test_each_command_on_the_page_is_one_that_fanwall_takes(arguments):
    name, *options = shlex.split(arguments)
    assert BENCH.commands[name].make_context(name, options).args == []


@pytest.mark.parametrize("name", BENCH.commands)
def test_the_manual_lists_every_benchmark(name):
    assert f"`{name}`" in (ROOT / "docs/lab.md").read_text()


def test_each_headline_in_the_readme_comes_from_a_block_of_the_page():
    names = set(re.findall(r"<!-- (\S+) -->", (ROOT / "README.md").read_text())) - {"end"}
    assert "elephant" in names
    assert names <= set(COMMANDS)


def test_a_headline_replaces_only_its_own_block():
    readme = "Intro.\n<!-- first -->\nOld.\n<!-- end -->\nMore.\n"
    assert blocks.fill_headline(readme, "first", {"headline": "New."}) == readme.replace(
        "Old", "New"
    )
    assert blocks.fill_headline(readme, "second", {"headline": "New."}) == readme
