"""The generated parts of docs/performance.md and of the README.

A block runs from `<!-- NAME: ARGUMENTS -->` to `<!-- end -->`. It holds what `fanwall bench
ARGUMENTS` reports, with RULES standing for a rule file. The block `<!-- targets -->` has a row for
each target in those reports. In the README, a block `<!-- NAME -->` holds that report's headline.
"""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Result = Mapping[str, Any]  # what a benchmark prints with --json

RULES = "RULES"

_START = re.compile(r"^<!-- ([\w-]+): (.+) -->$", re.MULTILINE)
_TARGETS = "<!-- targets -->"
_END = "<!-- end -->"
_ONLY_TARGETS = "long-path", "hard-cases"  # their rows of targets say enough
_WIDTH = 100
_TARGET_HEADINGS = ("Work", "Aim", "Measured", "Met", "From")


def commands(page: str) -> dict[str, str]:
    """The arguments of each block, by its name."""
    return dict(_START.findall(page))


def fill(page: str, name: str, result: Result) -> str:
    """Returns the page with `result` in the named block and in the table of targets."""
    arguments = commands(page)[name]
    caption = [f"{result['title'].removesuffix('.')}.", *result["notes"]]
    lines = [f'<a id="{name}"></a>`fanwall bench {arguments}`. {" ".join(caption)}']
    if name not in _ONLY_TARGETS:
        lines += ["", *_table(list(result["table"][0]), (row.values() for row in result["table"]))]
    page = _replace(page, f"<!-- {name}: {arguments} -->", lines)
    return _replace(page, _TARGETS, _targets(page, name, result))


def fill_headline(readme: str, name: str, result: Result) -> str:
    """Returns the README with the result's headline, if it has a block for that."""
    if (marker := f"<!-- {name} -->") not in readme:
        return readme
    return _replace(readme, marker, textwrap.wrap(result["headline"], _WIDTH))


def _targets(page: str, name: str, result: Result) -> list[str]:
    old = page[_span(page, _TARGETS)].splitlines()
    lines = _table(_TARGET_HEADINGS, [])
    for block in commands(page):
        link = f"[{block}](#{block})"
        if block != name:
            lines += [line for line in old if line.endswith(f"| {link} |")]
            continue
        for target in result["targets"]:
            met = "yes" if target["met"] else "**no**"
            lines.append(_line([target["work"], target["aim"], target["measured"], met, link]))
    return lines


def _table(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> list[str]:
    return [_line(headings), "|" + "---|" * len(headings), *map(_line, rows)]


def _line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _span(page: str, marker: str) -> slice:
    start = page.index(marker) + len(marker)
    return slice(start, page.index(_END, start))


def _replace(page: str, marker: str, lines: Sequence[str]) -> str:
    span = _span(page, marker)
    return "\n".join([page[: span.start], *lines, page[span.stop :]])
