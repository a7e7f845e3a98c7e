"""Runs a soak, and reports on it."""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fanwall.errors import FanwallError
from fanwall_bench.figures import Circumstances
from fanwall_bench.report import Report, Target, counted
from fanwall_bench.rounds import Progress
from fanwall_bench.soak.changes import Operator, active
from fanwall_bench.soak.exchanges import (
    DAMAGED,
    HUNG,
    LEAKED,
    PART_FAILED,
    Exchange,
    Failure,
    Results,
)
from fanwall_bench.soak.faults import Faults
from fanwall_bench.soak.memory import LEAST_SECONDS, Growth, measuring
from fanwall_bench.soak.schedule import Schedule
from fanwall_bench.soak.taps import WATCHED, tapped
from fanwall_bench.soak.traffic import (
    FORBIDDEN,
    PERMITTED,
    fill_alert_history,
    running_origins,
    running_users,
)
from fanwall_bench.soak.ways import Service, find_ways
from fanwall_lab.lab import Lab, running_lab
from fanwall_lab.topology import LabSettings
from fanwall_lab.waiting import wait_until

_FAILURES_SHOWN = 20
_TOO_SHORT = f"under {2 * LEAST_SECONDS // 60} minutes, warm-up cannot be told from growth"


def _judges_memory(seconds: float) -> bool:
    return seconds >= 2 * LEAST_SECONDS


@dataclass(frozen=True)
class Soak(Report):
    policy: str
    seed: int
    minutes: float
    traffic: dict[str, int]
    steps: dict[str, int]
    growths: list[Growth]
    failures: list[Failure]

    def title(self) -> str:
        return (
            f"A soak of {self.minutes:.1f} minutes on {self.policy}, with seed {self.seed}:"
            f" {counted(sum(self.steps.values()), 'fault or change', 'faults and changes')}"
        )

    def table(self) -> list[dict[str, str]]:
        rows = [
            *(("traffic", what, f"{number:,}") for what, number in self.traffic.items()),
            *(("step", what, f"{number:,}") for what, number in self.steps.items()),
            *(
                (
                    "memory",
                    each.process,
                    f"{each.settled.megabytes:.1f} MB and {each.settled.files} files,"
                    f" then {each.last.megabytes:.1f} and {each.last.files}",
                )
                for each in self.growths
            ),
            *([] if self.judges_memory else [("memory", "not judged", _TOO_SHORT)]),
            *(("FAILED", each.kind, each.text) for each in self.failures[:_FAILURES_SHOWN]),
        ]
        return [dict(zip(("of", "what", "result"), row, strict=True)) for row in rows]

    def targets(self) -> list[Target]:
        permitted, forbidden = (
            sum(self.traffic.get(habit.kind, 0) for habit in habits)
            for habits in (PERMITTED, FORBIDDEN)
        )
        targets = [
            self._none("Exchanges that were damaged or cut off", DAMAGED, permitted),
            self._none("Exchanges that hung", HUNG, permitted),
            self._none("Planted payloads and refused requests that arrived", LEAKED, forbidden),
            self._none("Steps after which a part failed", PART_FAILED, sum(self.steps.values())),
        ]
        if self.judges_memory:
            grown = ", ".join(each.process for each in self.growths if each.has_grown)
            measured, is_met = grown or f"0 of {len(self.growths)}", self.growths and not grown
            targets.append(Target("Processes that grew", "none", measured, bool(is_met)))
        return targets

    @property
    def judges_memory(self) -> bool:
        return _judges_memory(60 * self.minutes)

    def _none(self, work: str, kind: str, tried: int) -> Target:
        failed = sum(each.kind == kind for each in self.failures)
        return Target(work, "none", f"{failed} of {tried:,}", tried > 0 and not failed)

    def has_failed(self) -> bool:
        return not all(target.met for target in self.targets())


@contextmanager
def _directory(kept: Path | None) -> Iterator[Path]:
    if kept is None:
        with tempfile.TemporaryDirectory(prefix="fanwall-") as directory:
            yield Path(directory)
        return
    try:
        kept.mkdir(parents=True, exist_ok=True)
        if os.listdir(kept):  # noqa: PTH208
            raise FanwallError(f"{kept} is not empty; name a new directory for the logs")
    except OSError as error:
        raise FanwallError(f"cannot use {kept}: {error.strerror}") from None
    yield kept.absolute()


