"""Benchmarks of inspected traffic."""

from enum import StrEnum
from typing import Annotated

import typer

from fanwall_cli.commands.bench.options import (
    BenchSwitch,
    Json,
    Repeats,
    Seconds,
    ServerCpu,
    Servers,
    Signatures,
    Tcp,
    bench,
    open_testbed,
)


class Payload(StrEnum):
    NOISE = "noise"
    SOURCE = "source"
    PROGRAMS = "programs"
    ZEROS = "zeros"
    TLS = "tls"


@bench.command()
def elephant(
    servers: Annotated[
        list[int] | None, typer.Option(min=1, help="Besides one. Repeatable; 4 by default.")
    ] = None,
    payload: Annotated[
        list[Payload] | None, typer.Option(help="Repeatable; by default, all.")
    ] = None,
    server_cpu: ServerCpu = 0.05,
    signatures: Signatures = None,
    switch: BenchSwitch = "embedded",
    seconds: Seconds = 5,
    repeats: Repeats = 3,
    download: Annotated[bool, typer.Option("--download", help="Send from outside in.")] = False,
    mtu: Annotated[int, typer.Option(min=1280, max=9000)] = 1500,
    round_trip: Annotated[float, typer.Option(min=0, metavar="MS", help="Delay to add.")] = 0,
    tcp: Tcp = "cubic",
    as_json: Json = False,
) -> None:
    """One TCP stream on one capped server and on several, against plain Suricata."""
    from fanwall_bench.elephant import measure

    payloads = payload or list(Payload)
    with open_testbed(switch, signatures, server_cpu, tcp, mtu, round_trip) as testbed:
        result = measure(
            testbed, servers or [4], payloads, seconds=seconds, repeats=repeats, download=download
        )
    result.print(as_json)


@bench.command()
def latency(
    servers: Servers = 4,
    server_cpu: ServerCpu = 0.05,
    signatures: Signatures = None,
    switch: BenchSwitch = "embedded",
    seconds: Seconds = 10,
    repeats: Repeats = 3,
    tcp: Tcp = "cubic",
    as_json: Json = False,
) -> None:
    """Short HTTP requests beside a saturating stream, against as many pinned workers."""
    from fanwall_bench.latency import measure

    with open_testbed(switch, signatures, server_cpu, tcp) as testbed:
        result = measure(testbed, servers, seconds=seconds, repeats=repeats)
    result.print(as_json)


@bench.command()
def slow_server(
    servers: Servers = 4,
    server_cpu: ServerCpu = 0.1,
    signatures: Signatures = None,
    switch: BenchSwitch = "embedded",
    seconds: Seconds = 5,
    tcp: Tcp = "cubic",
    as_json: Json = False,
) -> None:
    """One stream while each server in turn has a quarter of its cap."""
    from fanwall_bench.slow_server import measure

    with open_testbed(switch, signatures, server_cpu, tcp) as testbed:
        result = measure(testbed, servers, seconds=seconds)
    result.print(as_json)


@bench.command()
def agent(
    servers: Servers = 4,
    server_cpu: ServerCpu = 0,
    signatures: Signatures = None,
    seconds: Seconds = 5,
    repeats: Repeats = 3,
    as_json: Json = False,
) -> None:
    """What a spread packet costs its home's agent, beside what it costs a Suricata."""
    from fanwall_bench.agent_cost import measure

    with open_testbed("embedded", signatures, server_cpu) as testbed:
        result = measure(testbed, servers, seconds=seconds, repeats=repeats)
    result.print(as_json)


@bench.command()
def failover(
    servers: Servers = 4,
    server_cpu: ServerCpu = 0.05,
    signatures: Signatures = None,
    switch: BenchSwitch = "embedded",
    repeats: Repeats = 3,
    tcp: Tcp = "cubic",
    as_json: Json = False,
) -> None:
    """How long a download pauses when its home or a helper is killed or frozen."""
    from fanwall_bench.failover import measure

    with open_testbed(switch, signatures, server_cpu, tcp) as testbed:
        result = measure(testbed, servers, repeats=repeats)
    result.print(as_json)


@bench.command()
def mix(
    servers: Servers = 4,
    server_cpu: ServerCpu = 0.05,
    signatures: Signatures = None,
    switch: BenchSwitch = "embedded",
    seconds: Seconds = 6,
    repeats: Repeats = 3,
    tcp: Tcp = "cubic",
    as_json: Json = False,
) -> None:
    """Downloads of heavy-tailed sizes on capped servers, against plain Suricata."""
    from fanwall_bench.mix import measure

    with open_testbed(switch, signatures, server_cpu, tcp) as testbed:
        result = measure(testbed, servers, seconds=seconds, repeats=repeats)
    result.print(as_json)


@bench.command()
def uncapped(
    servers: Servers = 2,
    signatures: Signatures = None,
    seconds: Seconds = 3,
    repeats: Repeats = 3,
    tcp: Tcp = "cubic",
    as_json: Json = False,
) -> None:
    """One stream with no caps, against Suricata on NFQUEUE and on AF_PACKET."""
    from fanwall_bench.uncapped import measure

    with open_testbed("embedded", signatures, 0, tcp) as testbed:
        result = measure(testbed, servers, seconds=seconds, repeats=repeats)
    result.print(as_json)


@bench.command()
def transactions(
    size: Annotated[
        list[int] | None,
        typer.Option(min=1, max=10**9, help="Bytes. Repeatable; 1 kB, 64 kB and 16 MB by default."),
    ] = None,
    servers: Annotated[int, typer.Option(min=1)] = 2,
    server_cpu: ServerCpu = 0,
    signatures: Signatures = None,
    seconds: Seconds = 2,
    repeats: Repeats = 3,
    tcp: Tcp = "cubic",
    as_json: Json = False,
) -> None:
    """HTTP and HTTPS at small and large sizes, against Suricata on NFQUEUE and on AF_PACKET."""
    from fanwall_bench.transactions import measure

    sizes = size or [1_000, 64_000, 16_000_000]
    with open_testbed("embedded", signatures, server_cpu, tcp) as testbed:
        result = measure(testbed, servers, sizes, seconds=seconds, repeats=repeats)
    result.print(as_json)


@bench.command()
def round_trip(
    servers: Servers = 2,
    signatures: Signatures = None,
    switch: BenchSwitch = "embedded",
    repeats: Repeats = 3,
    as_json: Json = False,
) -> None:
    """The delay through each path when idle, against nftables and plain Suricata."""
    from fanwall_bench.round_trip import measure

    with open_testbed(switch, signatures, 0) as testbed:
        result = measure(testbed, servers, repeats=repeats)
    result.print(as_json)


@bench.command()
def startup(
    servers: Servers = 4,
    signatures: Signatures = None,
    switch: BenchSwitch = "embedded",
    repeats: Repeats = 3,
    as_json: Json = False,
) -> None:
    """How long `fanwall lab up` and `lab down` take, against starting one plain Suricata."""
    from fanwall_bench.startup import measure

    with open_testbed(switch, signatures, 0) as testbed:
        result = measure(testbed, servers, repeats=repeats)
    result.print(as_json)
