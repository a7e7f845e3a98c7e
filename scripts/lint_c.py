"""Runs clang-tidy, with the compiler's warnings as errors, on the C files given, or on all.

Run it with the project's Python: .venv/bin/python scripts/lint_c.py [FILE...]
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fanwall import native
from fanwall.program.pipeline import Pipeline
from fanwall_inspect import prefilter
from fanwall_inspect.agent import build
from fanwall_inspect.agent.header import c_header
from fanwall_softswitch.library import RUNTIME
from fanwall_softswitch.translate import translate

ROOT = Path(__file__).resolve().parents[1]
PRODUCT = ("bench", "common", "inspect_servers", "softswitch", "topologies")
# Generated code has labels and parameters that it does not use, and the analyser takes minutes.
GENERATED_OPTIONS = ("--checks=-clang-analyzer-*", '--line-filter=[{"name": "v1model.h"}]')


def lint(file: Path, generated: Path) -> str:
    is_generated = file.parent == generated
    includes = [generated, native.DIRECTORY, RUNTIME if is_generated else file.parent]
    includes += [build.DIRECTORY, prefilter.SOURCES[0].parent]
    command = [
        *("clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"),
        *(GENERATED_OPTIONS if is_generated else ()),
        *(file, "--", *native.LANGUAGE_FLAGS, *(f"-I{directory}" for directory in includes)),
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    return "" if run.returncode == 0 else run.stdout or run.stderr or f"{file}: failed\n"


def main() -> int:
    files = [Path(name) for name in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(os.cpu_count()) as pool:
        generated = Path(name)
        for header, text in {"headers.h": c_header(), **prefilter.generated()}.items():
            (generated / header).write_text(text)
        if not files:
            firewall = Pipeline.load()
            program = generated / "program.c"
            program.write_text(translate(firewall.device_config, firewall.p4info).source)
            files = [program, *(file for part in PRODUCT for file in (ROOT / part).rglob("*.c"))]
        findings = [text for text in pool.map(lambda file: lint(file, generated), files) if text]
    print(*findings, f"clang-tidy: {len(findings)} of {len(files)} files have findings", sep="")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
