"""Test data that is not part of the project, in FANWALL_TEST_DATA; see docs/replay.md."""

import lzma
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("FANWALL_TEST_DATA", ROOT.parent / "shared"))


def shared(name: str) -> Path:
    """The path of a file or folder there. Skips the test, or the module, if it is absent."""
    path = SHARED / name
    if not path.exists():
        pytest.skip(f"needs {path}", allow_module_level=True)
    return path


def unpack_et_open(directory: Path) -> Path:
    """The Emerging Threats Open rules as a plain file in `directory`."""
    rules = directory / "et-open.rules"
    rules.write_bytes(lzma.decompress(shared("rules/et-open.rules.xz").read_bytes()))
    return rules
