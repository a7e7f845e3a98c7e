"""Compiles and assembles the program for a Tofino, and says how much of the chip it takes."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fanwall.errors import FanwallError
from fanwall.p4c.device_config import ASSEMBLY, P4INFO, PIPELINE
from fanwall.p4c.sources import QUIET, Profile, run_tool

_SRAMS_PER_STAGE, _TCAMS_PER_STAGE = 80, 24
_SIZES = (
    *("SESSIONS6=4096", "PREFIXES4=6144", "PREFIXES6=1024", "RULE_ENTRIES=5632"),
    *("ROUTES4=2048", "ROUTES6=512", "INTERFACE_ENTRIES=1024", "SESSION_ROUTES=SESSIONS"),
)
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
        Chip(Profile("tofino1", "tna.p4", (*_SIZES, "SESSIONS=32768")), "tofino", "tna", 12),
        Chip(Profile("tofino2", "tna.p4", _SIZES), "tofino2", "t2na", 20),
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
    """Compiles and assembles into `output`. If the program does not fit, no binary is left there.

    This runs the compiler and the assembler separately, because p4c 1.2.5.16's driver crashes
    between the two.
    """
    output = output.resolve()
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir(parents=True)
    run_tool(
        "p4c-barefoot",
        [
            *("--target", chip.target, "--arch", chip.architecture, *chip.profile.defines, QUIET),
            *("--Wdisable=uninitialized-out-param", "-o", output),  # tna.p4 zeroes metadata
            *("--p4runtime-files", output / P4INFO, "--p4runtime-force-std-externs"),
            *("--bf-rt-schema", output / "bfrt.json"),
            "-g",  # makes the compiler write the reports that read_usage parses
            chip.profile.main_file,
        ],
    )
    assembly = output / PIPELINE / ASSEMBLY
    stages = check_stages(chip, assembly.read_text())
    run_tool("bfas", ["--no-warn", "--target", chip.target, "-o", assembly.parent, assembly])
    return {"stages": stages, **read_usage(chip, assembly.parent)}


def check_stages(chip: Chip, assembly: str) -> Use:
    needed = max((int(stage) + 1 for stage in _STAGE.findall(assembly)), default=0)
    if needed > chip.stages:
        raise FanwallError(
            f"the program needs {needed} stages, and {chip.profile.name} has {chip.stages};"
            " shorten a chain of dependent tables, or lower a size in p4src/sizes.p4"
        )
    return Use(needed, chip.stages)


def read_usage(chip: Chip, pipe: Path) -> dict[str, Use]:
    resources = json.loads((pipe / "logs/resources.json").read_text())["resources"]
    stages = resources["mau"]["mau_stages"]
    srams = sum(len(stage["rams"]["srams"]) for stage in stages)
    tcams = sum(len(stage["tcams"]["tcams"]) for stage in stages)
    # Count only normal PHV containers, since the other kinds support few operations.
    containers = {
        container["phv_number"]
        for stage in json.loads((pipe / "context.json").read_text())["phv_allocation"]
        for container in (*stage["ingress"], *stage["egress"])
        if container["container_type"] == "normal"
    }
    available = sum(width["units"] for width in resources["phv_containers"]["normal"])
    return {
        "SRAM blocks": Use(srams, chip.stages * _SRAMS_PER_STAGE),
        "TCAM blocks": Use(tcams, chip.stages * _TCAMS_PER_STAGE),
        "PHV containers": Use(len(containers), available),
    }
