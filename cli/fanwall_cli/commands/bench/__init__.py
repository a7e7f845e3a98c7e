"""`fanwall bench`: measurements in labs of their own."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fanwall_cli.commands.bench.options import Repeats, Seconds, Servers, Sessions, bench, benchmark

if TYPE_CHECKING:
    from fanwall_bench.report import Report
    from fanwall_bench.testbed import Testbed

app = typer.Typer()
app.add_typer(bench, name="bench")

_CAPPED = {"server_cpu": 0.05, "signatures": None, "switch": "embedded", "tcp": "cubic"}


class Payload(StrEnum):
    NOISE = "noise"
    SOURCE = "source"
    PROGRAMS = "programs"
    ZEROS = "zeros"
    LOGS = "logs"
    FLOATS = "floats"
    TLS = "tls"


class Part(StrEnum):
    SIZES = "sizes"
    DENIED = "denied"
    LARGE = "large"


@benchmark(**_CAPPED, mtu=1500, round_trip=0)
def elephant(
    testbed: "Testbed",
    servers: Annotated[
        list[int] | None, typer.Option(min=1, help="Besides one. Repeatable; 4 by default.")
    ] = None,
    payload: Annotated[
        list[Payload] | None, typer.Option(help="Repeatable; by default, all the others.")
    ] = None,
    alone: Annotated[
        list[Payload] | None, typer.Option(help="A further payload, on one server. Repeatable.")
    ] = None,
    seconds: Seconds = 5,
    repeats: Repeats = 3,
    download: Annotated[bool, typer.Option("--download", help="Send from outside in.")] = False,
) -> "Report":
    """One TCP stream on one capped server and on several, against plain Suricata."""
    from fanwall_bench.elephant import measure

    counts, payloads = (
        servers or [4],
        payload or [each for each in Payload if each not in (alone or ())],
    )
    return measure(
        testbed,
        counts,
        payloads,
        seconds=seconds,
        repeats=repeats,
        download=download,
        alone=alone or (),
    )


@benchmark(**_CAPPED)
def simulator(
    testbed: "Testbed",
    payload: Annotated[
        list[Payload] | None, typer.Option(help="Repeatable; by default, noise, source and tls.")
    ] = None,
    seconds: Seconds = 2,
    repeats: Repeats = 6,
) -> "Report":
    """Calibrate `fanwall simulate`, and compare it with one stream on 2, 4 and 8 servers."""
    from fanwall_bench.simulator_check import measure

    payloads = payload or [Payload.NOISE, Payload.SOURCE, Payload.TLS]
    return measure(testbed, payloads, seconds=seconds, repeats=repeats)


@benchmark(**_CAPPED)
def latency(
    testbed: "Testbed", servers: Servers = 4, seconds: Seconds = 10, repeats: Repeats = 3
) -> "Report":
    """Short HTTP requests beside a saturating stream, against as many pinned workers."""
    from fanwall_bench.latency import measure

    return measure(testbed, servers, seconds=seconds, repeats=repeats)


@benchmark(**_CAPPED | {"server_cpu": 0.2})
def slow_server(testbed: "Testbed", servers: Servers = 4, seconds: Seconds = 5) -> "Report":
    """One stream while its home, or one of its helpers, has a tenth of its cap."""
    from fanwall_bench.slow_server import measure

    return measure(testbed, servers, seconds=seconds)


@benchmark(server_cpu=0, signatures=None)
def agent(
    testbed: "Testbed", servers: Servers = 4, seconds: Seconds = 5, repeats: Repeats = 3
) -> "Report":
    """What a packet costs its home's agent while another server holds it."""
    from fanwall_bench.agent_cost import measure

    return measure(testbed, servers, seconds=seconds, repeats=repeats)


@benchmark(**_CAPPED)
def suspects(
    testbed: "Testbed", servers: Servers = 4, seconds: Seconds = 5, repeats: Repeats = 3
) -> "Report":
    """One download with a rule's match in every stripe, spread against pinned."""
    from fanwall_bench.suspects import measure

    return measure(testbed, servers, seconds=seconds, repeats=repeats)


