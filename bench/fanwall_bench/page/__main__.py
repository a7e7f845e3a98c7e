import json
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from fanwall_bench.page import blocks, plots
from fanwall_lab.firewall import FANWALL


def regenerate(
    page: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    signatures: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="Suricata rules.")],
    only: Annotated[list[str] | None, typer.Argument(help="Blocks; by default, all.")] = None,
) -> None:
    """Run the benchmarks that the page names, and write their results into it."""
    commands = blocks.commands(page.read_text())
    if unknown := set(only or ()) - set(commands):
        sys.exit(f"{page} has no block {', '.join(sorted(unknown))}; use {', '.join(commands)}")
    failed = []
    for name in only or commands:
        words = [
            str(signatures) if word == blocks.RULES else word
            for word in shlex.split(commands[name])
        ]
        print(f"{name}: fanwall bench {shlex.join(words)}", flush=True)
        start = time.monotonic()
        done = subprocess.run([*FANWALL, "bench", *words, "--json"], stdout=subprocess.PIPE)
        print(f"{name}: took {time.monotonic() - start:.0f} s", flush=True)
        if done.returncode:
            failed.append(name)
            continue
        result = json.loads(done.stdout)
        page.write_text(blocks.fill(page.read_text(), name, result))
        if name in plots.PLOTS:
            plots.draw(name, result, page.parent / "plots" / f"{name}.svg")
    if failed:
        sys.exit(f"failed, so {page} keeps their old figures: {', '.join(failed)}")


typer.run(regenerate)
