"""Compiles and assembles the program for a Tofino, and says how much of the chip it takes."""

import json
import re
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fanwall.errors import FanwallError
from fanwall.p4c.device_config import P4INFO, PIPELINE, PROGRAM
from fanwall.p4c.sources import QUIET, Profile, run_compiler

_SRAMS_PER_STAGE, _TCAMS_PER_STAGE = 80, 24
_DOUBLED = ("SLOT_BITS=17", "SESSIONS6=16384")
_STAGE = re.compile(r"^stage (\d+) \w+:", re.MULTILINE)


@dataclass(frozen=True)
class Chip:
    profile: Profile
    target: str
    architecture: str
    stages: int


CHIPS = {
    chip.profile.name: chip
    for chip in (
        Chip(Profile("tofino1", "tna.p4"), "tofino", "tna", 12),
        Chip(Profile("tofino2", "tna.p4", _DOUBLED), "tofino2", "t2na", 20),
    )
}


def find_chip(name: str) -> Chip:
    if name not in CHIPS:
        raise FanwallError(f'unknown chip "{name}"; use {" or ".join(CHIPS)}')
    return CHIPS[name]


class Use(NamedTuple):
    used: int
    available: int


def build(chip: Chip, output: Path) -> dict[str, Use]:
    """Leaves nothing that could be loaded unless the program fits."""
    output = output.resolve()
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir(parents=True)
    assembly = output / PIPELINE / f"{PROGRAM}.bfa"
    try:
        try:
            _compile(chip, output)
        finally:
            # With too many stages the compiler succeeds, and any later error is only a symptom.
            if assembly.exists():
                check_stages(chip, assembly.read_text())
    except FanwallError:
        (output / P4INFO).unlink(missing_ok=True)
        raise
    return {"stages": check_stages(chip, assembly.read_text()), **_memories(chip, output)}


def _compile(chip: Chip, output: Path) -> None:
    run_compiler(
        ["bf-p4c", "p4c"],
        [
            *("--target", chip.target, "--arch", chip.architecture, *chip.profile.defines, QUIET),
            *("--program-name", PROGRAM, "-o", output, "--skip-precleaner"),
            *("--p4runtime-files", output / P4INFO, "--p4runtime-force-std-externs"),
            "-Xp4c=-g",  # reports resources, without the slow logs that the driver's own -g adds
            chip.profile.shell,
        ],
    )


def check_stages(chip: Chip, assembly: str) -> Use:
    needed = max((int(stage) + 1 for stage in _STAGE.findall(assembly)), default=0)
    if needed > chip.stages:
        raise FanwallError(
            f"the program needs {needed} stages, and {chip.profile.name} has {chip.stages};"
            " shorten a chain of dependent tables, or lower a size in p4src/sizes.p4"
        )
    return Use(needed, chip.stages)


def _memories(chip: Chip, output: Path) -> dict[str, Use]:
    logs = output / PIPELINE / "logs"
    resources = json.loads((logs / "resources.json").read_text())["resources"]
    stages = resources["mau"]["mau_stages"]
    return {
        "SRAM blocks": Use(
            sum(len(stage["rams"]["srams"]) for stage in stages), chip.stages * _SRAMS_PER_STAGE
        ),
        "TCAM blocks": Use(
            sum(len(stage["tcams"]["tcams"]) for stage in stages), chip.stages * _TCAMS_PER_STAGE
        ),
    }
