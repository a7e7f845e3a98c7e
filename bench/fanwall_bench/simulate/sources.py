"""The user's own traffic, from a capture or a list of flows."""

import csv
import math
from array import array
from collections.abc import Hashable, Iterator
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from fanwall.errors import FanwallError
from fanwall.packets.parsing import parse_leniently
from fanwall.policy.loader import read_text
from fanwall_bench.simulate.models import FULL_PACKET, MODELS
from fanwall_bench.simulate.traffic import Floats, Integers, Traffic, largest_half
from fanwall_replay.capture import ethernet_frames
from fanwall_replay.ends import ends_of, swapped
from fanwall_replay.pcap import open_capture

_MOMENTS = 100
_SHORTEST_MOMENT = 0.01  # seconds; buffers absorb shorter bursts
_LONGEST_PACKET = 1 << 19
_COLUMNS = ("start", "duration", "bytes")


def load_traffic(name: str) -> Traffic:
    path = Path(name)
    if name.lower() in MODELS and not path.is_file():
        return MODELS[name.lower()]()
    if not path.exists():
        choices = get_close_matches(name.lower(), MODELS) or MODELS
        raise FanwallError(f'"{name}" is neither a file nor a model; try {", ".join(choices)}')
    return from_flow_list(path) if path.suffix.lower() == ".csv" else from_capture(path)


def from_capture(path: Path) -> Traffic:
    """Headers are enough, so the capture may have a short snapshot length."""
    times, sizes, directions = array("d"), array("d"), array("q")
    numbers: dict[Hashable, int] = {}  # flow n's directions are numbered 2n and 2n + 1
    pairs: dict[Hashable, int] = {}
    hosts: list[int] = []
    with open_capture(path) as file:
        for missing, (time, frame, packet) in ethernet_frames(file):
            if missing:
                packet = parse_leniently(frame + bytes(min(missing, _LONGEST_PACKET)))
            if not packet:
                continue
            ends = ends_of(packet)
            if ends not in numbers:
                numbers[swapped(ends)], numbers[ends] = 2 * len(hosts) + 1, 2 * len(hosts)
                hosts.append(pairs.setdefault((ends.version, frozenset(ends[2:4])), len(pairs)))
            times.append(time / 1e6)
            sizes.append(len(packet.ip))
            directions.append(numbers[ends])
    if not times:
        raise FanwallError(f"{path}: it holds no IP packets")
    seconds = np.array(times) - min(times)
    step = _moment_length(seconds.max())
    moment = np.minimum(seconds // step, _MOMENTS - 1).astype(np.int64)
    columns = np.array(directions), np.array(sizes), np.ones(len(sizes))
    return _summed(str(path), step, moment, *columns, np.array(hosts))


def from_flow_list(path: Path) -> Traffic:
    """Each flow goes one way, at an even rate."""
    rows = np.array(sorted(_rows(path)))
    if not len(rows) or not rows[:, 2].any():
        raise FanwallError(f"{path}: it lists no traffic")
    start, duration, size, packets = rows.T
    start = start - start[0]
    step = _moment_length((start + duration).max())
    first, last = (
        np.minimum(time // step, _MOMENTS - 1).astype(np.int64)
        for time in (start, start + duration)
    )
    spans = last - first + 1
    flow = np.repeat(np.arange(len(rows)), spans)
    moment = first[flow] + np.arange(len(flow)) - np.repeat(np.cumsum(spans) - spans, spans)
    overlap = np.minimum((start + duration)[flow], (moment + 1) * step)
    overlap -= np.maximum(start[flow], moment * step)
    share = np.divide(overlap, duration[flow], np.ones(len(flow)), where=spans[flow] > 1)
    columns = 2 * flow, size[flow] * share, packets[flow] * share
    return _summed(str(path), step, moment, *columns, np.arange(len(rows)))


def _rows(path: Path) -> Iterator[tuple[float, float, float, float]]:
    reader = csv.reader(read_text(path).splitlines())
    try:
        rows = (row for row in reader if any(cell.strip() for cell in row))
        header = [name.strip().lower() for name in next(rows, [])]
        if not set(_COLUMNS) <= set(header):
            raise ValueError(f"the first line must name the columns {', '.join(_COLUMNS)}")
        for row in rows:
            cells = dict(zip(header, map(str.strip, row), strict=False))
            start, duration, size = (_amount(name, cells.get(name, "")) for name in _COLUMNS)
            packets = _amount("packets", cells["packets"]) if cells.get("packets") else None
            yield start, duration, size, packets or math.ceil(size / FULL_PACKET)
    except (ValueError, csv.Error) as error:
        raise FanwallError(f"{path}:{max(reader.line_num, 1)}: {error}") from None


def _amount(column: str, text: str) -> float:
    try:
        amount = float(text)
    except ValueError:
        amount = math.nan
    if not 0 <= amount < 1e18:
        raise ValueError(f'{column} is "{text}"; it must be a number from 0 to 1e18')
    return amount


def _moment_length(duration: float) -> float:
    return max(float(duration) / _MOMENTS, _SHORTEST_MOMENT)


def _summed(
    name: str,
    step: float,
    moment: Integers,
    direction: Integers,
    size: Floats,
    packets: Floats,
    hosts: Integers,
) -> Traffic:
    """Sums what each direction sent in each moment. `hosts` has each flow's pair of hosts."""
    keys, item = np.unique(direction * _MOMENTS + moment, return_inverse=True)
    direction, moment = np.divmod(keys, _MOMENTS)
    size, packets = (np.bincount(item, each).astype(np.float64) for each in (size, packets))
    earlier = np.cumsum(size) - size
    before = earlier - earlier[np.searchsorted(direction, direction)]
    order = np.argsort(moment, kind="stable")
    flow = direction[order] // 2
    return Traffic(
        name=name,
        moment=moment[order],
        flow=flow,
        hosts=hosts[flow],
        size=size[order],
        packets=packets[order],
        before=before[order],
        large=largest_half(flow, size[order]),
        copies=np.ones(len(flow)),
        moment_seconds=step,
    )
