"""Results as a table and as a plot."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from fanwall.errors import FanwallError
from fanwall_bench.simulate.designs import BASELINE
from fanwall_bench.simulate.engine import MOST_SERVERS, Result, Study
from fanwall_bench.simulate.paper import Comparison

_WIDTH = 120  # so that no figure is ever cut to fit
_PREFIXES = ("", "k", "M", "G", "T")


def with_unit(value: float, unit: str) -> str:
    if math.isinf(value):
        return "unlimited"
    rounded = float(f"{value:.3g}")
    power = min(int(math.log10(max(rounded, 1)) // 3), len(_PREFIXES) - 1)
    return f"{rounded / 1000**power:g} {_PREFIXES[power]}{unit}"


def print_study(study: Study, as_json: bool) -> None:
    if as_json:
        # JSON has no infinity, so what has no limit is null.
        plain = json.loads(json.dumps(asdict(study)), parse_constant=lambda _: None)
        print(json.dumps(plain, indent=2))
        return
    print(_title(study))
    _print_table(_rows(study.results))
    if study.demand:
        print(f"Servers needed for {with_unit(study.demand, 'b/s')}:")
        for design, servers in study.needed.items():
            print(f"  {design:18}{servers or f'more than {MOST_SERVERS}'}")


def print_comparisons(comparisons: Sequence[Comparison], as_json: bool) -> None:
    rows = list(map(asdict, comparisons))
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    print("The paper's traces are modelled from its counts of flows; see docs/simulate.md.")
    _print_table(rows)


def _title(study: Study) -> str:
    return (
        f"Simulated: {study.traffic}, on servers of {with_unit(study.hardware.server_speed, 'b/s')}"
    )


def _print_table(rows: Sequence[dict[str, str]]) -> None:
    table = Table(*rows[0], box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*row.values())
    Console(markup=False, highlight=False, width=_WIDTH).print(table)


def _rows(results: Sequence[Result]) -> list[dict[str, str]]:
    pinned = {each.servers: each.throughput for each in results if each.design == BASELINE}
    return [
        {
            "servers": str(result.servers),
            "design": result.design,
            "throughput": with_unit(result.throughput, "b/s"),
            "gain": f"{result.throughput / pinned[result.servers]:.2f}x".replace("infx", "-"),
            "use": f"{result.utilisation:.0%}",
            "link": with_unit(result.link_load, "b/s"),
            "buffer": with_unit(round(result.reorder_buffer), "B"),
            "unseen": f"{result.uninspected:.0%}",
            "limit": result.limit,
        }
        for result in results
    ]


def plot(study: Study, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

    results = study.results
    panels = {
        "throughput": ("Throughput", EngFormatter("b/s")),
        "utilisation": ("Use of the servers", PercentFormatter(1)),
        "link_load": ("Busiest link", EngFormatter("b/s")),
        "reorder_buffer": ("Reorder buffer", EngFormatter("B")),
    }
    figure = Figure(figsize=(11, 7), layout="constrained")
    figure.suptitle(_title(study), parse_math=False)
    for place, (field, (heading, formatter)) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(2, 2, place, title=heading, xlabel="servers")
        for design in dict.fromkeys(result.design for result in results):
            points = [(r.servers, getattr(r, field)) for r in results if r.design == design]
            width = 3 if design == "fanwall" else 1.2
            axes.plot(*zip(*points, strict=True), ".-", label=design, linewidth=width)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(formatter)
        axes.set_ylim(bottom=0)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise FanwallError(f"cannot write the plot to {path}: {error}") from None
