"""Times large policies, from the file to the switch: `python -m tests.policy.measure_scale`."""

import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from fanwall_lab.firewall import FANWALL, Settings
from fanwall_lab.rig import rig
from fanwall_lab.switches import SwitchKind
from tests.policy.large_policies import HEAD, large_policy

REPEATS = 3


def seconds(directory, *words):
    start = time.monotonic()
    environment = os.environ | {"FANWALL_RUN_DIR": str(directory)}
    subprocess.run([*FANWALL, *words], env=environment, check=True, capture_output=True)
    return time.monotonic() - start


def measure(scale, directory):
    empty, large = directory / "empty.yaml", directory / "large.yaml"
    empty.write_text(HEAD)
    large.write_text(large_policy(scale))
    with rig(Settings(policy_file=empty, switch=SwitchKind.EMBEDDED), directory) as running:
        checking = seconds(directory, "check", large)
        committing = seconds(directory, "commit", large)
        assert len(running.firewall.status()["rules"]) == 2502 * scale + 1
    return checking, committing


def main():
    times = {1: [], 10: []}
    for _ in range(REPEATS):
        for scale, runs in times.items():
            with tempfile.TemporaryDirectory() as directory:
                runs.append(measure(scale, Path(directory)))
    for scale, runs in times.items():
        checking, committing = map(median, zip(*runs, strict=True))
        print(f"{2502 * scale:6} rules: check {checking:.2f} s, commit {committing:.2f} s")


if __name__ == "__main__":
    main()
