"""Finds throughput by speeding up each moment's traffic until a server or link is full."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fanwall_bench.simulate.designs import DESIGNS, Load
from fanwall_bench.simulate.hardware import Hardware
from fanwall_bench.simulate.traffic import Floats, Traffic

MOST_SERVERS = 50


@dataclass(frozen=True)
class Result:
    design: str
    servers: int
    throughput: float  # bits a second; infinite if nothing limits it
    utilisation: float  # of all the servers, from 0 to 1
    link_load: float  # bits a second on the busiest link, averaged over time
    reorder_buffer: float  # bytes, at the worst moment
    uninspected: float  # the share of the bytes
    limit: str  # the part that was the bottleneck for the longest
    headroom: float | None  # how much faster the hardest moment could have been; None for a model


@dataclass(frozen=True)
class Study:
    traffic: str
    hardware: Hardware
    results: list[Result]
    demand: float | None  # bits a second: as asked, or else the traffic's own peak
    needed: dict[str, int | None]  # servers for each design; None if MOST_SERVERS are too few


def study(
    traffic: Traffic, hardware: Hardware, counts: Sequence[int], demand: float | None
) -> Study:
    results = [simulate(traffic, hardware, name, count) for count in counts for name in DESIGNS]
    peak = None
    if traffic.moment_seconds:
        peak = 8 * float(traffic.per_moment(traffic.size).max()) / traffic.moment_seconds
    designs = DESIGNS if demand or peak else {}
    needed = {name: _servers_needed(traffic, hardware, name, demand) for name in designs}
    return Study(traffic.name, hardware, results, demand or peak, needed)


def simulate(traffic: Traffic, hardware: Hardware, design: str, servers: int) -> Result:
    load = DESIGNS[design](traffic, hardware, servers)
    limits = _limits(traffic, hardware, load)
    needs = np.array(list(limits.values()))
    seconds = needs.max(axis=0)
    total = float(seconds.sum())
    if not total:  # nothing is inspected, and nothing else has a limit
        return Result(design, servers, np.inf, 0, 0, 0, 1, "nothing", None)
    waiting = hardware.delay + load.held
    in_flight = waiting / np.maximum(seconds, waiting)
    bottleneck_seconds = np.bincount(needs.argmax(axis=0), seconds)
    # The traffic ends when its last packet has waited for a verdict.
    elapsed = total + hardware.delay
    return Result(
        design=design,
        servers=servers,
        throughput=traffic.bits / elapsed,
        utilisation=float(load.busy.sum()) / servers / elapsed,
        link_load=8 * float(load.link.sum(axis=0).max()) / elapsed,
        reorder_buffer=float((load.reordered * in_flight).max()),
        uninspected=8 * load.uninspected / traffic.bits,
        limit=list(limits)[bottleneck_seconds.argmax()],
        headroom=traffic.moment_seconds and traffic.moment_seconds / float(seconds.max()),
    )


def _limits(traffic: Traffic, hardware: Hardware, load: Load) -> dict[str, Floats]:
    """The seconds that each part needs for each moment. In a tie, the first is named."""
    return {
        **load.serial,
        "servers": (load.busy + load.stalled).max(axis=1),
        "link": 8 * load.link.max(axis=1) / hardware.link_speed,
        "backplane": 8 * load.link.sum(axis=1) / hardware.backplane,
        "switch": 8 * traffic.per_moment(traffic.size) / hardware.switch_speed,
        "sender": 8 * traffic.largest_item / hardware.flow_limit,
    }


def _servers_needed(
    traffic: Traffic, hardware: Hardware, design: str, demand: float | None
) -> int | None:
    """The fewest servers that carry `demand`, or without one the traffic's hardest moment."""
    for servers in range(1, MOST_SERVERS + 1):
        result = simulate(traffic, hardware, design, servers)
        if result.throughput >= demand if demand else (result.headroom or np.inf) >= 1:
            return servers
    return None
