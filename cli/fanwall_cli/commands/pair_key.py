"""`fanwall pair-key`."""

from pathlib import Path
from typing import Annotated

import typer

from fanwall.text import printable

app = typer.Typer()


@app.command("pair-key")
def pair_key(
    file: Annotated[Path, typer.Argument(help="Where to write it.", readable=False)] = Path(
        "pair.pem"
    ),
) -> None:
    """Make the key by which the two firewalls of a pair know each other."""
    from fanwall_controller.pair.key import make_key

    make_key(file)
    print(
        f"Wrote {printable(str(file))}. Copy it beside the policy on both members, and let only"
        " the controller's account read it."
    )
