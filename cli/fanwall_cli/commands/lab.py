"""`fanwall lab`: a firewall among real Linux hosts, on one machine."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fanwall.errors import FanwallError
from fanwall_cli.commands.run import SpreadOption

if TYPE_CHECKING:
    from fanwall_lab.topology import LabSettings

app = typer.Typer()
lab = typer.Typer(help="Try a policy on Mininet, with real Linux hosts.", no_args_is_help=True)
app.add_typer(lab, name="lab")

SwitchOption = Annotated[
    Literal["embedded", "bmv2"] | None,
    typer.Option(help="By default BMv2 if it is on PATH.", case_sensitive=False),
]
Member = Annotated[str, typer.Argument(help="A member of the pair, such as `a`.")]


@lab.command()
def up(
    policy: Annotated[Path, typer.Option(help="Each of its interfaces gets a host.")],
    servers: Annotated[int | None, typer.Option(help="Overrides the policy's list.")] = None,
    switch: SwitchOption = None,
    pair: Annotated[
        bool, typer.Option("--pair", help="Run two firewalls, active and standby.")
    ] = False,
    signatures: Annotated[
        Path | None, typer.Option(help="Suricata rules. By default the policy's, or the demo's.")
    ] = None,
    server_cpu: Annotated[
        float | None, typer.Option(help="Cores for everything on a server, such as 0.05.")
    ] = None,
    spread: SpreadOption = "auto",
    dhcp: Annotated[
        bool, typer.Option("--dhcp", help="Hosts use the addresses that DHCP and SLAAC offer.")
    ] = False,
    pcap: Annotated[Path | None, typer.Option(help="Record every port in this directory.")] = None,
    log_dir: Annotated[
        Path | None, typer.Option(help="Keep logs and alerts here, also after `down`.")
    ] = None,
    delay: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=MS", help="Delay a host's or server's cable, each way."),
    ] = None,
    loss: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=PERCENT", help="Lose frames on a host's or server's cable."),
    ] = None,
) -> None:
    """Start a lab, and return once traffic flows."""
    from rich.console import Console
    from rich.text import Text

    from fanwall_lab import daemon
    from fanwall_lab.firewall import LAB_RULES
    from fanwall_lab.interrupts import unwind_on_signals
    from fanwall_lab.network import check_machine
    from fanwall_lab.switches import choose_switch
    from fanwall_lab.topology import LabSettings

    settings = LabSettings(
        policy_file=policy,
        switch=choose_switch(switch),
        servers=servers,
        pair=pair,
        signatures=signatures or LAB_RULES,
        server_cpu=server_cpu,
        spread=spread,
        dhcp=dhcp,
        pcap=pcap,
        delays=_by_name("--delay", delay, "ms", 1e-3),
        losses=_by_name("--loss", loss, "%", 1e-2),
    )
    settings.refuse_overridden(signatures)
    settings.check()
    check_machine()
    print(f"switch: {settings.switch}")
    unwind_on_signals()
    spinner = Console(stderr=True).status("starting")

    def report(late: list[str]) -> None:
        spinner.start()  # starts a thread, so it must wait until the lab daemon has forked
        spinner.update(Text(f"waiting for {', '.join(late)}"))

    try:
        daemon.up(settings, log_dir, report)
    finally:
        spinner.stop()
    _describe(settings, log_dir or daemon.lab_dir())


def _by_name(option: str, pairs: list[str] | None, unit: str, scale: float) -> dict[str, float]:
    values = {}
    for pair in pairs or ():
        name, _, number = pair.partition("=")
        try:
            values[name] = float(number.removesuffix(unit)) * scale
        except ValueError:
            raise FanwallError(f'{option} "{pair}": write it as in {option} wan=2{unit}') from None
    return values


def _describe(settings: "LabSettings", logs: Path) -> None:
    from fanwall import api
    from fanwall_controller.telemetry import server_report
    from fanwall_lab.daemon import read_state
    from fanwall_lab.dhcp import given_addresses
    from fanwall_lab.layout import plan_hosts

    for host in plan_hosts(settings.policy):
        line = f"host {host.name}: {' '.join(map(str, host.addresses))}"
        if settings.dhcp and (given := given_addresses(read_state().pid_of(host.name))):
            line += f"; was given {' '.join(given.values())}"
        elif host.interface.dhcp:
            line += "; takes a lease with --dhcp"
        if host.offer:
            line += f"; leases {host.offer.address} to the firewall"
        if host.beyond:
            line += f"; also answers for {' '.join(map(str, host.beyond))}"
        print(line)
    cap = f", each capped at {settings.server_cpu:g} of a core" if settings.server_cpu else ""
    print(f"servers: {' '.join(server.name for server in settings.policy.servers) or 'none'}{cap}")
    print("signatures:", *settings.policy.signatures or [settings.signatures])
    servers = api.call("status")["servers"]
    for line in server_report.home_nets(servers):
        print(line)
    for line in server_report.warnings(servers):
        print(f"warning: {line}")
    if settings.members:
        first, second = read_state().environments
        print(f"pair: {first} is active, and {second} stands by")
        print(f"`fanwall` commands reach {first}. For {second}, use", end=" ")
        print(f"`fanwall lab exec {second} -- fanwall status`.")
    print(f"logs and alerts: {logs}")
    print("The lab is up. Use `fanwall lab exec HOST -- COMMAND`, and `fanwall lab down` to end.")


@lab.command("exec", context_settings={"allow_interspersed_args": False})
def exec_(
    host: Annotated[str, typer.Argument(help="A host, a server, `firewall`, or a pair's member.")],
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
) -> None:
    """Run a command in a host of the lab."""
    import signal
    import sysconfig

    from fanwall_lab.daemon import read_state
    from fanwall_lab.entering import inside, require_root

    require_root()
    command = command[1:] if command[0] == "--" else command
    if not command:
        raise FanwallError(f"name a command, as in `fanwall lab exec {host} -- ip address`")
    state = read_state()
    if host in state.environments:  # so that `fanwall` there is found, and reaches that firewall
        os.environ.update(state.environments[host])
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    words = inside(state.pid_of(host), command)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # exec would inherit Python's SIG_IGN
    os.execvp(words[0], words)


@lab.command()
def silence(
    host: Annotated[str, typer.Argument(help="A host, such as an uplink's.")],
    undo: Annotated[bool, typer.Option("--undo", help="Bring it back.")] = False,
) -> None:
    """Make a host answer nothing, while its link stays up."""
    from fanwall_lab.daemon import read_state
    from fanwall_lab.entering import require_root
    from fanwall_lab.nodes import set_silent

    require_root()
    hosts = read_state().hosts
    if host not in hosts:
        raise FanwallError(f'the lab has no host "{host}"; use one of {", ".join(hosts)}')
    set_silent(hosts[host], not undo)
    print(f"{host} answers again." if undo else f"{host} is silent. --undo brings it back.")


def _ask(operation: str, **arguments: object) -> None:
    from fanwall_lab.daemon import ask
    from fanwall_lab.entering import require_root

    require_root()
    ask(operation, **arguments)


@lab.command()
def kill(
    member: Member,
    controller: Annotated[bool, typer.Option("--controller", help="Only its controller.")] = False,
) -> None:
    """Kill every process of a pair's member, while its links stay up."""
    _ask("kill", name=member, controller_only=controller)
    whose = f"The controller of {member}" if controller else member
    print(f"{whose} is dead. `fanwall lab start {member}` starts it again.")


