"""`fanwall failover`."""

import typer

from fanwall.api import call
from fanwall.text import print_json
from fanwall_cli.commands.policy import AsJson

app = typer.Typer()


@app.command()
def failover(as_json: AsJson = False) -> None:
    """Hand the traffic to the standby of a pair, so that this firewall can be stopped."""
    report = call("failover")
    if as_json:
        print_json(report)
    else:
        print(
            f"{report['active']} is active now. {report['standby']} stands by, and can be stopped."
        )
