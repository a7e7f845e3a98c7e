"""Ways to share traffic among servers. Each says what every server and link does in each moment."""

import heapq
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from fanwall.headers import HEADERS, SHIM
from fanwall_bench.simulate.hardware import LONGEST_CHAIN, STRIPE_PACKETS, SUSPECT_COST, Hardware
from fanwall_bench.simulate.traffic import Floats, Integers, Traffic
from fanwall_controller.inspection.homes_and_helpers import stripes_a_turn

_PIECES = 10  # split-large cuts a large flow into this many pieces in each moment
_RECORD_BYTES = HEADERS["record_h"].size


class Load(NamedTuple):
    """Arrays have a row for each moment; `busy` and `link` have a column for each server."""

    busy: Floats  # seconds of work
    link: Floats  # bytes towards the server
    serial: Mapping[str, Floats] = {}  # seconds that more servers cannot shorten, by their cause
    stalled: Floats | float = 0  # seconds that each server waits for the others
    reordered: Floats | float = 0  # bytes to put back in order, with any session state
    held: Floats | float = 0  # seconds that those bytes wait besides the verdict's delay
    uninspected: float = 0  # bytes in all


Design = Callable[[Traffic, Hardware, int], Load]


def _hashed(keys: Integers, servers: int) -> Integers:
    """A server for each key. SplitMix64 makes consecutive keys collide as random keys do."""
    mixed = (keys.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return ((mixed >> np.uint64(32)) % np.uint64(servers)).astype(np.int64)


def _head_work(traffic: Traffic, hardware: Hardware) -> Floats:
    """The seconds that plain Suricata spends on each item's head."""
    return 8 * traffic.within_head(hardware.head) / (hardware.head_speed or hardware.server_speed)


def _work(traffic: Traffic, hardware: Hardware) -> Floats:
    """The seconds that plain Suricata spends on each item."""
    tail = traffic.size - traffic.within_head(hardware.head)
    return _head_work(traffic, hardware) + 8 * tail / hardware.server_speed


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
    serial = {"one session's server": traffic.most_per_moment(work / traffic.copies)}
    carried = traffic.size + hardware.state * traffic.large * (servers > 1)
    return Load(_evenly(traffic, work, servers), _evenly(traffic, carried, servers), serial)


def ideal(traffic: Traffic, hardware: Hardware, servers: int) -> Load:
    """The paper's design: any packet goes to any server, and its session's state goes along."""
    carried = traffic.size + hardware.state * traffic.packets
    busy, link = (_evenly(traffic, each, servers) for each in (_work(traffic, hardware), carried))
    return Load(busy, link, reordered=traffic.per_moment(carried) * (servers > 1))


def fanwall(traffic: Traffic, hardware: Hardware, servers: int) -> Load:
    """Heads, suspects and records go to the home. Tails go in stripes to the servers with time to
    spare, when that helps. They leave in order, so one that falls behind stalls the rest."""
    home = _hashed(traffic.hosts, servers)
    carried = traffic.size + SHIM.size * traffic.packets
    tail = traffic.size - traffic.within_head(hardware.head)
    home_speed = hardware.efficiency * hardware.server_speed
    in_suricata = _head_work(traffic, hardware) / hardware.head_efficiency
    in_suricata += 8 * tail * hardware.suspect * SUSPECT_COST / hardware.server_speed
    pinned = _pinned(traffic, in_suricata + 8 * tail / home_speed, carried, home, servers)
    in_tail = np.divide(tail, traffic.size, out=np.zeros_like(tail), where=tail > 0)
    tails, carried_tails, records = (
        traffic.per_server(each * in_tail, home, servers)
        for each in (traffic.size, carried, traffic.packets)
    )
    tail_bytes, clean = tails.sum(axis=1), 1 - hardware.suspect

    helper_speed = hardware.helper_speed or home_speed
    at_home = traffic.per_server(in_suricata, home, servers) + 8 * tails / hardware.record_speed
    # A home is awake for its sessions' records and orders anyway, so its own stripes cost it less.
    own = tails / np.maximum(tail_bytes, 1)[:, None]
    bytes_a_second = 1 / (own / home_speed + (1 - own) / helper_speed) / 8
    helping = _fill(at_home, bytes_a_second, tail_bytes)
    stalled = helping * hardware.stall * (servers - 1)
    share = helping * bytes_a_second / np.maximum(tail_bytes, 1)[:, None]
    link = pinned.link + clean * (_RECORD_BYTES * records - carried_tails)
    link += share * carried_tails.sum(axis=1, keepdims=True)

    flow_tail, flow_packets = tail / traffic.copies, traffic.packets * in_tail / traffic.copies
    turn_packets = STRIPE_PACKETS * stripes_a_turn(traffic.mtu)
    turn = flow_tail * turn_packets / np.maximum(flow_packets, turn_packets)
    filtering = 8 * np.minimum(turn, hardware.window) / helper_speed
    # A packet stays in flight while its helper filters its turn, so a window keeps only as many
    # helpers busy as it has turns. The first turn takes that long under any window.
    windows = np.maximum(flow_tail / hardware.window * (hardware.delay + filtering), filtering)
    handing_over = _hand_over(flow_tail, flow_packets, turn_packets, hardware)
    serial = {
        "home": at_home.max(axis=1),
        "hand-over": traffic.most_per_moment(handing_over),
        "window": traffic.most_per_moment(windows),
    }
    slowest = np.max([(at_home + helping + stalled).max(axis=1), *serial.values()], axis=0)
    unspread = np.maximum(pinned.busy, 8 * pinned.link / hardware.link_speed).max(axis=1)
    spreads = (slowest < unspread) & (servers > 1)
    return Load(
        busy=np.where(spreads[:, None], at_home + helping, pinned.busy),
        link=np.where(spreads[:, None], link, pinned.link),
        serial={limit: seconds * spreads for limit, seconds in serial.items()},
        stalled=stalled * spreads[:, None],
        reordered=tail_bytes * spreads,
        held=traffic.per_moment(tail * filtering) / np.maximum(tail_bytes, 1),
    )


def _hand_over(size: Floats, packets: Floats, turn_packets: int, hardware: Hardware) -> Floats:
    """The seconds that a flow's holders take to release it, one after another.

    Each turn crosses its holder's link, and then a message takes one hop to the next holder. A
    chain of runs, each at most a stripe, takes one more hop, through the home. A suspect, or
    several in a row, both splits a run and ends a chain, since the home sends it.
    """
    breaks = packets * hardware.suspect * (1 - hardware.suspect)
    runs = packets / STRIPE_PACKETS + breaks
    chains = np.maximum(runs / LONGEST_CHAIN, size / hardware.window) + breaks
    sending = 8 * (size + SHIM.size * packets) / hardware.link_speed
    seconds: Floats = sending + hardware.hop * (packets / turn_packets + breaks + chains)
    return seconds


def _fill(loads: Floats, speeds: Floats, size: Floats) -> Floats:
    """Each server's seconds of work on a moment's `size`, by water-filling the least loaded."""
    order = np.argsort(loads)
    done, speed = (
        np.take_along_axis(each, order, axis=1).cumsum(axis=1) for each in (loads * speeds, speeds)
    )
    level = ((done + size[:, None]) / speed).min(axis=1)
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
