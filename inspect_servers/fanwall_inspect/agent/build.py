"""Compiles the agent."""

from pathlib import Path

from fanwall import native
from fanwall_inspect.agent.header import c_header

DIRECTORY = Path(__file__).parent
_EDGES = ("main.c", "control.c", "options.c", "link_filter.c")


def logic_sources() -> list[Path]:
    """The agent without its sockets, clock and options, which tests link to a model of ring.h."""
    return [path for path in sorted(DIRECTORY.glob("*.[ch]")) if path.name not in _EDGES]


def executable() -> Path:
    sources = [*native.RING, *logic_sources(), *(DIRECTORY / name for name in _EDGES)]
    return native.build("fanwall-agent", sources, generated={"headers.h": c_header()})
