"""`fanwall bench`: measurements in labs of their own."""

import typer

from fanwall_cli.commands.bench import control, forwarding, inspection
from fanwall_cli.commands.bench.options import bench

__all__ = ["app", "control", "forwarding", "inspection"]

app = typer.Typer()
app.add_typer(bench, name="bench")
