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


def _measure_block(
    page: Path, readme: Path | None, name: str, signatures: Path, minutes: float
) -> None:
    arguments = shlex.split(blocks.commands(page.read_text())[name])
    words = [str(signatures) if word == blocks.RULES else word for word in arguments]
    print(f"{name}: fanwall bench {shlex.join(words)}", flush=True)
    # timeout(1) sends SIGTERM first, so that the benchmark can take its lab down.
    limit = "timeout", "--foreground", "--verbose", "--kill-after=60", f"{minutes}m"
    result = json.loads(subprocess.check_output([*limit, *FANWALL, "bench", *words, "--json"]))
    page.write_text(blocks.fill(page.read_text(), name, result))
    if readme:
        readme.write_text(blocks.fill_headline(readme.read_text(), name, result))
    if name in plots.PLOTS:
        plots.draw(name, result, page.parent / "plots" / f"{name}.svg")


def regenerate(
    page: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    signatures: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="Suricata rules.")],
    only: Annotated[list[str] | None, typer.Argument(help="Blocks; by default, all.")] = None,
    minutes: Annotated[float, typer.Option(min=0, help="The time limit of each block.")] = 15,
    readme: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Write its headlines too.")
    ] = None,
) -> None:
    """Run the benchmarks that the page names, and write their results into it."""
    commands = blocks.commands(page.read_text())
    if unknown := set(only or ()) - set(commands):
        sys.exit(f"{page} has no block {', '.join(sorted(unknown))}; use {', '.join(commands)}")
    failed = []
    for name in only or commands:
        start = time.monotonic()
        try:
            _measure_block(page, readme, name, signatures, minutes)
        except Exception as error:  # whatever goes wrong with one block, the others still run
            print(f"{name}: failed: {error!r}", flush=True)
            failed.append(name)
        print(f"{name}: took {time.monotonic() - start:.0f} s", flush=True)
    if failed:
        sys.exit(f"failed, so {page} may have their old figures or plots: {', '.join(failed)}")


if __name__ == "__main__":
    typer.run(regenerate)
