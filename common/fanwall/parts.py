"""The file in which `fanwall up` tells how its parts fare."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from fanwall.paths import run_dir
from fanwall.text import clock, counted

_LATELY_SECONDS = 3600


@dataclass
class PartState:
    pid: int | None = None  # None while it waits to be restarted
    deaths: int = 0
    died_at: float = 0  # Unix time
    cause: str = ""  # as in "died of signal 9"


def parts_file() -> Path:
    return run_dir() / "parts.json"


def write_parts(parts: Mapping[str, PartState]) -> None:
    draft = parts_file().with_suffix(".new")
    with suppress(OSError):  # a full disk must not keep a part from restarting
        draft.write_text(json.dumps({name: asdict(state) for name, state in parts.items()}) + "\n")
        draft.replace(parts_file())


def part_problems() -> Iterator[dict[str, str]]:
    """An item for the `problems` of a status, for each part that has died in the last hour."""
    with suppress(OSError):
        for name, fields in json.loads(parts_file().read_text()).items():
            state = PartState(**fields)
            if state.deaths and time.time() - state.died_at < _LATELY_SECONDS:
                now = "was restarted" if state.pid else "will be restarted"
                message = (
                    f"{name} {state.cause} at {clock(state.died_at)} and {now}; it has ended"
                    f" {counted(state.deaths, 'time')}, and the output of `fanwall up` may say why"
                )
                yield {"kind": "part", "file": str(parts_file()), "message": message}