def _why(lab: Lab, exchange: Exchange) -> str:
    way, port = exchange.way, exchange.way.target[1]
    source, destination = (
        f"[{address}]" if address.version == 6 else address
        for address in (way.source, way.destination)
    )
    time.sleep(0.3)  # for its home's report
    try:
        why = active(lab).call(
            "why",
            protocol="udp" if way.service is Service.dns else "tcp",
            source=f"{source}:{exchange.port}",
            destination=f"{destination}:{port}",
            place=way.client.name,
        )
    except FanwallError as error:
        return str(error)
    return " ".join([*why["findings"], json.dumps(why["sessions"])])


def _check_the_end(faults: Faults, results: Results) -> None:
    def holds_nothing() -> bool:
        servers = [
            each for member in faults.members for each in member.status()["servers"].values()
        ]
        return not any(server["held"] or server["carrying"] for server in servers)

    faults.await_recovery()
    wait_until(holds_nothing, what="the servers to hold no packets")
    if not results.counts()[WATCHED]:
        results.fail(PART_FAILED, "the hosts' taps saw none of the marks that only alert")


def _soak(
    lab: Lab, seconds: float, seed: int, results: Results, growths: list[Growth], show: Progress
) -> dict[str, int]:
    """Returns the steps that were taken."""
    directory, hosts = lab.network.directory, list(lab.hosts.values())
    ways = find_ways(lab.network.settings.policy, hosts)
    faults, end = Faults(lab, ways, results), time.monotonic() + seconds
    schedule = Schedule(faults, Operator(lab, ways, directory, results), results)

    def on_step() -> None:
        left = max(end - time.monotonic(), 0) / 60
        show(f"{left:.1f} minutes left, {counted(len(results.failures), 'failure')}")

    with ExitStack() as stack:
        memory = stack.enter_context((directory / "memory.csv").open("w"))
        for host in hosts:
            stack.enter_context(tapped(host, results))
        stack.enter_context(running_origins(hosts, ways, directory, results))
        try:
            with running_users(hosts, ways, seed, results):
                for half in (0, 1):
                    spared = faults.spared(half)
                    results.note(f"sparing {', '.join(spared)}")
                    if lab.pair and lab.pair.active != faults.members[half].name:
                        active(lab).call("failover")
                        lab.pair.wait_settled()
                    if _judges_memory(seconds) and (lab.pair or not half):
                        fill_alert_history(ways, results)
                    left = end - time.monotonic() - (0 if half else seconds / 2)
                    with measuring(faults.pids, growths, memory):
                        schedule.run(f"{seed} {half}", left, spared, on_step)
                show("waiting for the last exchanges")
            _check_the_end(faults, results)
            (directory / "status.json").write_text(json.dumps(active(lab).status(), indent=2))
        except FanwallError as error:
            results.fail(PART_FAILED, f"the soak ended early: {error}")
    for member in faults.members:
        for process in member.parts().values():
            member.check_log(process)
    return dict(sorted(schedule.done.items()))


def measure(
    settings: LabSettings, minutes: float, seed: int, logs: Path | None, show: Progress
) -> Soak:
    if settings.policy.signatures or not settings.policy.servers:
        raise FanwallError(
            f"the soak plants payloads for the lab's own rules, so {settings.policy_file} must"
            " list servers and name no signatures"
        )
    growths: list[Growth] = []
    with (
        _directory(logs) as directory,
        (directory / "timeline.log").open("w") as timeline,
        running_lab(settings, directory) as lab,
    ):
        results, began = Results(timeline, partial(_why, lab)), time.monotonic()
        steps = _soak(lab, 60 * minutes, seed, results, growths, show)
        return Soak(
            Circumstances.of(settings),
            settings.policy_file.name,
            seed,
            (time.monotonic() - began) / 60,
            dict(sorted(results.counts().items())),
            steps,
            growths,
            list(results.failures),
        )
