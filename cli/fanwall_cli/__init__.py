"""The `fanwall` command.

A command imports what it needs when it runs, so that the others start quickly.
"""

import pkgutil
import signal
import sys
from importlib import import_module

import typer

from fanwall.api import Interrupted
from fanwall.errors import FanwallError
from fanwall_cli import commands


def make_app() -> typer.Typer:
    app = typer.Typer(
        help="A firewall made of a P4 switch and stock Suricata servers.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    for module in pkgutil.iter_modules(commands.__path__):
        app.add_typer(import_module(f"{commands.__name__}.{module.name}").app)
    return app


def main() -> None:
    try:
        make_app()(prog_name="fanwall")
    except (Interrupted, KeyboardInterrupt) as error:  # typer handles Ctrl-C inside a command
        print(str(error) or "Interrupted. Nothing was changed.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except (FanwallError, ExceptionGroup) as error:
        cause: Exception | None = error
        while isinstance(cause, ExceptionGroup):  # raised by a command's TaskGroup
            found = cause.subgroup(FanwallError)
            cause = found.exceptions[0] if found else None
        if cause is None:
            raise
        sys.exit(str(cause))
