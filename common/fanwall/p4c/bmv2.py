"""Compiles the programs that ship for BMv2 and the embedded switch."""

import json
import shutil
import tempfile
from pathlib import Path

from fanwall.p4c.sources import QUIET, Profile, run_tool

MILLION = 1 << 20
_ROUTES = MILLION + MILLION // 4  # the internet's whole table

PROFILES = (
    Profile("standard", "v1model.p4"),
    Profile(
        "large",
        "v1model.p4",
        (
            "SLOT_BITS=20",
            f"SESSIONS6={MILLION}",
            f"BLOCKS4={MILLION}",
            f"BLOCKS6={MILLION}",
            f"RULE_ENTRIES={MILLION // 2}",
            f"PREFIXES4={2 * _ROUTES}",
            f"PREFIXES6={2 * _ROUTES}",
            f"SERVICE_ENTRIES={MILLION // 8}",
            "RULE_COUNTERS=65536",
            "FORWARD_ENTRIES=65536",
            "MTU_ENTRIES=8192",
            f"ROUTES4={_ROUTES}",
            f"ROUTES6={_ROUTES}",
        ),
    ),
)


def generate(profile: Profile, output: Path) -> None:
    """Writes bmv2.json and p4info.txtpb, or leaves the old ones if the source does not compile."""
    with tempfile.TemporaryDirectory() as scratch:
        program, p4info = Path(scratch, "bmv2.json"), Path(scratch, "p4info.txtpb")
        run_tool(
            "p4c-bm2-ss",
            [
                *profile.defines,
                QUIET,
                "-o",
                program,
                "--p4runtime-files",
                p4info,
                profile.main_file,
            ],
        )
        compact = json.dumps(json.loads(program.read_text()), separators=(",", ":"))
        program.write_text(compact + "\n")
        output.mkdir(parents=True, exist_ok=True)
        shutil.copy(program, output)
        shutil.copy(p4info, output)
    profile.stamp(output)
