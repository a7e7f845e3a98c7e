"""`fanwall run` and `fanwall exec`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

app = typer.Typer()

_SOFTWARE_CPU_PORT = 510
_SESSION_RATE = 2000  # new sessions a second; low, as BMv2 is slow and no Tofino has been tried
_EMBEDDED_SESSION_RATE = 4000  # to start with; it rises to what the machine can do


def _tls_file(text: str) -> Any:
    return typer.Option(help=text, exists=True, dir_okay=False, rich_help_panel="Mutual TLS")


DeviceId = Annotated[int, typer.Option(min=0, max=2**64 - 1, help="The switch's P4Runtime id.")]
TlsCa = Annotated[Path | None, _tls_file("Signs the switch's certificate.")]
TlsCert = Annotated[Path | None, _tls_file("Our certificate.")]
TlsKey = Annotated[Path | None, _tls_file("Its key.")]
ClearText = Annotated[bool, typer.Option("--clear-text", help="Reach another machine without TLS.")]
SpreadOption = Annotated[
    Literal["auto", "always", "never"], typer.Option(help="When to spread a session's tail.")
]


@app.command()
def run(
    policy: Annotated[Path, typer.Argument(help="The policy file.")],
    p4runtime: Annotated[str, typer.Option(metavar="HOST:PORT", help="The switch.")],
    profile: Annotated[str, typer.Option(help="Table sizes: standard or large.")] = "standard",
    tofino: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Load what `make tofino` wrote there, not a profile."),
    ] = None,
    tofino_server: Annotated[
        Literal["stratum", "switchd"] | None,
        typer.Option(
            help="What serves P4Runtime on the Tofino, or what the embedded switch behaves as.",
            show_default="stratum with --tofino",
        ),
    ] = None,
    device_id: DeviceId = 1,
    cpu_port: Annotated[
        int | None, typer.Option(min=0, max=511, help="Its CPU port: 510 unless it is a Tofino.")
    ] = None,
    servers: Annotated[int | None, typer.Option(help="Overrides the policy's servers.")] = None,
    spread: SpreadOption = "auto",
    session_rate: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="New sessions a second to take on, over all zones.",
            show_default=f"{_SESSION_RATE}; with --profile large, what the machine can do",
        ),
    ] = None,
    member: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Which member of the policy's pair this is.",
            show_default="the one whose address this machine has",
        ),
    ] = None,
    log_dir: Annotated[
        Path | None, typer.Option(help="Where eve.json goes.", show_default="/var/log/fanwall")
    ] = None,
    log_size: Annotated[
        int, typer.Option(min=1, metavar="MIB", help="Rotate it at this size. Five files are kept.")
    ] = 256,
    log_sessions: Annotated[
        Literal["all", "marked"], typer.Option(help="`marked`: those of rules with `log: true`.")
    ] = "all",
    syslog: Annotated[
        str | None,
        typer.Option(
            metavar="TARGET", help="Also send the log to `local`, udp://HOST or tcp://HOST."
        ),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="For Prometheus, or `off`.", show_default="127.0.0.1:9464"
        ),
    ] = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    clear_text: ClearText = False,
    replay: Annotated[bool, typer.Option("--replay", hidden=True)] = False,
    cabling: Annotated[str | None, typer.Option(hidden=True)] = None,  # from `fanwall up`
    lab_pair: Annotated[str | None, typer.Option(hidden=True)] = None,  # from `fanwall lab up`
) -> None:
    """Run the controller: program a switch with a policy, and open its sessions."""
    from fanwall.errors import FanwallError
    from fanwall.headers import Spread
    from fanwall.p4c.device_config import for_imitation, load_tofino
    from fanwall.paths import session_ledger, stack_socket
    from fanwall.policy.cabling import Cabling
    from fanwall.program.pipeline import STRATUM, Pipeline
    from fanwall_controller.p4runtime.context import REPLAY, Options, Timing
    from fanwall_controller.p4runtime.endpoint import make_endpoint
    from fanwall_controller.service import serve
    from fanwall_controller.telemetry.outputs import Outputs

    if tofino and cpu_port is None:
        raise FanwallError(
            "--tofino needs --cpu-port: 192 on a Tofino 1 with two pipes, 320 on one with four,"
            " 128 on a Tofino 2 with three, and 0 on any other Tofino 2"
        )
    endpoint = make_endpoint(p4runtime, device_id, (tls_ca, tls_cert, tls_key), clear_text)
    embedded = profile == "large" and not tofino
    options = Options(
        cpu_port=_SOFTWARE_CPU_PORT if cpu_port is None else cpu_port,
        session_rate=session_rate or (_EMBEDDED_SESSION_RATE if embedded else _SESSION_RATE),
        follows_machine=embedded and not session_rate and not replay,
        embedded=embedded,
        servers=servers,
        spread=getattr(Spread, spread.upper()),
        timing=REPLAY if replay else Timing(),
        ledger=None if replay else session_ledger(),
        cabling=Cabling.decode(cabling) if cabling else None,
        member=member,
        lab_pair=lab_pair,
    )
    outputs = Outputs()
    if not replay:
        outputs = Outputs.chosen(log_dir, log_size << 20, log_sessions == "all", metrics, syslog)
    if tofino:
        pipeline = load_tofino(tofino, tofino_server or STRATUM)
    elif tofino_server:
        pipeline = for_imitation(Pipeline.load(profile), tofino_server)
    else:
        pipeline = Pipeline.load(profile)
    serve(policy, endpoint, pipeline, options, outputs, None if replay else stack_socket())


@app.command("exec", context_settings={"allow_interspersed_args": False})
def exec_(command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]) -> None:
    """Run a command in the firewall's own stack, which has its interfaces and addresses."""
    from fanwall.paths import stack_socket
    from fanwall.stack.enter import enter

    enter(stack_socket(), command, with_sys=True)
