"""The page's plots, each drawn from one benchmark's result."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fanwall_bench.page.blocks import Result
from fanwall_bench.peers import AF_PACKET


def _medians(figures: Sequence[Result]) -> tuple[list[float], list[list[float]]]:
    """The medians, and how far the runs went below and above each."""
    below = [figure["median"] - figure["least"] for figure in figures]
    above = [figure["most"] - figure["median"] for figure in figures]
    return [figure["median"] for figure in figures], [below, above]


def _cap(result: Result) -> str:
    share = result["circumstances"]["server_cpu"]
    return f"each server capped at {100 * share:g}% of a core" if share else "uncapped"


def _scaling(axes: Axes, result: Result) -> None:
    for payload, group in groupby(result["rows"], itemgetter("payload")):
        rows = list(group)
        servers = [row["servers"] for row in rows]
        gains, ranges = _medians([row["gain"] for row in rows])
        axes.errorbar(servers, gains, ranges, fmt="o-", capsize=3, label=payload)
    axes.axhline(1, color="black", linestyle="--", label=f"{AF_PACKET}, on one server")
    axes.set(title=f"One TCP stream, {_cap(result)}", xlabel="fanwall's servers")
    axes.set_xticks(sorted({row["servers"] for row in result["rows"]}))
    axes.set_ylabel("times plain Suricata's rate")


def _bars(axes: Axes, groups: Mapping[str, Mapping[str, Result]]) -> None:
    sides = list(next(iter(groups.values())))
    width = 0.8 / len(sides)
    for index, side in enumerate(sides):
        rates, ranges = _medians([group[side] for group in groups.values()])
        places = [place + (index - (len(sides) - 1) / 2) * width for place in range(len(groups))]
        axes.bar(places, rates, width, yerr=ranges, capsize=3, label=side)
    axes.set_xticks(range(len(groups)), [name.replace(", ", ",\n") for name in groups])


def _mix(axes: Axes, result: Result) -> None:
    _bars(axes, {row["traffic"]: row["megabits_per_second"] for row in result["rows"]})
    axes.set_title(f"Downloads on {result['servers']} servers, {_cap(result)}")


PLOTS: dict[str, Callable[[Axes, Result], None]] = {
    "elephant": _scaling,
    "mix": _mix,
}


def draw(name: str, result: Result, file: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(ylabel="Mb/s")
    PLOTS[name](axes, result)
    axes.set_ylim(bottom=0)
    axes.legend()
    file.parent.mkdir(exist_ok=True)
    with rc_context({"svg.hashsalt": "fanwall", "svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
