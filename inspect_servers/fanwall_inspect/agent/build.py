"""Compiles the agent."""

from pathlib import Path

from fanwall import native
from fanwall_inspect import prefilter
from fanwall_inspect.agent.header import c_header

DIRECTORY = Path(__file__).parent
_EDGES = ("main.c", "control.c", "options.c", "link_filter.c")


def logic_sources() -> list[Path]:
    """The agent without its sockets, clock, options and prefilter, for tests to link to models."""
    return [path for path in sorted(DIRECTORY.glob("*.[ch]")) if path.name not in _EDGES]


def executable() -> Path:
    edges = [DIRECTORY / name for name in _EDGES]
    return native.build(
        "fanwall-agent",
        [*native.RING, *prefilter.SOURCES, *logic_sources(), *edges],
        generated={"headers.h": c_header(), **prefilter.generated()},
        flags=prefilter.LIBRARIES,
    )