@benchmark(**_CAPPED)
def hard_cases(
    testbed: "Testbed",
    servers: Servers = 4,
    seconds: Seconds = 3,
    repeats: Repeats = 2,
    slow_server_cpu: Annotated[float, typer.Option(help="--server-cpu for slow-server.")] = 0.1,
) -> "Report":
    """The benchmarks agent, suspects and slow-server, in one lab."""
    from fanwall_bench.hard_cases import measure

    return measure(
        testbed, servers, seconds=seconds, repeats=repeats, slow_server_cpu=slow_server_cpu
    )


@benchmark(**_CAPPED)
def failover(testbed: "Testbed", servers: Servers = 4, repeats: Repeats = 3) -> "Report":
    """How long a download pauses when its home or a helper is killed or frozen."""
    from fanwall_bench.failover import measure

    return measure(testbed, servers, repeats=repeats)


@benchmark(switch="embedded", tcp="cubic")
def soak(
    testbed: "Testbed",
    policy: Annotated[Path, typer.Argument(help="The lab's policy.", readable=False)],
    minutes: Annotated[float, typer.Option(min=0.5, max=7 * 24 * 60)] = 30,
    seed: Annotated[int, typer.Option(help="Chooses the traffic and the faults.")] = 1,
    pair: Annotated[bool, typer.Option("--pair", help="Two firewalls, with failovers.")] = False,
    log_dir: Annotated[Path | None, typer.Option(help="A new directory for the logs.")] = None,
) -> "Report":
    """Mixed real traffic, with a fault or commit every few seconds. Exits with 1 on a failure."""
    from fanwall_bench.soak.run import measure
    from fanwall_lab.topology import LabSettings

    settings = LabSettings(
        policy_file=policy,
        switch=testbed.switch,
        congestion_control=testbed.congestion_control,
        spread="always",
        dhcp=True,
        pair=pair,
    )
    return measure(settings, minutes, seed, log_dir, testbed.progress)


@benchmark(**_CAPPED | {"server_cpu": 0}, round_trip=0)
def pair(
    testbed: "Testbed",
    servers: Servers = 3,
    sessions: Annotated[int, typer.Option(min=1, max=25_000, help="Open connections.")] = 10_000,
    megabytes: Annotated[int, typer.Option(min=10, help="Of the download.")] = 1200,
    repeats: Repeats = 3,
    peer: Annotated[bool, typer.Option(help="Also keepalived, conntrackd and nftables.")] = True,
) -> "Report":
    """How long a download pauses, and which sessions go on, when a pair fails over."""
    from fanwall_bench.pair import measure

    return measure(testbed, servers, sessions, megabytes, repeats=repeats, with_peer=peer)


@benchmark(**_CAPPED)
def mix(
    testbed: "Testbed", servers: Servers = 4, seconds: Seconds = 6, repeats: Repeats = 3
) -> "Report":
    """Downloads of heavy-tailed sizes on capped servers, against pinning and plain Suricata."""
    from fanwall_bench.mix import measure

    return measure(testbed, servers, seconds=seconds, repeats=repeats)


@benchmark(signatures=None, tcp="cubic")
def uncapped(
    testbed: "Testbed",
    servers: Servers = 2,
    seconds: Seconds = 3,
    repeats: Repeats = 3,
    costly: Annotated[bool, typer.Option(help="Also with rules made to be costly.")] = True,
) -> "Report":
    """One stream with no caps, against Suricata on NFQUEUE and on AF_PACKET."""
    from fanwall_bench.uncapped import measure

    return measure(testbed, servers, seconds=seconds, repeats=repeats, costly=costly)


@benchmark(server_cpu=0, signatures=None, tcp="cubic")
def transactions(
    testbed: "Testbed",
    size: Annotated[
        list[int] | None,
        typer.Option(min=1, max=10**9, help="Bytes. Repeatable; 1 kB, 64 kB and 16 MB by default."),
    ] = None,
    servers: Annotated[int, typer.Option(min=1)] = 2,
    seconds: Seconds = 2,
    repeats: Repeats = 3,
) -> "Report":
    """HTTP and HTTPS at small and large sizes, against Suricata on NFQUEUE and on AF_PACKET."""
    from fanwall_bench.transactions import measure

    sizes = size or [1_000, 64_000, 16_000_000]
    return measure(testbed, servers, sizes, seconds=seconds, repeats=repeats)


@benchmark(signatures=None, switch="embedded")
def round_trip(testbed: "Testbed", servers: Servers = 2, repeats: Repeats = 3) -> "Report":
    """The delay through each path when idle, against nftables and plain Suricata."""
    from fanwall_bench.round_trip import measure

    return measure(testbed, servers, repeats=repeats)


