"""Ways to share traffic among servers. Each says what every server and link does in each moment."""

import heapq
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fanwall.headers import SHIM
from fanwall_bench.simulate.hardware import Hardware
from fanwall_bench.simulate.traffic import Floats, Integers, Traffic

_PIECES = 10  # split-large cuts a large flow into this many pieces in each moment


class Load(NamedTuple):
    """Arrays have a row for each moment; `busy` and `link` have a column for each server."""

    busy: Floats  # seconds of inspection
    link: Floats  # bytes towards the server
    serial: Floats | float = 0  # seconds of work that more servers cannot share
    reordered: Floats | float = 0  # bytes to put back in order, with any session state
    uninspected: float = 0  # bytes in all


Design = Callable[[Traffic, Hardware, int], Load]


def _hashed(keys: Integers, servers: int) -> Integers:
    """A server for each key. SplitMix64 makes consecutive keys collide as random keys do."""
    mixed = (keys.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return ((mixed >> np.uint64(32)) % np.uint64(servers)).astype(np.int64)


def _work(traffic: Traffic, hardware: Hardware) -> Floats:
    """The seconds that one Suricata spends on each item."""
    head = traffic.within_head(hardware.head)
    head_speed = hardware.head_speed or hardware.server_speed
    return 8 * (head / head_speed + (traffic.size - head) / hardware.server_speed)


def _pinned(traffic: Traffic, work: Floats, size: Floats, server: Integers, servers: int) -> Load:
    return Load(
        traffic.per_server(work, server, servers), traffic.per_server(size, server, servers)
    )


def _evenly(traffic: Traffic, values: Floats, servers: int) -> Floats:
    return np.repeat(traffic.per_moment(values)[:, None] / servers, servers, axis=1)


def pin_by_hash(traffic: Traffic, hardware: Hardware, servers: int) -> Load:
    server = _hashed(traffic.flow, servers)
    return _pinned(traffic, _work(traffic, hardware), traffic.size, server, servers)


def pin_round_robin(traffic: Traffic, hardware: Hardware, servers: int) -> Load:
    server = traffic.flow % servers
    return _pinned(traffic, _work(traffic, hardware), traffic.size, server, servers)


def pin_to_least_loaded(traffic: Traffic, hardware: Hardware, servers: int) -> Load:
    """A new flow goes to the server with the least work in its first moment, and stays there."""
    work = _work(traffic, hardware)
    server_of = np.full(traffic.flow.max() + 1, -1)
    bounds = np.flatnonzero(np.diff(traffic.moment)) + 1
    for flows, seconds in zip(np.split(traffic.flow, bounds), np.split(work, bounds), strict=True):
        old = server_of[flows] >= 0
        loads = np.bincount(server_of[flows[old]], seconds[old], servers)
        heap = sorted(zip(loads.tolist(), range(servers), strict=True))
        new_flows, item = np.unique(flows[~old], return_inverse=True)
        chosen = []
        for added in np.bincount(item, seconds[~old]).tolist():
            load, server = heap[0]
            heapq.heapreplace(heap, (load + added, server))
            chosen.append(server)
        server_of[new_flows] = chosen
    return _pinned(traffic, work, traffic.size, server_of[traffic.flow], servers)


def split_large_flows(traffic: Traffic, hardware: Hardware, servers: int) -> Load:
    """Pieces of a large flow are hashed as flows of their own, which no server sees whole."""
    work = _work(traffic, hardware)
    busy, link, *_ = _small_flows_pinned(traffic, work, servers)
    share = traffic.large / _PIECES
    for piece in range(_PIECES):
        server = _hashed(np.arange(len(work)) * _PIECES + piece, servers)
        pieces = _pinned(traffic, work * share, traffic.size * share, server, servers)
        busy, link = busy + pieces.busy, link + pieces.link
    split = traffic.per_moment(traffic.size * traffic.large)
    return Load(busy, link, reordered=split * (servers > 1))


def skip_large_flows(traffic: Traffic, hardware: Hardware, servers: int) -> Load:
    load = _small_flows_pinned(traffic, _work(traffic, hardware), servers)
    return load._replace(uninspected=float(traffic.size[traffic.large].sum()))


def _small_flows_pinned(traffic: Traffic, work: Floats, servers: int) -> Load:
    small, server = ~traffic.large, _hashed(traffic.flow, servers)
    return _pinned(traffic, work * small, traffic.size * small, server, servers)


def exchange_state(traffic: Traffic, hardware: Hardware, servers: int) -> Load:
    """Flows move with their state to even out the load, but each is on one server at a time."""
    work = _work(traffic, hardware)
    longest = np.zeros(traffic.moments)
    np.maximum.at(longest, traffic.moment, work / traffic.copies)
    carried = traffic.size + hardware.state * traffic.large * (servers > 1)
    return Load(_evenly(traffic, work, servers), _evenly(traffic, carried, servers), longest)


def ideal(traffic: Traffic, hardware: Hardware, servers: int) -> Load:
    """The paper's design: any packet goes to any server, and its session's state goes along."""
    carried = traffic.size + hardware.state * traffic.packets
    busy, link = (_evenly(traffic, each, servers) for each in (_work(traffic, hardware), carried))
    return Load(busy, link, reordered=traffic.per_moment(carried) * (servers > 1))


def fanwall(traffic: Traffic, hardware: Hardware, servers: int) -> Load:
    """Heads and suspects stay home. Tails go to the servers with time to spare, when that helps."""
    home = _hashed(traffic.hosts, servers)
    carried = traffic.size + SHIM.size * traffic.packets
    pinned = _pinned(
        traffic, _work(traffic, hardware) / hardware.efficiency, carried, home, servers
    )
    tails = traffic.per_server(traffic.size - traffic.within_head(hardware.head), home, servers)
    tail_bytes = tails.sum(axis=1)

    home_speed = hardware.efficiency * hardware.server_speed
    at_home = pinned.busy - (1 - hardware.suspect) * 8 * tails / home_speed
    helper_speed = hardware.helper_speed or home_speed
    helping = _fill(at_home, 8 * tail_bytes / helper_speed)
    helped = helping * helper_speed / 8
    # A helper's link carries a copy of each packet, unless the helper is that packet's home.
    copies = helped * (1 - tails / np.maximum(tail_bytes, 1)[:, None])

    spreads = ((at_home + helping).max(axis=1) < pinned.busy.max(axis=1)) & (servers > 1)
    return Load(
        busy=np.where(spreads[:, None], at_home + helping, pinned.busy),
        link=pinned.link + copies * spreads[:, None],
        serial=8 * traffic.per_server(traffic.size, home, servers).max(axis=1) / hardware.ceiling,
        reordered=tail_bytes * spreads,
    )


def _fill(loads: Floats, extra: Floats) -> Floats:
    """Each server's part of a moment's `extra` work, by water-filling the least loaded."""
    counts = np.arange(1, loads.shape[1] + 1)
    level = ((np.cumsum(np.sort(loads), axis=1) + extra[:, None]) / counts).min(axis=1)
    added: Floats = np.maximum(level[:, None] - loads, 0)
    return added


BASELINE = "pin-hash"
DESIGNS: dict[str, Design] = {
    BASELINE: pin_by_hash,
    "pin-round-robin": pin_round_robin,
    "pin-least-loaded": pin_to_least_loaded,
    "split-large": split_large_flows,
    "skip-large": skip_large_flows,
    "exchange-state": exchange_state,
    "paper-ideal": ideal,
    "fanwall": fanwall,
}
