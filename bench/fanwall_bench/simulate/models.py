"""Built-in traffic. The paper's traces are not shipped: each is a model made from four counts."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fanwall_bench.simulate.traffic import Floats, Traffic, largest_half

FULL_PACKET = 1500
_MEAN_PACKET = 800  # the paper gives packets, not bytes
_MOMENTS = 12
_MOST_SMALL_FLOWS = 20_000  # drawn for each moment; more would hash evenly anyway
_SEED = 1


class Trace(NamedTuple):
    flows: int
    packets: int
    elephants: int  # the largest flows that carry half the bytes
    at_once: int  # elephants that run at the same time
    pinned_use: str  # the utilisation of ten pinned cards, as the paper reports it


TRACES = {
    "cic-ids2017": Trace(396_968, 9_915_680, 7, 1, "poor"),
    "mawi-1": Trace(38_625_403, 179_844_777, 2562, 1963, "90%"),
    "mawi-2": Trace(369_619, 1_000_000, 793, 607, "90.9%"),
    "univ-1": Trace(284_075, 19_239_390, 42, 20, "84.5%"),
    "univ-2": Trace(112_150, 98_863_335, 9, 5, "64.8%"),
    "ctu-13-botnet": Trace(214_925, 74_627_232, 3, 1, "poor"),
    "cic-ddos-1": Trace(3_660_401, 69_377_252, 84_271, 2, "poor"),
    "cic-ddos-2": Trace(11_172_263, 55_705_881, 178_106, 3, "poor"),
    "darpa-sl-1": Trace(836, 4_838_519, 31, 31, "74.7%"),
    "darpa-sl-2": Trace(1098, 5_446_440, 29, 29, "84.5%"),
    "darpa-sl-3": Trace(836, 4_841_901, 31, 31, "72.4%"),
    "darpa-sl-4": Trace(15_850, 9_434_732, 347, 347, "85.7%"),
}


def _from_sizes(
    name: str, sizes: Floats, copies: Floats, packet: float, large: int | None
) -> Traffic:
    """Each row of `sizes` has one moment's flows, of which the first `large` are elephants."""
    moments, at_once = sizes.shape
    flow = np.arange(sizes.size)
    size = sizes.ravel()
    return Traffic(
        name=name,
        moment=flow // at_once,
        flow=flow,
        hosts=flow,
        size=size,
        packets=size / packet,
        before=np.zeros(sizes.size),
        large=largest_half(flow, size) if large is None else flow % at_once < large,
        copies=np.tile(copies, moments),
    )


def _equal_flows(name: str, at_once: int, size: float) -> Traffic:
    return _from_sizes(
        name, np.full((_MOMENTS, at_once), size), np.ones(at_once), FULL_PACKET, None
    )


def _heavy_tailed(name: str) -> Traffic:
    sizes = 10_000 * (1 + np.random.default_rng(_SEED).pareto(1.05, (8 * _MOMENTS, 2000)))
    return _from_sizes(name, sizes, np.ones(2000), FULL_PACKET, None)


def _model_of(name: str, trace: Trace) -> Traffic:
    """Each moment has the concurrent elephants, and small flows with as many bytes in all."""
    rng = np.random.default_rng(_SEED)
    share = trace.at_once / trace.elephants
    half = share * trace.packets * _MEAN_PACKET / 2
    small = max(share * (trace.flows - trace.elephants), 1)
    drawn = round(min(small, _MOST_SMALL_FLOWS))
    groups = [rng.lognormal(0, 1, (_MOMENTS, count)) for count in (trace.at_once, drawn)]
    sizes = np.hstack([half * group / group.sum(axis=1, keepdims=True) for group in groups])
    copies = np.concatenate([np.ones(trace.at_once), np.full(drawn, small / drawn)])
    return _from_sizes(f"a model of {name}", sizes, copies, _MEAN_PACKET, trace.at_once)


MODELS: dict[str, Callable[[], Traffic]] = {
    "elephant": partial(_equal_flows, "one 1 GB flow at a time", 1, 1e9),
    "uniform": partial(_equal_flows, "10,000 flows of 100 kB at a time", 10_000, 1e5),
    "heavy-tailed": partial(_heavy_tailed, "2,000 Pareto-sized flows at a time"),
    **{name: partial(_model_of, name, trace) for name, trace in TRACES.items()},
}
