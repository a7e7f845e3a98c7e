"""Compiles features.p4 again. It needs p4c-bm2-ss on PATH."""

import json
import subprocess

from fanwall.p4c.sources import STAMP
from tests.softswitch.features import DIRECTORY, PROFILE

outputs = ["-o", "bmv2.json", "--p4runtime-files", "p4info.txtpb"]
subprocess.run(["p4c-bm2-ss", *outputs, PROFILE.main_file], cwd=DIRECTORY, check=True)
program = DIRECTORY / "bmv2.json"
program.write_text(json.dumps(json.loads(program.read_text()), separators=(",", ":")) + "\n")
(DIRECTORY / STAMP).write_text(PROFILE.digest(DIRECTORY) + "\n")
