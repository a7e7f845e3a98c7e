"""`fanwall bench`: measurements in labs of their own."""

import typer

from fanwall.cli.bench import control, forwarding, inspection
from fanwall.cli.bench.options import bench

__all__ = ["app", "control", "forwarding", "inspection"]

app = typer.Typer()
app.add_typer(bench, name="bench")
