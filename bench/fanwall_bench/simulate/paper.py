"""The figures of the CCPA paper beside this simulator's, on models of the paper's traces."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import mean

from fanwall_bench.simulate.designs import BASELINE
from fanwall_bench.simulate.engine import simulate
from fanwall_bench.simulate.hardware import GIGA, PRESET_SERVERS, PRESETS, Hardware
from fanwall_bench.simulate.models import MODELS, TRACES

_FAMILIES = {"mawi": "1.2x", "univ": "11.05x", "darpa": "2.43x"}  # the paper's gains on 50 cards


@dataclass(frozen=True)
class Comparison:
    figure: str
    paper: str
    simulated: str


def compare_with_paper() -> Iterator[Comparison]:
    traffic = {name: MODELS[name]() for name in TRACES}
    high, mid = PRESETS["high-end"], PRESETS["mid-end"]
    many, few = PRESET_SERVERS["high-end"], PRESET_SERVERS["mid-end"]

    def gains(
        design: str, hardware: Hardware, counts: Iterable[int], family: str = ""
    ) -> list[float]:
        return [
            simulate(each, hardware, design, servers).throughput
            / simulate(each, hardware, BASELINE, servers).throughput
            for servers in counts
            for name, each in traffic.items()
            if name.startswith(family)
        ]

    def gain(figure: str, paper: str, values: list[float]) -> Comparison:
        return Comparison(figure, paper, f"{mean(values):.2f}x")

    uniform = simulate(
        MODELS["uniform"](), replace(high, server_speed=52 * GIGA), "paper-ideal", 10
    )
    yield Comparison(
        "ten 52 Gb/s cards, uniform traffic", "510 Gb/s", f"{uniform.throughput / GIGA:.0f} Gb/s"
    )
    for figure, paper, hardware in (
        ("flows up to 100 Gb/s", "4.29x", high),
        ("flows up to 10 Gb/s", "3.46x", replace(high, flow_limit=10 * GIGA)),
        ("optical backplane", "14.3x", replace(high, backplane=100_000 * GIGA)),
    ):
        yield gain(f"high-end mean, {figure}", paper, gains("paper-ideal", hardware, many))
    for family, paper in _FAMILIES.items():
        yield gain(f"50 cards, {family.upper()}", paper, gains("paper-ideal", high, [50], family))
    linked = replace(high, link_speed=100 * GIGA)
    for family, paper in _FAMILIES.items():
        figure = f"fanwall, 50 cards on 100 Gb/s links, {family.upper()}"
        yield gain(figure, paper, gains("fanwall", linked, [50], family))
    others = [gains("paper-ideal", high, [50], family) for family in ("cic", "ctu")]
    yield gain("50 cards, the best of the others", "2.13x", [max(map(max, others))])

    mid_end = gains("paper-ideal", mid, few)
    yield gain("mid-end mean", "1.08x", mid_end)
    yield gain("mid-end best", "1.45x", [max(mid_end)])
    for design, paper in (
        ("split-large", "1.84x"),
        ("exchange-state", "3.16x"),
        ("skip-large", "3.7x"),
        ("fanwall", "-"),
    ):
        yield gain(f"high-end mean, {design}", paper, gains(design, high, many))

    buffer = max(
        simulate(each, high, "paper-ideal", 50).reorder_buffer for each in traffic.values()
    )
    yield Comparison("reorder buffer for 50 cards", "under 60 MB", f"{buffer / 1e6:.1f} MB")
    for name, trace in TRACES.items():
        use = simulate(traffic[name], mid, BASELINE, 10).utilisation
        yield Comparison(f"use of 10 pinned cards, {name}", trace.pinned_use, f"{use:.0%}")
