"""What `make p4` and `make tofino` run."""

import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from fanwall.errors import FanwallError
from fanwall.p4c import bmv2, tofino
from fanwall.p4c.device_config import P4INFO, parser_fault
from fanwall.program.pipeline import GENERATED

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False)


@app.command("bmv2")
def generate_for_bmv2() -> None:
    """Regenerate the stale programs in p4src/generated."""
    for profile in bmv2.PROFILES:
        output = GENERATED / profile.name
        if profile.is_current(output):
            print(f"{profile.name}: up to date")
        else:
            print(f"{profile.name}: compiling", flush=True)
            bmv2.generate(profile, output)


@app.command("tofino")
def build_for_tofino(
    chips: Annotated[list[str] | None, typer.Argument(help="tofino1, tofino2 or both.")] = None,
    out: Annotated[Path, typer.Option(help="Gets a directory for each chip.")] = Path("build"),
    record: Annotated[bool, typer.Option(help="Copy the P4Info to p4src/generated.")] = False,
) -> None:
    """Compile and assemble, and report the fit."""
    for chip in [tofino.find_chip(name) for name in chips or tofino.CHIPS]:
        output = out / chip.profile.name
        print(f"{chip.profile.name}: compiling into {output}", flush=True)
        for resource, (used, available) in tofino.build(chip, output).items():
            print(f"  {resource:<16}{used:>6,} of {available:>5,}  {used / available:>4.0%}")
        if fault := parser_fault(output):
            print(f"It fits, but cannot be loaded: {fault}.", file=sys.stderr)
        if record:
            (GENERATED / chip.profile.name).mkdir(exist_ok=True)
            shutil.copy(output / P4INFO, GENERATED / chip.profile.name)


try:
    app(prog_name="python -m fanwall.p4c")
except FanwallError as error:
    sys.exit(str(error))