@benchmark(signatures=None, switch="embedded")
def startup(testbed: "Testbed", servers: Servers = 4, repeats: Repeats = 3) -> "Report":
    """How long `fanwall lab up` and `lab down` take, against starting one plain Suricata."""
    from fanwall_bench.startup import measure

    return measure(testbed, servers, repeats=repeats)


@benchmark(signatures=None)
def footprint(testbed: "Testbed", repeats: Repeats = 3) -> "Report":
    """How long one server takes to start, and the memory of all its processes."""
    from fanwall_bench.footprint import measure

    return measure(testbed, repeats=repeats)


@benchmark(signatures=None)
def prefilter(
    testbed: "Testbed",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The sender's.")] = 80,
    repeats: Repeats = 5,
) -> "Report":
    """The prefilter's CPU time on ordinary and hostile payloads, against `suricata -r`."""
    from fanwall_bench.prefilter.cost import measure

    return measure(testbed.signatures, port, repeats, testbed.progress)


@benchmark()
def pipeline(testbed: "Testbed", sessions: Sessions = 100_000, repeats: Repeats = 5) -> "Report":
    """The firewall's program on one core of the embedded switch, fed from memory."""
    from fanwall_bench.forwarding.from_memory import measure

    return measure(sessions, repeats, testbed.progress)


@benchmark()
def express(
    testbed: "Testbed",
    part: Annotated[
        list[Part] | None, typer.Option(help="Run only this, and the plain 64-byte frames.")
    ] = None,
    sessions: Sessions = 100_000,
    seconds: Annotated[float, typer.Option(min=0.1, max=3600, help="Of each trial.")] = 0.3,
    repeats: Repeats = 3,
) -> "Report":
    """The express path with NAT over veth, against nftables, and BMv2 if it is on PATH."""
    from fanwall_bench.forwarding.express import measure

    parts = part or list(Part)
    return measure(
        testbed.progress,
        seconds=seconds,
        repeats=repeats,
        every_size=Part.SIZES in parts,
        denied=Part.DENIED in parts,
        many_sessions=sessions if Part.LARGE in parts else 0,
    )


@benchmark(switch="embedded")
def opening(testbed: "Testbed", sessions: Sessions = 100_000, repeats: Repeats = 3) -> "Report":
    """New sessions through the controller, against nftables: their delay, rate and memory."""
    from fanwall_bench.control.opening import measure

    return measure(testbed.switch, sessions, repeats, testbed.progress)


@benchmark(switch="embedded")
def copying(
    testbed: "Testbed",
    controller_cpu: Annotated[
        float, typer.Option(min=0.05, max=1, help="Cores for each controller, in the capped runs.")
    ] = 0.3,
    seconds: Annotated[int, typer.Option(min=1, max=20, help="Of each run.")] = 4,
    repeats: Repeats = 3,
) -> "Report":
    """New sessions through a pair, which copies each, against a lone firewall."""
    from fanwall_bench.control.copying import measure

    return measure(testbed.switch, controller_cpu, seconds, repeats, testbed.progress)


@benchmark(signatures=None, switch="embedded")
def flood(
    testbed: "Testbed",
    rate: Annotated[int, typer.Option(min=1000, help="Forged SYNs a second.")] = 50_000,
    seconds: Annotated[int, typer.Option(min=2, max=600, help="Of each flood.")] = 10,
    repeats: Repeats = 3,
) -> "Report":
    """Real clients and other zones during a SYN flood, against nftables with SYNPROXY."""
    from fanwall_bench.flood.report import measure

    return measure(testbed, rate, seconds, repeats)


@benchmark(switch="embedded")
def listing(testbed: "Testbed", sessions: Sessions = 100_000, repeats: Repeats = 3) -> "Report":
    """How long `fanwall sessions` takes, and what new sessions wait meanwhile."""
    from fanwall_bench.control.listing import measure

    return measure(testbed.switch, sessions, repeats, testbed.progress)


@benchmark()
def commands(testbed: "Testbed", repeats: Repeats = 3) -> "Report":
    """Check, commit, block lists and replay, small and large, against nft and Suricata."""
    from fanwall_bench.control.commands import Sizes, measure

    return measure(Sizes(), repeats, testbed.progress)
