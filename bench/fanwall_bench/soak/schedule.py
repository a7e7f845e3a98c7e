"""The seeded order of faults and changes."""

import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from fanwall.errors import FanwallError
from fanwall_bench.soak.changes import Operator
from fanwall_bench.soak.exchanges import HUNG_SECONDS, PART_FAILED, Exchange, Results
from fanwall_bench.soak.faults import Fault, Faults
from fanwall_lab.lab import Lab

_LONGEST_PAUSE = 2  # seconds between two steps, and within a fault
_STALLED_SECONDS = 10
_OVERLAP_CHANCE = 0.4


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """A command to a controller that hangs would otherwise wait for ever."""

    def give_up(*_: object) -> None:
        raise FanwallError(f"a step has not ended after {seconds:g} s")

    handler = signal.signal(signal.SIGALRM, give_up)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *timer)


class Schedule:
    def __init__(self, lab: Lab, faults: Faults, operator: Operator, results: Results) -> None:
        self._lab, self._faults, self._operator, self._results = lab, faults, operator, results
        self.done: Counter[str] = Counter()
        self._restarted: set[str] = set()

    def run(
        self, seed: str, seconds: float, spared: Collection[str], on_step: Callable[[], None]
    ) -> None:
        """No process of the `spared` parts is ended, so that their memory can be judged."""
        faults = [f for f in self._faults.all() if not (f.restarts and f.victim in spared)]
        end, seeds = time.monotonic() + seconds, random.Random(seed)
        while time.monotonic() < end:
            on_step()
            dice = random.Random(seeds.random())
            time.sleep(dice.uniform(0, _LONGEST_PAUSE))
            with _time_limit(4 * HUNG_SECONDS), self._watching_for_restarts():
                self._step(faults, dice)
                self._faults.await_recovery()
                self._operator.check()
            self._await_stalled()

    def _step(self, faults: list[Fault], dice: random.Random) -> None:
        weights = {fault: fault.weight for fault in faults} | self._operator.actions
        [step] = dice.choices(list(weights), list(weights.values()))
        if not isinstance(step, Fault):
            self._begin(step.__name__.replace("_", " ").replace("dhcp", "DHCP"))
            step(dice)
            return
        self._begin(step.kind, step.victim)
        if step.restarts:
            self._restarted.add(step.victim)
        with step.happen(dice):
            # The switch and the controller never restart together, which would lose the sessions.
            if not step.stops_commands and dice.random() < _OVERLAP_CHANCE:
                self._step([fault for fault in faults if fault.stops_commands], dice)
                self._faults.await_controller()
            time.sleep(dice.uniform(0, _LONGEST_PAUSE))
        self._results.note(f"  {step.victim} is back")

    def _begin(self, kind: str, victim: str = "") -> None:
        self.done[kind] += 1
        self._results.note(kind if victim in kind else f"{kind}: {victim}")

    @contextmanager
    def _watching_for_restarts(self) -> Iterator[None]:
        """A server restarts a program that crashes, which would otherwise go unnoticed."""
        before = {name: self._faults.programs(name) for name in self._lab.firewall.servers}
        self._restarted.clear()
        yield
        for name in before.keys() - self._restarted:
            if self._faults.programs(name) != before[name]:
                self._results.fail(PART_FAILED, f"{name} restarted Suricata or its agent unasked")

    def _await_stalled(self) -> None:
        """Leaves the firewall alone while an exchange is stalled, until that goes on or is hung.

        Further faults could meet each of its retransmissions, or free it and so hide a hang.
        """
        noted: set[Exchange] = set()
        while stalled := {e for e in self._results.under_way() if e.waited() > _STALLED_SECONDS}:
            for exchange in stalled - noted:
                self._results.note(f"stalled: {exchange}: {self._results.why(exchange)}")
            noted |= stalled
            time.sleep(0.2)
