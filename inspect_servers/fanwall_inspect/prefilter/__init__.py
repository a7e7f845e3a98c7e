"""The prefilter, which clears the tail packets that no rule can match. See docs/prefilter.md."""

from pathlib import Path

from fanwall_inspect.prefilter import layout

SOURCES = tuple(sorted(Path(__file__).parent.glob("*.[ch]")))
LIBRARIES = ("-lhs", "-lpcre2-8", "-lm")


def generated() -> dict[str, str]:
    return {"layout.h": layout.c_header()}