@lab.command()
def start(member: Member) -> None:
    """Start whatever of a pair's member is not running."""
    _ask("start", name=member)
    print(f"{member} is running.")


@lab.command()
def cut(
    what: Annotated[
        str, typer.Argument(help="`link`, `vrrp`, or a member's cable, such as `a:lan`.")
    ],
    undo: Annotated[bool, typer.Option("--undo", help="Mend it.")] = False,
) -> None:
    """Keep a pair's members from hearing each other, or unplug one's cable."""
    _ask("mend" if undo else "cut", what=what)
    print(f"{what} is mended." if undo else f"{what} is cut. --undo mends it.")


@lab.command()
def cli() -> None:
    """Open Mininet's prompt on the running lab."""
    from fanwall_lab.daemon import read_state
    from fanwall_lab.entering import require_root
    from fanwall_lab.prompt import prompt

    require_root()
    prompt(read_state())


@lab.command()
def down() -> None:
    """Remove all that `up` made."""
    from fanwall_lab import daemon
    from fanwall_lab.entering import require_root

    require_root()
    print("The lab is down." if daemon.down() else "No lab is running.")


@lab.command()
def demo(switch: SwitchOption = None) -> None:
    """Show NAT, a denied port, blocked payloads and a spread stream, in a lab of its own."""
    from fanwall_lab.demo import run_demo
    from fanwall_lab.interrupts import unwind_on_signals
    from fanwall_lab.switches import choose_switch

    unwind_on_signals()
    run_demo(choose_switch(switch))
