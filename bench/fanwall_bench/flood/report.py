"""The flood benchmark's course and its result."""

from collections.abc import Callable
from dataclasses import dataclass

from fanwall_bench.figures import Circumstances
from fanwall_bench.flood.sites import site
from fanwall_bench.flood.trials import (
    CLIENTS_A_SECOND,
    CONTROLLER_CAP,
    MEMORY_SECONDS,
    PATIENCE,
    STEADY_PACE,
    Attack,
    Bystander,
    attack,
    bystanders,
)
from fanwall_bench.peers import OURS
from fanwall_bench.report import Report, Target
from fanwall_bench.testbed import Testbed

SYNPROXY = "SYNPROXY"

_FLAT_BYTES = 10  # for each forged SYN; any state about one would take more


@dataclass(frozen=True)
class Outcome:
    attack: Attack
    bystanders: dict[str, Bystander]


def _shown(value: float | None, form: str, absent: str) -> str:
    return absent if value is None else format(value, form)


def _kept(zone: Bystander) -> str:
    return f"{zone.kept:.0%} of {zone.calm.median:,.0f}"


def _onset(attack: Attack) -> str:
    return (
        "always on" if attack.onset_seconds == 0 else _shown(attack.onset_seconds, ".2f", "never")
    )


_ROWS: dict[str, Callable[[Outcome], str]] = {
    "Forged SYNs sent a second": lambda each: f"{each.attack.rate:,.0f}",
    f"Real clients served within {PATIENCE} s": (
        lambda each: f"{each.attack.served:,} of {each.attack.clients:,}"
    ),
    "Their median time, ms": lambda each: _shown(each.attack.median_ms, ",.1f", "not served"),
    "Seconds until the protection is on": lambda each: _onset(each.attack),
    "Forged SYNs at the server until then": lambda each: f"{each.attack.forged_before:,}",
    "Forged SYNs at the server after": lambda each: f"{each.attack.forged_after:,}",
    f"Growth in memory over {MEMORY_SECONDS} s more, MB": lambda each: _shown(
        each.attack.grown_megabytes, ".1f", "not measured"
    ),
    "Another zone's steady sessions a second": lambda each: _kept(each.bystanders["steady"]),
    "The most that it can open a second": lambda each: _kept(each.bystanders["most"]),
    f"The same, with {CONTROLLER_CAP:.0%} of a core for the controller": lambda each: (
        _kept(each.bystanders["capped"]) if "capped" in each.bystanders else "has none"
    ),
}


@dataclass(frozen=True)
class SynFlood(Report):
    seconds: int
    paced: dict[str, Outcome]  # by device
    unpaced: dict[str, Outcome]

    def title(self) -> str:
        return (
            f"{self.seconds} s of forged SYNs at a published web server, while {CLIENTS_A_SECOND}"
            " real clients a second each fetch a page from a new address. fanwall inspects the"
            " pages, and nftables with SYNPROXY does not"
        )

    def table(self) -> list[dict[str, str]]:
        columns = self.paced | {f"{name}, unpaced": each for name, each in self.unpaced.items()}
        return [
            {"": row} | {name: cell(outcome) for name, outcome in columns.items()}
            for row, cell in _ROWS.items()
        ]

    def targets(self) -> list[Target]:
        ours, zones = self.paced[OURS].attack, self.paced[OURS].bystanders
        share, grown = ours.served / ours.clients, ours.grown_megabytes
        most_growth = _FLAT_BYTES * ours.rate * MEMORY_SECONDS / 1e6
        return [
            Target(
                f"Real clients during {ours.rate:,.0f} forged SYNs a second",
                f"99% served within {PATIENCE} s",
                f"{share:.1%}",
                share >= 0.99,
            ),
            Target(
                "Forged SYNs at the server once it is protected",
                "none",
                f"{ours.forged_after:,}",
                ours.onset_seconds is not None and ours.forged_after == 0,
            ),
            Target(
                "Growth in memory during that flood",
                f"under {_FLAT_BYTES} bytes a SYN, or {most_growth:.1f} MB",
                _shown(grown, ".1f", "unknown") + " MB",
                grown is not None and grown < most_growth,
            ),
            *(
                Target(work, "95% kept", f"{zones[pace].kept:.0%}", zones[pace].kept >= 0.95)
                for pace, work in (
                    ("steady", f"Another zone's {STEADY_PACE:,} new sessions a second meanwhile"),
                    ("most", "That zone's highest rate, on the cores that the flood uses too"),
                    ("capped", "That zone's highest rate, where the controller is the limit"),
                )
            ),
        ]

    def headline(self) -> str:
        ours, theirs = self.paced[OURS].attack, self.paced[SYNPROXY].attack
        return (
            f"During {round(ours.rate, -3):,.0f} forged SYNs a second, {ours.served:,} of"
            f" {ours.clients:,} real clients were served within {PATIENCE} s, against"
            f" {theirs.served:,} behind nftables with SYNPROXY."
        )


def measure(testbed: Testbed, rate: int, seconds: int, repeats: int) -> SynFlood:
    """Each flood meets a new firewall, which no earlier one has warmed up or filled."""
    outcomes: dict[int, dict[str, Outcome]] = {rate: {}, 0: {}}
    for pace, devices in outcomes.items():
        for name in (OURS, SYNPROXY):
            testbed.progress(f"{name}: {f'{pace:,} SYNs a second' if pace else 'unpaced'}")
            with site(testbed, synproxy=name == SYNPROXY) as running:
                circumstances = Circumstances.of(running.network.settings)
                devices[name] = Outcome(
                    attack(running, pace, seconds),
                    bystanders(running, pace, repeats, testbed.progress),
                )
    return SynFlood(circumstances, seconds, *outcomes.values())
